"""Picks a plan for a kernel by cost, and builds it."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ranvier.base.affine import Affine
from ranvier.graph.ops import Collective
from ranvier.kernel.ir import Kernel, Kind
from ranvier.machine.code import KernelCode
from ranvier.machine.cores import stored_by_first_core
from ranvier.machine.cost import busiest_ns
from ranvier.machine.footprint import fits_on_chip
from ranvier.machine.ir import Piece, instance_of, moved, must_unroll, unrolled_size
from ranvier.machine.order import order
from ranvier.machine.roll import fits_a_launch
from ranvier.schedule import collective, columns, indirect, microscaled, selection
from ranvier.schedule.attention import AttentionPlan
from ranvier.schedule.attention import plans as attention
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.homes import swap_halves
from ranvier.schedule.contraction import plans as contraction
from ranvier.schedule.cost import IMPOSSIBLE, Cost
from ranvier.schedule.estimate import roughly
from ranvier.schedule.general import plans as general
from ranvier.schedule.narrow import plans as narrow
from ranvier.schedule.operands import Operands
from ranvier.schedule.plan import Budget, Plan
from ranvier.schedule.seats import all_seated, sent_part

SHRINKINGS = (1, 0.8, 0.6, 0.4, 0.2, 0.1, 0.03, 0.01)
TOLERATED = 1.2
"""Rather than a plan that is slower than the best by more than this, a smaller version of the best is tried."""
CLOSE = 1.3
"""Estimates of two families that are no further apart than this may be in the wrong order."""

_CONTRACTIONS = (Kind.MATMUL, Kind.CONVOLUTION)


def _is_thin(kernel: Kernel, budget: Budget) -> bool:
    return all(search.is_thin for search in contraction.searches(kernel, budget))


def _proposals(kernel: Kernel, budget: Budget) -> Iterator[Plan]:
    if isinstance(last := kernel.values[-1].op, Collective):
        yield collective.plan(kernel, last, budget)
    elif kernel.kind in (Kind.GATHER, Kind.SCATTER):
        yield from indirect.propose(kernel, budget)
    elif kernel.kind is Kind.SELECTION:
        yield from selection.propose(kernel, budget)
    elif kernel.kind is Kind.MICROSCALED:
        yield from microscaled.propose(kernel, budget)
    elif kernel.kind is Kind.ATTENTION:
        yield from attention.propose(kernel, budget)
    elif narrow.is_pooled(kernel):
        yield from narrow.propose(kernel, budget)
    else:
        yield from narrow.propose(kernel, budget)
        tuned = list(contraction.propose(kernel, budget)) if kernel.kind in _CONTRACTIONS else []
        yield from tuned
        if not tuned or _is_thin(kernel, budget):
            yield from general.propose(kernel, budget)
            yield from columns.propose(kernel, budget)


def sketch_ns(kernel: Kernel, budget: Budget) -> float:
    return roughly(sketch(kernel, budget))


def sketch(kernel: Kernel, budget: Budget) -> Cost:
    """A kernel's cost, roughly and quickly: each family's best arrangement, with no search for block sizes."""
    if not all_seated(kernel):
        return IMPOSSIBLE
    if kernel.kind in (Kind.GATHER, Kind.SCATTER, Kind.SELECTION, Kind.MICROSCALED, Kind.COLLECTIVE):
        return Cost(dma_ns=min(plan.estimated_ns for plan in _proposals(kernel, budget)))
    if kernel.kind is Kind.ATTENTION:
        return min(attention.sketches(kernel, budget), key=roughly)
    best = narrow.sketch(kernel, budget)
    if narrow.is_pooled(kernel):
        return best
    searches = contraction.searches(kernel, budget) if kernel.kind in _CONTRACTIONS else []
    for search in sorted(searches, key=lambda search: roughly(search.work)):
        if roughly(search.work) >= roughly(best):
            break
        best = min(best, search.sketch(), key=roughly)
    if all(search.is_thin for search in searches):
        best = min([general.sketch(kernel, budget, best), *columns.sketches(kernel, budget)], key=roughly)
    return best


def schedule(kernel: Kernel, names: list[str], budget: Budget) -> KernelCode | None:
    """Estimates rank the plans. What a plan really takes of the chip is measured once it is built.

    If none fits, the estimates were low, and the search is repeated as if the chip were smaller.
    """
    code = _best_code(kernel, names, budget)
    body = code.body if code else ()
    if must_unroll(body) and unrolled_size(body) > budget.max_instructions:
        return _best_code(kernel, names, replace(budget, unrolled=False))
    return code


def _best_code(kernel: Kernel, names: list[str], budget: Budget) -> KernelCode | None:
    budget = replace(budget, sbuf_bytes=kernel.sbuf_bytes, tfloat=budget.tfloat and not kernel.precise)
    at_home = any(operand.home for operand in kernel.operands)
    if not all(sent_part(kernel, store) for store in kernel.stores if kernel.operands[store.operand].home):
        return None
    for share in SHRINKINGS[:3] if at_home else SHRINKINGS:
        smaller = replace(
            budget,
            sbuf_bytes=int(budget.sbuf_bytes * share),
            max_instructions=int(budget.max_instructions * max(share, 0.25)),
        )
        plans = sorted(_proposals(kernel, smaller), key=lambda plan: plan.estimated_ns)
        if at_home:
            plans = [plan for plan in plans if plan.estimated_ns < math.inf]
        rivals = _rivals(plans) if kernel.kind is Kind.ROWS and not budget.in_a_relay else []
        codes = [_build(kernel, plan, Operands(kernel, names), smaller) for plan in rivals]
        if fitting := [code for code in codes if _fits(code, budget)]:
            return min(fitting, key=lambda code: _ordered_ns(code, budget))
        built = []
        # A band's plan has no smaller version, so the others are measured against the best of themselves.
        resizable = [plan for plan in plans if not (isinstance(plan, AttentionPlan) and plan.band)] or plans
        for plan in [plan for plan in plans[:4] if plan.estimated_ns <= TOLERATED * resizable[0].estimated_ns]:
            code = _build(kernel, plan, Operands(kernel, names), smaller)
            if _fits(code, budget):
                if budget.optlevel < 3:
                    return code
                built.append((plan.estimated_ns + busiest_ns(code.pieces, budget.target), code))
        if built:
            return min(built, key=lambda pair: pair[0])[1]
    return None


def _rivals(plans: list[Plan]) -> list[Plan]:
    """The best plans of several families, if their estimates are too close to tell them apart."""
    close = [plan for plan in plans if plan.estimated_ns <= CLOSE * plans[0].estimated_ns]
    best = {type(plan): plan for plan in reversed(close)}
    return list(best.values()) if len(best) > 1 else []


def _ordered_ns(code: KernelCode, budget: Budget) -> float:
    """A short norm spends much of its time waiting, which only its instructions in their order show."""
    return order(code.body, budget.target, budget.sbuf_bytes - code.fetched_bytes)[1]


def _build(kernel: Kernel, plan: Plan, operands: Operands, budget: Budget) -> KernelCode:
    pieces = plan.build(operands, budget)
    builder = Builder(kernel, operands, budget, {})
    if swaps := [statement for store in kernel.stores for statement in swap_halves(builder, store)]:
        pieces.append(Piece((), (), tuple(swaps)))
    if kernel.replicated:
        pieces = [Piece(stored_by_first_core(p.prologue), p.grid, stored_by_first_core(p.body)) for p in pieces]
    if kernel.instances > 1:
        pieces = [_for_each_instance(piece, kernel, operands) for piece in pieces]
    written = frozenset(operands.own[number] for number in kernel.written)
    ahead = tuple(operands.fetch), tuple(operands.share)
    return KernelCode(plan.describe(), plan.estimated_ns, operands.bindings, written, *ahead, tuple(pieces))


def _for_each_instance(piece: Piece, kernel: Kernel, operands: Operands) -> Piece:
    pairs = zip(operands.own, kernel.operands, strict=True)
    moves = {buffer: Affine.of(instance_of(kernel.instances), operand.instance_step) for buffer, operand in pairs}
    return Piece(moved(piece.prologue, moves), piece.grid, moved(piece.body, moves))


def _fits(code: KernelCode, budget: Budget) -> bool:
    """A kernel that writes to a home is never cut in parts, so that no launch ends with the home half written."""
    if not all(fits_on_chip(piece, budget.sbuf_bytes - code.fetched_bytes) for piece in code.pieces):
        return False
    instructions = budget.max_instructions - code.overhead
    if code.writes_on_chip:
        return sum(unrolled_size(piece.statements()) for piece in code.pieces) <= instructions // 4
    return all(fits_a_launch(piece, instructions) for piece in code.pieces)
