"""What kernels ask of the engines, and so what running them beside one another would save."""

from __future__ import annotations

from typing import NamedTuple

from ranvier.graph.ops import Chip
from ranvier.kernel.ir import Apply, Kernel, Kind, by_skeleton
from ranvier.schedule.cost import VECTOR_SHARE, Cost
from ranvier.target import ranges

UNHIDDEN = 0.6
"""The share of a host's own products that shows beside its other work."""
RAMP_NS = 3000
"""What the ends of a kernel take, if not its products but their results keep it busy."""
START_NS = 1000
OVERLAP = 8
"""The power of the norm by which the times of the engines combine."""
WORTH_PAIRING = 0.2
"""The share of the shorter side that a pair must hide."""

PRODUCTS = (Kind.MATMUL, Kind.CONVOLUTION)
_HOSTS = (*PRODUCTS, Kind.ATTENTION, Kind.ROWS, Kind.POOL, Kind.ELEMENTWISE)
_TABULATED = frozenset(fn for fn in Chip if fn is not Chip.RECIPROCAL and any(fn in each for each in ranges.TABLE_SETS))

Tables = frozenset[frozenset[str]] | None
"""The sets that would serve some activations, or None if any would."""


class Load(NamedTuple):
    """Of one kernel, or of a few in a row."""

    tensor_ns: float
    vector_ns: float
    dma_ns: float
    stall_ns: float
    """For which Vector and Scalar wait, even if nothing else does."""
    alone_ns: float
    tables: Tables
    can_host: bool
    can_be_guest: bool

    def then(self, other: Load) -> Load:
        return Load(
            self.tensor_ns + other.tensor_ns,
            self.vector_ns + other.vector_ns,
            self.dma_ns + other.dma_ns,
            self.stall_ns + other.stall_ns,
            self.alone_ns + other.alone_ns,
            _serving_both(self.tables, other.tables),
            self.can_host and other.can_host,
            self.can_be_guest and other.can_be_guest,
        )

    def saved_ns(self, guest: Load) -> int:
        """By running `guest` beside it. Two that need different tables would load them again and again."""
        clashes = self.tables is not None and guest.tables is not None and self.tables.isdisjoint(guest.tables)
        if clashes or not (self.can_host and guest.can_be_guest):
            return 0
        both = self.then(guest)
        saved = both.alone_ns - _overlapped(both.tensor_ns, both.dma_ns, both.vector_ns + both.stall_ns)
        return round(saved) if saved > WORTH_PAIRING * min(self.alone_ns, guest.alone_ns) else 0


def load_of(kernel: Kernel, cost: Cost) -> Load:
    vector_ns, is_product = VECTOR_SHARE * cost.vector_ns, kernel.kind in PRODUCTS
    stall_ns = 0 if is_product else UNHIDDEN * cost.tensor_ns + RAMP_NS
    alone_ns = _overlapped(cost.tensor_ns, cost.dma_ns, vector_ns + stall_ns)
    tables = _serving_both(_tables(kernel), ranges.table_sets(Chip.EXP) if kernel.kind is Kind.ATTENTION else None)
    can_host = kernel.kind in _HOSTS and (cost.tensor_ns < vector_ns or not is_product)
    can_be_guest = is_product and cost.tensor_ns > vector_ns
    return Load(cost.tensor_ns, vector_ns, cost.dma_ns, stall_ns, alone_ns, tables, can_host, can_be_guest)


def _overlapped(*times: float) -> float:
    return START_NS + float(sum(time**OVERLAP for time in times) ** (1 / OVERLAP))


@by_skeleton
def _tables(kernel: Kernel) -> Tables:
    tables = None
    for op, _, _ in kernel.values:
        if isinstance(op, Apply) and op.fn in _TABULATED:
            tables = _serving_both(tables, ranges.table_sets(op.fn))
    return tables


def _serving_both(one: Tables, other: Tables) -> Tables:
    if one is None or other is None:
        return other if one is None else one
    return one & other
