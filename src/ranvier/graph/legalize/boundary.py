"""Chooses how each input and output travels between the host and the chip, and legalises the graph in between."""

from collections.abc import Mapping
from types import MappingProxyType

from ranvier.base.dtypes import DType
from ranvier.base.ports import Encoding, Port
from ranvier.graph import build, demands, ops
from ranvier.graph.ir import Graph, Node, located
from ranvier.graph.legalize import float8, float64, storage
from ranvier.graph.legalize.integers import STORAGE, Lowered, Wide
from ranvier.graph.legalize.lowering import lower
from ranvier.graph.legalize.values import U32, Value, forget
from ranvier.graph.ranges import LIMITS
from ranvier.options import Options


def legalize(
    graph: Graph, options: Options, aliases: Mapping[int, int] = MappingProxyType({})
) -> tuple[Graph, tuple[Port, ...], tuple[Port, ...]]:
    """Rewrites `graph` into the chip's types and functions. Also returns the ports of its inputs and outputs.

    `aliases` maps an output's index to that of a parameter which must have the same encoding.
    """
    paired, given, declared = _paired_inputs(graph, options), graph.parameters, graph.outputs
    graph = float8.as_bits(graph)
    as_bits = {
        index: bits for index, x in enumerate(graph.outputs) if index not in aliases and (bits := float64.known_bits(x))
    }
    graph = graph.with_outputs([as_bits.get(index, x) for index, x in enumerate(graph.outputs)])
    if not options.narrow_float64 and float64.has_float64(graph):
        known = lower(graph, [_input(x, index in paired)[1] for index, x in enumerate(graph.parameters)])
        graph = float64.narrowed_safely(graph, known)
    aliases = {out: i for out, i in aliases.items() if graph.outputs[out].dtype is graph.parameters[i].dtype}
    while True:
        inputs = [_input(x, index in paired) for index, x in enumerate(graph.parameters)]
        values = lower(graph, [value for _, value in inputs])
        overflowing = {index for output, index in aliases.items() if isinstance(values[graph.outputs[output]], Wide)}
        if overflowing <= paired:
            break
        paired |= overflowing
    outputs, output_ports = [], []
    unchanged = {(x, index in paired): inputs[index][0] for index, x in enumerate(graph.parameters)}
    for index, old in enumerate(graph.outputs):
        pair = isinstance(values[old], Wide) or aliases.get(index) in paired or index in as_bits
        with located(old.source):
            outputs.append(unchanged.get((old, pair)) or _output(old, values[old], pair))
        output_ports.append(_port(f"output{index}", declared[index], pair))
    forget(value for value in values.values() if isinstance(value, Value))
    input_ports = [_port(_name(index, x), x, index in paired) for index, x in enumerate(given)]
    return Graph(tuple(node for node, _ in inputs), tuple(outputs)), tuple(input_ports), tuple(output_ports)


def _paired_inputs(graph: Graph, options: Options) -> set[int]:
    """The 64-bit inputs that keep all their bits: scalars, where it costs nothing, and seeds."""
    long = {index: x for index, x in enumerate(graph.parameters) if x.dtype in (DType.S64, DType.U64)}
    if options.native_int64 or not long:
        return set(long)
    seeds = demands.high_word_matters(graph)
    return {index for index, x in long.items() if x.rank == 0 or x in seeds}


def _name(index: int, parameter: Node) -> str:
    assert isinstance(parameter.op, ops.Parameter)
    return parameter.op.name or f"input{index}"


def _port(name: str, node: Node, pair: bool) -> Port:
    encoding = Encoding.PAIR if pair else Encoding.NARROWED if node.dtype.bits == 64 else Encoding.PLAIN
    return Port(name, node.shape, node.dtype, encoding)


def _input(old: Node, pair: bool) -> tuple[Node, Lowered]:
    with located(old.source):
        if not pair:
            dtype = STORAGE[old.dtype]
            parameter = Node(old.op, (), old.shape, dtype)
            return parameter, storage.assembled([parameter], old.dtype, LIMITS[old.dtype].meet(LIMITS[dtype]))
        parameter = Node(old.op, (), (*old.shape, 2), U32)
        words = [build.reshape(build.slice_axis(parameter, old.rank, i, i + 1), old.shape) for i in range(2)]
        return parameter, storage.assembled(words, old.dtype, LIMITS[old.dtype])


def _output(old: Node, value: Lowered, pair: bool) -> Node:
    if not pair:
        return storage.parts(value, old.dtype, value.range, old.shape)[0]
    words = storage.parts(value, old.dtype, LIMITS[old.dtype], old.shape)
    return build.concatenate([build.reshape(word, (*old.shape, 1)) for word in words], old.rank)
