"""The ways onto a device. This folder is shipped in every package, so it imports nothing of Ranvier."""

from .base import Adapter, ArgumentError, Buffer, Launch, Neff, dtype_named, select_chip
from .frameworks import Jax, NumPy, Torch, TorchXla

__all__ = [
    "Adapter",
    "ArgumentError",
    "Buffer",
    "Jax",
    "Launch",
    "Neff",
    "NumPy",
    "Torch",
    "TorchXla",
    "dtype_named",
    "select_chip",
]
