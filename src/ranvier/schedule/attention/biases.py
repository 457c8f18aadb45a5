"""Has the Tensor engine add attention's biases to its scores, which saves Vector a pass for each.

A bias that all queries share is multiplied by a constant. Any other is the stationary operand, with its own digits of
the keys across the partitions, and meets a matrix that gives each key its digit's row. The zeros there spread a NaN or
+inf only along one query's scores, which they spoil in any case. -inf travels as a finite number that overflows.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ranvier.base.affine import ZERO, Affine, coalesce
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip
from ranvier.kernel.ir import Apply, Axes, Axis, Index, Kernel, Literal
from ranvier.machine.ir import Access, Engine, Iota, Matmul, Memset, Stage, TensorScalar, whole
from ranvier.schedule.attention.roles import Roles, Scoring
from ranvier.schedule.builder.arithmetic import Arithmetic, Step
from ranvier.schedule.builder.evaluate import Evaluator
from ranvier.schedule.builder.steps import as_load
from ranvier.schedule.cost import Cost, pass_ns
from ranvier.schedule.estimate import staging_cost
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import (
    Box,
    Frame,
    Lanes,
    Panel,
    Sizes,
    Span,
    box_of,
    dense_strides,
    extents,
    tile_count,
    volume,
)
from ranvier.target import PARTITIONS, PATTERN_FREE_DIMS, QUADRANT, Target

STARTED = Affine(1)
"""The step of a matmul that adds to a sum which another has started."""
KEYS_MAX = 8192
_SCALE_MIN = 2.0**-10
_LOWEST = -3.3895313892515355e38
"""Of bfloat16."""
_HEADROOM = 8
"""A bias is divided by this and multiplied again, so that only what was -inf overflows."""


class Layer(NamedTuple):
    """One bias, and where it lies in a stationary operand."""

    number: int
    digits: Lanes
    """If the keys are one axis that is longer than this, each tile of them has a matmul of its own."""
    first_partition: int


Stack = tuple[Layer, ...]


class Linear(NamedTuple):
    """Scores as `scale` times the product, plus biases."""

    scale: float
    shared: tuple[int, ...]
    stacks: tuple[Stack, ...]

    @property
    def matmuls(self) -> int:
        return len(self.shared) + len(self.stacks)

    @property
    def early_scale(self) -> float:
        """The queries take a power of two of the scale, so that no bias is enlarged to match their product."""
        return 2.0 ** math.floor(math.log2(self.scale)) if self.matmuls else 1.0

    @property
    def late_scale(self) -> float:
        """What the sums in PSUM still lack."""
        return self.scale / self.early_scale


def linear_form(roles: Roles, target: Target) -> Linear | None:
    kernel, scoring = roles.kernel, roles.scoring
    if scoring is None or roles.matched != roles.keys or len(roles.keys) > PATTERN_FREE_DIMS:
        return None
    terms = _terms(kernel, roles.scores)
    scales = [_scale_of(kernel, term, scoring.product) for term in terms]
    biases = [term for term, scale in zip(terms, scales, strict=True) if scale is None]
    if len(biases) != len(terms) - 1 or any(scoring.product in kernel.reach(bias) for bias in biases):
        return None
    if biases and (kernel.values[scoring.queries].dtype is not DType.BF16 or volume(extents(roles.keys)) > KEYS_MAX):
        return None
    if any(kernel.values[bias].dtype is not DType.BF16 or not kernel.axes_of[bias] for bias in biases):
        return None
    shared = tuple(bias for bias in biases if roles.lanes.keys().isdisjoint(kernel.axes_of[bias]))
    sources = kernel.reach(*(bias for bias in biases if bias not in shared))
    if any(isinstance(kernel.values[source].op, Index) for source in sources):
        return None  # A mask of positions is better used to skip tiles, or applied by GpSimd.
    longest = KEYS_MAX if len(roles.keys) == 1 and target.psum_holds_several_sums else PARTITIONS
    stacks = _stacked(kernel, [bias for bias in biases if bias not in shared], roles.keys[::-1], longest)
    return None if stacks is None else Linear(max(filter(None, scales)), shared, stacks)


def _beneath_casts(kernel: Kernel, number: int) -> int:
    """Those that widen, or that would only round the product."""
    op, args, dtype = kernel.values[number]
    if op != Apply(Chip.COPY) or as_load(kernel, number) or not kernel.values[args[0]].dtype.is_float:
        return number
    unrounded = args[0] in kernel.reductions and dtype.is_float and dtype.bytes > 1
    return _beneath_casts(kernel, args[0]) if dtype is DType.F32 or unrounded else number


def _terms(kernel: Kernel, number: int) -> list[int]:
    number = _beneath_casts(kernel, number)
    op, args, dtype = kernel.values[number]
    is_sum = op == Apply(Chip.ADD) and dtype.is_float and dtype.bytes > 1
    return [term for arg in args for term in _terms(kernel, arg)] if is_sum else [number]


def _scale_of(kernel: Kernel, number: int, product: int) -> float | None:
    op, args, dtype = kernel.values[number]
    if number == product:
        return 1.0
    if op != Apply(Chip.MULTIPLY) or dtype.bytes == 1 or _beneath_casts(kernel, args[0]) != product:
        return None
    factor = kernel.values[args[1]].op
    return factor.number if isinstance(factor, Literal) and _SCALE_MIN <= factor.number <= 1 else None


def _stacked(kernel: Kernel, biases: list[int], keys: list[Axis], longest: int) -> tuple[Stack, ...] | None:
    """Biases for the same queries and heads share a matmul, as far as their digits fit the partitions."""
    stacks: list[Stack] = []
    for bias in biases:
        digits = extents(axis for axis in keys if axis in kernel.axes_of[bias])
        if not 1 < volume(digits) <= longest:
            return None
        digits = {axis: min(size, PARTITIONS) for axis, size in digits.items()}
        unit = next(size for size in (QUADRANT, 2 * QUADRANT, PARTITIONS) if volume(digits) <= size)
        first = stack_height(stacks[-1]) + -stack_height(stacks[-1]) % unit if stacks else PARTITIONS
        if first < PARTITIONS and set(kernel.axes_of[bias]) ^ set(kernel.axes_of[stacks[-1][0].number]) <= set(keys):
            stacks[-1] += (Layer(bias, digits, first),)
        else:
            stacks.append((Layer(bias, digits, 0),))
    return tuple(stacks)


def stack_height(stack: Stack) -> int:
    return stack[-1].first_partition + volume(stack[-1].digits)


def _key_tile(stack: Stack) -> Sizes:
    return {axis: size for axis, size in stack[0].digits.items() if size < axis.extent}


def bias_cost(roles: Roles, form: Linear, sizes: Sizes, depth: Lanes, budget: Budget) -> Cost:
    """To stage one block of the biases, and to scale its queries."""
    kernel, cost = roles.kernel, Cost()
    assert roles.scoring is not None

    def copied(number: int, lanes: Lanes) -> Cost:
        elements = tile_count({axis: sizes[axis] for axis in (*kernel.axes_of[number], *roles.lanes)}, lanes)
        time = pass_ns(elements, budget.target, narrow=True)
        return Cost(vector_ns=time, sbuf_bytes=elements * DType.BF16.bytes, instructions=4)

    for number in form.shared:
        cost = cost.plus(staging_cost(kernel, number, sizes, {}, budget))
    for stack in form.stacks:
        cost = cost.plus(Cost(fetched_bytes=DType.F16.bytes * volume(extents(roles.keys) | _key_tile(stack))))
        for number, digits, _ in stack:
            cost = cost.plus(staging_cost(kernel, number, sizes, digits, budget)).plus(copied(number, digits))
    return cost.plus(copied(roles.scoring.queries, depth)) if form.early_scale != 1 else cost


class Biases:
    def __init__(self, evaluator: Evaluator, form: Linear, lanes: Lanes, keys: Axes) -> None:
        """`keys` are in the order of the scores, outermost first."""
        self.evaluator, self.builder, self.kernel = evaluator, evaluator.builder, evaluator.kernel
        self.form, self.lanes, self.keys = form, lanes, keys

    def queries(self, scoring: Scoring, frame: Frame, part: Box | None = None) -> Panel:
        """A block of them as the stationary operand, or at least this part of it."""
        if self.form.early_scale == 1:
            return self.evaluator.operand(scoring.queries, frame, stationary=True)
        own = frame._replace(box=frame.box | (part or {})).narrow((*self.kernel.axes_of[scoring.queries], *frame.free))

        def make() -> Panel:
            source = self.evaluator.operand(scoring.queries, frame, stationary=False)
            panel = self.builder.panel("queries", DType.BF16, own)
            self._write(panel, source, [Step(Chip.MULTIPLY, self.form.early_scale)])
            return panel

        return self.builder.once(("queries", *own.box.values()), own.box, make)

    def add(self, block: Box, box: Box, dst: Access, *, added: int | Stack | None = None, columns: int = 0) -> None:
        """Adds them to the sums of one tile of scores, which may have one of them already."""
        for number in (each for each in self.form.shared if each != added):
            moving = self.shared(number, block).access(Frame(box, {}, self.keys))
            self.builder.emit(Matmul(Engine.TENSOR, dst, self.weight(dst.partitions), moving, STARTED, columns=columns))
        for stack in (each for each in self.form.stacks if each != added):
            biases, spreader, tile = self.stack(stack, block), self.spreader(stack), _key_tile(stack)
            for part in self.builder.cover(box, tile):
                height = min([stack_height(stack), *(part[axis].size for axis in tile)])
                within = part | {axis: Span(ZERO, part[axis].size) for axis in tile}
                stationary = biases.access(Frame(part, {}, tuple(self.lanes)))._replace(partitions=height)
                moving = spreader.access(Frame(within, {}, self.keys))._replace(partitions=height)
                place = Affine.combine((part[axis].start - box[axis].start, 1) for axis in tile)
                sums = dst._replace(offset=dst.offset + place, dims=((1, moving.count),))
                self.builder.emit(Matmul(Engine.TENSOR, sums, stationary, moving, STARTED, columns=columns))

    def shared(self, number: int, block: Box) -> Panel:
        return self.evaluator.operand(number, Frame(block | box_of(self.keys), {}, self.keys), stationary=False)

    def weight(self, height: int) -> Access:
        """What a shared bias is multiplied by. float16 holds it more closely than bfloat16 holds the bias."""

        def make() -> Panel:
            row = self.builder.buffer("weight", DType.F16, PARTITIONS)
            self.builder.emit(Memset(Engine.VECTOR, whole(row, 1), 1 / self.form.late_scale))
            return Panel(row, DType.F16, {}, {}, {})

        return Access(self.builder.once("weight", {}, make).buffer, DType.F16, ZERO, ((1, height),), 1)

    def stack(self, stack: Stack, block: Box) -> Panel:
        builder, free = self.builder, tuple(self.lanes)
        rows = {axis: span for axis, span in block.items() if axis in (*self.kernel.axes_of[stack[0].number], *free)}

        def make() -> Panel:
            tile = _key_tile(stack)
            panel = builder.panel("biases", DType.BF16, Frame(rows | box_of(tile), tile, free))
            self._clear_gaps(panel, stack)
            for number, digits, first in stack:
                frame = Frame(rows | box_of(digits), digits, free)
                source = self.evaluator.operand(number, frame, stationary=False)
                layer = panel._replace(box=frame.box, lanes=digits, first_partition=first)
                self._write(layer, source, [Step(Chip.MULTIPLY, 1 / _HEADROOM), Step(Chip.MAXIMUM, _LOWEST)])
            return panel

        return builder.once(("biases", stack[0].number, *rows.values()), rows, make)

    def spreader(self, stack: Stack) -> Panel:
        builder, sizes = self.builder, extents(self.keys) | _key_tile(stack)
        keys = {axis: Span(ZERO, size) for axis, size in sizes.items()}

        def make() -> Panel:
            panel = builder.panel("spreader", DType.F16, Frame(keys, {}, self.keys))
            self._clear_gaps(panel, stack)
            for _, digits, first in stack:
                places = builder.buffer("places", DType.BF16, panel.buffer.size)
                strides, _ = dense_strides(digits, {}, tuple(digits))
                steps = tuple(coalesce((strides.get(axis, 0), size) for axis, size in sizes.items()))
                source = whole(places, volume(digits))
                builder.emit(Iota(Engine.GPSIMD, source, ZERO, steps, -1))
                dst = whole(panel.buffer, volume(digits))._replace(first_partition=Affine(first))
                stages = Stage(Chip.EQUAL, 0.0), Stage(Chip.MULTIPLY, _HEADROOM / self.form.late_scale)
                builder.emit(TensorScalar(Engine.VECTOR, dst, source, stages))
            return panel

        return builder.once(("spreader", stack[0].number), {}, make)

    def _clear_gaps(self, panel: Panel, stack: Stack) -> None:
        if sum(volume(layer.digits) for layer in stack) < stack_height(stack):
            self.builder.emit(Memset(Engine.GPSIMD, whole(panel.buffer, stack_height(stack)), 0.0))

    def _write(self, dst: Panel, source: Panel, steps: list[Step]) -> None:
        for frame in self.builder.frames(dst.box, dst.lanes, dst):
            Arithmetic(self.builder, frame).with_scalars(dst, source, steps)
