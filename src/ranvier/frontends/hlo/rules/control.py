"""Calls, loops and branches."""

from functools import partial

from ranvier.base.dtypes import DType
from ranvier.frontends.hlo.rules.registry import Instruction, rule
from ranvier.frontends.hlo.values import Type, Value, describe, has_type, leaves, nested
from ranvier.graph import build as b
from ranvier.graph import library
from ranvier.graph.ir import Node


@rule("call", "Call CompositeCall", "Inlined")
@rule("fusion", "", "Inlined")
def _call(instruction: Instruction) -> Value:
    return instruction.call(0, *instruction.operands)


def _flat_result(value: Value, declared: Type) -> list[Node]:
    if not has_type(value, declared):
        raise b.TypeMismatch(f"it is declared {describe(declared)}, but its computation gives {describe(value)}")
    return leaves(value)


@rule("while", "While", "A counted loop repeats its launches; any other reads one predicate on the host for each step")
def _while(instruction: Instruction) -> Value:
    (state,) = instruction.operands
    initial = _flat_result(state, instruction.type)
    body = b.function(
        initial, lambda *flat: _flat_result(instruction.call(0, nested(state, iter(flat))), instruction.type)
    )
    condition = b.function(initial, lambda *flat: leaves(instruction.call(1, nested(state, iter(flat)))))
    return nested(state, iter(library.while_loop(condition, body, initial)))


@rule("conditional", "Conditional", "By predicate or by index. The host reads the choice")
def _conditional(instruction: Instruction) -> Value:
    choice, *operands = instruction.operands
    count = len(instruction.proto.called_computation_ids)
    if not isinstance(choice, Node) or choice.type not in ("pred[]", "s32[]") or not 0 < count == len(operands):
        raise b.TypeMismatch(f"it takes a scalar and one operand for each branch, not {describe(instruction.operands)}")
    passed = list(dict.fromkeys(leaves(operands)))

    def arm(which: int, *flat: Node) -> list[Node]:
        inside = dict(zip(passed, flat, strict=True))
        operand = nested(operands[which], (inside[leaf] for leaf in leaves(operands[which])))
        return _flat_result(instruction.call(which, operand), instruction.type)

    arms = [partial(arm, which) for which in range(count)]
    if choice.dtype is DType.PRED:
        then, otherwise = (b.function(passed, each) for each in arms)
        return nested(instruction.type, iter(b.if_(choice, then, otherwise, passed)))
    return nested(instruction.type, iter(library.switch(choice, arms, passed)))
