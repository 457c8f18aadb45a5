"""Attention under a band. No two tiles of queries are alike, so there is no loop to pipeline: phases lag instead."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ranvier.base.affine import Affine
from ranvier.schedule.attention.band import LONG_ROW, Band
from ranvier.schedule.attention.softmax import Attention, Weights
from ranvier.schedule.builder import Builder
from ranvier.schedule.builder.transfer import close_store, open_store
from ranvier.schedule.tiles import Box, Panel, Span, box_of

if TYPE_CHECKING:
    from ranvier.schedule.attention import AttentionPlan

_DONE = object()
_TURNS_IN_FLIGHT = 3
"""How many more short rows pass while the weights of one are transposed."""


def _span(some: range) -> Span:
    return Span(Affine(some.start), len(some))


def _overlapped(rows: Iterator[Iterator[None]]) -> None:
    """Starts a row at each turn, and takes every row that has begun through its next phase."""
    begun: list[Iterator[None]] = []
    for row in rows:
        begun = [phases for phases in (*begun, row) if next(phases, _DONE) is not _DONE]
    while begun:
        begun = [phases for phases in begun if next(phases, _DONE) is not _DONE]


class BandedAttention(Attention):
    def __init__(self, plan: AttentionPlan, builder: Builder, band: Band) -> None:
        super().__init__(plan, builder)
        self.band = band

    def everything(self) -> None:
        band, plan = self.band, self.plan
        for queries in band.query_blocks():
            for item in self.builder.grid(box_of(self.kernel.axes) | {band.query: _span(queries)}, plan.item):
                for block in self.builder.cover(item, plan.block):
                    self._queries(item, block, queries)

    def _queries(self, item: Box, block: Box, queries: range) -> None:
        builder, band = self.builder, self.band
        results = [open_store(builder, store, block, self.plan.lanes) for store in self.kernel.stores]
        key_blocks = band.key_blocks(queries)
        running = self._running(block) if key_blocks[1:] else None
        for held in key_blocks:
            self.scorer.resident = {band.key: _span(held)}
            self.evaluator.item = item | self.scorer.resident
            for head in builder.cover(block, self.plan.group):
                self._rows_of(block, head, queries, held, running, results)
        for store, result in zip(self.kernel.stores, results, strict=True):
            close_store(builder, store, result)

    def _rows_of(
        self, block: Box, head: Box, queries: range, held: range, running: Weights | None, results: list[Panel]
    ) -> None:
        groups = self.builder.cover(head, self.plan.lanes, unroll=len(queries))
        rows = [
            (group, range(max(seen.start, held.start), min(seen.stop, held.stop)), seen.stop <= held.stop)
            for group, seen in zip(groups, self.band.rows(queries), strict=True)
        ]
        # The shortest rows come last, since what follows waits for them to drain.
        rows.sort(key=lambda row: -len(row[1]))
        _overlapped(
            self._phases(block, group, keys, running, results if is_last else None)
            for group, keys, is_last in rows
            if keys
        )

    def _phases(
        self, block: Box, group: Box, seen: range, running: Weights | None, results: list[Panel] | None
    ) -> Iterator[None]:
        """With no `results`, these queries have more keys to come."""
        keys, wide = {self.band.key: _span(seen)}, self._wide(group)
        frame = self._scored(group, keys)
        scores = self.scorer.score(block, frame, keys)
        yield
        offset = self._offset(frame, scores, running.offset if running else None)
        exponentials, total = self._exponentials(frame, scores.values, offset)
        assert total is not None
        if not self.op.log_sums:
            if not self.plan.turns_by_dma:
                yield
            turned = self._turned(exponentials)
        yield
        if running:
            fall = self._lower_offset(running, group, offset)
            decay, total = self._add_total(running, group, fall, total), running.total
            assert total is not None
        if self.op.log_sums:
            if results:
                self._write_log_sums(block, group, offset, total, results)
            return
        total = self._positive(group, total) if results else total
        yield
        if self.plan.turns_by_dma and self.band.longest <= LONG_ROW:
            yield from [None] * _TURNS_IN_FLIGHT
        scale = self._reciprocals(group, total) if results else None
        mixed = self._mix(block, wide, keys, turned)
        yield
        if running:
            self._add_mixed(running, group, mixed, decay)
        if results and scale:
            self._write(block, wide, running.mixed if running else mixed, scale, results)
