"""What the runner asks of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Buffer = Any
"""A flat tensor on the device, in whatever form the adapter holds it. It is freed with its last reference."""


class ArgumentError(ValueError):
    """The caller's arrays do not fit the model."""


class DeviceError(RuntimeError):
    """The machine, or the vendor's software on it, cannot do what was asked. `code` is a short name for the cause."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, eq=False)
class Neff:
    """A launch that the vendor's toolchain has compiled."""

    data: Array
    """The file's bytes, as `uint8`."""
    binding: Mapping[str, Any]
    """JSON that the build recorded about this NEFF, such as the names of its tensors."""
    toolchain: Mapping[str, str]
    """The version of each tool that made it."""


@dataclass(frozen=True, eq=False)
class Launch:
    """One `@nki.jit` function of a package. The runner gives the same object each time, so it can be a key."""

    name: str
    target: str
    lnc: int
    parameters: tuple[tuple[int, np.dtype[Any]], ...]
    """The size and type of each argument."""
    in_place: tuple[int | None, ...]
    """For each result, the argument that it is written into, or `None` where it is a new tensor."""
    source: str
    """The text of the module that defines the function."""
    kernel: Callable[[], Any]
    """Gives the function. The first call imports the kernels, and so `nki`."""
    neff: Neff | None = None

    @property
    def written(self) -> tuple[int, ...]:
        return tuple(sorted(index for index in self.in_place if index is not None))


class Adapter(ABC):
    """One logical core. Its operations take effect in the order of the calls, and only `get` and `wait` need block.

    The runner uses an adapter from one thread at a time, but several adapters may be busy at once.
    """

    shares_memory = False
    """Whether a buffer is the host's array itself."""

    def __init__(self, core: int | None = None) -> None:
        """`core` counts from 0 among the logical cores that the process sees. `None` leaves the choice open."""
        self.core = core

    @abstractmethod
    def put(self, array: Array) -> Buffer:
        """Copies a flat array, which may be read-only, to the device."""

    @abstractmethod
    def get(self, buffer: Buffer) -> Array:
        """The buffer's bytes as a flat array of any type, once the launches that write it have run."""

    @abstractmethod
    def copy(self, buffer: Buffer) -> Buffer: ...

    @abstractmethod
    def launch(self, launch: Launch, buffers: Sequence[Buffer]) -> Sequence[Buffer]:
        """Queues a launch, and gives its results. The runner never again uses a buffer that `launch.written` names.

        The runner may drop any other buffer at once, so an adapter that queues keeps them until the launch has run.
        """

    def wait(self) -> None:  # noqa: B027
        """Returns once every queued launch has run, and raises if one failed."""

    def core_count(self) -> int:
        """How many logical cores adapters of this kind can use."""
        return 1


def dtype_named(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))
