"""How a lowered value is laid out in legal nodes: in one, or in two if it is a wide integer."""

from collections.abc import Sequence
from functools import reduce

from ranvier.base.dtypes import DType
from ranvier.graph.ir import Node, Shape
from ranvier.graph.legalize import floats, integers
from ranvier.graph.legalize.integers import STORAGE, Lowered, Wide
from ranvier.graph.legalize.pairs import Pair
from ranvier.graph.legalize.values import S32, U32, Value, cast
from ranvier.graph.ranges import LIMITS, Range


def part_types(dtype: DType, known: Range) -> list[DType]:
    return [U32, U32] if integers.is_wide(dtype, known) else [STORAGE[dtype]]


def parts(x: Lowered, dtype: DType, known: Range, shape: Shape) -> list[Node]:
    """The nodes that hold `x` in the layout for `known`, which contains its range."""
    if integers.is_wide(dtype, known):
        return [word.at(shape) for word in integers.as_pair(x)]
    narrow = integers.within(x, dtype, known) if isinstance(x, Wide) else x
    assert isinstance(narrow, Value)
    return [cast(narrow, STORAGE[dtype]).at(shape)]


def assembled(nodes: Sequence[Node], dtype: DType, known: Range) -> Lowered:
    if len(nodes) == 1:
        return Value(nodes[0], known).within(known)
    return integers.from_pair(Pair(*(Value(node, LIMITS[U32]) for node in nodes)), dtype, known)


def moved(node: Node, args: Sequence[Lowered], index_position: int | None = None) -> Lowered:
    """Lowers an op that only moves elements. One operand may say where to, and is left as it is."""
    data = [x for position, x in enumerate(args) if position != index_position]
    known, dtype = reduce(Range.join, [x.range for x in data]), node.dtype
    if dtype.is_float:
        dtype = floats.common_type([x for x in data if isinstance(x, Value)], dtype)
    types = part_types(dtype, known)
    operands = [
        parts(x, S32, x.range, old.shape) * len(types)
        if position == index_position
        else parts(x, dtype, known, old.shape)
        for position, (old, x) in enumerate(zip(node.args, args, strict=True))
    ]
    results = [Node(node.op, words, node.shape, types[0]) for words in zip(*operands, strict=True)]
    return assembled(results, dtype, known)
