"""What a kernel, a launch or a whole run costs, what bounds it, and what would help."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from ranvier.timing.engines import COLLECTIVE, DEVICE_LOOP, ENGINES, ISSUING, OTHER_CORE, TABLES, THROTTLE

Key = TypeVar("Key")

WAITING = "waiting"
_BUSY_SHARE = 0.6
"""An engine that is busy for less of the time is not what bounds it."""

_REMEDIES = {
    "tensor": "use a narrower type, or sizes that fill the 128 x 128 array",
    "vector": "use 16-bit floats, or fewer element-wise steps",
    "scalar": "use fewer or wider activations",
    "gpsimd": "avoid 32-bit integer arithmetic and gathers",
    "sync": "use fewer register operations",
    "dma": "move fewer bytes, in longer contiguous runs: a narrower type, or a larger batch for the same weights",
    ISSUING: "use fewer and larger transfers",
    TABLES: "keep activations of one function together",
}
_REMEDIES_FOR_WAITING = {
    "dma": "load earlier, into a fresh tile each time",
    ISSUING: _REMEDIES[ISSUING],
    OTHER_CORE: "split the work evenly and exchange less, or use one core",
    DEVICE_LOOP: "unroll the loop, or do more in each trip",
    COLLECTIVE: "exchange less between ranks, or less often",
    THROTTLE: "keep Tensor busy for over half of the time, and its pauses under 3 us",
}
_REMEDY_FOR_LATE_TRANSFERS = "load ahead of the work, and issue loads and stores from different engines"
_REMEDY_FOR_TURNS = "give the engines independent work to overlap, such as a larger batch"


@dataclass(frozen=True, slots=True)
class Work:
    """Counts are totals over the cores. Busy times are the busier core's, and waits those of the one that ends last."""

    time_ns: float = 0.0
    engine_busy_ns: Mapping[str, float] = field(default_factory=lambda: dict.fromkeys(ENGINES, 0.0))
    chores_ns: Mapping[tuple[str, str], float] = field(default_factory=dict)
    """By engine and chore: the part of its busy time that it spends issuing transfers or loading tables."""
    waits_ns: Mapping[tuple[str, str], float] = field(default_factory=dict)
    """By engine and cause: the time that it stands idle."""
    collective_ns: float = 0.0
    instructions: int = 0
    flops: int = 0
    """Of the matmuls as issued, padding included."""
    hbm_bytes: int = 0
    spilled_bytes: int = 0

    @property
    def limiting_engine(self) -> str:
        """The busiest engine."""
        return max(ENGINES, key=self.engine_busy_ns.__getitem__)

    @property
    def bound(self) -> str:
        """The busiest engine, or the chore that takes most of its time, or `WAITING` if it is often idle."""
        engine = self.limiting_engine
        busy = self.engine_busy_ns[engine]
        if self.busy_share < _BUSY_SHARE:
            return WAITING
        return next((chore for (doer, chore), ns in self.chores_ns.items() if doer == engine and ns > busy / 2), engine)

    @property
    def waited_for_ns(self) -> dict[str, float]:
        """What the busiest engine waited for, the longest first."""
        busiest = self.limiting_engine
        waits = {cause: ns for (engine, cause), ns in self.waits_ns.items() if engine == busiest}
        return dict(sorted(waits.items(), key=lambda wait: -wait[1]))

    @property
    def waited_for(self) -> str:
        return next(iter(self.waited_for_ns), "")

    @property
    def busy_share(self) -> float:
        """Of the busiest engine. A kernel's work may begin in the time of the one before it, so this is capped."""
        return min(1.0, self.engine_busy_ns[self.limiting_engine] / self.time_ns) if self.time_ns else 1.0

    @property
    def diagnosis(self) -> str:
        if self.bound != WAITING:
            return f"bound by {self.bound}"
        return f"waiting for {self.waited_for}" if self.waited_for in _REMEDIES_FOR_WAITING else "engines taking turns"

    @property
    def advice(self) -> str:
        if self.bound == WAITING and self.limiting_engine == "dma" and self.waited_for in ENGINES:
            return _REMEDY_FOR_LATE_TRANSFERS
        if self.bound == WAITING:
            return _REMEDIES_FOR_WAITING.get(self.waited_for, _REMEDY_FOR_TURNS)
        return _REMEDIES[self.bound]

    def plus(self, other: Work, times: int = 1) -> Work:
        def added(ours: Mapping[Key, float], theirs: Mapping[Key, float]) -> dict[Key, float]:
            return {**ours, **{key: ours.get(key, 0.0) + times * ns for key, ns in theirs.items()}}

        return Work(
            self.time_ns + times * other.time_ns,
            added(self.engine_busy_ns, other.engine_busy_ns),
            added(self.chores_ns, other.chores_ns),
            added(self.waits_ns, other.waits_ns),
            self.collective_ns + times * other.collective_ns,
            self.instructions + times * other.instructions,
            self.flops + times * other.flops,
            self.hbm_bytes + times * other.hbm_bytes,
            self.spilled_bytes + times * other.spilled_bytes,
        )
