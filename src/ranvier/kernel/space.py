"""The iteration space of a kernel in the making. Its axes split on demand, so that no index needs div or mod."""

from collections.abc import Sequence
from functools import lru_cache

from ranvier.base.affine import ZERO, Affine, Dim, Var, coalesce, row_major
from ranvier.graph import ops
from ranvier.graph.ir import Node
from ranvier.kernel.ir import Axes, Axis


class Space:
    def __init__(self, count: int = 0) -> None:
        self._count = count
        self.splits: dict[Axis, Affine] = {}
        self.rigid: set[Axis] = set()
        """Axes that may no longer split."""

    def axis(self, extent: int) -> Axis:
        self._count += 1
        return Var(f"a{self._count}", extent)

    def fresh(self, extent: int) -> Affine:
        return Affine.of(self.axis(extent))

    def resolve(self, index: Affine) -> Affine:
        """`index` in terms of the axes as they are now split."""
        return index.substitute(self.splits) if self.splits else index

    def axes(self, index: Affine) -> Axes:
        """The axes of `index`, outermost first."""
        terms = self.resolve(index).terms
        return tuple(sorted(terms, key=lambda axis: -abs(terms[axis])))

    def _split(self, axis: Axis, inner: int) -> None:
        self._adopt({axis: self.fresh(axis.extent // inner) * inner + self.fresh(inner)})

    def _adopt(self, splits: dict[Axis, Affine]) -> None:
        self.splits = {old: new.substitute(splits) for old, new in self.splits.items()} | splits

    def divmod(self, index: Affine, size: int) -> tuple[Affine, Affine] | None:
        """`divmod(index, size)`, if splitting axes can make both parts affine."""
        index = self.resolve(index)
        if size == 1:
            return index, ZERO
        for axis, stride in index.terms.items():
            inner, uneven = divmod(size, abs(stride))
            if not uneven and 1 < inner < axis.extent and axis.extent % inner == 0 and axis not in self.rigid:
                self._split(axis, inner)
        index = self.resolve(index)
        high, low = {}, {}
        for axis, stride in index.terms.items():
            quotient = stride // size if stride > 0 else -(-stride // size)
            if quotient:
                high[axis] = quotient
            if stride != quotient * size:
                low[axis] = stride - quotient * size
        least, greatest = Affine(index.constant, low).bounds()
        carry = least // size
        if greatest // size != carry:
            return None
        return Affine(carry, high), Affine(index.constant - carry * size, low)

    def digits(self, index: Affine, shape: Sequence[int]) -> list[Affine] | None:
        """The coordinates of the row-major `index` in `shape`."""
        digits = []
        for extent in shape[:0:-1]:
            parts = self.divmod(index, extent)
            if parts is None:
                return None
            index, digit = parts
            digits.append(digit)
        return [self.resolve(digit) for digit in (index, *reversed(digits))][: len(shape)]

    def walk(self, index: Affine, dims: Sequence[Dim], offset: int = 0) -> Affine | None:
        """Where step `index` of a strided walk lands."""
        dims = coalesce(dims)
        if len(dims) == 1:
            index, stride = self.resolve(index), dims[0][0]
            return index if stride == 1 and not offset else Affine.combine([(index, stride)], offset)
        index = self.resolve(index)
        landing, splits, self._count = _walked(
            index.constant, tuple(index.terms.items()), tuple(dims), offset, self._count, frozenset(self.rigid)
        )
        if splits:
            self._adopt(splits)
        return landing


@lru_cache(maxsize=4096)
def _walked(
    constant: int,
    terms: tuple[tuple[Axis, int], ...],
    dims: tuple[Dim, ...],
    offset: int,
    count: int,
    rigid: frozenset[Axis],
) -> tuple[Affine | None, dict[Axis, Affine], int]:
    """Where an index lands, the splits that this takes, and the count of axes then. Equal layers walk alike."""
    space = Space(count)
    space.rigid.update(rigid)
    digits = space.digits(Affine(constant, dict(terms)), [extent for _, extent in dims])
    strides = [stride for stride, _ in dims]
    landing = None if digits is None else Affine.combine(zip(digits, strides, strict=True), offset)
    return landing, space.splits, space._count


def flatten(digits: Sequence[Affine], shape: Sequence[int]) -> Affine:
    return Affine.combine(zip(digits, row_major(shape), strict=True))


def enumerate_axes(axes: Axes) -> Affine:
    return flatten([Affine.of(axis) for axis in axes], [axis.extent for axis in axes])


def covers(index: Affine, size: int) -> bool:
    """Whether `index` visits each of `size` elements exactly once, walking forwards."""
    expected = 1
    for axis, stride in sorted(index.terms.items(), key=lambda term: term[1]):
        if stride != expected:
            return False
        expected *= axis.extent
    return expected == size and index.constant == 0


def view_walk(node: Node) -> tuple[list[Dim], int]:
    """A view as a strided walk through its flattened operand, and that walk's first element."""
    op, source = node.op, node.args[0]
    if isinstance(op, ops.Reshape):
        return [(1, node.size)], 0
    strides, offset = row_major(source.shape), 0
    if isinstance(op, ops.Transpose):
        strides = [strides[axis] for axis in op.permutation]
    elif isinstance(op, ops.Broadcast):
        strides = [strides[op.axes.index(axis)] if axis in op.axes else 0 for axis in range(node.rank)]
    elif isinstance(op, ops.Slice):
        offset = sum(start * stride for start, stride in zip(op.starts, strides, strict=True))
        strides = [step * stride for step, stride in zip(op.steps, strides, strict=True)]
    elif isinstance(op, ops.Reverse):
        offset = sum((node.shape[axis] - 1) * strides[axis] for axis in op.axes)
        strides = [-stride if axis in op.axes else stride for axis, stride in enumerate(strides)]
    else:
        assert isinstance(op, ops.Strided)
        strides, offset = list(op.strides), op.offset
    return list(zip(strides, node.shape, strict=True)), offset
