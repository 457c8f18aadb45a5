"""What `import nki` gives inside `simulating`."""

from collections.abc import Callable
from typing import Any

from ranvier.sim.faults import KernelError, deprecated, here
from ranvier.sim.kernel import Kernel
from ranvier.sim.nki import collectives, isa, language, typing

__all__ = ["collectives", "isa", "jit", "language", "simulate", "typing"]
__version__ = "0.6.0"

dtype = str
"""NKI 0.3's name for `nl.DType`."""


def jit(fn: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """Make `fn` a kernel's entry point."""
    if "platform_target" in kwargs:
        raise KernelError("nki-target", here("`platform_target` is gone; set NEURON_PLATFORM_TARGET_OVERRIDE"))
    if "mode" in kwargs:
        deprecated("`nki.jit(mode=...)`", "`nki.jit`")
    return simulate if fn is None else simulate(fn)


def simulate(kernel: Callable[..., Any]) -> Kernel:
    """Every kernel is simulated here, so this only makes a plain function an entry point."""
    return kernel if isinstance(kernel, Kernel) else Kernel(kernel)
