"""A first pass over a module: checks its structure and size, and finds everything unsupported at once."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ranvier.errors import InputError, UnsupportedError, printable
from ranvier.frontends.hlo import limits
from ranvier.frontends.hlo.loading import Module
from ranvier.frontends.hlo.rules import Rule, rule_for
from ranvier.frontends.hlo.schema import Proto, local_id
from ranvier.frontends.hlo.values import PART_TYPES, Refusal, Type, type_of
from ranvier.graph.build import TypeMismatch

_KEPT = frozenset({"parameter", "infeed", "outfeed", "send", "send-done", "recv", "recv-done"})
_WHOLE_TENSOR_CALLS = frozenset({"call", "fusion", "while", "conditional"})
_MOST_LISTED = 40


class Step(NamedTuple):
    proto: Proto
    id: int
    operands: list[int]
    type: Type
    rule: Rule


@dataclass(frozen=True, slots=True)
class Computation:
    parameters: list[Step]
    steps: list[Step]
    """What the root needs, operands first, without the parameters."""
    root: int
    inlined_size: int
    depth: int
    draws: bool
    """Whether it uses `rng`, itself or through a call."""


def invalid(place: str, problem: str) -> InputError:
    problem = printable(problem[:400].rstrip(": "))
    return InputError("invalid-model", f"{place} is not valid HLO: {problem}. Correct it, or export the model again.")


class Survey:
    """The computations that the entry needs. Instructions whose values nothing uses are left out."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._protos = {computation.id: computation for computation in module.proto.computations}
        self._open: list[int] = []
        self._types: dict[bytes, Type] = {}
        self._refused: dict[tuple[str, ...], list[Proto]] = {}
        self.computations: dict[int, Computation] = {}
        self.sets_sizes = False
        """Whether any shape is made dynamic."""
        self.entry = self._visit(module.proto.entry_computation_id)
        if self._refused:
            raise self._refusal()

    def _visit(self, identifier: int) -> Computation:
        label = self._module.label
        if identifier not in self._protos:
            raise invalid(label, f"it has no computation number {identifier}, and may be truncated")
        if identifier in self._open:
            raise invalid(label, f"the computation {self._protos[identifier].name} calls itself")
        if identifier not in self.computations and len(self._open) < limits.NESTING:
            self._open.append(identifier)
            self.computations[identifier] = self._surveyed(self._protos[identifier])
            self._open.pop()
        computation = self.computations.get(identifier)
        if computation is None or len(self._open) + computation.depth > limits.NESTING:
            raise limits.exceeded(f"{label} nests its computations too deeply", limits.NESTING, "Inline some calls.")
        if computation.inlined_size > limits.INSTRUCTIONS:
            what = f"{label} has {computation.inlined_size:,} instructions or more once its calls are inlined"
            raise limits.exceeded(what, limits.INSTRUCTIONS, "Write repeated work as a loop, or split the model.")
        return computation

    def _surveyed(self, computation: Proto) -> Computation:
        root = local_id(computation.root_id)
        parameters: list[Step] = []
        steps: list[Step] = []
        needed, size, depth, draws = {root}, 0, 0, False
        shaped = [(proto, proto.shape) for proto in computation.instructions]  # Each reading of a field is slow.
        complex_ones = {local_id(proto.id) for proto, shape in shaped if shape.element_type in PART_TYPES}
        for proto, shape in reversed(shaped):
            identifier, opcode = local_id(proto.id), proto.opcode
            if not (identifier in needed or opcode in _KEPT or proto.custom_call_has_side_effect):
                continue
            operands = list(map(local_id, proto.operand_ids[:]))
            needed.discard(identifier)
            needed.update(operands if opcode != "parameter" else ())
            size += 1
            calls_draw = False
            for called in map(self._visit, proto.called_computation_ids[:]):
                size, depth, calls_draw = (
                    size + called.inlined_size,
                    max(depth, called.depth),
                    calls_draw or called.draws,
                )
            self.sets_sizes = self.sets_sizes or opcode == "set-dimension-size"
            draws = draws or calls_draw or opcode == "rng"
            try:
                if calls_draw and opcode not in _WHOLE_TENSOR_CALLS:
                    raise Refusal(
                        "unsupported-op", "rng in a computation on scalars", "Draw a whole tensor outside it."
                    )
                rule = rule_for(opcode, proto, not complex_ones.isdisjoint([identifier, *operands]))
                step = Step(proto, identifier, operands, self._type_of(shape), rule)
                (parameters if opcode == "parameter" else steps).append(step)
            except Refusal as refusal:
                self._refused.setdefault(refusal.args, []).append(proto)
            except TypeMismatch as mismatch:
                raise invalid(self._module.place(proto), str(mismatch)) from None
        where = printable(f"the computation {computation.name[:100]} in {self._module.label}")
        if needed:
            raise invalid(where, f"instruction number {min(needed)} is used before it is defined")
        parameters.sort(key=lambda step: step.proto.parameter_number)
        if not self._refused and [step.proto.parameter_number for step in parameters] != list(range(len(parameters))):
            raise invalid(where, "its parameters are not numbered 0, 1, 2 and so on")
        return Computation(parameters, steps[::-1], root, size, depth + 1, draws)

    def _type_of(self, shape: Proto) -> Type:
        """Few shapes are distinct, and reading a proto's fields one by one is slow."""
        key = shape.SerializeToString()
        if key not in self._types:
            self._types[key] = type_of(shape)
        return self._types[key]

    def _refusal(self) -> UnsupportedError:
        lines = []
        for (_, what, advice), protos in sorted(self._refused.items())[:_MOST_LISTED]:
            others = f" and {len(protos) - 1} more" if len(protos) > 1 else ""
            lines.append(f"  {printable(what[:100])}, at {self._module.place(protos[-1])}{others}. {advice}")
        if len(self._refused) > _MOST_LISTED:
            lines.append(f"  ...and {len(self._refused) - _MOST_LISTED} other kinds.")
        message = "\n".join([f"{self._module.label} uses what Ranvier does not support:", *lines])
        codes = {code for code, _, _ in self._refused}
        if "unsupported-op" in codes:
            return UnsupportedError("unsupported-op", f"{message}\n`ranvier list-operators` shows what is supported.")
        if "dynamic-shape" in codes:
            return UnsupportedError("dynamic-shape", message)
        if "unsupported-type" in codes:
            return UnsupportedError("unsupported-type", message)
        return UnsupportedError("limit-exceeded", message)


def census(module: Proto) -> tuple[Counter[str], int]:
    """How often each opcode occurs, and the multiply-accumulates, with padding and dilation zeros counted as work."""
    histogram: Counter[str] = Counter()
    macs = 0
    for computation in module.computations:
        opcodes = [proto.opcode for proto in computation.instructions]
        histogram.update(opcodes)
        if "dot" in opcodes or "convolution" in opcodes:
            by_id = {local_id(proto.id): proto for proto in computation.instructions}
            macs += sum(_macs(proto, by_id) for proto in by_id.values() if proto.opcode in ("dot", "convolution"))
    return histogram, macs


def _macs(proto: Proto, by_id: dict[int, Proto]) -> int:
    right = by_id.get(local_id(proto.operand_ids[1])) if len(proto.operand_ids) > 1 else None
    extents = right.shape.dimensions[: limits.AXES] if right else []
    summed = proto.dot_dimension_numbers.rhs_contracting_dimensions
    if proto.opcode == "convolution":
        axes = proto.convolution_dimension_numbers
        summed = [axes.kernel_input_feature_dimension, *axes.kernel_spatial_dimensions]
    terms = math.prod(extent for axis, extent in enumerate(extents) if axis in summed)
    return max(int(terms * math.prod(proto.shape.dimensions[: limits.AXES])), 0)
