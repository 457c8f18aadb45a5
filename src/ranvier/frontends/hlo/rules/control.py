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


def _random_state(instruction: Instruction) -> list[Node]:
    """What to pass to the instruction's computations after their own operands."""
    context = instruction.context
    return context.generator.state if any(map(context.draws, instruction.proto.called_computation_ids)) else []


def _results(instruction: Instruction, flat: list[Node], random_state: list[Node]) -> Value:
    if random_state:
        instruction.context.generator.state = flat[-1:]
    return nested(instruction.type, iter(flat))


@rule("while", "While", "A counted loop repeats its launches; any other reads one predicate on the host for each step")
def _while(instruction: Instruction) -> Value:
    (state,) = instruction.operands
    initial = _flat_result(state, instruction.type)
    generator, random_state = instruction.context.generator, _random_state(instruction)

    def skip_condition(value: Value) -> None:
        """A condition cannot hand its generator on, so this moves past the numbers that it drew."""
        if instruction.context.draws(instruction.proto.called_computation_ids[1]):
            instruction.call(1, value)

    def body(*flat: Node) -> list[Node]:
        with generator.inside(flat[len(initial) :]):
            skip_condition(nested(state, iter(flat)))
            return [*_flat_result(instruction.call(0, nested(state, iter(flat))), instruction.type), *generator.state]

    def condition(*flat: Node) -> list[Node]:
        with generator.inside(flat[len(initial) :]):
            return leaves(instruction.call(1, nested(state, iter(flat))))

    carried = [*initial, *random_state]
    final = library.while_loop(b.function(carried, condition), b.function(carried, body), carried)
    result = _results(instruction, final, random_state)
    skip_condition(result)
    return result


@rule("conditional", "Conditional", "By predicate or by index. The host reads the choice")
def _conditional(instruction: Instruction) -> Value:
    choice, *operands = instruction.operands
    count = len(instruction.proto.called_computation_ids)
    if not isinstance(choice, Node) or choice.type not in ("pred[]", "s32[]") or not 0 < count == len(operands):
        raise b.TypeMismatch(f"it takes a scalar and one operand for each branch, not {describe(instruction.operands)}")
    generator, random_state = instruction.context.generator, _random_state(instruction)
    own = list(dict.fromkeys(leaves(operands)))
    passed = [*own, *random_state]

    def arm(which: int, *flat: Node) -> list[Node]:
        inside = dict(zip(own, flat, strict=False))
        operand = nested(operands[which], (inside[leaf] for leaf in leaves(operands[which])))
        with generator.inside(flat[len(own) :]):
            return [*_flat_result(instruction.call(which, operand), instruction.type), *generator.state]

    arms = [partial(arm, which) for which in range(count)]
    if choice.dtype is DType.PRED:
        then, otherwise = (b.function(passed, each) for each in arms)
        return _results(instruction, b.if_(choice, then, otherwise, passed), random_state)
    return _results(instruction, library.switch(choice, arms, passed), random_state)
