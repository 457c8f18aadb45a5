"""Merges the two strands of each chain, in pairs where that pays, by what their kernels really take of the chip."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from ranvier.kernel.ir import Kernel
from ranvier.kernel.steps import Run, Tensor, are_independent, marked
from ranvier.link.functions import GUEST_BANKS, Functions, bulk
from ranvier.link.homes import Home
from ranvier.machine import ir
from ranvier.machine.code import KernelCode
from ranvier.machine.cost import busy_ns
from ranvier.machine.footprint import SBUF_RESERVE_BYTES
from ranvier.machine.ir import Engine, Piece
from ranvier.machine.lineup import SIDE_MAX, Load, Step, line_up, sides_of, tables_for
from ranvier.machine.weave import TURNS_MIN, is_weavable, turns
from ranvier.options import Options
from ranvier.target import TARGETS

NEARLY = 0.75
"""A kernel whose Tensor time is this near to that of Vector or Scalar may take either side."""
LAUNCH_SHARE = 0.7
"""The most of a launch's instructions that a pair may take."""


class Company(NamedTuple):
    """A kernel that runs alone, or the two sides of a pair."""

    hosts: Sequence[Run]
    guests: Sequence[Run] = ()


class _Room(NamedTuple):
    """What some kernels take, were they one side of a pair."""

    sbuf_bytes: int
    instructions: int


class Pairing:
    def __init__(
        self, codes: Mapping[Kernel, KernelCode], functions: Mapping[Kernel, Functions], options: Options
    ) -> None:
        self._codes, self._functions, self._options, self._target = codes, functions, options, TARGETS[options.target]
        self._load, self._size = cache(self._load_of), cache(self._size_of)

    def merged(self, runs: Sequence[Run], chain: range, homes: Mapping[Tensor, Home]) -> Iterator[Company]:
        around = [home for home in homes.values() if home.first <= chain[-1] and chain[0] <= home.last]
        free = self._target.sbuf_bytes - SBUF_RESERVE_BYTES - sum(home.size for home in around if not home.strand)
        strands, rooms = [], []
        for follows in False, True:
            places = [place for place in chain if (strand := runs[place].strand) and strand.follows == follows]
            strands.append([runs[place] for place in places])
            rooms.append(
                self._rooms(runs, places, [home for home in around if home.strand and home.strand.follows == follows])
            )
        shared = set.intersection(*({tensor for run in strand for tensor in run.tensors} for strand in strands))
        sides = [
            self._sides(strand, [t for place in chain for t in runs[place].written if t in shared])
            for strand in strands
        ]

        def has_room(led: int, followed: int, step: Step) -> bool:
            one, other = rooms[0][led - 1][step[0] - 1], rooms[1][followed - 1][step[1] - 1]
            is_short = one.instructions + other.instructions <= LAUNCH_SHARE * self._options.max_instructions
            return is_short and one.sbuf_bytes + other.sbuf_bytes <= free

        led = followed = 0
        for leading, following in line_up(sides[0], sides[1], has_room).steps:
            led, followed = led + leading, followed + following
            one, other = strands[0][led - leading : led], strands[1][followed - following : followed]
            if not one or not other:
                yield Company(one or other)
                continue
            first, second = sides[0][led - 1][leading - 1], sides[1][followed - 1][following - 1]
            yield Company(one, other) if first.saved_ns(second) >= second.saved_ns(first) else Company(other, one)

    def _sides(self, strand: Sequence[Run], shared: Sequence[Tensor]) -> tuple[tuple[Load, ...], ...]:
        """On two cores a side's kernels need nothing of each other, since a pair has no place for a barrier."""
        loads = [
            self._load(run.kernel)._replace(uses=uses, writes=writes)
            for run, (uses, writes) in zip(strand, marked(strand, shared), strict=True)
        ]
        return sides_of(loads, lambda one, other: self._options.lnc == 1 or are_independent(strand[one], strand[other]))

    def _rooms(self, runs: Sequence[Run], places: Sequence[int], homes: Sequence[Home]) -> list[list[_Room]]:
        """For the sides that end at each kernel of a strand. All the homes and weights of a side are there at once."""
        born, dying = dict.fromkeys(places, 0), dict.fromkeys(places, 0)
        for home in homes:
            born[home.first] += home.size
            dying[home.last] += home.size
        before = [0, *itertools.accumulate(born[place] - dying[place] for place in places)]
        rooms: list[list[_Room]] = []
        for last in range(len(places)):
            rooms.append([])
            added = tiles = instructions = 0
            for first in range(last, max(-1, last - SIDE_MAX), -1):
                kernel = runs[places[first]].kernel
                added += born[places[first]] + self._codes[kernel].fetched_bytes
                tiles, instructions = (
                    max(tiles, self._size(kernel).sbuf_bytes),
                    instructions + self._size(kernel).instructions,
                )
                rooms[-1].append(_Room(before[first] + added + tiles, instructions))
        return rooms

    def _size_of(self, kernel: Kernel) -> _Room:
        function = self._functions[kernel].parts[0]
        size = bulk(function.body, self._options.max_instructions, self._target) + len(function.operands)
        return _Room(function.footprint.sbuf_bytes, size + self._codes[kernel].overhead)

    def _load_of(self, kernel: Kernel) -> Load:
        function, *others = self._functions[kernel].parts
        busy = busy_ns([Piece((), (), function.body)], self._target, self._options.lnc)
        tensor_ns, others_ns = busy[Engine.TENSOR], max(busy[Engine.VECTOR], busy[Engine.SCALAR])
        can_pair = not others and is_weavable(function.body)
        return Load(
            alone_ns=max(function.time_ns, *busy.values()),
            tensor_ns=tensor_ns,
            vector_ns=busy[Engine.VECTOR],
            scalar_ns=busy[Engine.SCALAR],
            dma_ns=max(busy[Engine.DMA], busy[Engine.GPSIMD], busy[Engine.SYNC]),
            tables=tables_for(ir.activation_functions(function.body)),
            can_host=can_pair and NEARLY * tensor_ns < others_ns,
            can_be_guest=can_pair and tensor_ns > NEARLY * others_ns and turns(function.body) >= TURNS_MIN,
            psum_banks=max(GUEST_BANKS, function.footprint.psum_banks),
        )
