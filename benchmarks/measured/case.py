"""A kernel with its measured time, and which families of them are kept out of all fitting."""

import io
import warnings
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any, NamedTuple

from ranvier import sim

HELD_OUT = frozenset({"qkv_tkg", "mlp_tkg, fp8", "mlp_cte, fp8", "attention_cte, sliding window"})
"""About a third of the library's cases. No constant and no rule of the model may be chosen by looking at them."""


class Case(NamedTuple):
    family: str
    name: str
    measured_us: float
    kernel: Any
    arguments: Mapping[str, Any]
    cores: int = 1
    target: str = "trn2"
    reordered: bool | None = True
    """True if a compiler older than NKI 0.6 built it, or a profile shows reordering. None is the model's default."""
    with_launch: bool = True
    """Whether the measured time includes the launch's fixed time."""

    def trace(self) -> sim.Trace:
        # Vendor kernels log as they are traced, and use spellings that are deprecated.
        with sim.simulating(self.target), warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            # A kernel keeps its traces, so each case gets a new one.
            kernel = type(self.kernel)(self.kernel.func)
            return sim.trace_kernel(kernel[self.cores], **self.arguments)
