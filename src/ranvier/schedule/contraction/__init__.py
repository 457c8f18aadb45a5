"""Matmuls and convolutions on the Tensor engine.

One operand's block stays in SBUF while the other's sweep past it. Producers run as blocks are loaded, and consumers
as tiles leave PSUM. A convolution is the same nest, with its taps as further summed axes over a halo.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ranvier.base.affine import Affine, ceil_div
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.kernel.ir import Apply, Axes, Axis, Kernel
from ranvier.machine.ir import PAIR_ALIGNMENT, Access, Engine, Matmul, Memory, Piece, is_pair
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.arithmetic import Arithmetic
from ranvier.schedule.builder.evaluate import LONG_ROW, Evaluator
from ranvier.schedule.builder.shared_bank import ByChannel, across, open_bank
from ranvier.schedule.builder.steps import is_activation
from ranvier.schedule.builder.transfer import close_store, open_store
from ranvier.schedule.operands import Operands
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import (
    Box,
    Frame,
    Lanes,
    Panel,
    Sizes,
    box_of,
    fill,
    sizes_of,
    sizes_text,
    tile_count,
    volume,
)
from ranvier.target import PARTITIONS, Target

ABREAST = (4, 2)
"""How many narrow tiles may run side by side in the array."""


def multiply(builder: Builder, stationary: Panel, moving: Panel, frame: Frame, summed: Box, psum: Panel) -> None:
    """One tile of the product, summed over all of `summed`."""
    _multiply_side_by_side(builder, stationary, moving, [(frame, psum)], summed, columns=0)


def _multiply_side_by_side(
    builder: Builder,
    stationary: Panel,
    moving: Panel,
    tiles: list[tuple[Frame, Panel]],
    summed: Box,
    columns: int,
    *,
    opened: bool = False,
) -> None:
    depth = stationary.lanes
    sizes = depth | {axis: 1 for axis in summed if axis not in depth}

    pair = None if columns else _paired_axis(builder, stationary, moving, tiles[0][0], summed)
    for step in builder.cover(summed, sizes | {pair: 2 * sizes[pair]} if pair else sizes, units=depth):
        progress = Affine.combine(
            [((step[axis].start - summed[axis].start).exactly_over(depth.get(axis, 1)), 1) for axis in summed], opened
        )
        in_pairs = pair is not None and step[pair].size > sizes[pair]
        for frame, psum in tiles:
            left, right = _operands(stationary, moving, frame, step, pair if in_pairs else None)
            builder.emit(Matmul(Engine.TENSOR, psum.access(frame), left, right, progress, False, columns, in_pairs))


def _operands(stationary: Panel, moving: Panel, frame: Frame, step: Box, pair: Axis | None) -> list[Access]:
    accesses = []
    for panel, free in (stationary, tuple(frame.lanes)), (moving, frame.free):
        access = panel.access(Frame(frame.box | step, stationary.lanes, free))
        accesses.append(access._replace(dims=((panel.strides.get(pair, 0), 2), *access.dims)) if pair else access)
    return accesses


def _paired_axis(builder: Builder, stationary: Panel, moving: Panel, frame: Frame, summed: Box) -> Axis | None:
    """One along which a matmul of 8-bit floats can take two tiles at once."""
    if not builder.target.double_row or moving.dtype.bytes > 1:
        return None
    others = {stride for panel in (stationary, moving) for axis, stride in panel.strides.items() if axis in summed}
    for axis, span in summed.items():
        is_long = span.size >= 2 * stationary.lanes.get(axis, 1)
        if is_long and all(map(is_pair, _operands(stationary, moving, frame, summed, axis))):
            return None if any(stride % PAIR_ALIGNMENT for stride in others) else axis
    return None


def in_one_matmul(free: Sizes, target: Target) -> Sizes:
    """A tile of single products may fill several banks, along its one axis."""
    return dict.fromkeys(free, target.matmul_moving_max) if volume(free) > target.matmul_moving_max else free


def activation_argument(kernel: Kernel) -> int | None:
    """If a contraction ends with an activation of its product, or of that and a bias, the activation's argument."""
    store, *others = kernel.stores
    op, args, _ = kernel.values[store.value]
    if others or not is_activation(op, args):
        return None
    op, _, dtype = kernel.values[args[0]]
    return (
        args[0] if dtype.is_float and op != Apply(Chip.COPY) and kernel.reductions[0] in kernel.reach(args[0]) else None
    )


class Sharing(NamedTuple):
    """How tiles that are too small for the array, or for a bank of PSUM, share it. At most one way is used."""

    abreast: int = 1
    """This many run at once, each on its own columns of the array."""
    in_a_bank: Sizes = {}  # noqa: RUF012
    """These land in one bank, and leave it by one instruction. Each is a single matmul."""
    gathered: Sizes = {}  # noqa: RUF012
    """These leave PSUM one by one, as the value `value`, and then share the rest of the kernel."""
    value: int = 0
    stacked: bool = False
    """Whether the tiles that run abreast land in one bank, and leave it together as `value`."""
    turns: int = 1
    """This many leave PSUM as `value`, each for a tile of its own, so that Scalar and Vector can both take some."""
    ends_directly: bool = False
    """Whether Vector instead takes the last of each turn straight to the result."""


def _several(block: Box, tile: Sizes, most: int) -> Sizes:
    """Up to this many tiles."""
    counts = {axis: ceil_div(block[axis].size, size) for axis, size in tile.items()}
    together = fill(list(reversed(tile)), counts, most, balanced=False)
    return {axis: size * together.get(axis, 1) for axis, size in tile.items()}


def _parts(shared: Panel, frames: list[Frame], columns: int) -> list[tuple[Frame, Panel]]:
    return [
        (frame, shared._replace(box=frame.box, lanes=frame.lanes, first_partition=place * columns))
        for place, frame in enumerate(frames)
    ]


@dataclass(frozen=True)
class ContractionPlan:
    kernel: Kernel
    stationary: int
    moving: int
    depth: Lanes
    """The summed axes that lie across the partitions of both operands."""
    lanes: Lanes
    free: Sizes
    sharing: Sharing
    item: Sizes
    """The part of the output that one point of the grid computes."""
    block: Sizes
    """The part that is computed from one block of each operand. The sweeping operand's axes come last."""
    summed_block: Sizes
    estimated_ns: float

    def describe(self) -> str:
        return (
            f"v{self.stationary} is stationary. One matmul sums {sizes_text(self.depth)} into "
            f"{sizes_text(self.lanes)} by {sizes_text(self.free)}. A block is {sizes_text(self.block)}."
        )

    @property
    def _tile(self) -> Sizes:
        return {axis: (self.lanes | self.free).get(axis, 1) for axis in self.block}

    def _products(
        self, builder: Builder, operands: tuple[Panel, Panel], block: Box, summed: Box
    ) -> Iterator[tuple[Frame, Panel]]:
        """Each tile of a block, in PSUM."""
        tile, free, (abreast, in_a_bank, *_) = self._tile, tuple(self.free), self.sharing
        if abreast == 1:
            for box in self._in_turns(builder, block, tile | in_a_bank):
                frame = Frame(box, self.lanes, (*in_a_bank, *free))
                psum = builder.panel("psum", DType.F32, frame, Memory.PSUM)
                for one in builder.cover(box, tile | in_one_matmul(self.free, builder.target)):
                    multiply(builder, *operands, Frame(one, self.lanes, free), summed, psum)
                yield frame, psum
            return
        columns = PARTITIONS // abreast
        for frames in self._abreast(builder, block):
            banks = [builder.panel("psum", DType.F32, frame, Memory.PSUM) for frame in frames]
            banks = [bank._replace(first_partition=place * columns) for place, bank in enumerate(banks)]
            tiles = list(zip(frames, banks, strict=True))
            _multiply_side_by_side(builder, *operands, tiles, summed, columns)
            for frame, bank in tiles:
                # The inputs of one instruction must start on the same partition.
                yield frame, Arithmetic(builder, frame).typed(bank, DType.F32) if bank.first_partition else bank

    def _in_turns(self, builder: Builder, block: Box, tile: Sizes) -> Iterator[Box]:
        turns = self.sharing.turns
        for box in builder.cover(block, _several(block, tile, turns), units=self.lanes):
            yield from builder.cover(box, tile, units=self.lanes, unroll=turns)

    def _abreast(self, builder: Builder, block: Box) -> Iterator[list[Frame]]:
        tile, abreast = self._tile, self.sharing.abreast
        for box in builder.cover(block, _several(block, tile, abreast)):
            yield [Frame(one, self.lanes, tuple(self.free)) for one in builder.cover(box, tile, unroll=abreast)]

    def _stacked(self, builder: Builder, operands: tuple[Panel, Panel], block: Box) -> Iterator[tuple[Frame, Panel]]:
        """Each tile, as far as its steps go by channel."""
        value, columns, summed = self.sharing.value, PARTITIONS // self.sharing.abreast, box_of(self.summed_block)
        is_opened = tile_count(self.summed_block, self.depth) > 1 or volume(self.lanes) < columns
        is_last = [store.value for store in self.kernel.stores] == [value]
        for abreast in self._abreast(builder, block):
            for _, alike in itertools.groupby(abreast, key=lambda frame: sizes_of(frame.box)):
                first, *_ = frames = list(alike)
                wide = across(first.box, tuple(self.lanes), (len(frames) - 1) * columns + first.partitions, first.free)
                bank = builder.panel("psum", DType.F32, wide, Memory.PSUM)
                if is_opened:
                    open_bank(builder, bank.access(wide))
                tiles = _parts(bank, frames, columns)
                _multiply_side_by_side(builder, *operands, tiles, summed, columns, opened=is_opened)
                evaluator = ByChannel(builder, box_of(self.lanes), self.lanes, columns)
                evaluator.bind(self.kernel.reductions[0], wide, bank)
                for frame, part in _parts(evaluator.set_aside(value, wide), frames, columns):
                    yield frame, part if is_last else builder.on_first_partition(part, frame)

    def _gathered(
        self, evaluator: Evaluator, operands: tuple[Panel, Panel], block: Box
    ) -> Iterator[tuple[Frame, Panel]]:
        """What goes into the last steps, for several tiles at a time."""
        builder, argument = evaluator.builder, self.sharing.value
        for box in builder.cover(block, self._tile | self.sharing.gathered, units=self.lanes):
            wide = Frame(box, self.lanes, (*self.sharing.gathered, *self.free))
            gathered = builder.panel("gathered", DType.F32, wide)
            for frame, product in self._products(builder, operands, box, box_of(self.summed_block)):
                evaluator.bind(self.kernel.reductions[0], frame, product)
                evaluator.write(argument, frame, gathered)
            yield wide, gathered

    def build(self, operands: Operands, budget: Budget) -> list[Piece]:
        kernel = self.kernel
        labels = dict.fromkeys(kernel.axes, "b") | dict.fromkeys(self.summed_block, "k")
        mine, theirs = kernel.axes_of[self.stationary], kernel.axes_of[self.moving]
        labels |= {axis: "m" if axis in mine else "n" for axis in kernel.axes if (axis in mine) != (axis in theirs)}
        builder = Builder(kernel, operands, budget, labels)
        evaluator = Evaluator(builder)
        if volume(self.free) >= LONG_ROW:
            evaluator.long_rows = tuple(self.sharing.in_a_bank)
        for item in builder.grid(box_of(kernel.axes), self.item):
            evaluator.item = item
            for block in builder.cover(item, self.block, blocks=True):
                self._block(builder, evaluator, block)
        return builder.pieces

    def _block(self, builder: Builder, evaluator: Evaluator, block: Box) -> None:
        (number,), stores = self.kernel.reductions, self.kernel.stores
        free: Axes = tuple(self.free)
        evaluator.block = block

        def operands(summed: Box) -> tuple[Panel, Panel]:
            return (
                evaluator.operand(
                    self.stationary, Frame(block | summed, self.depth, tuple(self.lanes)), stationary=True
                ),
                evaluator.operand(self.moving, Frame(block | summed, self.depth, free), stationary=False),
            )

        everything = box_of(self.summed_block)
        tiles: Iterator[tuple[Frame, Panel]]
        if any(size < axis.extent for axis, size in self.summed_block.items()):
            sums = builder.panel("sums", DType.F32, Frame(block, self.lanes, free))
            builder.copy(sums, 0.0, block)
            for summed in builder.cover(everything, self.summed_block):
                panels = operands(summed)
                for frame, product in self._products(builder, panels, block, summed):
                    Arithmetic(builder, frame).binary(sums, Chip.ADD, product, sums)
            tiles = ((Frame(box, self.lanes, free), sums) for box in builder.cover(block, self._tile))
        elif self.sharing.gathered:
            tiles = self._gathered(evaluator, operands(everything), block)
            number = self.sharing.value
        elif self.sharing.stacked:
            tiles = self._stacked(builder, operands(everything), block)
            number = evaluator.skip_copies(self.sharing.value)
        else:
            tiles = self._products(builder, operands(everything), block, everything)
        results = [open_store(builder, store, block, self.lanes) for store in stores]
        for turn, (frame, product) in enumerate(tiles, start=1):
            evaluator.bind(number, frame, product)
            is_direct = self.sharing.ends_directly and turn % self.sharing.turns == 0
            if self.sharing.turns > 1 and not is_direct:
                evaluator.set_aside(self.sharing.value, frame)
            elif stores[1:] and len({store.value for store in stores}) == 1:
                evaluator.set_aside(stores[0].value, frame)  # Reading one result would hold up its next tile.
            for store, result in zip(stores, results, strict=True):
                evaluator.write_store(store, frame, result)
        for store, result in zip(stores, results, strict=True):
            close_store(builder, store, result)
