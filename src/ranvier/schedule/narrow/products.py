"""The matmuls of strips that share the array."""

from collections.abc import Sequence

from ranvier.base.affine import ZERO, Affine
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Axis, Load
from ranvier.machine.ir import Access, Copy, Engine, Matmul, Memory
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.builder.halo import stage_halo
from ranvier.schedule.builder.shared_bank import open_bank, repeated
from ranvier.schedule.narrow.image import load_strip
from ranvier.schedule.narrow.layer import Layer
from ranvier.schedule.narrow.results import Results
from ranvier.schedule.narrow.strips import Sharing
from ranvier.schedule.tiles import Box, Frame, Panel, Span, box_of, volume
from ranvier.target import PARTITIONS


def stage_weights(builder: Builder, layer: Layer, sharing: Sharing) -> Panel:
    """A copy beside each part of the array's rows."""
    lanes, depth = repeated(layer.lanes, sharing.repeats), layer.depth(sharing.stacked)
    frame = Frame(box_of((*depth, *sharing.steps(layer), *layer.features, *lanes)), depth, tuple(lanes))
    op, _, dtype = layer.kernel.values[layer.weights]
    is_packed = isinstance(op, Load) and layer.kernel.operands[op.operand].packable
    if is_packed and volume(depth) == sharing.height and sharing.repeats == 1 and len(layer.features) == 1:
        copies = Axis("strip", sharing.strips)
        everywhere = Frame(box_of([copies]) | frame.box, {copies: copies.extent} | depth, frame.free)
        panel = Evaluator(builder).operand(layer.weights, everywhere, stationary=True)
        return panel._replace(box=frame.box, lanes=depth)
    panel = builder.panel("weights", dtype, frame, tfloat=layer.rounds_to_tfloat(builder.budget))
    Evaluator(builder).stage(layer.weights, frame, panel)
    for strip in range(1, sharing.strips):
        builder.copy(panel._replace(first_partition=strip * sharing.height), panel, frame.box, any_zero=True)
    return panel


def stage_image(builder: Builder, layer: Layer, sharing: Sharing, part: Box, first_partition: int) -> Panel:
    """What this part of the result needs, by the lines of the convolution."""
    box = {axis: part[axis] for axis in layer.batch} | box_of(layer.depth(len(layer.sides)))
    box |= {side.line: side.lines(part[side.place]) for side in layer.sides}
    if layer.plain_load:
        image = load_strip(builder, layer, sharing, box, first_partition)
    else:
        image = stage_halo(Evaluator(builder), layer.halo, layer.image, Frame(box, layer.depth(0), ()), first_partition)
    if not layer.rounds_to_tfloat(builder.budget):
        return image
    last = sum(stride * (box[axis].size - 1) for axis, stride in image.strides.items() if axis not in image.lanes)
    source = image.access(Frame(box, image.lanes, ()), [(1, last + 1)])
    rounded = builder.buffer("rounded", image.dtype, source.count, tfloat=True)
    builder.emit(Copy(Engine.VECTOR, source._replace(buffer=rounded, offset=ZERO), source))
    return image._replace(buffer=rounded, offset=ZERO)


def multiply(
    builder: Builder,
    layer: Layer,
    sharing: Sharing,
    weights: Panel,
    lines: Box,
    strips: Sequence[tuple[Panel, Results]],
) -> None:
    """The same `lines` of every group of every strip, counted from the group's first."""
    parts = []
    for image, results in strips:
        first = {line: Span(image.box[line].start + span.start, span.size) for line, span in lines.items()}
        frame = results.frame(first)
        parts.append((image, results, first, frame, builder.panel("psum", DType.F32, frame, Memory.PSUM)))
    is_opened, steps = sharing.is_opened(layer), sharing.steps(layer)
    for image, _, _, frame, bank in parts if is_opened else ():
        open_bank(builder, bank.access(frame), image.first_partition, sharing.height % PARTITIONS)
    # Neighbouring matmuls take different parts of the array, and so overlap. The widest of a part goes first.
    groups = sorted(range(sharing.groups), key=lambda group: -(group % sharing.overlaid))
    for step in builder.cover(box_of(steps), dict.fromkeys(steps, 1)):
        progress = Affine.combine([(span.start, 1) for span in step.values()], is_opened)
        stationary = weights.access(Frame(weights.box | step, weights.lanes, ()))
        for group in groups:
            for image, results, first, frame, bank in parts:
                if group < results.groups:
                    dst = _part_of_bank(bank.access(frame), sharing, group)
                    left = stationary._replace(
                        dims=((1, dst.partitions),), first_partition=Affine(image.first_partition)
                    )
                    rows = first[layer.rows.line]
                    box = (
                        image.box
                        | step
                        | first
                        | {layer.rows.line: rows._replace(start=rows.start + group * results.pitch)}
                    )
                    right = image.access(Frame(box, image.lanes, tuple(lines)))
                    width, height = sharing.width % PARTITIONS, sharing.height % PARTITIONS
                    builder.emit(Matmul(Engine.TENSOR, dst, left, right, progress, columns=width, rows=height))
    for _, results, _, frame, bank in parts:
        results.take(frame, bank)


def _part_of_bank(bank: Access, sharing: Sharing, group: int) -> Access:
    """A product starts with its part of the array, and so covers the groups before its own there."""
    part, place = divmod(group, sharing.overlaid)
    start, count = part * sharing.width, (place + 1) * sharing.features
    count = sharing.width if place + 1 == sharing.overlaid else count
    return bank._replace(partitions=min(count, bank.partitions - start), first_partition=Affine(start))
