"""Tells apart the values of a norm whose sums of squares are kept compact."""

from typing import NamedTuple

from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Apply, Kernel, Literal, Reduction, by_kernel
from ranvier.schedule.builder.steps import as_load, skip_copies
from ranvier.schedule.columns.slabs import before_scaling, may_round
from ranvier.schedule.general import row_axes, wide_stores


class Roles(NamedTuple):
    compact: frozenset[int]
    """The sums of squares, and what is made of those alone."""
    held: dict[int, tuple[int, ...]]
    """The values along whole rows that get a panel, and for each the statistics that Tensor must bring to it."""
    wide: frozenset[int]
    """All the values that vary along a row."""


@by_kernel
def roles_of(kernel: Kernel) -> Roles | None:
    """None if it has no sum of squares, or stores a statistic."""
    return kernel.skeleton.recall((_roles, kernel.geometry), lambda: [_roles(kernel)])[0]


def _roles(kernel: Kernel) -> Roles | None:
    rows, columns = row_axes(kernel)
    compact = _compact(kernel)
    if not compact or len(wide_stores(kernel)) < len(kernel.stores):
        return None
    wide = {number for number, axes in enumerate(kernel.axes_of) if not set(axes).isdisjoint(columns)}
    whole = {number for number in wide if set(kernel.axes_of[number]) == {*rows, *columns}}
    terms = [kernel.values[number].args[0] for number in kernel.reductions]
    if not whole.issuperset([*terms, *(store.value for store in kernel.stores)]):
        return None
    uses = _uses(kernel)
    held: dict[int, tuple[int, ...]] = {}
    for number in sorted(wide):
        if not isinstance(kernel.values[number].op, Apply) or as_load(kernel, number) or not uses[number]:
            continue
        brought = _brought(kernel, number, compact, wide)
        if brought and number not in whole:
            return None
        if brought or (uses[number] > 1 and number in whole):
            held[number] = brought
    return None if any(may_round(kernel, each) for each in held) else Roles(frozenset(compact), held, frozenset(wide))


def _compact(kernel: Kernel) -> set[int]:
    found: set[int] = set()
    for number, (op, args, _) in enumerate(kernel.values):
        sources = [arg for arg in args if not isinstance(kernel.values[arg].op, Literal)]
        if may_round(kernel, args[0]) if isinstance(op, Reduction) else sources and found.issuperset(sources):
            found.add(number)
    return found


def _uses(kernel: Kernel) -> list[int]:
    """Of each value, by those that are not left out."""
    uses = [0] * len(kernel.values)
    for number, (_, args, _) in enumerate(kernel.values):
        for arg in set(args) if skip_copies(kernel, number) == number else ():
            uses[skip_copies(kernel, arg)] += 1
    for store in kernel.stores:
        uses[skip_copies(kernel, store.value)] += 1
    return uses


def _brought(kernel: Kernel, number: int, compact: set[int], wide: set[int]) -> tuple[int, ...]:
    pending, found = [arg for arg in kernel.values[number].args if arg not in wide], set()
    while pending:
        each = skip_copies(kernel, pending.pop())
        source = before_scaling(kernel, each) if kernel.values[each].dtype is DType.F32 else None
        if source is not None:
            pending.append(source)
        elif each in compact or each in kernel.reductions:
            found.add(each)
        else:
            pending += kernel.values[each].args
    return tuple(sorted(found))
