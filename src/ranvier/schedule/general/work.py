"""Prices the arithmetic of a tiling."""

from typing import NamedTuple

from ranvier.base.dtypes import DType
from ranvier.schedule.builder.evaluate import LONG_ROW
from ranvier.schedule.cost import Cost, Streams, combining_ns
from ranvier.schedule.general import SUMMED_ALONE, Tiling, row_axes, shared_moments, sums_in_psum
from ranvier.schedule.general.late_steps import late_steps
from ranvier.schedule.general.moments import Share, moments_of
from ranvier.schedule.instructions import Shape, Sums, instructions_of, price, table_loads
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import by_stride, extents, tile_count, volume
from ranvier.target import Target, cycles


class Work(NamedTuple):
    """The arithmetic of a whole kernel."""

    streams: Streams
    instructions: int
    tiles: int
    """Of rows."""
    striding_ns: float = 0

    def cost(self, blocks: int = 1) -> Cost:
        """A block of several tiles is a pipeline of its own. Otherwise the blocks are one."""
        depth = self.tiles / blocks if blocks < self.tiles else self.tiles
        return Cost(vector_ns=self.streams.as_vector_ns(depth) + self.striding_ns, instructions=self.instructions)


def work_of(tiling: Tiling, budget: Budget) -> Work:
    kernel, share = tiling.kernel, shared_moments(tiling, budget)
    free = tuple(step for late in late_steps(kernel, budget.target).values() for step in late.steps)
    key = _arithmetic, kernel.geometry, tiling.form, share, moments_of(kernel) if share else (), free, budget.target
    work = kernel.skeleton.recall(key, lambda: _arithmetic(tiling, share, free, budget.target))
    return work._replace(striding_ns=_striding_ns(tiling, budget))


def _shape(tiling: Tiling, share: Share | None, free: tuple[int, ...]) -> Shape:
    kernel, length = tiling.kernel, volume(tiling.along)
    if tiling.along:
        sums = Sums.ALONE if not tiling.across or length >= SUMMED_ALONE else Sums.TOGETHER
    else:
        sums = Sums.BY_TERMS_IN_PSUM if any(sums_in_psum(tiling, each) for each in kernel.reductions) else Sums.BY_TERMS
    along = frozenset(tiling.along if length >= LONG_ROW else tiling.across | tiling.along)
    return Shape(along, sums, moments_of(kernel) if share else (), free, share is not None and share.length == length)


def _arithmetic(tiling: Tiling, share: Share | None, free: tuple[int, ...], target: Target) -> Work:
    """Where the operands lie has no bearing on this part, but for the steps that are `free`."""
    kernel, tile, rows = tiling.kernel, tiling.lanes | tiling.across | tiling.along, row_axes(tiling.kernel)[0]
    tiles, total = tile_count(extents(rows), tile), 0
    streams = Streams(scalar_ns=tiles * table_loads(kernel) * target.costs.table_load_ns)
    if share:
        count = len(moments_of(kernel)) * tile_count(extents(rows), tiling.lanes)
        streams.add(Streams(share.vector_ns, share.scalar_ns), count)
        total += 4 * count
    for instruction, times in instructions_of(kernel, _shape(tiling, share, free)).items():
        sizes = {axis: size for axis, size in tile.items() if axis in instruction.axes and axis not in tiling.lanes}
        by_row = tiling.across if instruction.reads_out else instruction.column_axes
        apart = volume({axis: size for axis, size in sizes.items() if axis in by_row})
        count = times * tile_count(extents((*rows, *instruction.axes)), tile)
        streams.add(price(instruction, volume(sizes) // apart, target), count * apart)
        total += count
    return Work(streams, total, tiles)


def _striding_ns(tiling: Tiling, budget: Budget) -> float:
    """An instruction takes twice as long if it walks across the order in which an operand's block lies."""
    kernel, free = tiling.kernel, tiling.across | tiling.along
    innermost, time = next(reversed(free), None), 0.0
    for operand, references in zip(kernel.operands, kernel.references, strict=True):
        for index in (each.index for each in references if innermost in each.index.terms and not operand.packable):
            assert innermost is not None
            nearest = by_stride(index.terms, index)[0]
            if (
                nearest != innermost
                and nearest not in tiling.lanes
                and nearest.extent * operand.dtype.bytes >= cycles.WIDE_STRIDE_BYTES
            ):
                tiles = tile_count(extents(index.terms), tiling.lanes | free)
                time += tiles * combining_ns(volume(free), DType.F32, budget.target)
    return time
