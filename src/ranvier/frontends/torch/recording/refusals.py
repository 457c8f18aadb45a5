"""The errors of a recording. `explain` adds the model's name and the user's line."""

import re

from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ranvier.errors import Error, InputError, UnsupportedError
from ranvier.frontends.torch.sources import Place, place_of

NEEDS_VALUES = (GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException)
"""How PyTorch says that it cannot go on without a tensor's values."""
_ABOUT_A_SYMBOL = re.compile(r"data-dependent|\bu\d{7}\b|SymInt|symbolic sizes|data is not allocated")


class Refusal(UnsupportedError):
    """Its message does not yet say where."""

    place: Place | None = None


def effect(problem: str, advice: str) -> Refusal:
    return Refusal("untraceable-effect", f"{problem}. {advice}")


def data_dependent() -> Refusal:
    return Refusal(
        "data-dependent",
        "a branch, loop or shape there depends on a tensor's values, which are not known when tracing. Use "
        "torch.where, torch.cond or torch.while_loop, or move that step out of the model.",
    )


def explain(error: Exception, name: str) -> Error:
    file, line = getattr(error, "place", None) or place_of(error)
    start = f"cannot trace {name} at {file}:{line}" if file else f"cannot trace {name}"
    if isinstance(error, NEEDS_VALUES) or _ABOUT_A_SYMBOL.search(str(error).partition("\n")[0]):
        error = error if isinstance(error, Refusal) else data_dependent()
    if isinstance(error, Refusal):
        return UnsupportedError(error.code, f"{start}: {error.message}")
    if isinstance(error, Error):
        return error
    cause = str(error).strip().partition("\n")[0]
    advice = "Check that the model runs on the example inputs."
    return InputError("trace-failed", f"{start}: {type(error).__name__}: {cause}\n{advice}")
