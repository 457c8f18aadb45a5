"""Constructors for nodes. Each infers the result's type, rejects ill-typed operands and skips what does nothing."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ranvier.base.dtypes import Array, DType
from ranvier.graph import ops
from ranvier.graph.handwritten import Handwritten
from ranvier.graph.ir import Graph, Node
from ranvier.graph.ops import Chip, Fn, Window

Operand = Node | float
"""A Python number takes the type of the nodes beside it."""


_ELEMENTWISE = {fn: ops.Elementwise(fn) for fn in Fn}
_RESHAPE, _SPLAT = ops.Reshape(), ops.Broadcast(())


class TypeMismatch(Exception):
    """Operands do not fit an op. A front end reports this as bad input; from a pass it is our bug."""


def require(holds: bool, problem: str, *nodes: Node) -> None:
    if not holds:
        raise _mismatch(problem, *nodes)


def _mismatch(problem: str, *nodes: Node) -> TypeMismatch:
    """The commonest ops raise this themselves, since wording a problem that is not there shows in compile time."""
    return TypeMismatch(f"{problem}: {', '.join(node.type for node in nodes)}")


def parameter(index: int, shape: Sequence[int], dtype: DType, name: str = "") -> Node:
    return Node(ops.Parameter(index, name), (), shape, dtype)


def weight(name: str, shape: Sequence[int], dtype: DType) -> Node:
    return Node(ops.Weight(name), (), shape, dtype)


def constant(value: Array) -> Node:
    return Node(ops.Constant(value.tobytes()), (), value.shape, DType(value.dtype.name))


def scalar(value: float, dtype: DType) -> Node:
    """Integers wrap to the type's width."""
    if dtype.is_integer:
        return Node(ops.Constant((int(value) % (1 << dtype.bits)).to_bytes(dtype.bytes, "little")), (), (), dtype)
    return Node(_rounded(struct.pack("d", float(value)), dtype), (), (), dtype)


@lru_cache(maxsize=1024)
def _rounded(double: bytes, dtype: DType) -> ops.Constant:
    """Keyed by bits, which tell the zeros and the NaNs apart."""
    with np.errstate(over="ignore"):
        return ops.Constant(np.frombuffer(double, np.float64).astype(dtype.numpy).tobytes())


def full(shape: Sequence[int], value: float, dtype: DType) -> Node:
    return broadcast(scalar(value, dtype), shape, ())


def constant_value(node: Node) -> Array:
    assert isinstance(node.op, ops.Constant)
    return np.frombuffer(node.op.data, node.dtype.numpy).reshape(node.shape)


def splat_value(node: Node) -> float | None:
    """The number that fills `node`, if it is a view of a one-element constant."""
    while isinstance(node.op, ops.View):
        node = node.args[0]
    if isinstance(node.op, ops.Constant) and node.size == 1:
        return _number(node.op.data, node.dtype)
    return None


@lru_cache(maxsize=1024)
def _number(data: bytes, dtype: DType) -> float:
    value = np.frombuffer(data, dtype.numpy).item()
    return float(value) if dtype.is_float else int(value)


def is_positive_zero(node: Node) -> bool:
    value = splat_value(node)
    return value == 0 and math.copysign(1, value) > 0


def identity(fn: Fn, dtype: DType) -> float:
    """The value that the reducer `fn` ignores."""
    if dtype.is_float:
        lowest, highest = -math.inf, math.inf
    elif dtype.is_signed:
        lowest, highest = -(1 << dtype.bits - 1), (1 << dtype.bits - 1) - 1
    else:
        lowest, highest = 0, 1 if dtype is DType.PRED else (1 << dtype.bits) - 1
    all_ones = -1 if dtype.is_signed else highest
    return {Fn.MULTIPLY: 1, Fn.MAXIMUM: lowest, Fn.MINIMUM: highest, Fn.AND: all_ones}.get(fn, 0)


def iota(shape: Sequence[int], axis: int, dtype: DType = DType.S32) -> Node:
    return broadcast(Node(ops.Iota(0), (), (shape[axis],), dtype), shape, (axis,))


def _aligned(operands: Sequence[Operand], number_type: DType) -> list[Node]:
    nodes = [operand for operand in operands if isinstance(operand, Node)]
    shapes = {node.shape for node in nodes}
    if len(shapes) == 1 and len(nodes) == len(operands):
        return nodes
    try:
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        raise TypeMismatch(f"shapes do not broadcast: {sorted(shapes)}") from None
    return [broadcast_to(x if isinstance(x, Node) else scalar(x, number_type), shape) for x in operands]


def apply(fn: Fn, *operands: Operand) -> Node:
    """An element-wise function. Shapes broadcast as in NumPy; types are never promoted."""
    first_value = 1 if fn is Fn.SELECT else 0
    dtype = next(operand.dtype for operand in operands[first_value:] if isinstance(operand, Node))
    args = _aligned(operands, dtype)
    if any(arg.dtype is not dtype for arg in args[first_value:]):
        raise _mismatch(f"{fn} needs operands of one type", *args)
    if first_value and args[0].dtype is not DType.PRED:
        raise _mismatch("select needs a predicate", *args)
    return Node(_ELEMENTWISE[fn], args, args[0].shape, DType.PRED if fn in ops.COMPARISONS else dtype)


_TYPED_CHIP = frozenset(fn for fn in Chip if fn.startswith(("select", "exact", "bitwise")) or fn.endswith("shift"))


def native(fn: Chip, dtype: DType, *operands: Operand) -> Node:
    """A function of the chip with a result of type `dtype`. Shapes broadcast as in NumPy."""
    typed = fn in _TYPED_CHIP
    args = _aligned(operands, dtype if typed else DType.F32)
    values = args[1:] if fn is Chip.SELECT else args
    require(not typed or all(arg.dtype is dtype for arg in values), f"{fn} needs {dtype} operands", *args)
    return Node(ops.Native(fn), args, args[0].shape, dtype)


def _binary(fn: Fn) -> Callable[[Operand, Operand], Node]:
    return lambda left, right: apply(fn, left, right)


add, subtract, multiply, divide = map(_binary, (Fn.ADD, Fn.SUBTRACT, Fn.MULTIPLY, Fn.DIVIDE))
maximum, minimum, and_, or_, xor = map(_binary, (Fn.MAXIMUM, Fn.MINIMUM, Fn.AND, Fn.OR, Fn.XOR))
equal, not_equal, less, less_equal = map(_binary, (Fn.EQUAL, Fn.NOT_EQUAL, Fn.LESS, Fn.LESS_EQUAL))
greater, greater_equal = map(_binary, (Fn.GREATER, Fn.GREATER_EQUAL))


def select(predicate: Node, on_true: Operand, on_false: Operand) -> Node:
    return apply(Fn.SELECT, predicate, on_true, on_false)


def clamp(x: Node, low: Operand, high: Operand) -> Node:
    return minimum(maximum(x, low), high)


def convert(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else Node(ops.Convert(), (x,), x.shape, dtype)


def bitcast(x: Node, dtype: DType) -> Node:
    require(x.dtype.bytes == dtype.bytes, f"a bitcast to {dtype} needs an operand of its width", x)
    return x if x.dtype is dtype else Node(ops.Bitcast(), (x,), x.shape, dtype)


def afresh(x: Node) -> Node:
    return Node(ops.Afresh(), (x,), x.shape, x.dtype)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    if math.prod(shape) != x.size or (len(shape) > 1 and min(shape) < 0):
        raise _mismatch(f"cannot reshape to {list(shape)}", x)
    if isinstance(x.op, ops.Reshape):
        x = x.args[0]
    return x if x.shape == tuple(shape) else Node(_RESHAPE, (x,), shape, x.dtype)


def transpose(x: Node, permutation: Sequence[int]) -> Node:
    """Axis `i` of the result is axis `permutation[i]` of `x`."""
    if sorted(permutation) != list(range(x.rank)):
        raise _mismatch(f"{list(permutation)} does not permute the axes", x)
    if isinstance(x.op, ops.Transpose):
        permutation, x = [x.op.permutation[axis] for axis in permutation], x.args[0]
    shape = [x.shape[axis] for axis in permutation]
    moved = [axis for axis in permutation if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return Node(ops.Transpose(tuple(permutation)), (x,), shape, x.dtype)


def move_axis(x: Node, source: int, destination: int) -> Node:
    others = [axis for axis in range(x.rank) if axis != source]
    return transpose(x, [*others[:destination], source, *others[destination:]])


def broadcast(x: Node, shape: Sequence[int], axes: Sequence[int]) -> Node:
    """Axis `i` of `x` becomes axis `axes[i]` of the result, and is stretched if its extent is 1."""
    if not (x.shape or axes or isinstance(x.op, ops.View)) and math.prod(shape) != 1:
        return Node(_SPLAT, (x,), shape, x.dtype)
    fits = len(set(axes)) == len(axes) == x.rank and all(
        0 <= axis < len(shape) and extent in (1, shape[axis]) for extent, axis in zip(x.shape, axes, strict=True)
    )
    if not fits:
        raise _mismatch(f"cannot broadcast to {list(shape)} along {list(axes)}", x)
    if list(axes) != sorted(axes):
        x, axes = transpose(x, sorted(range(x.rank), key=axes.__getitem__)), sorted(axes)
    if x.size == math.prod(shape) != 0:
        return reshape(x, shape)
    if isinstance(x.op, ops.Broadcast):
        axes, x = [axes[axis] for axis in x.op.axes], x.args[0]
    kept = tuple(axis for extent, axis in zip(x.shape, axes, strict=True) if extent != 1)
    return Node(ops.Broadcast(kept), (reshape(x, [shape[axis] for axis in kept]),), shape, x.dtype)


def broadcast_to(x: Node, shape: Sequence[int]) -> Node:
    return x if x.shape == tuple(shape) else broadcast(x, shape, range(len(shape) - x.rank, len(shape)))


def slice_(x: Node, starts: Sequence[int], stops: Sequence[int], steps: Sequence[int] | None = None) -> Node:
    steps = steps or [1] * x.rank
    require(len(starts) == len(stops) == len(steps) == x.rank, "a slice needs one range for each axis", x)
    ranges = list(zip(starts, stops, steps, strict=True))
    fits = all(0 <= a <= b <= extent and step > 0 for (a, b, step), extent in zip(ranges, x.shape, strict=True))
    require(fits, f"the slice {ranges} is out of range", x)
    shape = tuple(len(range(*bounds)) for bounds in ranges)
    return x if shape == x.shape else Node(ops.Slice(tuple(starts), tuple(steps)), (x,), shape, x.dtype)


def slice_axis(x: Node, axis: int, start: int, stop: int, step: int = 1) -> Node:
    starts, stops, steps = [0] * x.rank, list(x.shape), [1] * x.rank
    starts[axis], stops[axis], steps[axis] = start, stop, step
    return slice_(x, starts, stops, steps)


def reverse(x: Node, axes: Sequence[int]) -> Node:
    require(all(0 <= axis < x.rank for axis in axes), f"cannot reverse axes {list(axes)}", x)
    long = tuple(sorted({axis for axis in axes if x.shape[axis] > 1}))
    return Node(ops.Reverse(long), (x,), x.shape, x.dtype) if long else x


def strided(x: Node, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Node:
    reach = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    first, last = offset + sum(min(r, 0) for r in reach), offset + sum(max(r, 0) for r in reach)
    require(0 in shape or 0 <= first <= last < x.size, f"strides {list(strides)} leave the operand", x)
    return Node(ops.Strided(offset, tuple(strides)), (x,), shape, x.dtype)


def pad(x: Node, fill: Operand, low: Sequence[int], high: Sequence[int], interior: Sequence[int] | None = None) -> Node:
    """As HLO's `pad`: negative edge amounts cut."""
    interior = interior or [0] * x.rank
    fill = fill if isinstance(fill, Node) else scalar(fill, x.dtype)
    require(len(low) == len(high) == len(interior) == x.rank, "padding needs amounts for each axis", x)
    shape = [a + n + max(n - 1, 0) * gap + b for a, n, gap, b in zip(low, x.shape, interior, high, strict=True)]
    require(fill.shape == () and fill.dtype is x.dtype, "the fill must be a scalar of the operand's type", x, fill)
    require(min([0, *shape, *interior]) >= 0, "padding leaves a negative extent", x)
    starts = [max(0, -(a // (gap + 1))) for a, gap in zip(low, interior, strict=True)]
    stops = [min(n, (m - 1 - a) // (gap + 1) + 1) for a, n, gap, m in zip(low, x.shape, interior, shape, strict=True)]
    if any(start >= stop for start, stop in zip(starts, stops, strict=True)):
        return broadcast(fill, shape, ())
    x = slice_(x, starts, stops)
    low = [a + start * (gap + 1) for a, start, gap in zip(low, starts, interior, strict=True)]
    return x if x.shape == tuple(shape) else Node(ops.Pad(tuple(low), tuple(interior)), (x, fill), shape, x.dtype)


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    others = {(part.dtype, part.rank, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    require(len(others) == 1 and 0 <= axis < parts[0].rank, f"cannot concatenate along axis {axis}", *parts)
    filled = [part for part in parts if part.shape[axis]] or parts[:1]
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return filled[0] if len(filled) == 1 else Node(ops.Concatenate(axis), filled, shape, parts[0].dtype)


def reduce(fn: Fn, x: Node, axes: Sequence[int], *, keep_axes: bool = False) -> Node:
    fits = fn in ops.REDUCERS and len(set(axes)) == len(axes) and all(0 <= axis < x.rank for axis in axes)
    require(fits, f"cannot reduce axes {list(axes)} by {fn}", x)
    shape = [extent for axis, extent in enumerate(x.shape) if axis not in axes]
    if x.size == 0:
        result = full(shape, identity(fn, x.dtype), x.dtype)
    elif x.size == math.prod(shape):
        result = reshape(x, shape)
    else:
        result = Node(ops.Reduce(fn, tuple(sorted(axes))), (x,), shape, x.dtype)
    return reshape(result, [1 if axis in axes else n for axis, n in enumerate(x.shape)]) if keep_axes else result


def _without_negative_padding(x: Node, windows: Sequence[Window], fill: float) -> tuple[Node, tuple[Window, ...]]:
    """`windows` cover the trailing axes of `x`."""
    require(all(min(w.size, w.stride, w.dilation) > 0 for w in windows), "a window must be positive", x)
    if all(w.low >= 0 and w.high >= 0 for w in windows):
        return x, tuple(windows)
    lead = [0] * (x.rank - len(windows))
    x = pad(x, fill, lead + [w.low for w in windows], lead + [w.high for w in windows])
    return x, tuple(replace(w, low=0, high=0) for w in windows)


def reduce_window(fn: Fn, x: Node, windows: Sequence[Window]) -> Node:
    require(fn in ops.REDUCERS and len(windows) == x.rank, f"cannot pool by {fn} with {len(windows)} windows", x)
    shape = [window.positions(extent) for window, extent in zip(windows, x.shape, strict=True)]
    if x.size == 0 or 0 in shape:
        return full(shape, identity(fn, x.dtype), x.dtype)
    x, windows = _without_negative_padding(x, windows, identity(fn, x.dtype))
    if all(window.size == 1 for window in windows):
        x = pad(x, identity(fn, x.dtype), [w.low for w in windows], [w.high for w in windows])
        return slice_(x, [0] * x.rank, x.shape, [w.stride for w in windows])
    return Node(ops.ReduceWindow(fn, windows), (x,), shape, x.dtype)


def dot(left: Node, right: Node, dtype: DType | None = None) -> Node:
    fits = left.rank == right.rank == 3 and (left.shape[0], left.shape[2]) == right.shape[:2]
    require(fits and left.dtype is right.dtype, "a dot needs [batch, m, k] and [batch, k, n] of one type", left, right)
    shape = (*left.shape[:2], right.shape[2])
    if left.size == 0 or right.size == 0:
        return full(shape, 0, dtype or left.dtype)
    return Node(ops.Dot(), (left, right), shape, dtype or left.dtype)


def dot_general(
    left: Node,
    right: Node,
    contracting: tuple[Sequence[int], Sequence[int]],
    batch: tuple[Sequence[int], Sequence[int]] = ((), ()),
    dtype: DType | None = None,
) -> Node:
    """As HLO's `dot`: the result has the batch axes, then the other axes of `left`, then those of `right`."""
    sides: list[tuple[Node, list[list[int]]]] = []
    for x, batched, summed in zip((left, right), batch, contracting, strict=True):
        require(all(0 <= axis < x.rank for axis in (*batched, *summed)), "a dot names an axis that is not there", x)
        free = [axis for axis in range(x.rank) if axis not in batched and axis not in summed]
        groups = [list(batched), free, list(summed)] if not sides else [list(batched), list(summed), free]
        extents = [[x.shape[axis] for axis in group] for group in groups]
        x = transpose(x, [axis for group in groups for axis in group])
        sides.append((reshape(x, [math.prod(group) for group in extents]), extents))
    (a, (a_batch, m, a_summed)), (b, (b_batch, b_summed, n)) = sides
    require((a_batch, a_summed) == (b_batch, b_summed), "a dot's batch and summed axes must agree", left, right)
    return reshape(dot(a, b, dtype), [*a_batch, *m, *n])


def conv(image: Node, filters: Node, windows: Sequence[Window], groups: int = 1, dtype: DType | None = None) -> Node:
    fits = image.rank == filters.rank == len(windows) + 2 and image.dtype is filters.dtype and groups > 0
    fits = fits and filters.shape[2:] == tuple(w.size for w in windows)
    fits = fits and image.shape[1] == filters.shape[1] * groups and filters.shape[0] % groups == 0
    require(fits, f"the operands do not fit a convolution with {groups} groups", image, filters)
    shape = [image.shape[0], filters.shape[0], *(w.positions(n) for w, n in zip(windows, image.shape[2:], strict=True))]
    if image.size == 0 or filters.size == 0 or 0 in shape:
        return full(shape, 0, dtype or image.dtype)
    image, windows = _without_negative_padding(image, windows, 0)
    return Node(ops.Conv(windows, groups), (image, filters), shape, dtype or image.dtype)


def softmax(x: Node, axis: int, *, zero_masked_rows: bool = False) -> Node:
    last = move_axis(x, axis, x.rank - 1)
    return move_axis(Node(ops.Softmax(zero_masked_rows), (last,), last.shape, x.dtype), x.rank - 1, axis)


def log_sums(scores: Node) -> Node:
    """Of the exponentials along the last axis, which stays with an extent of 1."""
    *_, queries, keys = scores.shape
    rows = reshape(scores, (scores.size // (queries * keys), queries, keys))
    unread = full((rows.shape[0], keys, 1), 1, DType.BF16)
    return reshape(
        Node(ops.Attend(log_sums=True), (rows, unread), (*rows.shape[:2], 1), scores.dtype), (*scores.shape[:-1], 1)
    )


def gather(table: Node, index: Node, pitch: int, length: int) -> Node:
    require(index.rank == 1 and index.dtype is DType.S32 and table.size % pitch == 0, "cannot gather", table, index)
    return Node(ops.Gather(pitch), (table, index), (index.size, length), table.dtype)


def scatter(table: Node, index: Node, rows: Node, pitch: int) -> Node:
    fits = rows.rank == 2 and index.shape == rows.shape[:1] and index.dtype is DType.S32
    require(fits and rows.dtype is table.dtype and table.size % pitch == 0, "cannot scatter", table, index, rows)
    return Node(ops.Scatter(pitch), (table, index, rows), table.shape, table.dtype) if rows.size else table


def pick(table: Node, index: Node) -> Node:
    fits = table.rank == index.rank == 2 and table.shape[0] == index.shape[0] and index.dtype is DType.S32
    require(fits, "cannot pick", table, index)
    return Node(ops.Pick(), (table, index), index.shape, table.dtype)


def largest(keys: Node, k: int) -> Node:
    require(keys.rank == 2 and keys.dtype is DType.S32 and k % 8 == 0 and k <= keys.shape[1], "cannot rank", keys)
    return Node(ops.Largest(), (keys,), (keys.shape[0], k), DType.S32)


def scan_rows(fn: Fn, x: Node) -> Node:
    require(x.rank == 2 and x.dtype is DType.F32 and fn in ops.REDUCERS, f"cannot scan by {fn}", x)
    return Node(ops.Scan(fn), (x,), x.shape, x.dtype)


def collective(exchange: ops.Exchange, x: Node, groups: Sequence[Sequence[int]], fn: Fn = Fn.ADD) -> Node:
    ranks, shape = len(groups[0]), list(x.shape)
    require(fn in (Fn.ADD, Fn.MAXIMUM, Fn.MINIMUM), f"ranks cannot be reduced by {fn}", x)
    if exchange not in (ops.Exchange.ALL_REDUCE, ops.Exchange.COLLECTIVE_PERMUTE):
        gathers = exchange is ops.Exchange.ALL_GATHER
        require(x.rank > 0 and (gathers or shape[0] % ranks == 0), f"{exchange} cannot make {ranks} parts", x)
        if exchange is not ops.Exchange.ALL_TO_ALL:
            shape[0] = shape[0] * ranks if gathers else shape[0] // ranks
    if x.size == 0:
        return full(shape, 0, x.dtype)
    return Node(ops.Collective(exchange, tuple(map(tuple, groups)), fn), (x,), shape, x.dtype)


def rank(ranks: int) -> Node:
    """This rank's number, as an int32 scalar."""
    return clamp(reshape(collective(ops.Exchange.OWN_PART, iota([ranks], 0), [range(ranks)]), ()), 0, ranks - 1)


def function(like: Sequence[Node], body: Callable[..., Sequence[Node]]) -> Graph:
    """The graph of `body`, called with fresh parameters that have the types of `like`."""
    parameters = tuple(parameter(index, x.shape, x.dtype) for index, x in enumerate(like))
    return Graph(parameters, tuple(body(*parameters)))


def _control(op: ops.Op, args: Sequence[Node], like: Sequence[Node]) -> list[Node]:
    node = Node(op, args, (), DType.PRED)
    return [Node(ops.Result(index), (node,), x.shape, x.dtype) for index, x in enumerate(like)]


def _require_same_types(problem: str, first: Sequence[Node], *others: Sequence[Node]) -> None:
    for other in others:
        require([x.type for x in first] == [x.type for x in other], problem, *first, *other)


def repeat(count: int, body: Graph, initial: Sequence[Node]) -> list[Node]:
    _require_same_types("a loop must keep its types", initial, body.parameters, body.outputs)
    return _control(ops.Repeat(count, body), initial, initial) if count > 0 else list(initial)


def while_(condition: Graph, body: Graph, initial: Sequence[Node]) -> list[Node]:
    _require_same_types("a loop must keep its types", initial, condition.parameters, body.parameters, body.outputs)
    require([x.type for x in condition.outputs] == ["pred[]"], "a loop needs a scalar predicate", *condition.outputs)
    return _control(ops.While(condition, body), initial, initial)


def if_(predicate: Node, then: Graph, otherwise: Graph, operands: Sequence[Node]) -> list[Node]:
    require(predicate.type == "pred[]", "a branch needs a scalar predicate", predicate)
    _require_same_types("both branches must take the operands", operands, then.parameters, otherwise.parameters)
    _require_same_types("both branches must give the same types", then.outputs, otherwise.outputs)
    return _control(ops.If(then, otherwise), (predicate, *operands), then.outputs)


def custom(kernel: Handwritten, operands: Sequence[Node]) -> list[Node]:
    fits = tuple((x.shape, x.dtype) for x in operands) == kernel.operands
    require(fits, f"the kernel {kernel.name} was traced for other operands", *operands)
    node = Node(ops.Custom(kernel), operands, (), DType.PRED)
    return [Node(ops.Result(index), (node,), x.shape, x.dtype) for index, x in enumerate(kernel.outputs)]
