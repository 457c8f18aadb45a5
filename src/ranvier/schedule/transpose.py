"""Moves a panel's values from one set of lanes to another."""

from ranvier.base.affine import ZERO, coalesce
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Axis
from ranvier.machine.ir import Access, Engine, Memory, Transpose
from ranvier.schedule.builder import Builder
from ranvier.schedule.routes import transposes_on_tensor
from ranvier.schedule.tiles import Frame, Panel, Span, volume
from ranvier.target import PSUM_BANK_BYTES, VECTOR_TRANSPOSE_MAX


def transpose(builder: Builder, source: Panel, frame: Frame, *, for_matmul: bool = False, unroll: int = 1) -> Panel:
    """The values of `source` over `frame.box`, across `frame.lanes`, which share no axis with its own."""
    box, old, new = frame.box, source.lanes, frame.lanes
    result = builder.panel(
        "turned", source.dtype, frame._replace(free=(*(a for a in old if a not in frame.free), *frame.free))
    )
    on_tensor = transposes_on_tensor(source.dtype, builder.target, for_matmul=for_matmul)
    landing_type = DType.F32 if on_tensor and not builder.target.exact_tensor_transpose else source.dtype

    # Several tiles land side by side, since leaving PSUM has a cost for each instruction.
    tile = {axis: (old | new).get(axis, 1) for axis in sorted(box, key=lambda axis: -result.strides.get(axis, 0))}
    room = PSUM_BANK_BYTES // (landing_type.bytes * volume(old)) if landing_type.bytes * volume(old) % 4 == 0 else 1
    group = dict(tile)
    for axis in [axis for axis in reversed(tile) if box[axis].size >= 2 * tile[axis]][:2]:
        count = min(room, box[axis].size // tile[axis])
        group[axis] *= count
        room //= count
    for part in builder.cover(box, group, units=tile, unroll=unroll):
        memory = Memory.PSUM if on_tensor else Memory.SBUF
        landing = builder.panel("landing", landing_type, Frame(part, new, tuple(old)), memory)
        for one in builder.cover(part, tile):
            src = _in_one_line(builder, source, Frame(one, old, tuple(new)))
            dst = landing.access(Frame(one, new, tuple(old)))
            if on_tensor:
                builder.emit(Transpose(Engine.TENSOR, dst, src))
            else:
                _by_squares(builder, dst, src)
        builder.copy(result, landing, part)
    return result


def _in_one_line(builder: Builder, source: Panel, frame: Frame) -> Access:
    """The Tensor engine's stationary operand has a single free dimension."""
    dims = coalesce(source.dims(frame))
    if len(dims) > 1 or (dims and dims[0][0] == 0):
        line = builder.panel("line", source.dtype, frame)
        builder.copy(line, source, frame.box)
        source = line
    return source.access(frame)


def _by_squares(builder: Builder, dst: Access, src: Access) -> None:
    rows, columns = Axis("rows", src.partitions), Axis("columns", dst.partitions)

    def square(access: Access, across: Span, along: Span) -> Access:
        ((stride, _),) = access.dims
        return access._replace(
            offset=access.offset + along.start * stride,
            dims=((stride, along.size),),
            partitions=across.size,
            first_partition=across.start,
        )

    box = {axis: Span(ZERO, axis.extent) for axis in (rows, columns)}
    for part in builder.cover(box, dict.fromkeys(box, VECTOR_TRANSPOSE_MAX)):
        row, column = part[rows], part[columns]
        builder.emit(Transpose(Engine.VECTOR, square(dst, column, row), square(src, row, column)))
