"""Whether a NaN in one channel spoils all the channels of its place anyway, whatever is made of a tensor."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ranvier.graph import ops
from ranvier.graph.ir import Graph, Node
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.rewriter import fn_of

_LONGEST_PATH = 16
_FOLLOWED_MAX = 64
_AFFINE = (Fn.ADD, Fn.SUBTRACT, Fn.MULTIPLY)
_BOUNDING = (Fn.DIVIDE, Fn.MINIMUM, Fn.TANH, Fn.SIGMOID)
"""These may make a finite number of +Inf."""
_KEEPING_NANS = (*_AFFINE, *_BOUNDING, Fn.MAXIMUM, Fn.SILU, Fn.MISH, Fn.GELU, Fn.GELU_TANH)

Users = Mapping[Node, Sequence[Node | None]]
"""None stands for the graph's caller."""


def users_in(graph: Graph) -> Users:
    users: dict[Node, list[Node | None]] = defaultdict(list)
    for node in graph.nodes:
        for arg in dict.fromkeys(node.args):
            users[arg].append(node)
    for output in graph.outputs:
        users[output].append(None)
    return users


def nans_are_mixed(x: Node, axis: int, users: Users, *, unbounded: bool = False) -> bool:
    """Whether every use of `x` keeps its NaNs, and its channels apart, up to a sum over all of those.

    If `unbounded`, each must keep +Inf too.
    """
    pending, axes = [x], {x: axis}
    while pending:
        node = pending.pop()
        if _is_normalised(node, axes[node], users):
            continue
        for user in users[node]:
            if user and _sums_the_channels(user, node, axes[node]):
                continue
            moved = _channel_axis(user, node, axes[node]) if user else None
            if not user or moved is None or axes.get(user, moved) != moved or len(axes) == _FOLLOWED_MAX:
                return False
            if unbounded and fn_of(user) in _BOUNDING:
                return False
            pending += [] if user in axes else [user]
            axes[user] = moved
    return True


def _sums_the_channels(user: Node, x: Node, axis: int) -> bool:
    match user.op:
        case ops.Conv(groups=1):
            return axis == 1 and user.args[1] is not x
        case ops.Dot():
            return axis == 2 and user.args[1] is not x
        case ops.Reduce(Fn.ADD, axes):
            return axis in axes
    return False


def _channel_axis(user: Node, x: Node, axis: int) -> int | None:
    """Where the channels lie in `user`, if it treats them all alike and keeps each NaN."""
    match user.op:
        case ops.Convert() if user.dtype.is_float and user.dtype.bytes > 1:
            return axis
        case ops.Elementwise(fn) if fn in _KEEPING_NANS:
            return axis
        case ops.Transpose(permutation):
            return permutation.index(axis)
        case ops.Broadcast(axes):
            return axes[axis]
        case ops.Reshape():
            wanted = x.shape[axis], math.prod(x.shape[axis:])
            return next((n for n in range(user.rank) if (user.shape[n], math.prod(user.shape[n:])) == wanted), None)
        case ops.Reduce(Fn.ADD, axes):
            return axis - sum(other < axis for other in axes)
        case ops.Concatenate(joined) if joined != axis:
            return axis
        case ops.Conv(groups=groups) if axis == 1 and groups == x.shape[1] == user.shape[1] and user.args[1] is not x:
            return axis
    return None


def infinities_are_mixed(x: Node, axis: int, users: Users) -> bool:
    """Whether `x` goes straight to a layer norm, which makes NaNs of an Inf too."""
    for _ in range(_LONGEST_PATH):
        user, *others = users[x]
        if others or user is None:
            return _is_normalised(x, axis, users)
        if isinstance(user.op, ops.Transpose):
            axis = user.op.permutation.index(axis)
        elif not user.dtype.is_float or not (isinstance(user.op, ops.Convert) or fn_of(user) in _AFFINE):
            return False
        x = user
    return False


def _is_normalised(x: Node, axis: int, users: Users) -> bool:
    """Whether `x` is only centred along `axis` and then scaled by a function of its variance there."""
    total, centred = _sum_and_other(axis, users[x])
    if not total or not centred or fn_of(centred) is not Fn.SUBTRACT or not _leads_to(total, centred, users):
        return False
    square, *scaled = sorted(users[centred], key=lambda user: user is None or user.args != (centred, centred))
    if square is None or len(scaled) != 1 or scaled[0] is None:
        return False
    variance, other = _sum_and_other(axis, users[square])
    multiplies = fn_of(square) is fn_of(scaled[0]) is Fn.MULTIPLY
    return multiplies and variance is not None and other is None and _leads_to(variance, scaled[0], users)


def _sum_and_other(axis: int, its_users: Sequence[Node | None]) -> tuple[Node | None, Node | None]:
    sums = [user for user in its_users if user and user.op == ops.Reduce(Fn.ADD, (axis,))]
    others = [user for user in its_users if user not in sums]
    if len(sums) != 1 or others[1:] or None in others:
        return None, None
    return sums[0], others[0] if others else None


def _leads_to(statistic: Node, end: Node, users: Users) -> bool:
    """Whether a statistic is used nowhere but in `end`, after steps that keep a NaN."""
    for _ in range(_LONGEST_PATH):
        user, *others = users[statistic]
        if user is end or others or user is None:
            return user is end and not others
        keeps_nan = fn_of(user) in (*_AFFINE, Fn.RSQRT) or isinstance(user.op, ops.Reshape | ops.Broadcast)
        if not keeps_nan:
            return False
        statistic = user
    return False
