"""The table of rules, and what a rule is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ranvier.frontends.hlo.generator import Generator
from ranvier.frontends.hlo.ranks import Grid
from ranvier.frontends.hlo.schema import Proto
from ranvier.frontends.hlo.values import ArrayType, Refusal, Type, Value, describe
from ranvier.graph.build import TypeMismatch
from ranvier.graph.ir import Node


class Context(Protocol):
    @property
    def grid(self) -> Grid:
        """The replicas and partitions that the module runs on."""

    def call(self, computation: int, arguments: Sequence[Value]) -> Value:
        """Inlines one of the module's computations."""

    @property
    def generator(self) -> Generator:
        """What `rng` draws from."""

    def draws(self, computation: int) -> bool:
        """Whether one of the module's computations uses `rng`."""


@dataclass(slots=True)
class Instruction:
    proto: Proto
    operands: list[Value]
    operand_protos: list[Proto]
    type: Type
    context: Context

    def arrays(self, count: int | None = None) -> list[Node]:
        """The operands, of which none may be a tuple."""
        arrays = [operand for operand in self.operands if isinstance(operand, Node)]
        if not arrays or len(arrays) != len(self.operands) or count not in (None, len(arrays)):
            raise TypeMismatch(f"it takes {count or 'only'} arrays, not {describe(self.operands)}")
        return arrays

    @property
    def operand(self) -> Node:
        return self.arrays(1)[0]

    @property
    def result(self) -> ArrayType:
        return _array(self.type)

    def element(self, index: int) -> ArrayType:
        """One element of a result that is a tuple."""
        if not isinstance(self.type, list):
            raise TypeMismatch(f"it gives a tuple, not {describe(self.type)}")
        return _array(self.type[index])

    def call(self, which: int, *arguments: Value) -> Value:
        return self.context.call(self.proto.called_computation_ids[which], arguments)


def _array(declared: Type) -> ArrayType:
    if isinstance(declared, list):
        raise TypeMismatch(f"it gives an array, not {describe(declared)}")
    return declared


Lower = Callable[[Instruction], Value]


@dataclass(frozen=True, slots=True)
class Rule:
    lower: Lower
    builder_names: tuple[str, ...]
    note: str


RULES: dict[str, Rule] = {}
CUSTOM_CALLS: dict[str, Rule] = {}
COMPLEX_RULES: dict[str, Rule] = {}
"""For instructions with a complex operand or result."""

_FIXED_SHAPES = "Export with fixed shapes: pad to the largest size, and mask."
_THROUGH_ARGUMENTS = "Pass data in as parameters and out as results."
_ADVICE = {
    "dynamic-reshape": _FIXED_SHAPES,
    "ragged-dot": "Use one dot for each group, or a batched dot on padded groups.",
    "rng-get-and-update-state": "Use rng-bit-generator, which takes its state as an operand.",
    **dict.fromkeys(("infeed", "outfeed", "send", "send-done", "recv", "recv-done"), _THROUGH_ARGUMENTS),
}
_REWRITE = "Write it with supported operators, or run it outside the model."


def rule(opcode: str, builder_names: str, note: str = "") -> Callable[[Lower], Lower]:
    def register(lower: Lower) -> Lower:
        RULES[opcode] = Rule(lower, tuple(builder_names.split()), note)
        return lower

    return register


def custom_call(targets: str, note: str) -> Callable[[Lower], Lower]:
    def register(lower: Lower) -> Lower:
        CUSTOM_CALLS.update(dict.fromkeys(targets.split(), Rule(lower, (), note)))
        return lower

    return register


def rule_for(opcode: str, proto: Proto, is_complex: bool) -> Rule:
    if opcode not in RULES:
        code = "dynamic-shape" if _ADVICE.get(opcode) == _FIXED_SHAPES else "unsupported-op"
        raise Refusal(code, f"operator {opcode or 'with no name'}", _ADVICE.get(opcode, _REWRITE))
    if opcode == "custom-call" and proto.custom_call_target not in CUSTOM_CALLS:
        is_cpu_library = proto.custom_call_target.startswith(("lapack_", "blas_"))
        advice = "It is a CPU library. Lower the model for the `tpu` platform." if is_cpu_library else _REWRITE
        raise Refusal("unsupported-op", f"custom call {proto.custom_call_target}", advice)
    if is_complex and opcode not in COMPLEX_RULES:
        raise Refusal("unsupported-type", f"{opcode} of complex numbers", "Keep the real and imaginary parts apart.")
    return COMPLEX_RULES[opcode] if is_complex else RULES[opcode]
