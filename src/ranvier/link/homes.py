"""Carries homes in SBUF from one launch to the next, through HBM."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from ranvier.base.affine import Affine
from ranvier.kernel.ir import Operand
from ranvier.kernel.steps import Run, Strand, Tensor
from ranvier.link.launch import Use
from ranvier.machine import ir
from ranvier.machine.code import Function
from ranvier.machine.ir import Access, Buffer, Engine, Memory
from ranvier.machine.order import order
from ranvier.schedule.seats import home_bytes, home_columns
from ranvier.target import PARTITIONS, Target

TINY_BYTES = 16


class Home(NamedTuple):
    """A tensor in SBUF, from one place among some runs to another."""

    first: int
    last: int
    size: int
    strand: Strand | None
    """The one that alone uses it, if one does."""


class Lives(NamedTuple):
    homes: dict[Tensor, Home]
    held_bytes: list[int]
    """As each run begins, of the homes that earlier ones have left."""


def lives_in(runs: Sequence[Run]) -> Lives:
    homes: dict[Tensor, Home] = {}
    for place, run in enumerate(runs):
        for tensor, operand in zip(run.tensors, run.kernel.operands, strict=True):
            if operand.home:
                first, _, size, strand = homes.get(tensor) or (place, place, home_bytes(operand), run.strand)
                homes[tensor] = Home(first, place, size, strand if strand == run.strand else None)
    changes = [0] * (len(runs) + 1)
    for home in homes.values():
        changes[home.first + 1] += home.size
        changes[home.last + 1] -= home.size
    return Lives(homes, list(accumulate(changes)))


def _is_tiny(held: Operand) -> bool:
    """Such a home is restored first and through a queue of its own, so that it never waits behind weights."""
    return home_columns(held) * held.dtype.bytes <= TINY_BYTES


class Homes:
    def __init__(self, target: Target, cores: int) -> None:
        self.held: dict[Tensor, Operand] = {}
        """Each tensor that is at home in SBUF, as one core holds it."""
        self.partly_written: set[Tensor] = set()
        """Those of which a core never gets all."""
        self._target, self._cores = target, cores
        self._saved: dict[Tensor, Tensor] = {}
        self._functions = cache(self._make_functions)
        self._shapes = 0

    def carry(self, launches: Sequence[Sequence[Use]]) -> Iterator[list[Use]]:
        """The same launches, each of which restores the homes that it finds and saves those that it leaves."""
        first: dict[Tensor, int] = {}
        last: dict[Tensor, int] = {}
        last_write: dict[Tensor, int] = {}
        for number, uses in enumerate(launches):
            for use in uses:
                for tensor in filter(self.held.__contains__, use.tensors):
                    first.setdefault(tensor, number)
                    last[tensor] = number
                last_write |= dict.fromkeys(use.written, number)
        for number, uses in enumerate(launches):
            finished = {tensor: use for use in uses for tensor in use.written if last.get(tensor, 0) > number}
            present: set[Tensor] = set()
            carried: list[Use] = []
            for use in uses:
                for tensor in use.tensors:
                    if tensor in self.held and tensor not in present:
                        present.add(tensor)
                        if first[tensor] < number and _is_tiny(self.held[tensor]):
                            carried.insert(0, self._use("restore", tensor))
                        elif first[tensor] < number:
                            carried.append(self._use("restore", tensor))
                        elif last_write[tensor] > number or (tensor in self.partly_written and last[tensor] > number):
                            carried.append(self._use("clear", tensor))
                carried.append(use)
                carried += [self._use("save", tensor) for tensor in use.written if finished.get(tensor) is use]
            yield carried

    def _use(self, action: str, tensor: Tensor) -> Use:
        held = self.held[tensor]
        if tensor not in self._saved:
            self._saved[tensor] = Tensor(self._cores * held.size, tensor.dtype, tensor.source, name=tensor.name)
        function = self._functions(held)[action]
        return Use(function, (tensor, self._saved[tensor])[: len(function.operands)], (tensor.source,))

    def _make_functions(self, held: Operand) -> dict[str, Function]:
        """Each core keeps a copy of its own, a partition's elements side by side."""
        home = Buffer("home", Memory.SBUF, held.dtype, PARTITIONS, home_columns(held))
        saved = Buffer("saved", Memory.HBM, held.dtype, 0, self._cores * held.size)
        slabs, rows = divmod(held.size // held.home, PARTITIONS)
        start = Affine.of(ir.CORE, held.size if self._cores > 1 else 0)
        pairs = []
        for partitions, column, length in (PARTITIONS, 0, slabs * held.home), (rows, slabs * held.home, held.home):
            if partitions and length:
                far = Access(saved, held.dtype, start + PARTITIONS * column, ((length, partitions), (1, length)))
                pairs.append((Access(home, held.dtype, Affine(column), ((1, length),), partitions), far))
        restore: ir.Body
        if _is_tiny(held) and self._target.hardware_dge:
            restore = tuple(ir.Dma(Engine.DMA, near, far, issuer=Engine.SCALAR) for near, far in pairs)
        else:
            restore, _ = order(tuple(ir.Dma(Engine.DMA, near, far) for near, far in pairs), self._target, 0)
        save = tuple(ir.Dma(Engine.DMA, far, near) for near, far in pairs)
        number, self._shapes = self._shapes, self._shapes + 1
        return {
            "restore": Function(
                f"restore_{number}", (home, saved), restore, (), ("Loads what an earlier launch saved.",)
            ),
            "save": Function(f"save_{number}", (home, saved), save, (), ("Keeps a home in HBM for a later launch.",)),
            "clear": Function(
                f"clear_{number}",
                (home,),
                (ir.Memset(Engine.VECTOR, ir.whole(home), 0),),
                summary=("Fills a home that will be saved before all of it is written.",),
            ),
        }
