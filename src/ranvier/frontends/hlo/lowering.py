"""From a module to a graph: calls are inlined and tuples flattened."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property

from ranvier.errors import UnsupportedError
from ranvier.frontends.hlo.loading import Module
from ranvier.frontends.hlo.ranks import Grid, infer_grid
from ranvier.frontends.hlo.rules import Instruction
from ranvier.frontends.hlo.survey import Computation, Step, Survey, census, invalid
from ranvier.frontends.hlo.values import Refusal, Value, array_types, describe, has_type, leaves, nested
from ranvier.graph import build as b
from ranvier.graph.ir import Graph, Model, Node, located


def lower(module: Module) -> Model:
    survey = Survey(module)
    numbers = itertools.count()
    arguments = [_parameter(module, step, numbers) for step in survey.entry.parameters]
    result = _Lowering(module, survey).run(survey.entry, arguments)
    graph = Graph(tuple(leaves(arguments)), tuple(leaves(result)))
    histogram, macs = census(module.proto)
    aliases = _aliases(module, graph, arguments, result)
    return Model(graph, module.proto.name or "model", aliases=aliases, macs=macs, histogram=histogram)


def _parameter(module: Module, step: Step, numbers: Iterator[int]) -> Value:
    name, is_tuple = step.proto.name, isinstance(step.type, list)
    with located(module.source(step.proto)):
        flat = [
            b.parameter(next(numbers), shape, dtype, f"{name}.{index}" if is_tuple else name)
            for index, (shape, dtype) in enumerate(array_types(step.type))
        ]
    return nested(step.type, iter(flat))


class _Lowering:
    def __init__(self, module: Module, survey: Survey) -> None:
        self._module = module
        self._computations = survey.computations
        self._serials = itertools.count()
        self._placed: UnsupportedError | None = None

    @cached_property
    def grid(self) -> Grid:
        instructions = (step.proto for computation in self._computations.values() for step in computation.steps)
        return infer_grid(instructions, self._module.grid)

    def call(self, computation: int, arguments: Sequence[Value]) -> Value:
        called = self._computations[computation]
        declared = [step.type for step in called.parameters]
        if not has_type(list(arguments), declared):
            raise b.TypeMismatch(f"its computation takes {describe(declared)}, not {describe(list(arguments))}")
        return self.run(called, arguments)

    def serial(self) -> int:
        return next(self._serials)

    def run(self, computation: Computation, arguments: Sequence[Value]) -> Value:
        values = {step.id: argument for step, argument in zip(computation.parameters, arguments, strict=True)}
        protos = {step.id: step.proto for step in (*computation.parameters, *computation.steps)}
        for step in computation.steps:
            operands = [values[operand] for operand in step.operands]
            instruction = Instruction(step.proto, operands, [protos[i] for i in step.operands], step.type, self)
            with located(self._module.source(step.proto)):
                values[step.id] = self._lowered(step, instruction)
        return values[computation.root]

    def _lowered(self, step: Step, instruction: Instruction) -> Value:
        try:
            value = step.rule.lower(instruction)
            if has_type(value, step.type):
                return value
            problem = f"it is declared {describe(step.type)}, but gives {describe(value)}"
        except b.TypeMismatch as mismatch:
            problem = str(mismatch)
        except (LookupError, ValueError, ArithmeticError):
            # Rules index with the module's own numbers, which may name an axis, operand or option that is not there.
            problem = f"its attributes do not fit its operands {describe(instruction.operands)}"
        except Refusal as refusal:
            code, what, advice = refusal.args
            raise self._refusal(step, UnsupportedError(code, f"{what} is not supported. {advice}")) from None
        except UnsupportedError as error:
            raise self._refusal(step, error) from None
        raise invalid(self._place(step), problem)

    def _refusal(self, step: Step, error: UnsupportedError) -> UnsupportedError:
        """Names the innermost instruction, and not the calls that led to it."""
        if error is not self._placed:
            self._placed = UnsupportedError(error.code, f"{self._place(step)}: {error.message}")
        return self._placed

    def _place(self, step: Step) -> str:
        return f"the {step.proto.opcode} {self._module.place(step.proto)}"


def _aliases(module: Module, graph: Graph, arguments: list[Value], result: Value) -> dict[int, int]:
    """The module's own pairs of output and parameter, then an output of the same type for each donated parameter."""

    def position(value: Value, path: Sequence[int]) -> int | None:
        skipped = 0
        for index in path:
            if not isinstance(value, list) or not 0 <= index < len(value):
                raise invalid(module.label, f"an alias names the tuple element {list(path)}, which is not there")
            skipped, value = skipped + len(leaves(value[:index])), value[index]
        return skipped if isinstance(value, Node) else None

    aliases: dict[int, int] = {}
    for entry in module.proto.input_output_alias.entries:
        output = position(result, entry.output_shape_index)
        donor = position(arguments, [entry.parameter_number, *entry.parameter_shape_index])
        if output is not None and donor is not None and graph.outputs[output].type == graph.parameters[donor].type:
            aliases[output] = donor
    free: dict[str, list[int]] = {}
    for index, node in enumerate(graph.outputs):
        if index not in aliases:
            free.setdefault(node.type, []).append(index)
    for entry in module.proto.buffer_donor.entries:
        donor = position(arguments, [entry.parameter_number, *entry.parameter_shape_index])
        if donor is not None and (candidates := free.get(graph.parameters[donor].type)):
            updates = (index for index in candidates if graph.parameters[donor] in graph.outputs[index].args)
            output = next(updates, candidates[-1])
            candidates.remove(output)
            aliases[output] = donor
    one_each = {donor: output for output, donor in reversed(aliases.items())}
    return dict(sorted((output, donor) for donor, output in one_each.items()))
