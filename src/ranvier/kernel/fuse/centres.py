"""Fuses an op that reduces (rows, a window, a dot, a convolution, attention) as the centre of a kernel."""

import math
from collections.abc import Callable, Collection, Sequence

from ranvier.base.affine import Affine, row_major
from ranvier.base.dtypes import DType
from ranvier.graph import build, ops
from ranvier.graph.fit.windows import slides_over_halo
from ranvier.graph.ir import Node, beneath_views
from ranvier.kernel import ir
from ranvier.kernel.fuse.draft import Role, Use
from ranvier.kernel.ir import Kind
from ranvier.kernel.space import covers, enumerate_axes, flatten

Demand = Callable[[Use, Node, Affine, Role], Use]
"""Asks, on behalf of a use, for an element of one of its node's operands."""

SCORE_DEPTH_MAX = 1024
"""Attention keeps whole queries and keys on chip, so a deeper dot is left to its own kernel."""


def can_centre(use: Use, node: Node) -> bool:
    """Whether a contraction with the shape of `node` would have the kernel to itself, and be computed just once."""
    draft = use.draft
    if use.role is Role.SCORES:
        domain = draft.scores
    else:
        domain = draft.root if use.role is Role.BODY and draft.kind is Kind.ELEMENTWISE else None
    index = draft.space.resolve(use.index)
    if domain is None or not covers(index, node.size):
        return False
    return index.terms.keys() == draft.space.resolve(domain).terms.keys()


def fuse_reduction(use: Use, node: Node, demand: Demand, pooled: Collection[Node]) -> bool:
    """Answers `use` by computing `node` in place. Always succeeds for the root of a new draft."""
    op = node.op
    if use.role is Role.POOLED:
        return isinstance(op, ops.Conv) and node in pooled and _conv(use, node, op, demand)
    if isinstance(op, ops.Reduce):
        return _rows(use, node, op, demand)
    if not can_centre(use, node):
        return False
    if isinstance(op, ops.Dot):
        return (use.role is Role.BODY or node.args[0].shape[2] <= SCORE_DEPTH_MAX) and _dot(use, node, demand)
    if use.role is not Role.BODY:
        return False
    if isinstance(op, ops.Attend):
        return _attend(use, node, op, demand)
    if isinstance(op, ops.Conv):
        return _conv(use, node, op, demand)
    assert isinstance(op, ops.ReduceWindow)
    return _pool(use, node, op, demand, Role.POOLED if node.args[0] in pooled else Role.HALO)


def expect_rows(use: Use, rows: int, length: int) -> None:
    """Makes a kernel one of rows before it meets their reduction, so that it can store a statistic of each."""
    draft = use.draft
    if use.role is Role.BODY and draft.kind is Kind.ELEMENTWISE and draft.size == rows * length:
        index = draft.space.resolve(use.index)
        if covers(index, rows):
            draft.kind = Kind.ROWS
            draft.along = enumerate_axes(tuple(axis for axis in draft.axes if axis not in index.terms))


def _rows(use: Use, node: Node, op: ops.Reduce, demand: Demand) -> bool:
    """Reduces along the kernel's other axes where there are any, so that a row is read once for all its uses."""
    draft, space, source = use.draft, use.draft.space, node.args[0]
    if use.role is not Role.BODY or draft.kind not in (Kind.ELEMENTWISE, Kind.ROWS):
        return False
    length = source.size // node.size
    kept = space.axes(use.index)
    others = tuple(axis for axis in draft.axes if axis not in kept)
    along = draft.along or (enumerate_axes(others) if others else space.fresh(length))
    over = space.axes(along)
    rows = {axis for axis in draft.axes if axis not in over}
    if rows != set(kept) or math.prod(axis.extent for axis in over) != length:
        return False
    if math.prod(axis.extent for axis in kept) > node.size:
        return False
    dims = list(enumerate(zip(row_major(source.shape), source.shape, strict=True)))
    row = space.walk(use.index, [dim for axis, dim in dims if axis not in op.axes])
    column = space.walk(along, [dim for axis, dim in dims if axis in op.axes])
    if row is None or column is None:
        return False
    draft.kind, draft.along = Kind.ROWS, along
    use.op, use.args = ir.Fold(op.fn, over, kept), (demand(use, source, row + column, Role.BODY),)
    return True


def _before_widening(operand: Node) -> Node:
    widens = operand.op == ops.Native(ops.Chip.COPY) and operand.dtype.bytes == 2
    return operand.args[0] if widens and operand.args[0].dtype in (DType.F8E4M3, DType.F8E5M2) else operand


def _operands(dot: Node) -> list[Node]:
    """The Tensor engine takes 8-bit floats as they are. They transpose slowly, so that is for weights, or for both."""
    narrow = [_before_widening(arg) for arg in dot.args]
    if all(each.dtype.bytes == 1 for each in narrow):
        return narrow
    pairs = zip(narrow, dot.args, strict=True)
    return [new if isinstance(beneath_views(new).op, ops.Prepared | ops.Gather) else old for new, old in pairs]


def _dot(use: Use, node: Node, demand: Demand) -> bool:
    draft, space, (left, right) = use.draft, use.draft.space, _operands(node)
    digits = space.digits(use.index, node.shape)
    if digits is None:
        return False
    batch, m, n = digits
    k = space.fresh(left.shape[2])
    if use.role is Role.SCORES:
        draft.scores = None
    else:
        draft.kind = Kind.MATMUL
    use.op = ir.Contract(space.axes(k), space.axes(use.index))
    use.args = (
        demand(use, left, flatten([batch, m, k], left.shape), Role.OPERAND),
        demand(use, right, flatten([batch, k, n], right.shape), Role.OPERAND),
    )
    return True


def _attend(use: Use, node: Node, op: ops.Attend, demand: Demand) -> bool:
    draft, space, (scores, values) = use.draft, use.draft.space, node.args
    digits = space.digits(use.index, node.shape)
    if digits is None:
        return False
    batch, query, width = digits
    key = space.fresh(values.shape[1])
    draft.kind, draft.scores = Kind.ATTENTION, flatten([batch, query, key], scores.shape)
    use.op = ir.Attend(space.axes(key), space.axes(use.index), op.zero_masked_rows, op.log_sums)
    use.args = (
        demand(use, scores, draft.scores, Role.SCORES),
        demand(use, values, flatten([batch, key, width], values.shape), Role.OPERAND),
    )
    return True


def _conv(use: Use, node: Node, op: ops.Conv, demand: Demand) -> bool:
    draft, space, filters = use.draft, use.draft.space, node.args[1]
    features, channels = filters.shape[0] // op.groups, filters.shape[1]
    digits = space.digits(use.index, [node.shape[0], op.groups, features, *node.shape[2:]])
    if digits is None:
        return False
    batch, group, feature, *places = (digit.substitute(draft.pooled) for digit in digits)
    channel = space.fresh(channels)
    windows = (ops.Window(), ops.Window(), *op.windows)
    slid = _slide(use, node, windows, [batch, group * channels + channel, *places], 0, demand, Role.HALO)
    if slid is None:
        return False
    pixel, taps = slid
    filter_index = flatten([group * features + feature, channel, *taps[2:]], filters.shape)
    draft.kind = Kind.CONVOLUTION
    over = tuple(axis for part in (channel, *taps) for axis in space.axes(part))
    use.op = ir.Contract(over, space.axes(use.index.substitute(draft.pooled)))
    use.args = (pixel, demand(use, filters, filter_index, Role.OPERAND))
    return True


def _pool(use: Use, node: Node, op: ops.ReduceWindow, demand: Demand, role: Role) -> bool:
    space = use.draft.space
    places = space.digits(use.index, node.shape)
    slid = places and _slide(use, node, op.windows, places, build.identity(op.fn, node.args[0].dtype), demand, role)
    if not slid:
        return False
    element, taps = slid
    use.draft.kind = Kind.POOL
    if role is Role.POOLED:
        assert isinstance(element.op, ir.Halo)
        use.draft.pooled = dict(element.op.positions)
    use.op = ir.Fold(op.fn, tuple(axis for tap in taps for axis in space.axes(tap)), space.axes(use.index))
    use.args = (element,)
    return True


def _slide(
    use: Use,
    node: Node,
    windows: Sequence[ops.Window],
    places: Sequence[Affine],
    fill: float,
    demand: Demand,
    role: Role,
) -> tuple[Use, list[Affine]] | None:
    """The element of the first operand under each tap of a sliding window, and the index of the tap on each axis."""
    space, image = use.draft.space, node.args[0]
    taps = [space.fresh(window.size) for window in windows]
    positions = [
        place * window.stride + tap * window.dilation + -window.low
        for place, tap, window in zip(places, taps, windows, strict=True)
    ]
    if role is not Role.POOLED and not slides_over_halo(node):
        return demand(use, image, flatten(positions, image.shape), Role.OPERAND), taps
    sliding = [axis for axis, window in enumerate(windows) if window != ops.Window()]
    if use.role is not Role.POOLED and any(len(places[axis].terms) > 1 for axis in sliding):
        return None
    halo = []
    for axis in sliding:
        inner = ir.Axis(f"{'p' if role is Role.POOLED else 'u'}{axis}", image.shape[axis])
        halo.append((inner, positions[axis]))
        space.rigid.update((inner, *positions[axis].terms))
        positions[axis] = Affine.of(inner)
    element = Use(use.draft, use.index, Role.OPERAND, image.dtype, ir.Halo(tuple(halo), fill, (0,) * len(halo)))
    element.args = (demand(use, image, flatten(positions, image.shape), role),)
    return element, taps
