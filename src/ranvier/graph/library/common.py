"""Small pieces that several decompositions share."""

from collections.abc import Sequence

from ranvier.base.dtypes import DType
from ranvier.graph import build as b
from ranvier.graph import ops
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn


def with_extent(shape: Sequence[int], axis: int, *extents: int) -> list[int]:
    """`shape` with `extents`, which may be none or several, in place of one axis."""
    return [*shape[:axis], *extents, *shape[axis + 1 :]]


def other_axes(rank: int, axes: Sequence[int]) -> list[int]:
    b.require(len(set(axes)) == len(axes) and all(0 <= a < rank for a in axes), f"bad axes {list(axes)} of {rank}")
    return [axis for axis in range(rank) if axis not in axes]


def untranspose(x: Node, permutation: Sequence[int]) -> Node:
    """Axis `i` of `x` becomes axis `permutation[i]` of the result."""
    b.require(sorted(permutation) == list(range(x.rank)), f"{list(permutation)} does not permute the axes", x)
    return b.transpose(x, sorted(range(x.rank), key=permutation.__getitem__))


def ramp(rank: int, axis: int, extent: int, dtype: DType = DType.S32) -> Node:
    """0, 1, 2... along `axis`. The other extents are 1, so that arithmetic on it stays small."""
    return b.iota(with_extent([1] * rank, axis, extent), axis, dtype)


def scaled(x: Node, factor: float) -> Node:
    return x if factor == 1 else b.multiply(x, factor)


def total(terms: Sequence[Node]) -> Node:
    """The sum of s32 `terms`, which broadcast together."""
    result, *rest = sorted(terms, key=lambda term: term.size) or [b.scalar(0, DType.S32)]
    for term in rest:
        result = b.add(result, term)
    return result


def element(x: Node, axis: int, index: int) -> Node:
    """One position of `axis`, without that axis."""
    return b.reshape(b.slice_axis(x, axis, index, index + 1), with_extent(x.shape, axis))


def pad_axis(x: Node, axis: int, extent: int, fill: float) -> Node:
    """`x` lengthened at the end of `axis` to `extent`."""
    return b.pad(x, fill, [0] * x.rank, with_extent([0] * x.rank, axis, extent - x.shape[axis]))


def stack(parts: Sequence[Node], axis: int) -> Node:
    """A few parts of one shape, side by side along a new axis. Selecting fuses, where concatenating would not."""
    shape = parts[0].shape
    columns = [b.reshape(part, [*shape[:axis], 1, *shape[axis:]]) for part in parts]
    place = ramp(len(shape) + 1, axis, len(parts))
    result = columns[0]
    for index, column in enumerate(columns[1:], 1):
        result = b.select(b.equal(place, index), column, result)
    return result


def wide(dtype: DType) -> DType:
    """The type in which frameworks compute on `dtype`."""
    return DType.F32 if dtype.is_float and dtype.bits < 32 else dtype


def widened(x: Node) -> Node:
    """`x` as f32 if it is a narrower float, so that a chain of ops on it rounds once."""
    return b.convert(x, wide(x.dtype))


def not_(x: Node) -> Node:
    return b.apply(Fn.NOT, x)


def is_nan(x: Node) -> Node:
    return b.not_equal(x, x)


def unsigned(bits: int) -> DType:
    return DType(f"uint{bits}")


def broadcast_axes(x: Node) -> list[int]:
    """Axes along which `x` is known not to change."""
    if isinstance(x.op, ops.Broadcast):
        return other_axes(x.rank, x.op.axes)
    return []


def as_rows(x: Node, axis: int) -> Node:
    return b.reshape(b.move_axis(x, axis, x.rank - 1), [x.size // x.shape[axis], x.shape[axis]])


def from_rows(rows: Node, like: Node, axis: int) -> Node:
    """Undoes `as_rows`, though the rows may now have another length."""
    return b.move_axis(b.reshape(rows, [*with_extent(like.shape, axis), rows.shape[1]]), like.rank - 1, axis)
