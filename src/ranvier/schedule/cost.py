"""The currency in which plans are priced, and the price of one instruction in it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from ranvier.base.dtypes import DType
from ranvier.schedule.plan import Budget
from ranvier.target import PARTITIONS, Target, cycles


@dataclass(slots=True)
class Cost:
    dma_ns: float = 0
    tensor_ns: float = 0
    vector_ns: float = 0
    """Of the work that Vector and Scalar share, were Vector to do it all."""
    sbuf_bytes: int = 0
    fetched_bytes: int = 0
    """Room for weights that are loaded ahead, and so never need a second buffer."""
    instructions: int = 0

    def plus(self, other: Cost, times: float = 1) -> Cost:
        """The time of `other` is spent `times` over; its room and its instructions are counted once."""
        return Cost(
            self.dma_ns + other.dma_ns * times,
            self.tensor_ns + other.tensor_ns * times,
            self.vector_ns + other.vector_ns * times,
            self.sbuf_bytes + other.sbuf_bytes,
            self.fetched_bytes + other.fetched_bytes,
            self.instructions + other.instructions,
        )

    @property
    def room(self) -> int:
        return self.sbuf_bytes + self.fetched_bytes

    @property
    def working_ns(self) -> float:
        """The time of its arithmetic if nothing overlaps."""
        return self.tensor_ns + self.vector_ns

    @property
    def serial_ns(self) -> float:
        """Its time if nothing overlaps."""
        return self.dma_ns + self.tensor_ns + self.vector_ns


VECTOR_SHARE = 0.65
"""What is left to Vector once Scalar has taken the work that it can."""
UNEVEN = 1.15
"""Vector and Scalar share their work no more evenly than this."""
IMPOSSIBLE = Cost(dma_ns=math.inf)


@dataclass(slots=True)
class Streams:
    """Work on tiles, by the engine that does it."""

    vector_ns: float = 0
    scalar_ns: float = 0
    gpsimd_ns: float = 0
    either_ns: float = 0
    """What `machine.balance` may move from Vector to Scalar."""
    moved_ns: float = 0
    """The time of that on Scalar."""

    def add(self, other: Streams, times: float = 1) -> None:
        self.vector_ns += times * other.vector_ns
        self.scalar_ns += times * other.scalar_ns
        self.gpsimd_ns += times * other.gpsimd_ns
        self.either_ns += times * other.either_ns
        self.moved_ns += times * other.moved_ns

    def as_vector_ns(self, depth: float = math.inf) -> float:
        """Their time once they are balanced, in the measure of `Cost.vector_ns`.

        In a pipeline of `depth` tiles, the engines fail to overlap for one tile.
        """
        weight = self.moved_ns / (self.either_ns + self.moved_ns) if self.either_ns else 0.5
        even_ns = weight * (self.vector_ns + self.either_ns) + (1 - weight) * self.scalar_ns
        busiest_ns = max(self.vector_ns, self.scalar_ns, self.gpsimd_ns, UNEVEN * even_ns)
        serial_ns = self.vector_ns + self.either_ns + self.scalar_ns + self.gpsimd_ns
        return (busiest_ns + (serial_ns - busiest_ns) / depth) / VECTOR_SHARE


@lru_cache(maxsize=4096)
def pass_ns(elements: int, target: Target, *, narrow: bool = False) -> float:
    """One Vector instruction over this many elements of each partition, from PSUM or else between 16-bit tiles."""
    tiles = (cycles.Tile("bfloat16"),) * 2 if narrow else (cycles.Tile("float32"), cycles.Tile("float32", in_psum=True))
    return cycles.stream_ns(cycles.Stream("tensor_copy", "vector", elements, tiles), target)


@lru_cache(maxsize=4096)
def activation_ns(elements: int, target: Target, *, reads_column: bool = False) -> float:
    tiles = (cycles.Tile("float32"),) * 2
    return cycles.stream_ns(cycles.Stream("activation", "scalar", elements, tiles, reads_column=reads_column), target)


@lru_cache(maxsize=4096)
def combining_ns(elements: int, dtype: DType, target: Target) -> float:
    """An instruction on two whole tiles. It counts for more than its time, since Scalar can take no share of it."""
    tiles = (cycles.Tile(dtype.value),) * 3
    return cycles.stream_ns(cycles.Stream("tensor_tensor", "vector", elements, tiles, ("add",)), target) / VECTOR_SHARE


@lru_cache(maxsize=4096)
def product_ns(depth: int, rows: int, columns: int, target: Target, *, fp32: bool, transpose: bool = False) -> float:
    return cycles.product_ns(cycles.Product(depth, rows, columns, fp32, transpose), target)


def transfers_ns(
    partitions: int, runs: int, run_bytes: int, transfers: int, budget: Budget, *, storing: bool = False
) -> float:
    """`runs` are those of one partition, in all the transfers together."""
    transfer = cycles.Transfer(partitions, runs, run_bytes, reads_hbm=not storing, writes_hbm=storing)
    moving = cycles.transfer_occupancy(transfer, budget.target).ns(budget.cores)
    return max(moving, transfers * budget.target.dma_issue_ns)


def exchange_ns(size: int, target: Target) -> float:
    """For the cores to swap this many bytes of SBUF."""
    moving = cycles.Transfer(PARTITIONS, 1, size // PARTITIONS, reads_hbm=False)
    return target.dma_latency_ns + cycles.transfer_occupancy(moving, target).ns()


def meeting_ns(size: int, target: Target) -> float:
    """What an exchange delays the next kernel by: it waits its turn, and shares the DMA engines with the weights."""
    return 2 * exchange_ns(size, target)


def barrier_ns(target: Target) -> float:
    return target.costs.core_barrier_ns


def round_trip_ns(size: int, target: Target) -> float:
    """For this many bytes to go to HBM and come back."""
    return 2 * exchange_ns(size, target)
