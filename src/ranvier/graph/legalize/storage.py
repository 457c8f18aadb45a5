"""How a lowered value is laid out in legal nodes: in one, or in two if it is a wide integer."""

from collections.abc import Callable, Sequence

from ranvier.dtypes import DType
from ranvier.graph.ir import Node, Shape
from ranvier.graph.legalize import integers
from ranvier.graph.legalize.integers import STORAGE, Lowered, Wide
from ranvier.graph.legalize.pairs import Pair
from ranvier.graph.legalize.ranges import LIMITS, Range
from ranvier.graph.legalize.values import U32, Value, cast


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


def moved(node: Node, args: Sequence[Lowered], data: Callable[[int], bool] = lambda _: True) -> Lowered:
    """Lowers an op that only moves the elements of those operands for whose position `data` holds."""
    known = args[0].range
    for position, arg in enumerate(args):
        known = known.join(arg.range) if data(position) else known
    types = part_types(node.dtype, known)
    operands = [
        parts(x, old.dtype, known, old.shape) if data(i) else parts(x, old.dtype, x.range, old.shape) * len(types)
        for i, (old, x) in enumerate(zip(node.args, args, strict=True))
    ]
    results = [Node(node.op, words, node.shape, types[0]) for words in zip(*operands, strict=True)]
    return assembled(results, node.dtype, known)
