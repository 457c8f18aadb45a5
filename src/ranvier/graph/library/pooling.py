"""Sliding windows: reductions over them, choices within them, and the gradient of such a choice."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ranvier.base.affine import ceil_div, row_major
from ranvier.base.dtypes import DType
from ranvier.graph import build as b
from ranvier.graph.ir import Node
from ranvier.graph.library.combiners import Combiner, reducer, skipping, with_initial
from ranvier.graph.library.common import is_nan, not_, ramp, scaled, total
from ranvier.graph.library.reductions import cumulative, fold, reduce, reduce_where, scan
from ranvier.graph.ops import Fn, Window

Selector = Fn | Callable[[Node, Node], Node]
"""Says whether to keep the earlier of two elements."""


def reduce_window(
    operands: Sequence[Node],
    initials: Sequence[Node],
    windows: Sequence[Window],
    combine: Combiner,
    base_dilations: Sequence[int] | None = None,
) -> list[Node]:
    """As HLO's `reduce-window`. Padding and the holes of a base dilation contribute nothing, as on XLA's CPU."""
    x = operands[0]
    gaps = [dilation - 1 for dilation in base_dilations or [1] * x.rank]
    _require_windows(x, windows)
    extents = [n + max(n - 1, 0) * gap for n, gap in zip(x.shape, gaps, strict=True)]
    shape = [w.positions(n) for w, n in zip(windows, extents, strict=True)]
    if x.size == 0 or 0 in shape:
        return [b.broadcast_to(initial, shape) for initial in initials]
    fn = reducer(combine, x.dtype)
    if not any(gaps) and (running := _running_axis(x, windows)):
        axis, reverse = running
        if fn:
            return with_initial(fn, initials, [cumulative(fn, each, axis, reverse=reverse) for each in operands])
        return with_initial(combine, initials, scan(operands, axis, combine, reverse=reverse))
    if fn:
        zeros = [0] * x.rank
        spread = [b.pad(each, b.identity(fn, each.dtype), zeros, zeros, gaps) for each in operands]
        return with_initial(fn, initials, [pool(fn, each, windows) for each in spread])
    windows = _trimmed(windows, extents)
    taps = [_taps(each, windows, 0, gaps) for each in operands]
    tap_axes = range(x.rank, 2 * x.rank)
    if present := _present(x, windows, gaps):
        return reduce_where(present, taps, initials, tap_axes, combine)
    return reduce(taps, initials, tap_axes, combine)


def pool(fn: Fn, x: Node, windows: Sequence[Window]) -> Node:
    """As `build.reduce_window`, but a window that takes in a whole axis is a plain reduction, however large it is."""
    windows = _trimmed(windows, x.shape)
    whole = [axis for axis, w in enumerate(windows) if replace(w, stride=1) == Window(x.shape[axis])]
    rest = [Window() if axis in whole else window for axis, window in enumerate(windows)]
    return b.reduce_window(fn, b.reduce(fn, x, whole, keep_axes=True), rest)


def select_and_scatter(
    x: Node,
    source: Node,
    initial: Node,
    windows: Sequence[Window],
    select: Selector,
    combine: Combiner = Fn.ADD,
    base_dilations: Sequence[int] | None = None,
) -> Node:
    """As HLO's `select-and-scatter`, with no scatter: each element asks the windows over it whether they chose it."""
    _require_windows(x, windows)
    spacings = base_dilations or [1] * x.rank
    extents = [n + max(n - 1, 0) * (spacing - 1) for n, spacing in zip(x.shape, spacings, strict=True)]
    positions = tuple(w.positions(n) for w, n in zip(windows, extents, strict=True))
    b.require(source.shape == positions, f"the source needs one element for each of {list(positions)} windows", source)
    if x.size == 0 or source.size == 0:
        return b.broadcast_to(initial, x.shape)
    rank, windows = x.rank, _trimmed(windows, extents)
    depths = [ceil_div(w.span, w.stride) for w in windows]
    places = row_major([depth * w.stride for depth, w in zip(depths, windows, strict=True)])
    offsets = [
        scaled(ramp(rank, axis, w.size), w.dilation * places[axis]) for axis, w in enumerate(windows) if w.size > 1
    ]
    chosen = _choose(x, windows, [spacing - 1 for spacing in spacings], select, total(offsets))

    # Along each axis, padded element `cell * stride + phase` lies in the `depth` windows that end with window `cell`.
    cells = [max(ceil_div(w.low + n, w.stride), 1) for w, n in zip(windows, extents, strict=True)]
    covers = [Window(depth, low=depth - 1, high=n - p) for depth, n, p in zip(depths, cells, positions, strict=True)]
    spread = [*(extent for count in cells for extent in (count, 1)), *depths]
    own_offsets = []
    for axis, (w, depth) in enumerate(zip(windows, depths, strict=True)):
        if w.stride > 1:
            own_offsets.append(scaled(ramp(3 * rank, 2 * axis + 1, w.stride), places[axis]))
        if depth > 1:
            behind = b.subtract(depth - 1, ramp(3 * rank, 2 * rank + axis, depth))
            own_offsets.append(scaled(behind, w.stride * places[axis]))
    wanted = b.equal(b.reshape(_taps(chosen, covers, -1), spread), total(own_offsets))
    offered = b.reshape(_taps(source, covers, 0), spread)
    (result,) = reduce_where(wanted, [offered], [initial], range(2 * rank, 3 * rank), combine)
    padded = b.reshape(result, [count * w.stride for count, w in zip(cells, windows, strict=True)])
    highs = [n + w.low - extent for n, w, extent in zip(extents, windows, padded.shape, strict=True)]
    return b.slice_(b.pad(padded, initial, [-w.low for w in windows], highs), [0] * rank, extents, spacings)


def window_argmax(x: Node, windows: Sequence[Window], axes: Sequence[int] | None = None) -> Node:
    """The s32 position of each window's maximum, counted over `axes` flattened, as PyTorch's max pooling gives it."""
    _require_windows(x, windows)
    axes = [axis for axis, window in enumerate(windows) if window != Window()] if axes is None else axes
    windows, terms = _trimmed(windows, x.shape), []
    for axis, place in zip(axes, row_major([x.shape[axis] for axis in axes]), strict=True):
        w = windows[axis]
        start = b.subtract(scaled(ramp(2 * x.rank, axis, w.positions(x.shape[axis])), w.stride), w.low)
        terms.append(scaled(b.add(start, scaled(ramp(2 * x.rank, x.rank + axis, w.size), w.dilation)), place))
    return _choose(
        x, windows, [0] * x.rank, lambda kept, new: not_(b.or_(b.greater(new, kept), is_nan(new))), total(terms)
    )


def _require_windows(x: Node, windows: Sequence[Window]) -> None:
    fits = len(windows) == x.rank and all(min(w.size, w.stride, w.dilation) > 0 for w in windows)
    b.require(fits, "each axis needs a window with a positive size, stride and dilation", x)


def _running_axis(x: Node, windows: Sequence[Window]) -> tuple[int, bool] | None:
    """The axis along which the windows are all of its prefixes or, if the flag is set, all of its suffixes."""
    sliding = [axis for axis, window in enumerate(windows) if window != Window()]
    if len(sliding) != 1:
        return None
    window = windows[sliding[0]]
    reach = window.size - 1
    if window.size >= x.shape[sliding[0]] and window in (Window(reach + 1, low=reach), Window(reach + 1, high=reach)):
        return sliding[0], window.high > 0
    return None


def _trimmed(windows: Sequence[Window], extents: Sequence[int]) -> list[Window]:
    return [window.trimmed(extent) for window, extent in zip(windows, extents, strict=True)]


def _taps(x: Node, windows: Sequence[Window], fill: float, gaps: Sequence[int] | None = None) -> Node:
    """[*positions, *sizes]: every element of every window."""
    x = b.pad(x, fill, [w.low for w in windows], [w.high for w in windows], gaps)
    positions = [replace(w, low=0, high=0).positions(n) for w, n in zip(windows, x.shape, strict=True)]
    shape = [*positions, *(w.size for w in windows)]
    if all(w.size == 1 for w in windows):
        return b.reshape(b.slice_(x, [0] * x.rank, x.shape, [w.stride for w in windows]), shape)
    steps = list(zip(windows, row_major(x.shape), strict=True))
    return b.strided(x, shape, [w.stride * step for w, step in steps] + [w.dilation * step for w, step in steps])


def _present(x: Node, windows: Sequence[Window], gaps: Sequence[int]) -> Node | None:
    """Which of `_taps` are elements of `x`, unless all are."""
    present, positions = None, []
    for axis, (w, n, gap) in enumerate(zip(windows, x.shape, gaps, strict=True)):
        positions.append(w.positions(n + (n - 1) * gap))
        if w.low > 0 or w.high > 0 or gap:
            along = _taps(b.full([n], 1, DType.PRED), [w], 0, [gap])
            shape = [1] * (2 * x.rank)
            shape[axis], shape[x.rank + axis] = along.shape
            present = b.and_(present, b.reshape(along, shape)) if present else b.reshape(along, shape)
    return present and b.broadcast_to(present, [*positions, *(w.size for w in windows)])


def _choose(x: Node, windows: Sequence[Window], gaps: Sequence[int], select: Selector, labels: Node) -> Node:
    """The label of the tap that each window chooses, or -1 if it holds only padding."""

    def keep(left: Node, left_label: Node, right: Node, right_label: Node) -> list[Node]:
        stays = b.apply(select, left, right) if isinstance(select, Fn) else select(left, right)
        return [b.select(stays, left, right), b.select(stays, left_label, right_label)]

    taps = _taps(x, windows, 0, gaps)
    operands, tap_axes = [taps, b.broadcast_to(labels, taps.shape)], range(x.rank, taps.rank)
    if present := _present(x, windows, gaps):
        _, label, found = fold([*operands, present], tap_axes, skipping(keep))
        return b.select(found, label, -1)
    return fold(operands, tap_axes, keep)[1]
