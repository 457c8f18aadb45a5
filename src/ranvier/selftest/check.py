"""One question to put to a device."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

SHAPE = (32, 24)
SINCE_V3: tuple[int, ...] = (3, 4)


class Check(NamedTuple):
    name: str
    kernel: str
    arguments: tuple[Array | str | float, ...]
    expected: Array
    """Worked out with NumPy, not with the simulator."""
    tolerance: float = 0.0
    """Relative to the largest expected value."""
    generations: tuple[int, ...] = (2, *SINCE_V3)
    """The generations of NeuronCore that it applies to."""
    cores: int | None = None
    """The size of logical core that it needs, if any."""
    source: str = "kernels"
    """The file in this folder that holds the kernel."""


def uniform(seed: int, shape: tuple[int, ...] = SHAPE, low: float = -2, high: float = 2) -> Array:
    return np.random.default_rng(seed).uniform(low, high, shape).astype(np.float32)


def integers(seed: int, high: int, shape: tuple[int, ...] = SHAPE, dtype: npt.DTypeLike = np.int32) -> Array:
    return np.random.default_rng(seed).integers(0, high, shape).astype(dtype)
