"""The vendor's calls that put traced modules on cores. Cores count from 0 among those that the process sees."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import nn

from ranvier.torch import placing
from ranvier.torch.module import runtimes_in


def set_neuron_cores(trace: nn.Module, start_nc: int = -1, nc_count: int = -1) -> None:
    """Moves each traced module in `trace`. Its calls take the cores in turn. -1 means the least used, and one core."""
    for runtime in runtimes_in(trace):
        placing.place(runtime, start_nc, nc_count)


def set_multicore(trace: nn.Module) -> None:
    for runtime in runtimes_in(trace):
        placing.place(runtime, 0, None)


def move_trace_to_device(trace: nn.Module, device_id: int) -> None:
    set_neuron_cores(trace, device_id, 1)


def neuron_cores_context(start_nc: int = -1, nc_count: int = -1) -> AbstractContextManager[None]:
    """Places the modules that this thread loads inside the block."""
    return _asking((start_nc, nc_count))


def multicore_context() -> AbstractContextManager[None]:
    return _asking((0, None))


def set_default_cores(start_nc: int, nc_count: int) -> None:
    """Places the modules that are loaded from now on."""
    placing.defaults[:] = [(start_nc, nc_count)]


@contextmanager
def _asking(request: placing.Request) -> Iterator[None]:
    token = placing.asked.set(request)
    try:
        yield
    finally:
        placing.asked.reset(token)
