"""The names in `nki.language` that serve both as an instruction's `op` and as functions on tiles."""

from typing import Any

from ranvier.sim.faults import KernelError, here
from ranvier.sim.tracer import tracer

COMPARISONS = frozenset({"equal", "not_equal", "greater", "greater_equal", "less", "less_equal"})
LOGICAL = frozenset({"logical_and", "logical_or", "logical_xor"})
ARITHMETIC = frozenset({"add", "subtract", "multiply", "maximum", "minimum"}) | LOGICAL | COMPARISONS
SHIFTS = frozenset({"left_shift", "right_shift"})
BITWISE = frozenset({"bitwise_and", "bitwise_or", "bitwise_xor", "invert"}) | SHIFTS
UNARY = frozenset({"abs", "reciprocal", "rsqrt"})
REDUCTIONS = (ARITHMETIC - COMPARISONS) | {"bitwise_and", "bitwise_or", "bitwise_xor"}
ACTIVATIONS = frozenset(
    {"copy", "square", "abs", "sign", "relu", "exp", "log", "sqrt", "rsqrt", "reciprocal", "sigmoid", "tanh"}
    | {"softplus", "mish", "silu", "silu_dx", "erf", "erf_dx", "sin", "arctan"}
    | {"gelu", "gelu_dx", "gelu_apprx_tanh", "gelu_apprx_sigmoid", "gelu_apprx_sigmoid_dx"}
)


class Operator:
    def __init__(self, name: str, meaning: str | None = None) -> None:
        self.__name__ = name
        self.meaning = meaning or name
        """The hardware's operator: `nl.max` means `maximum`."""

    def __repr__(self) -> str:
        return f"nl.{self.__name__}"


# The functions are built on the instructions, which in turn take operators, so each is imported when called.
class Unary(Operator):
    def __call__(self, x: Any, dtype: Any = None) -> Any:
        from ranvier.sim.nki.language.maths import unary

        return unary(self, x, dtype)


class Binary(Operator):
    def __call__(self, x: Any, y: Any, dtype: Any = None) -> Any:
        from ranvier.sim.nki.language.maths import checked_binary

        return checked_binary(self, x, y, dtype)


class Reduction(Operator):
    def __call__(self, x: Any, axis: Any, dtype: Any = None, keepdims: bool = False) -> Any:
        from ranvier.sim.nki.language.maths import reduce

        return reduce(self, x, axis, dtype, keepdims)


def operator_name(op: Any, allowed: frozenset[str], role: str = "op") -> str:
    """The hardware's name for `op`, which must be among those `allowed`."""
    if isinstance(op, Operator) and op.meaning in allowed:
        return op.meaning
    choices = ", ".join(f"nl.{name}" for name in sorted(allowed))
    if isinstance(op, Operator) and op.meaning in ("divide", "mod", "fmod"):
        choices += ". No engine divides; multiply by `nisa.reciprocal`"
    raise KernelError("nki-operator", here(f"`{role}` cannot be {op!r} on {tracer().target.name}; it takes {choices}"))
