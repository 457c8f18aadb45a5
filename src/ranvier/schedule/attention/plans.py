"""Proposes how many heads, queries and keys attention holds on chip at once."""

from collections.abc import Iterator

from ranvier.base.affine import ceil_div
from ranvier.base.dtypes import DType
from ranvier.kernel.ir import Attend, Axis, Kernel
from ranvier.schedule.attention import AttentionPlan
from ranvier.schedule.attention.band import ROW_MAX, Band, band_of
from ranvier.schedule.attention.biases import bias_cost, linear_form
from ranvier.schedule.attention.costs import Row, row_cost
from ranvier.schedule.attention.roles import Roles
from ranvier.schedule.attention.scores import BANKS
from ranvier.schedule.attention.short import plans as short
from ranvier.schedule.attention.short.plans import CROWDING
from ranvier.schedule.builder.transpose import can_turn_by_dma
from ranvier.schedule.contraction.tiles import matmuls_ns
from ranvier.schedule.cost import Cost
from ranvier.schedule.estimate import STEPS_IN_A_PASS, applied, block_cost, duration, fetch_cost, fetched, staging_cost
from ranvier.schedule.plan import Budget, Plan
from ranvier.schedule.tiles import Sizes, extents, fill, ladder, tile_count, volume
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS, PATTERN_FREE_DIMS

BANDED_TILES_MAX = 40_000
"""Each tile of scores under a band has instructions of its own. This many make a causal head of 32,768 tokens."""
KEY_BYTES = 26
"""The SBUF that one key's score takes in all its forms, with room for the next queries' too."""
GROUP_SCORES = 2048
GROUPS_MIN = 6
"""Fewer in a block would not fill its pipeline."""
ROW_INSTRUCTIONS = 8
"""What each tile of queries spends on its maximum, its total and its scale."""
TURNED_BY_DMA_MIN = 512
"""Rows of fewer keys are done before a transfer would start."""


def propose(kernel: Kernel, budget: Budget) -> Iterator[Plan]:
    searches = _searches(kernel, budget)
    yield from searches[0].banded()
    yield from short.propose(kernel, budget)
    plans = [plan for search in searches for keys in search.key_blocks() for plan in search.plans(keys)]
    yield from sorted(plans, key=lambda plan: plan.estimated_ns)[:6]


def sketches(kernel: Kernel, budget: Budget) -> Iterator[Cost]:
    """As if one block held everything."""
    for search in _searches(kernel, budget):
        block, keys = extents(kernel.axes), extents(search.keys)
        per_keys, per_block = search.staging(block, keys)
        yield per_keys.plus(per_block).plus(search.meeting(block, keys, search.band))
    yield from short.sketches(kernel, budget)


def _searches(kernel: Kernel, budget: Budget) -> list["_Search"]:
    """One in which Tensor adds the biases, if it can, and one in which Vector does."""
    first = _Search(kernel, budget, adds_by_tensor=True)
    return [first, _Search(kernel, budget, adds_by_tensor=False)] if first.form else [first]


def working_bytes(kernel: Kernel) -> int:
    """The SBUF that it needs to take its rows whole, and to overlap one with the next."""
    op = kernel.values[kernel.reductions[-1]].op
    assert isinstance(op, Attend)
    return KEY_BYTES * min(ROW_MAX, volume(extents(op.over)))


def _useful_band(kernel: Kernel, scores: int, keys: list[Axis], queries: list[Axis]) -> Band | None:
    """One that leaves out some tiles but no whole row of them, and whose tiles are few enough to unroll."""
    band = band_of(kernel, scores, keys[0]) if len(keys) == 1 else None
    if band is None or band.query not in queries or not 1 < band.query.extent / PARTITIONS <= BANDED_TILES_MAX:
        return None
    lengths = [len(row) for row in band.rows()]
    return band if 0 < min(lengths) < band.key.extent and sum(lengths) <= PARTITIONS * BANDED_TILES_MAX else None


class _Search(Roles):
    def __init__(self, kernel: Kernel, budget: Budget, *, adds_by_tensor: bool) -> None:
        super().__init__(kernel)
        self.budget = budget
        self.band = _useful_band(kernel, self.scores, self.keys, self.queries) if self.scoring else None
        self.lanes = {self.band.query: PARTITIONS} if self.band else self.lanes
        # Shorter rows share a bank, which then can hold no sum of several steps.
        is_long = volume(extents(self.keys)) > PARTITIONS
        form = linear_form(self, budget.target) if adds_by_tensor and is_long and not self.band else None
        self.form = form if form and form.matmuls else None
        self.score_loads = [] if self.form else fetched(kernel, [self.scores])

    def banded(self) -> Iterator[AttentionPlan]:
        if self.band and self.matched == self.keys:
            yield self._banded(self.band, {})
            if seated := self.seated_heads():
                yield self._banded(self.band, seated)

    def _banded(self, band: Band, heads: Sizes) -> AttentionPlan:
        keys = extents(self.keys)
        one_head = dict.fromkeys((*self.queries, *self.heads), 1) | {band.query: len(band.query_blocks()[0])}
        block = dict(reversed((self.width | one_head | heads).items()))
        (per_keys, per_block), per_both = self.staging(block, keys), self.meeting(block, keys, band)
        blocks = tile_count(extents(block), block)
        total = Cost().plus(per_keys, tile_count(extents(self.heads), heads)).plus(per_block, blocks)
        draining = blocks * per_both.working_ns / tile_count(block, self.lanes | self.width)
        return AttentionPlan(
            kernel=self.kernel,
            scoring=self.scoring,
            form=None,
            lanes=self.lanes,
            width=self.width,
            key_tile=fill(self.keys, keys, MATMUL_MOVING_MAX, balanced=False),
            key_lanes=self.key_lanes,
            key_block=keys,
            item=block | extents(self.queries) | {band.query: block[band.query]},
            block=block,
            group=block | dict.fromkeys(heads, 1),
            turns_by_dma=self._turns_by_dma({band.key: band.longest}),
            band=band,
            estimated_ns=duration(total.plus(per_both, blocks)) + draining,
        )

    def key_blocks(self) -> list[Sizes]:
        blocks = [
            block
            for block in ladder(self.keys, self.key_lanes)
            if volume(block) <= ROW_MAX and sum(size > 1 for size in block.values()) <= PATTERN_FREE_DIMS
        ]
        roomy = [block for block in blocks if KEY_BYTES * volume(block) <= self.budget.sbuf_bytes] or blocks[:1]
        return roomy[::-1][: 1 + self.budget.optlevel]

    def plans(self, keys: Sizes) -> Iterator[AttentionPlan]:
        yield from self._plans_from({}, keys)
        if seated := self.seated_heads():
            yield from self._plans_from(seated, keys)

    def _plans_from(self, least_heads: Sizes, keys: Sizes) -> Iterator[AttentionPlan]:
        for block in self.blocks(least_heads):
            priced = self._price(block, keys)
            if priced is None:
                return
            yield AttentionPlan(
                kernel=self.kernel,
                scoring=self.scoring,
                form=self.form,
                lanes=self.lanes,
                width=self.width,
                key_tile=self._key_tile(keys),
                key_lanes=self.key_lanes,
                key_block=dict(reversed(keys.items())),
                item=priced[1],
                block=block,
                group=self._group(block, keys),
                turns_by_dma=self._turns_by_dma(keys),
                band=None,
                estimated_ns=priced[0],
            )

    def _key_tile(self, keys: Sizes) -> Sizes:
        """Whole banks can leave PSUM together."""
        return fill(self.matched, keys, MATMUL_MOVING_MAX, balanced=len(keys) > 1)

    def _turns_by_dma(self, keys: Sizes) -> bool:
        dtype = self.kernel.values[self.values].dtype
        in_line = keys.keys() == self.key_lanes.keys() and self.matched == self.keys
        long_rows = in_line and volume(keys) >= TURNED_BY_DMA_MIN
        return long_rows and can_turn_by_dma(self.lanes, self.key_lanes, dtype, self.budget.target)

    def _group(self, block: Sizes, keys: Sizes) -> Sizes:
        """As many tiles of queries as have about one long row of scores between them.

        Transfers that transpose into one tile would wait for each other.
        """
        tile = self.lanes | self.width
        counts = {axis: ceil_div(size, tile.get(axis, 1)) for axis, size in block.items()}
        scores = min(GROUP_SCORES, max(MATMUL_MOVING_MAX, volume(counts) * volume(keys) // GROUPS_MIN))
        most = 1 if self._turns_by_dma(keys) and volume(keys) > MATMUL_MOVING_MAX else scores // volume(keys)
        at_once = fill(list(reversed(block)), counts, most, len(block))
        return {axis: min(size, tile.get(axis, 1) * at_once.get(axis, 1)) for axis, size in block.items()}

    def staging(self, block: Sizes, keys: Sizes) -> tuple[Cost, Cost]:
        """What is spent once on a block of keys, and once on a block of queries."""
        kernel, budget, scoring = self.kernel, self.budget, self.scoring
        sizes = block | keys | extents(scoring.summed if scoring else ())
        per_keys = staging_cost(kernel, self.values, sizes, self.key_lanes, budget)
        per_block = block_cost(kernel, self.result_loads, sizes, self.lanes, budget)
        if keys != extents(keys):
            rows = tile_count(block, self.lanes | self.width)
            per_block = per_block.plus(Cost(sbuf_bytes=DType.F32.bytes * rows * (volume(self.width) + 2)))
        if scoring:
            per_keys = per_keys.plus(staging_cost(kernel, scoring.keys, sizes, scoring.depth, budget))
            per_block = per_block.plus(staging_cost(kernel, scoring.queries, sizes, scoring.depth, budget))
            if self.form:
                biases = bias_cost(self, self.form, sizes | extents(self.keys), scoring.depth, budget)
                per_block = per_block.plus(biases)
        return per_keys, per_block

    def meeting(self, block: Sizes, keys: Sizes, band: Band | None = None) -> Cost:
        """For a block of queries to meet a block of keys. Under a band, every row is taken to have the mean length."""
        kernel, budget, scoring = self.kernel, self.budget, self.scoring
        if band:
            keys = {band.key: band.mean_length}
        dtype, key_tile, mixes = kernel.values[self.values].dtype, self._key_tile(keys), not self.op.log_sums
        sizes = block | keys | extents(scoring.summed if scoring else ())
        tensor_ns = matmuls_ns(block | keys, self.key_lanes, self.lanes, self.width, dtype, budget) if mixes else 0.0
        depth = 0
        if scoring:
            scored = {axis: size for axis, size in sizes.items() if axis not in self.width}
            tensor_ns += matmuls_ns(scored, scoring.depth, self.lanes, key_tile, dtype, budget)
            depth = tile_count(extents(scoring.summed), scoring.depth)
            if self.form:
                bias_ns = matmuls_ns(scored, extents(scoring.summed), self.lanes, key_tile, dtype, budget)
                tensor_ns, depth = tensor_ns + self.form.matmuls * bias_ns, depth + self.form.matmuls

        computed = band.unmasked if band and band.unmasked is not None else self.scores
        steps = 1 if self.form else len(applied(kernel, [computed]))
        online = band.longest > ROW_MAX if band else keys != extents(keys)
        rows, tiles = tile_count(block, self.lanes | self.width), tile_count(keys, key_tile)
        in_banks = depth <= 1 and volume(key_tile) == MATMUL_MOVING_MAX
        row = Row(
            queries=volume(self.lanes),
            keys=volume(keys),
            width=volume(self.width) if mixes else 0,
            dtype=dtype,
            tiles=(ceil_div(tiles, BANKS) if in_banks else tiles) + (band is not None),
            steps=1 + ceil_div(max(0, steps - 1), STEPS_IN_A_PASS),
            turns=tile_count(keys, self.key_lanes),
            turns_by_dma=self._turns_by_dma({band.key: band.longest} if band else keys),
            online=online,
            grouped=1 if online or band else tile_count(self._group(block, keys), self.lanes | self.width),
        )
        scratch = row.grouped * row.keys * (DType.F32.bytes + 2 * dtype.bytes)
        small = ROW_INSTRUCTIONS * (2 if online else 1)
        cost = Cost(
            tensor_ns=tensor_ns,
            sbuf_bytes=scratch + DType.F32.bytes * MATMUL_MOVING_MAX * steps,
            instructions=rows * (tiles * (depth + 2 + 2 * steps) + 3 * row.turns + small),
        )
        for number in self.score_loads:
            cost = cost.plus(fetch_cost(kernel, number, sizes, self.lanes, budget))
        return cost.plus(row_cost(row, budget.target), rows)

    def _price(self, block: Sizes, keys: Sizes) -> tuple[float, Sizes] | None:
        """The time of a plan and what one point of its grid takes, unless it is too large."""
        budget, (per_keys, per_block), per_both = self.budget, self.staging(block, keys), self.meeting(block, keys)
        first = per_keys.plus(per_block).plus(per_both)
        if first.room > budget.sbuf_bytes or first.instructions > budget.block_instructions:
            return None
        rounds, blocks = tile_count(extents(keys), keys), tile_count(extents(block), block)
        counts = {axis: ceil_div(axis.extent, block[axis]) for axis in self.queries}
        at_once = budget.block_instructions // first.instructions if rounds == 1 else 1
        together = fill(self.queries, counts, at_once, len(counts))
        item = {axis: min(axis.extent, size * together.get(axis, 1)) for axis, size in block.items()}
        points = tile_count(extents(item), item)
        total = Cost().plus(per_keys, points * rounds).plus(per_block, blocks).plus(per_both, blocks * rounds)
        crowding = max(0.0, (first.room + first.sbuf_bytes + per_both.sbuf_bytes) / budget.sbuf_bytes - 1)
        draining = blocks * rounds * per_both.working_ns / tile_count(block, self._group(block, keys))
        filling = per_keys.dma_ns + per_block.dma_ns
        return duration(total) * (1 + CROWDING * crowding) + draining + filling, item
