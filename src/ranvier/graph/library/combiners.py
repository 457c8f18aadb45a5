"""The functions that reductions, scatters and scans combine elements with."""

from collections.abc import Callable, Sequence

from ranvier.base.dtypes import DType
from ranvier.graph import build as b
from ranvier.graph import ops
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn

Combiner = Fn | Callable[..., Sequence[Node]]
"""A callable takes the left value of each operand, then the right ones, and works element by element."""

ON_PREDICATES = {Fn.ADD: Fn.OR, Fn.MAXIMUM: Fn.OR, Fn.MULTIPLY: Fn.AND, Fn.MINIMUM: Fn.AND}
"""What arithmetic means for `pred`."""


def reducer(combine: Combiner | None, dtype: DType) -> Fn | None:
    """The function of `Reduce` that `combine` stands for, if there is one."""
    if not isinstance(combine, Fn) or combine not in ops.REDUCERS:
        return None
    return ON_PREDICATES.get(combine, combine) if dtype is DType.PRED else combine


def combined(combine: Combiner, lefts: Sequence[Node], rights: Sequence[Node]) -> list[Node]:
    if not isinstance(combine, Fn):
        return list(combine(*lefts, *rights))
    pairs = zip(lefts, rights, strict=True)
    return [b.apply(reducer(combine, left.dtype) or combine, left, right) for left, right in pairs]


def with_initial(combine: Combiner, initials: Sequence[Node], values: Sequence[Node]) -> list[Node]:
    """Combines scalar `initials` into `values`, unless they are known to change nothing."""
    fn = reducer(combine, values[0].dtype)
    if fn and all(b.splat_value(initial) == b.identity(fn, initial.dtype) for initial in initials):
        return list(values)
    return combined(combine, [b.broadcast_to(initial, values[0].shape) for initial in initials], values)


def skipping(combine: Combiner) -> Combiner:
    """`combine` with one more operand, last: a predicate that is false where there is no element."""

    def merge(*values: Node) -> list[Node]:
        *lefts, has_left = values[: len(values) // 2]
        *rights, has_right = values[len(values) // 2 :]
        choices = zip(combined(combine, lefts, rights), lefts, rights, strict=True)
        merged = [b.select(has_right, b.select(has_left, both, right), left) for both, left, right in choices]
        return [*merged, b.or_(has_left, has_right)]

    return merge
