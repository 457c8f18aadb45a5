"""Every form of convolution, in terms of `Conv`, whose input is never dilated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ranvier.base.affine import ceil_div, row_major
from ranvier.base.dtypes import DType
from ranvier.errors import UnsupportedError
from ranvier.graph import build as b
from ranvier.graph.ir import Node
from ranvier.graph.library.common import element, stack
from ranvier.graph.ops import Window

MAX_INPUT_DILATION = 4096
_MAX_PARTS = 4096
_STACKED_PHASES = 4


def convolution(
    image: Node,
    filters: Node,
    windows: Sequence[Window],
    *,
    input_dilations: Sequence[int] | None = None,
    groups: int = 1,
    batch_groups: int = 1,
    dtype: DType | None = None,
) -> Node:
    """As HLO's `convolution`, with the axes in the order that `Conv` takes."""
    dtype = dtype or image.dtype
    dilations = input_dilations or [1] * len(windows)
    fits = image.rank == filters.rank == len(windows) + 2 and filters.shape[2:] == tuple(w.size for w in windows)
    fits = fits and min(groups, batch_groups) == 1 and image.shape[0] % batch_groups == 0
    fits = fits and all(min(w.size, w.stride, w.dilation, d) > 0 for w, d in zip(windows, dilations, strict=True))
    b.require(fits, "the operands, windows and groups do not make a convolution", image, filters)
    if batch_groups > 1:
        batch, channels, *space = image.shape
        split = b.reshape(image, [batch_groups, batch // batch_groups, channels, *space])
        image = b.reshape(b.move_axis(split, 0, 1), [batch // batch_groups, batch_groups * channels, *space])
        groups = batch_groups
    if not windows:
        image, filters = (b.reshape(x, [*x.shape, 1]) for x in (image, filters))
        result = b.conv(image, filters, [Window()], groups, dtype)
        return b.reshape(result, result.shape[:2])
    if max(dilations) == 1:
        return _cropped_conv(image, filters, windows, groups, dtype)
    return _by_phase(image, filters, windows, dilations, groups, dtype)


def conv_transpose(
    image: Node,
    filters: Node,
    *,
    strides: Sequence[int],
    padding: Sequence[int],
    output_padding: Sequence[int],
    dilations: Sequence[int],
    groups: int = 1,
    dtype: DType | None = None,
) -> Node:
    """As PyTorch's: `filters` is [input channels, features / groups, *taps]."""
    channels, features, *taps = filters.shape
    split = b.reshape(b.reverse(filters, range(2, filters.rank)), [groups, channels // groups, features, *taps])
    filters = b.reshape(b.move_axis(split, 2, 1), [groups * features, channels // groups, *taps])
    windows = []
    for size, cut, extra, dilation in zip(taps, padding, output_padding, dilations, strict=True):
        margin = (size - 1) * dilation - cut
        windows.append(Window(size, 1, dilation, margin, margin + extra))
    return convolution(image, filters, windows, input_dilations=strides, groups=groups, dtype=dtype)


def _cropped_conv(image: Node, filters: Node, windows: Sequence[Window], groups: int, dtype: DType) -> Node:
    """Turns negative padding into a slice, so that the positive padding stays inside the convolution."""
    starts = [0, 0, *(max(-w.low, 0) for w in windows)]
    stops = [*image.shape[:2], *(n + min(w.high, 0) for w, n in zip(windows, image.shape[2:], strict=True))]
    if all(start < stop for start, stop in zip(starts, stops, strict=True)):
        image = b.slice_(image, starts, stops)
        windows = [replace(w, low=max(w.low, 0), high=max(w.high, 0)) for w in windows]
    return b.conv(image, filters, windows, groups, dtype)


@dataclass(frozen=True, slots=True)
class _Run:
    """Neighbouring phases that read the same input elements, each through its own taps."""

    phases: int
    first_tap: int
    tap_step: int
    """From one phase's first tap to the next one's."""
    taps: int
    first_input: int


@dataclass(frozen=True, slots=True)
class _Phases:
    """One axis of a dilated input. Output `cell * period + phase - skipped` meets only some of the taps."""

    runs: tuple[_Run, ...]
    period: int
    cells: int
    skipped: int
    tap_spacing: int
    stride: int
    dilation: int

    def window(self, run: _Run, extent: int) -> Window:
        window = Window(run.taps, self.stride, self.dilation, low=-run.first_input)
        return replace(window, high=(self.cells - 1) * self.stride + window.span - extent - window.low)


def _phases(w: Window, spacing: int, outputs: int) -> _Phases:
    period, shared = spacing // math.gcd(w.stride, spacing), math.gcd(w.dilation, spacing)
    tap_spacing = spacing // shared
    first_taps = {tap * w.dilation % spacing: tap for tap in range(min(tap_spacing, w.size))}
    # Starting just after an input element lets all the phases of a cell begin at the same one.
    skipped = -(w.low + 1) % period if w.stride == 1 else 0
    runs: list[_Run] = []
    for phase in range(period):
        origin = (phase - skipped) * w.stride - w.low
        tap = first_taps.get(-origin % spacing)
        run = _Run(1, 0, 0, 0, 0)
        if tap is not None:
            run = _Run(1, tap, 0, ceil_div(w.size - tap, tap_spacing), (origin + tap * w.dilation) // spacing)
        if runs and (runs[-1].taps, runs[-1].first_input) == (run.taps, run.first_input):
            last = runs[-1]
            step = run.first_tap - last.first_tap if last.phases == 1 else last.tap_step
            if run.first_tap == last.first_tap + last.phases * step:
                runs[-1] = replace(last, phases=last.phases + 1, tap_step=step)
                continue
        runs.append(run)
    cells = ceil_div(outputs + skipped, period)
    return _Phases(tuple(runs), period, cells, skipped, tap_spacing, period * w.stride // spacing, w.dilation // shared)


def _by_phase(
    image: Node, filters: Node, windows: Sequence[Window], spacings: Sequence[int], groups: int, dtype: DType
) -> Node:
    """One plain convolution for each combination of runs, with the phases of a run as extra features."""
    (batch, _, *space), (features, channels, *_) = image.shape, filters.shape
    outputs = [w.positions(n + max(n - 1, 0) * (d - 1)) for w, n, d in zip(windows, space, spacings, strict=True)]
    if image.size == 0 or filters.size == 0 or 0 in outputs:
        return b.full([batch, features, *outputs], 0, dtype)
    fits = max(spacings) <= MAX_INPUT_DILATION
    axes = [_phases(*each) for each in zip(windows, spacings, outputs, strict=True)] if fits else []
    if not fits or math.prod(len(axis.runs) for axis in axes) > _MAX_PARTS:
        message = f"an input dilation of {list(spacings)} has more than {_MAX_PARTS} phases. Upsample in several steps."
        raise UnsupportedError("limit-exceeded", message)
    feature_step, channel_step, *steps = row_major(filters.shape)

    def part(runs: Sequence[_Run]) -> Node:
        """[batch, features, *phases, *cells] for these runs of the first axes, and all the runs of the others."""
        if len(runs) < len(axes):
            position, along = 2 + len(runs), axes[len(runs)]
            parts = [part([*runs, run]) for run in along.runs]
            if len(parts) == along.period <= _STACKED_PHASES:
                return stack([element(each, position, 0) for each in parts], position)
            return b.concatenate(parts, position)
        phases, taps = [run.phases for run in runs], [run.taps for run in runs]
        shape = [batch, features, *phases, *(axis.cells for axis in axes)]
        if 0 in taps:
            return b.full(shape, 0, dtype)
        phase_steps = [run.tap_step * step for run, step in zip(runs, steps, strict=True)]
        tap_steps = [axis.tap_spacing * step for axis, step in zip(axes, steps, strict=True)]
        offset = sum(run.first_tap * step for run, step in zip(runs, steps, strict=True))
        strides = [feature_step, *phase_steps, channel_step, *tap_steps]
        chosen = b.strided(filters, [features, *phases, channels, *taps], strides, offset)
        chosen = b.reshape(chosen, [features * math.prod(phases), channels, *taps])
        plain = [axis.window(run, n) for axis, run, n in zip(axes, runs, space, strict=True)]
        return b.reshape(_cropped_conv(image, chosen, plain, groups, dtype), shape)

    order = [0, 1, *(axis for i in range(len(axes)) for axis in (2 + len(axes) + i, 2 + i))]
    whole = b.reshape(b.transpose(part([]), order), [batch, features, *(axis.cells * axis.period for axis in axes)])
    stops = [axis.skipped + n for axis, n in zip(axes, outputs, strict=True)]
    return b.slice_(whole, [0, 0, *(axis.skipped for axis in axes)], [batch, features, *stops])
