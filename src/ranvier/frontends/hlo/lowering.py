"""From a module to a graph: calls are inlined and tuples flattened."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

from ranvier.base.dtypes import DType
from ranvier.errors import UnsupportedError
from ranvier.frontends.hlo import neff_names
from ranvier.frontends.hlo.bounded import Bounded, Sizes, lengths_of, lower_bounded, refusal, varies
from ranvier.frontends.hlo.generator import Generator
from ranvier.frontends.hlo.loading import Module
from ranvier.frontends.hlo.ranks import Grid, infer_grid
from ranvier.frontends.hlo.rules import Instruction
from ranvier.frontends.hlo.survey import Computation, Step, Survey, census, invalid
from ranvier.frontends.hlo.values import (
    ArrayType,
    ComplexType,
    Refusal,
    Type,
    Value,
    array_types,
    describe,
    has_type,
    is_dynamic,
    leaves,
)
from ranvier.graph import build as b
from ranvier.graph.ir import SEED_SHAPE, Graph, Model, Node, credit, current_source, located
from ranvier.graph.library.complex_numbers import Complex, from_pairs, to_pairs

_INLINED = ("call", "fusion")


def lower(module: Module) -> Model:
    survey = Survey(module)
    numbers = itertools.count()
    types: list[Type] = [step.type for step in survey.entry.parameters]
    result_type = next(x.type for x in (*survey.entry.steps, *survey.entry.parameters) if x.id == survey.entry.root)
    input_names, output_names = neff_names.stated(module.proto, len(_arrays(types)), len(_arrays(result_type)))
    given = [_parameter(module, step, numbers, input_names) for step in survey.entry.parameters]
    parameters = leaves(given)
    seed = b.parameter(len(parameters), SEED_SHAPE, DType.U32, "random seed") if survey.entry.draws else None
    arguments = [_unpacked(*each) for each in zip(given, types, strict=True)]
    value, sizes = _Lowering(module, survey, Generator(seed)).run(survey.entry, arguments)
    result = _packed(value, result_type)
    lengths = {
        (output, axis): size
        for output, each in enumerate(lengths_of(result, sizes))
        for axis, size in sorted(each.items())
    }
    outputs = leaves(result)
    if lengths:
        outputs.append(b.concatenate([b.reshape(size, [1]) for size in lengths.values()], 0))
    graph = Graph((*parameters, seed) if seed else tuple(parameters), tuple(outputs))
    histogram, macs = census(module.proto)
    return Model(
        graph,
        module.proto.name or "model",
        aliases={} if lengths else _aliases(module, graph, given, result),
        lengths=tuple(lengths),
        macs=macs,
        histogram=histogram,
        seed=len(parameters) if seed else None,
        complex_inputs=_complex_positions(types),
        complex_outputs=_complex_positions(result_type),
        output_names=tuple(output_names),
    )


def _arrays(declared: Type) -> list[ArrayType | ComplexType]:
    """What the caller passes or gets."""
    if isinstance(declared, ArrayType | ComplexType):
        return [declared]
    return [array for element in declared for array in _arrays(element)]


def _complex_positions(declared: Type) -> frozenset[int]:
    return frozenset(index for index, array in enumerate(_arrays(declared)) if isinstance(array, ComplexType))


def _parameter(module: Module, step: Step, numbers: Iterator[int], names: Sequence[str]) -> Value:
    """A complex array enters with its two parts along a last axis."""
    if is_dynamic(step.proto.shape):
        problem = f"the parameter {module.place(step.proto)} has a dynamic shape"
        advice = "Pass it at its full size, with its length as a scalar for set-dimension-size."
        raise UnsupportedError("dynamic-shape", f"{problem}. {advice}")
    places = itertools.count()

    def made(declared: ArrayType | ComplexType) -> Node:
        shape, dtype = array_types(declared)[0]
        name = step.proto.name if declared is step.type else f"{step.proto.name}.{next(places)}"
        number = next(numbers)
        shape = (*shape, 2) if isinstance(declared, ComplexType) else shape
        return b.parameter(number, shape, dtype, names[number] if names else name)

    with located(module.source(step.proto)):
        return _for_each_array(step.type, made)


def _for_each_array(declared: Type, make: Callable[[ArrayType | ComplexType], Node]) -> Value:
    if isinstance(declared, ArrayType | ComplexType):
        return make(declared)
    return [_for_each_array(element, make) for element in declared]


def _unpacked(value: Value, declared: Type) -> Value:
    if isinstance(value, list):
        assert isinstance(declared, list)
        return list(map(_unpacked, value, declared))
    if not isinstance(declared, ComplexType):
        return value
    with located(value.source):
        z = from_pairs(value)
    return [z.real, z.imag]


def _packed(value: Value, declared: Type) -> Value:
    if isinstance(declared, ComplexType):
        real, imag = leaves(value)
        with located(real.source):
            return to_pairs(Complex(real, imag))
    return list(map(_packed, value, declared)) if isinstance(value, list) and isinstance(declared, list) else value


class _Lowering:
    def __init__(self, module: Module, survey: Survey, generator: Generator) -> None:
        self._module = module
        self._computations = survey.computations
        self._sets_sizes = survey.sets_sizes
        self.generator = generator
        self._placed: UnsupportedError | None = None

    @cached_property
    def grid(self) -> Grid:
        instructions = (step.proto for computation in self._computations.values() for step in computation.steps)
        return infer_grid(instructions, self._module.grid)

    def call(self, computation: int, arguments: Sequence[Value]) -> Value:
        value, sizes = self._called(computation, arguments, ())
        if varies(sizes):
            raise refusal("a loop or branch that gives a dynamic shape")
        return value

    def _called(self, computation: int, arguments: Sequence[Value], sizes: Sequence[Sizes]) -> Bounded:
        called = self._computations[computation]
        declared = [step.type for step in called.parameters]
        if not has_type(list(arguments), declared):
            raise b.TypeMismatch(f"its computation takes {describe(declared)}, not {describe(list(arguments))}")
        return self.run(called, arguments, sizes)

    def draws(self, computation: int) -> bool:
        return self._computations[computation].draws

    def run(self, computation: Computation, arguments: Sequence[Value], given: Sequence[Sizes] = ()) -> Bounded:
        """`given` are the arguments' true sizes, if any has a dynamic shape."""
        values = {step.id: argument for step, argument in zip(computation.parameters, arguments, strict=True)}
        sizes = {step.id: each for step, each in zip(computation.parameters, given, strict=False) if varies(each)}
        protos = {step.id: step.proto for step in (*computation.parameters, *computation.steps)}
        with located(current_source()):
            for step in computation.steps:
                operands = [values[operand] for operand in step.operands]
                instruction = Instruction(step.proto, operands, [protos[i] for i in step.operands], step.type, self)
                credit(self._module.source(step.proto))
                values[step.id], own = self._lowered(step, instruction, sizes)
                if own and varies(own):
                    sizes[step.id] = own
        return Bounded(values[computation.root], sizes.get(computation.root, {}))

    def _applied(self, step: Step, instruction: Instruction, sizes: Mapping[int, Sizes]) -> Bounded:
        if self._sets_sizes:
            own = [sizes.get(operand, {}) for operand in step.operands]
            if step.proto.opcode in _INLINED:
                return self._called(step.proto.called_computation_ids[0], instruction.operands, own)
            if any(own) or step.proto.opcode == "set-dimension-size":
                return lower_bounded(instruction, own, step.rule.lower)
        return Bounded(step.rule.lower(instruction), {})

    def _lowered(self, step: Step, instruction: Instruction, sizes: Mapping[int, Sizes]) -> Bounded:
        try:
            result = self._applied(step, instruction, sizes)
            if has_type(result.value, step.type):
                return result
            problem = f"it is declared {describe(step.type)}, but gives {describe(result.value)}"
        except b.TypeMismatch as mismatch:
            problem = str(mismatch)
        except (LookupError, ValueError, ArithmeticError):
            # Rules index with the module's own numbers, which may name an axis, operand or option that is not there.
            problem = f"its attributes do not fit its operands {describe(instruction.operands)}"
        except Refusal as refused:
            code, what, advice = refused.args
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
