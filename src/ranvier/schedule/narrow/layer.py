"""Reads a kernel as a convolution over rows and columns, with perhaps a pooling after it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ranvier.base.affine import Affine, ceil_div
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Window
from ranvier.kernel.ir import Axes, Axis, Contract, Fold, Halo, Kernel, Kind, Load
from ranvier.schedule.builder.shared_bank import can_repeat, last_by_channel
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import Lanes, Sizes, Span, by_stride, extents, fill, volume
from ranvier.target import PARTITIONS


class Side(NamedTuple):
    """The rows, or the columns."""

    place: Axis
    """Those of the kernel's result."""
    line: Axis
    """Those of the convolution's own."""
    tap: Axis
    inner: Axis
    """Those of the image."""
    window: Window
    pool: Window
    core_step: int

    @property
    def position(self) -> Affine:
        """In the image, of a tap of a line."""
        return Affine(-self.window.low, {self.line: self.window.stride, self.tap: self.window.dilation})

    def lines(self, places: Span) -> Span:
        """Those that some places pool, padding included."""
        return Span(places.start * self.pool.stride + -self.pool.low, self.line_count(places.size))

    def line_count(self, places: int) -> int:
        return (places - 1) * self.pool.stride + self.pool.size

    def edges(self) -> tuple[int, int]:
        """How many of the first and the last places reach the image's edge, on either core."""
        window, step = self.window, self.window.stride * self.pool.stride
        first = -self.pool.low * window.stride - window.low
        last = first + (self.line_count(self.place.extent) - 1) * window.stride + window.span - 1 + self.core_step
        return ceil_div(1 - first, step), max(0, ceil_div(last - self.inner.extent + 2, step))


@dataclass(frozen=True)
class Layer:
    kernel: Kernel
    rows: Side
    columns: Side
    batch: Axes
    """Innermost first."""
    channels: Axes
    features: Axes
    lanes: Lanes
    """The features that one matmul gives."""
    image: int
    weights: int
    evicted: int
    """The value that leaves PSUM: the one that is pooled, or else the next."""
    by_channel: int
    """The last value that takes only one number for each channel, and through which all later ones go."""

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.rows, self.columns

    @cached_property
    def halo(self) -> Halo:
        """The image under the lines of the convolution."""
        positions = tuple((side.inner, side.position) for side in self.sides)
        return Halo(positions, 0, tuple(side.core_step for side in self.sides))

    @cached_property
    def plain_load(self) -> Load | None:
        """The image, if transfers alone can bring its rows to any partitions."""
        op = self.kernel.values[self.image].op
        if not isinstance(op, Load) or op.pitch or self.channels[1:] or self.columns.core_step:
            return None
        if self.columns.window.span + self.columns.window.stride > self.columns.inner.extent:
            return None  # A shifted row would reach past its neighbour.
        operand, strides = self.kernel.operands[op.operand], op.index.terms
        in_rows = strides.get(self.columns.inner) == 1 and self.rows.inner in strides and min(strides.values()) > 0
        return op if in_rows and not operand.home and not operand.packable else None

    @property
    def ends_by_channel(self) -> bool:
        return [store.value for store in self.kernel.stores] == [self.by_channel]

    @cached_property
    def leaves_at_once(self) -> bool:
        """Whether one transfer can store all the groups of a strip."""
        store = self.kernel.stores[0]
        in_rows = store.index.terms.get(self.columns.place) == 1 and not self.kernel.operands[store.operand].home
        return self.ends_by_channel and in_rows and len(self.lanes) <= 1

    @property
    def is_pooled(self) -> bool:
        return len(self.kernel.reductions) > 1

    @property
    def pool_taps(self) -> Axes:
        """For the rows, and for the columns."""
        pooling = pooling_of(self.kernel)
        return pooling[0].over if pooling else ()

    def rounds_to_tfloat(self, budget: Budget) -> bool:
        return budget.tfloat and self.kernel.values[self.weights].dtype is DType.F32

    def lines(self, places: Sizes) -> Sizes:
        """Those that so many rows and columns of the result pool."""
        return {side.line: side.line_count(places[side.place]) for side in self.sides}

    def depth(self, stacked: int) -> Lanes:
        """The channels, and the taps of so many sides. Those that lie above an image then have the first partitions."""
        taps = [side.tap for side in self.sides[:stacked]]
        return extents((*taps[:1], *self.channels, *taps[1:]))


def layer_of(kernel: Kernel) -> Layer | None:
    if kernel.kind is not Kind.CONVOLUTION:
        return None
    product, *folds = kernel.reductions
    contract, (pixels, weights), _ = kernel.values[product]
    halo = kernel.values[pixels].op
    assert isinstance(contract, Contract)
    if not isinstance(halo, Halo) or len(halo.positions) != 2 or kernel.values[weights].dtype.bytes == 1:
        return None
    rows, columns = (_side(kernel, contract, halo, number) for number in range(2))
    if rows is None or columns is None:
        return None
    mine, theirs = kernel.axes_of[weights], kernel.axes_of[pixels]
    others = by_stride([axis for axis in kernel.axes if axis not in kernel.window_axes], kernel.stores[-1].index)
    features = tuple(axis for axis in others if axis in mine)
    channels = tuple(axis for axis in contract.over if axis not in kernel.window_axes)
    if any(axis in theirs for axis in features) or volume(extents(channels)) > PARTITIONS:
        return None
    by_channel = last_by_channel(kernel, features)
    if not can_repeat(kernel, by_channel, weights):
        return None
    return Layer(
        kernel=kernel,
        rows=rows,
        columns=columns,
        batch=tuple(axis for axis in others if axis not in mine),
        channels=channels,
        features=features,
        lanes=fill(features, extents(features), PARTITIONS, most=2, balanced=False),
        image=kernel.values[pixels].args[0],
        weights=weights,
        evicted=kernel.values[kernel.values[folds[0]].args[0]].args[0] if folds else by_channel,
        by_channel=by_channel,
    )


def pooling_of(kernel: Kernel) -> tuple[Fold, Halo] | None:
    fold, args, _ = kernel.values[kernel.reductions[-1]]
    if not isinstance(fold, Fold):
        return None
    halo = kernel.values[args[0]].op
    assert isinstance(halo, Halo)
    return fold, halo


def _side(kernel: Kernel, contract: Contract, halo: Halo, number: int) -> Side | None:
    (inner, position), core_step = halo.positions[number], halo.core_steps[number]
    places, taps = ([axis for axis in position.terms if axis in among] for among in (kernel.axes, contract.over))
    if len(places) != 1 or len(taps) != 1:
        return None
    (place,), (tap,) = places, taps
    line, pool = Axis(f"line{number}", place.extent), Window()
    if pooling := pooling_of(kernel):
        fold, padding = pooling
        line, pooled = padding.positions[number]
        (size,) = (axis.extent for axis in pooled.terms if axis in fold.over)
        high = max(0, pooled.bounds()[1] + padding.core_steps[number] + 1 - line.extent)
        pool = Window(size, pooled.terms[place], 1, -pooled.constant, high)
    stride = position.terms[place] // pool.stride
    window = Window(tap.extent, stride, position.terms[tap], -position.constant - stride * pool.low)
    return Side(place, line, tap, inner, window, pool, core_step)
