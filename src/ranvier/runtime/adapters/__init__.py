"""The ways onto a device. This folder is shipped in every package, so it imports nothing of Ranvier."""

from . import toolchain
from .base import Adapter, ArgumentError, Buffer, DeviceError, Launch, Neff, dtype_named
from .frameworks import Jax, NumPy, Torch, TorchXla
from .machine import has_chip, is_simulated, select_chip
from .neuron import Neuron

__all__ = [
    "Adapter",
    "ArgumentError",
    "Buffer",
    "DeviceError",
    "Jax",
    "Launch",
    "Neff",
    "Neuron",
    "NumPy",
    "Torch",
    "TorchXla",
    "default_adapter",
    "dtype_named",
    "select_chip",
    "toolchain",
]


def default_adapter(core: int | None = None) -> Adapter:
    """Without a chip, the kernels go to whatever `nki` is, which under `ranvier exec` is the simulator."""
    return Neuron(core) if has_chip() and not is_simulated() else NumPy(core)
