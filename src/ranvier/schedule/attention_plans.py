"""Proposes how many heads, queries and keys attention holds on chip at once."""

import math
from collections.abc import Iterator

from ranvier.base.affine import Affine, ceil_div
from ranvier.kernel.ir import Attend, Axis, Contract, Kernel
from ranvier.schedule.attention import AttentionPlan, Scoring
from ranvier.schedule.contraction_plans import main_index, matmul_cycles
from ranvier.schedule.estimate import (
    INSTRUCTION_CYCLES,
    applied,
    duration,
    fetch_cost,
    fetched,
    share_of_busiest_core,
    staging_cost,
    store_cost,
)
from ranvier.schedule.plan import Machine
from ranvier.schedule.routes import Cost
from ranvier.schedule.tiles import Sizes, by_stride, extents, fill, ladder, pick_lanes, tile_count, volume
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS, PATTERN_FREE_DIMS

KEY_BLOCK_MAX = 4608
GROUP_SCORES = 2048
ROW_INSTRUCTIONS = 8
"""What each tile of queries spends on its maximum, its total and its scale."""


def propose(kernel: Kernel, machine: Machine) -> Iterator[AttentionPlan]:
    search = _Search(kernel, machine)
    plans = [plan for keys in search.key_blocks() for plan in search.plans(keys)]
    yield from sorted(plans, key=lambda plan: plan.estimated_ns)[:6]


def _scoring(kernel: Kernel, over: tuple[Axis, ...]) -> Scoring | None:
    op, args, _ = kernel.values[kernel.reductions[0]]
    if not isinstance(op, Contract):
        return None
    queries, keys = sorted(args, key=lambda arg: volume(extents(axis for axis in over if axis in kernel.axes_of[arg])))
    order = by_stride(op.over, main_index(kernel, keys) or Affine())
    return Scoring(kernel.reductions[0], queries, keys, op.over, pick_lanes(order, extents(order)))


class _Search:
    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        self.kernel, self.machine, axes_of = kernel, machine, kernel.axes_of
        op, (self.scores, self.values), _ = kernel.values[kernel.reductions[-1]]
        assert isinstance(op, Attend)
        self.scoring = scoring = _scoring(kernel, op.over)
        output, values = kernel.stores[-1].index, main_index(kernel, self.values) or Affine()
        keyed = {*axes_of[self.values], *(axes_of[scoring.keys] if scoring else ())}
        self.queries = by_stride([axis for axis in kernel.axes if axis not in keyed], output)
        self.lanes = pick_lanes(self.queries, extents(self.queries))
        wide = by_stride([axis for axis in kernel.axes if axis in keyed and axis not in axes_of[self.scores]], output)
        self.width = fill(wide, extents(wide), MATMUL_MOVING_MAX)
        self.heads = by_stride([axis for axis in kernel.axes if axis in keyed and axis not in self.width], values)
        self.keys = by_stride(op.over, values)
        self.key_lanes = fill(self.keys, extents(self.keys), PARTITIONS, balanced=False)
        self.matched = [axis for axis in self.keys if not scoring or axis not in axes_of[scoring.queries]]
        self.steps = len(applied(kernel, [self.scores]))
        self.score_loads = fetched(kernel, [self.scores])
        self.result_loads = fetched(kernel, [store.value for store in kernel.stores])

    def key_blocks(self) -> list[Sizes]:
        blocks = [
            block
            for block in ladder(self.keys, self.key_lanes)
            if volume(block) <= KEY_BLOCK_MAX and sum(size > 1 for size in block.values()) <= PATTERN_FREE_DIMS
        ]
        roomy = [block for block in blocks if 24 * volume(block) <= self.machine.sbuf_bytes] or blocks[:1]
        return roomy[::-1][: 1 + self.machine.optlevel]

    def plans(self, keys: Sizes) -> Iterator[AttentionPlan]:
        key_tile = fill(self.matched, keys, MATMUL_MOVING_MAX)
        one_head = dict.fromkeys(self.heads, 1)
        blocks = [one_head | queries for queries in ladder(self.queries, self.lanes)]
        blocks += [heads | extents(self.queries) for heads in ladder(self.heads, {})[1:]]
        for rung, block in enumerate(blocks):
            block = dict(reversed((self.width | {axis: block[axis] for axis in (*self.queries, *self.heads)}).items()))
            time, item = self._price(block, keys, key_tile)
            if time == math.inf and rung:
                return
            key_block = dict(reversed(keys.items()))
            yield AttentionPlan(
                self.kernel,
                self.scoring,
                self.lanes,
                self.width,
                key_tile,
                self.key_lanes,
                key_block,
                item,
                block,
                self._group(block, keys),
                time,
            )

    def _group(self, block: Sizes, keys: Sizes) -> Sizes:
        """As many tiles of queries as have about one long row of scores between them."""
        tile = self.lanes | self.width
        counts = {axis: ceil_div(size, tile.get(axis, 1)) for axis, size in block.items()}
        at_once = fill(list(reversed(block)), counts, GROUP_SCORES // volume(keys), len(block))
        return {axis: min(size, tile.get(axis, 1) * at_once.get(axis, 1)) for axis, size in block.items()}

    def _price(self, block: Sizes, keys: Sizes, key_tile: Sizes) -> tuple[float, Sizes]:
        kernel, machine, scoring = self.kernel, self.machine, self.scoring
        dtype = kernel.values[self.values].dtype
        sizes = block | keys | extents(scoring.summed if scoring else ())
        passes = tile_count(extents(keys), keys)
        rows = tile_count(block, self.lanes | self.width)
        turns = tile_count(keys, self.key_lanes)

        per_keys = staging_cost(kernel, self.values, sizes, self.key_lanes, machine)
        per_block = Cost(sbuf_bytes=4 * rows * (volume(self.width) + 2) * (passes > 1))
        per_both = Cost()
        tensor = rows * turns * PARTITIONS + matmul_cycles(
            block | keys, self.lanes | self.key_lanes, self.width, dtype, machine
        )
        if scoring:
            per_keys = per_keys.plus(staging_cost(kernel, scoring.keys, sizes, scoring.depth, machine))
            per_block = per_block.plus(staging_cost(kernel, scoring.queries, sizes, scoring.depth, machine))
            scored = {axis: size for axis, size in sizes.items() if axis not in self.width}
            tensor += matmul_cycles(scored, self.lanes | scoring.depth, key_tile, dtype, machine)
        for number in self.score_loads:
            per_both = per_both.plus(fetch_cost(kernel, number, sizes, self.lanes, machine))
        for number in self.result_loads:
            per_block = per_block.plus(fetch_cost(kernel, number, sizes, self.lanes, machine))
        for store in kernel.stores:
            per_block = per_block.plus(store_cost(kernel, store, sizes, self.lanes, machine))
        small = ROW_INSTRUCTIONS * (2 if passes > 1 else 1)
        vector = rows * (volume(keys) * (2.5 + self.steps) + small * INSTRUCTION_CYCLES)
        depth = tile_count(extents(scoring.summed), scoring.depth) if scoring else 0
        length = rows * (tile_count(keys, key_tile) * (depth + 2 + 2 * self.steps) + 3 * turns + small)
        grouped = tile_count(self._group(block, keys), self.lanes | self.width)
        scratch = grouped * volume(keys) * (4 + 2 * dtype.bytes)
        per_both = per_both.plus(Cost(0, tensor, vector, scratch + 4 * MATMUL_MOVING_MAX * self.steps, length))

        first = per_keys.plus(per_block).plus(per_both)
        if first.sbuf_bytes > machine.sbuf_bytes or first.instructions > machine.block_instructions:
            return math.inf, block
        counts = {axis: ceil_div(axis.extent, block[axis]) for axis in self.queries}
        blocks = tile_count(extents(block), block)
        at_once = 1 if passes > 1 else machine.block_instructions // first.instructions
        if blocks // volume(counts) % machine.cores:
            at_once = min(at_once, ceil_div(volume(counts), machine.cores))
        group = fill(self.queries, counts, at_once, len(counts))
        item = {axis: min(axis.extent, size * group.get(axis, 1)) for axis, size in block.items()}
        items = tile_count(extents(item), item)
        total = Cost().plus(per_keys, items * passes).plus(per_block, blocks).plus(per_both, blocks * passes)
        crowding = max(0.0, (2 * first.sbuf_bytes + scratch) / machine.sbuf_bytes - 1)
        return duration(total, machine) * share_of_busiest_core(items, machine) * (
            1 + crowding / 4
        ) + first.dma_ns, item
