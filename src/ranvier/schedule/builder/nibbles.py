"""Parts the bytes of a weight that has two elements in each."""

from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.kernel.ir import Axes, Axis
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.arithmetic import Arithmetic, Step
from ranvier.schedule.tiles import Box, Panel, box_of, sizes_of, strides_in

_LOW_BITS = Step(Chip.BITWISE_AND, 0x0F0F0F0F)


def unpair(builder: Builder, pairs: Panel, order: Axes, box: Box) -> Panel:
    """One byte for each element of `box`, whose axes lie in `order`. Vector takes four at a time."""
    strides, size = strides_in(order, sizes_of(box), pairs.lanes)
    result = Panel(builder.buffer("codes", pairs.dtype, size), pairs.dtype, box, pairs.lanes, strides)
    features = order[-1]
    words = Axis("words", features.extent // (2 * DType.U32.bytes))
    in_words = {axis: span for axis, span in box.items() if axis != features} | box_of([words])

    def as_words(panel: Panel) -> Panel:
        outer = {axis: stride // DType.U32.bytes for axis, stride in panel.strides.items() if axis in in_words}
        offset = panel.offset.exactly_over(DType.U32.bytes)
        return panel._replace(dtype=DType.U32, box=in_words, strides=outer | {words: 1}, offset=offset)

    source, low = as_words(pairs), as_words(result)
    high = low._replace(offset=low.offset + words.extent)
    for frame in builder.frames(in_words, pairs.lanes, low):
        Arithmetic(builder, frame).with_scalars(low, source, [_LOW_BITS])
        Arithmetic(builder, frame).with_scalars(high, source, [Step(Chip.RIGHT_SHIFT, 4), _LOW_BITS])
    return result
