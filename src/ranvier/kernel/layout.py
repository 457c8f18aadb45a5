"""Chooses the order in which each intermediate tensor lies in HBM.

The Tensor engine wants the summed axis across partitions, so a tensor that feeds it is best stored with that axis
outermost: channels before batch, features before tokens. A contraction can write either order at no cost. Rows are the
opposite: they must stay contiguous. A layout is therefore one range of a tensor's strides, moved to the front.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ranvier.affine import Affine
from ranvier.kernel.draft import Draft, Kind, Role, Use, Write
from ranvier.kernel.ir import Axes
from ranvier.kernel.steps import Tensor


class Front(NamedTuple):
    """The part of a row-major index with strides in [low, high)."""

    low: int
    high: int


def choose_layouts(drafts: Sequence[Draft], row_major: set[Tensor]) -> None:
    """Rewrites the indices of loads and stores in place."""
    readers: dict[Tensor, list[Use]] = defaultdict(list)
    writers: dict[Tensor, list[tuple[Draft, Write]]] = defaultdict(list)
    for draft in drafts:
        for use in draft.answered:
            if use.tensor:
                readers[use.tensor].append(use)
        for write in draft.writes:
            writers[write.tensor].append((draft, write))
    for tensor, writes in writers.items():
        if tensor not in row_major:
            front = _preferred(*writes[-1], readers[tensor])
            if front and front.high < tensor.size and tensor.size % front.high == 0:
                _move([*writes, *((use.draft, use) for use in readers[tensor])], front, tensor.size)


def _preferred(draft: Draft, write: Write, readers: list[Use]) -> Front | None:
    wishes = [front for use in readers for front in _wishes(use)]
    rows = [_front(use.draft, use.index, [use.draft.reduced]) for use in readers if use.draft.kind is Kind.ROWS]
    keeps_rows = not any(front and front.low == 1 for front in rows)
    transposing = keeps_rows and any(wish.low == 1 for wish in wishes)
    if draft.kind in (Kind.DOT, Kind.CONV):
        for feature in draft.features:
            front = _front(draft, write.index, [feature])
            if front and (transposing if front.low == 1 else draft.kind is Kind.CONV):
                return front
    if draft.kind is Kind.ATTENTION and transposing:
        return next(wish for wish in wishes if wish.low == 1)
    return next((wish for wish in wishes if wish.low > 1), None)


def _wishes(use: Use) -> list[Front]:
    draft = use.draft
    if use.role not in (Role.OPERAND, Role.HALO) or draft.kind is Kind.POOL:
        return []
    parts = draft.features if draft.kind is Kind.ATTENTION else [draft.reduced]
    fronts = [front for part in parts if (front := _front(draft, use.index, [part]))]
    return [front for front in fronts if front.low == 1 or draft.kind is Kind.CONV]


def _front(draft: Draft, index: Affine, parts: Iterable[Affine | None]) -> Front | None:
    """The strides of `index` that the axes of `parts` take up, from the smallest for as long as they are adjacent."""
    axes: Axes = tuple(axis for part in parts if part for axis in draft.space.axes(part))
    terms = draft.space.resolve(index).terms
    ranges = sorted((terms[axis], terms[axis] * axis.extent) for axis in axes if terms.get(axis, 0) > 0)
    if not ranges:
        return None
    low, high = ranges[0]
    for start, end in ranges[1:]:
        if start == high:
            high = end
    return Front(low, high)


def _move(accesses: list[tuple[Draft, Use | Write]], front: Front, size: int) -> None:
    """Moves `front` outermost in every access, unless that would leave one of them with a div or a mod."""
    count = front.high // front.low
    dims = [(front.low, size // front.high), (size // count, count), (1, front.low)]
    moved = [draft.space.walk(access.index, dims) for draft, access in accesses]
    if None not in moved:
        for (_, access), index in zip(accesses, moved, strict=True):
            assert index is not None
            access.index = index
