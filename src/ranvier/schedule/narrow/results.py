"""Takes a strip from PSUM to its tensor. While the steps go by channel, all its groups share each instruction."""

from ranvier.base.affine import ZERO
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.kernel.ir import Axis
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.arithmetic import Arithmetic
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.builder.shared_bank import LANE, ByChannel, across
from ranvier.schedule.builder.transfer import close_store, in_hbm, open_store, transfer
from ranvier.schedule.narrow.layer import Layer, Side, pooling_of
from ranvier.schedule.narrow.strips import Sharing, pools_at_once
from ranvier.schedule.tiles import Box, Frame, Panel, Span, box_of, sizes_of, start_of
from ranvier.target import PARTITIONS


def _is_core(builder: Builder, core: int) -> Panel:
    frame = Frame(box_of([LANE]), {LANE: PARTITIONS}, ())

    def make() -> Panel:
        number, result = builder.panel("core", DType.S32, frame), builder.panel("is_core", DType.U8, frame)
        Arithmetic(builder, frame).count(number, ZERO, core_step=1)
        Arithmetic(builder, frame).binary(result, Chip.EQUAL, number, core)
        return result

    return builder.once(("is core", core), {}, make)


class Results:
    """Those of one strip, for one tile of features."""

    def __init__(self, builder: Builder, layer: Layer, sharing: Sharing, strip: Box, in_a_group: int) -> None:
        self._builder, self._layer, self._sharing = builder, layer, sharing
        kernel, rows, features = layer.kernel, layer.rows.place, {axis: strip[axis] for axis in layer.features}
        self.groups = strip[rows].size // in_a_group
        self.pitch = in_a_group * layer.rows.pool.stride
        """In lines, from one group to the next."""
        self._first_group = strip | {rows: Span(strip[rows].start, in_a_group)}
        self._evaluator = ByChannel(builder, features, layer.lanes, sharing.width)
        self._features = Frame(features, layer.lanes, ()).partitions
        box = {axis: Span(ZERO, 1) for axis in kernel.axes_of[kernel.reductions[0]]} | self._first_group
        partitions, places = sharing.first_partition(self.groups - 1) + self._features, (rows, layer.columns.place)
        self._box, self._lanes, self._places = across(box, layer.features, partitions, places)
        lines = {side.line: side.lines(self._first_group[side.place]) for side in layer.sides}
        self._taps = layer.pool_taps
        self._at_once = pools_at_once(layer, sizes_of(lines))
        frame = self.frame(lines)
        order = (self._taps[0], *self._places) if self._at_once else frame.free
        self._lines = builder.panel("lines", kernel.values[layer.evicted].dtype, frame._replace(free=order))

    def frame(self, lines: Box) -> Frame:
        """The evaluator knows only the kernel's axes, so the places stand in for the lines."""
        box = self._box | {side.place: lines[side.line] for side in self._layer.sides}
        if not self._at_once:
            return Frame(box, self._lanes, self._places)
        (rows, columns), tap = self._places, self._taps[0]
        box |= {rows: Span(box[rows].start.exactly_over(tap.extent), box[rows].size // tap.extent)} | box_of([tap])
        return Frame(box, self._lanes, (rows, tap, columns))

    def take(self, frame: Frame, product: Panel) -> None:
        self._evaluator.bind(self._layer.kernel.reductions[0], frame, product)
        self._evaluator.write(self._layer.evicted, frame, self._lines)

    def store(self) -> None:
        result = self._pooled() if self._layer.is_pooled else self._lines
        if self._layer.leaves_at_once:
            self._store_at_once(result)
        else:
            for group in range(self.groups):
                self._store_group(result, group)

    def _pooled(self) -> Panel:
        builder, layer, lines, kernel = self._builder, self._layer, self._lines, self._layer.kernel
        pooling, number = pooling_of(kernel), kernel.reductions[-1]
        assert pooling is not None
        fold, padding = pooling
        for side in layer.sides:
            if side.pool.low or side.pool.high:
                self._pad(side, padding.fill)
        frame = Frame(self._box, self._lanes, self._places)
        pooled = builder.panel("pooled", kernel.values[number].dtype, frame)
        steps = [lines.strides.get(place, 0) for place in self._places]
        strides = dict(zip(self._taps, steps, strict=True))
        strides |= {side.place: side.pool.stride * step for side, step in zip(layer.sides, steps, strict=True)}
        if self._at_once:
            strides |= {layer.rows.place: steps[0], self._taps[0]: lines.strides[self._taps[0]]}
        windows = lines._replace(box=self._box | box_of(self._taps), strides=strides)
        for rows in builder.cover(windows.box, {} if self._at_once else {layer.rows.place: 1}):
            along = Frame(rows, self._lanes, (*self._places, *self._taps))
            Arithmetic(builder, along).reduce(pooled, Chip(fold.fn), windows, len(self._taps))
        if layer.by_channel == number:
            return pooled
        result = builder.panel("result", kernel.values[layer.by_channel].dtype, frame)
        self._evaluator.bind(number, frame, pooled)
        self._evaluator.write(layer.by_channel, frame, result)
        return result

    def _pad(self, side: Side, fill: float) -> None:
        """Lines outside the convolution are computed too, and then replaced. Such rows lie in a first group."""
        lines, builder = self._lines, self._builder
        start, size = lines.box[side.place]
        if start.terms:
            return
        after = start.constant + side.core_step // side.window.stride + size - side.line.extent
        only = {LANE: Span(ZERO, self._features)} if side is self._layer.rows else {}
        for core, border in enumerate([Span(start, -start.constant), Span(start + (size - after), after)]):
            box = lines.box | only | {side.place: border}
            if border.size > 0 and side.core_step:
                Arithmetic(builder, Frame(box, self._lanes, self._places)).copy_where(
                    lines, fill, _is_core(builder, core)
                )
            elif border.size > 0:
                builder.copy(lines, fill, box)

    def _of_group(self, result: Panel, group: int) -> Panel:
        place, box = self._layer.rows.place, self._first_group
        box = box | {place: Span(box[place].start + group * box[place].size, box[place].size)}
        return result._replace(box=box, lanes=self._layer.lanes, first_partition=self._sharing.first_partition(group))

    def _store_at_once(self, result: Panel) -> None:
        """In one transfer for each run of groups that has no spare partitions."""
        sharing, groups, (store,) = self._sharing, self.groups, self._layer.kernel.stores
        together = groups if sharing.is_dense else sharing.overlaid
        for first in range(0, groups, together):
            near, axis = self._of_group(result, first), Axis("group", min(together, groups - first))
            start, rows = start_of(store.index, near.box), self._layer.rows.place
            strides = store.index.terms | {axis: store.index.terms[rows] * near.box[rows].size}
            near = near._replace(box=near.box | box_of([axis]), lanes={axis: axis.extent} | near.lanes)
            transfer(self._builder, near, in_hbm(self._builder, store, strides, start, near), strides, storing=True)

    def _store_group(self, result: Panel, group: int) -> None:
        builder, layer, part = self._builder, self._layer, self._of_group(result, group)
        frame, evaluator = Frame(part.box, layer.lanes, self._places), Evaluator(builder)
        part = part if layer.ends_by_channel else builder.on_first_partition(part, frame)
        evaluator.block = part.box
        evaluator.bind(layer.by_channel, frame, part)
        stores = layer.kernel.stores
        panels = [open_store(builder, store, part.box, layer.lanes) for store in stores]
        for store, panel in zip(stores, panels, strict=True):
            if store.value == layer.by_channel:
                builder.copy(panel, part, part.box)
            else:
                evaluator.write_store(store, frame, panel)
        for store, panel in zip(stores, panels, strict=True):
            close_store(builder, store, panel)
