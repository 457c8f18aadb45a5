"""Chooses the order in which each intermediate tensor lies in HBM.

The Tensor engine wants the summed axis across partitions, so a tensor that feeds it is best stored with that axis
outermost: channels before batch, features before tokens. A contraction can write either order at no cost. Rows are the
opposite: they must stay contiguous. A layout is therefore some ranges of a tensor's strides, moved to the front.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from ranvier.base.affine import Affine, row_major
from ranvier.kernel.draft import Draft, Kind, Role, Use, Write
from ranvier.kernel.ir import Axis
from ranvier.kernel.steps import Tensor

INTERLEAVED_BYTES = 64
"""Parts that are joined more finely than this are stored apart, and interleaved on chip by their reader."""
SHORT_RUN_BYTES = 512
"""DMA moves runs this short at well under its full rate."""

Front = list[tuple[int, int]]
"""Ranges [low, high) of the strides of a row-major index, in the order in which they are to lead."""


def choose_layouts(drafts: Sequence[Draft], fixed: set[Tensor]) -> None:
    """Rewrites the indices of loads and stores in place. Tensors in `fixed` stay row-major."""
    readers: dict[Tensor, list[Use]] = defaultdict(list)
    writers: dict[Tensor, list[tuple[Draft, Write]]] = defaultdict(list)
    for draft in drafts:
        for use in draft.answered:
            if use.tensor:
                readers[use.tensor].append(use)
        for write in draft.writes:
            writers[write.tensor].append((draft, write))
    for tensor, writes in writers.items():
        if tensor not in fixed and (front := _preferred(*writes[-1], readers[tensor])):
            _move([*writes, *((use.draft, use) for use in readers[tensor])], front, tensor.size)


def _preferred(draft: Draft, write: Write, readers: list[Use]) -> Front | None:
    if draft.joint and write is draft.writes[0] and draft.joint[1] * write.tensor.dtype.bytes <= INTERLEAVED_BYTES:
        return [draft.joint]
    wishes = [front for use in readers for front in _wishes(use)]
    rows = [_front(use.draft, use.index, use.draft.reduced) for use in readers if use.draft.kind is Kind.ROWS]
    transposed = [] if any(map(_is_innermost, rows)) else [wish for wish in wishes if _is_innermost(wish)]
    if draft.kind in (Kind.DOT, Kind.CONV):
        for feature in draft.features:
            front = _front(draft, write.index, feature)
            if transposed if _is_innermost(front) else draft.kind is Kind.CONV:
                return front
    if draft.kind is Kind.DOT:
        if all(use.role is Role.SCORES for use in readers):
            return _like_source(draft, write, Role.OPERAND)
        first, second = (_front(draft, write.index, feature) for feature in draft.features)
        if (
            _is_innermost(second)
            and math.prod(high // low for low, high in second) * write.tensor.dtype.bytes <= SHORT_RUN_BYTES
        ):
            return first
    if draft.kind is Kind.ATTENTION:
        return next(iter(transposed), None)
    wish = next((wish for wish in wishes if not _is_innermost(wish)), None)
    if wish is None and draft.kind in (Kind.ELEMENTWISE, Kind.ROWS) and write is draft.writes[0]:
        return _like_source(draft, write, Role.BODY)
    return wish


def _like_source(draft: Draft, write: Write, role: Role) -> Front | None:
    """The order of the largest tensor that a kernel reads, with any new axes in place of the summed ones.

    So element-wise work keeps a layout, and a term of attention's scores lies as the queries that it is made from.
    """
    loads = [use for use in draft.loads() if use.role is role]
    source = max(loads, key=lambda use: use.tensor.size if use.tensor else 0, default=None)
    if source is None or not source.moved:
        return None
    strides, written = draft.space.resolve(source.index).terms, draft.space.resolve(write.index).terms
    if role is Role.BODY and (strides.keys() != written.keys() or _innermost(strides) != _innermost(written)):
        return None
    summed = min((strides.get(axis, 0) for axis in draft.space.axes(draft.reduced or Affine())), default=0)
    order = sorted(written, key=lambda axis: (-strides.get(axis, summed), -written[axis]))
    return [(written[axis], written[axis] * axis.extent) for axis in order]


def _innermost(strides: dict[Axis, int]) -> Axis | None:
    return min(strides, key=strides.__getitem__, default=None)


def _is_innermost(front: Front) -> bool:
    return any(low == 1 for low, _ in front)


def _wishes(use: Use) -> list[Front]:
    draft = use.draft
    if use.role not in (Role.OPERAND, Role.HALO) or draft.kind is Kind.POOL:
        return []
    parts = draft.features if draft.kind is Kind.ATTENTION else [draft.reduced]
    fronts = [front for part in parts if (front := _front(draft, use.index, part))]
    return [front for front in fronts if _is_innermost(front) or draft.kind is Kind.CONV]


def _front(draft: Draft, index: Affine, part: Affine | None) -> Front:
    """The strides of `index` that the axes of `part` take up."""
    terms = draft.space.resolve(index).terms
    front: Front = []
    for axis in draft.space.axes(part) if part else ():
        if terms.get(axis, 0) > 0:
            low, high = terms[axis], terms[axis] * axis.extent
            front.append((low, front.pop()[1] if front and front[-1][0] == high else high))
    return front


def _move(accesses: list[tuple[Draft, Use | Write]], front: Front, size: int) -> None:
    """Moves `front` outermost in every access, unless that would leave one of them with a div or a mod."""
    cuts = sorted({1, size, *(cut for pair in front for cut in pair)})
    ranges = list(pairwise(cuts))[::-1]
    if cuts[-1] > size or any(high % low for low, high in ranges) or len(set(ranges) & set(front)) < len(front):
        return
    order = [*front, *(pair for pair in ranges if pair not in front)]
    strides = dict(zip(order, row_major(high // low for low, high in order), strict=True))
    dims = [(strides[low, high], high // low) for low, high in ranges]
    moved = [draft.space.walk(access.index, dims) for draft, access in accesses]
    if None not in moved:
        for (_, access), index in zip(accesses, moved, strict=True):
            assert index is not None
            access.index, access.moved = index, True
