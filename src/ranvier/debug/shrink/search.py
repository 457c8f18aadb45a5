"""Chooses what to try removing next. Each try may cost a run of a slow compiler, so large bites come first."""

import hashlib
import math
from collections.abc import Callable
from typing import NamedTuple

from ranvier.debug.shrink import extents, surgery
from ranvier.frontends.hlo.schema import Proto


class Size(NamedTuple):
    """Smaller is better, in this order."""

    weights: int
    instructions: int
    elements: int


def size_of(module: Proto) -> Size:
    instructions = [instruction for computation in module.computations for instruction in computation.instructions]
    shapes = [shape for i in instructions for shape in i.shape.tuple_shapes or [i.shape]]
    elements = sum(math.prod(shape.dimensions) for shape in shapes)
    return Size(sum(map(surgery.is_weight, instructions)), len(instructions), elements)


def reduce(module: Proto, fails: Callable[[Proto], bool], on_progress: Callable[[Proto], None] | None = None) -> Proto:
    """The smallest module found on which `fails` holds, as it must on `module`. `on_progress` sees each new best."""
    search = _Search(module, fails, on_progress)
    if not search.adopt(surgery.tidied(module)):
        return module
    search.drop_weights()
    search.trim(lambda ids, count: ids[count:])
    search.trim(lambda ids, count: ids[: len(ids) - count])
    while True:
        before = search.size
        search.drop_runs()
        search.enter_callee()
        search.drop_weights()
        search.shrink_extents()
        if search.size == before:
            return search.best


class _Search:
    def __init__(self, module: Proto, fails: Callable[[Proto], bool], report: Callable[[Proto], None] | None) -> None:
        self.best, self.size, self.fails, self.report = module, size_of(module), fails, report
        self.refused: set[bytes] = set()

    def adopt(self, candidate: Proto) -> bool:
        digest = hashlib.sha256(candidate.SerializeToString()).digest()
        if digest in self.refused or not self.fails(candidate):
            self.refused.add(digest)
            return False
        self.best, self.size = candidate, size_of(candidate)
        if self.report:
            self.report(candidate)
        return True

    def improve(self, candidate: Proto | None) -> bool:
        return candidate is not None and size_of(candidate) < self.size and self.adopt(candidate)

    def drop_weights(self) -> None:
        for as_parameters in (True, False):
            if self.size.weights:
                self.improve(surgery.without_weights(self.best, as_parameters=as_parameters))

    def trim(self, surplus: Callable[[list[int], int], list[int]]) -> None:
        """Bisects for the fewest instructions to keep at one end. `surplus` gives the others."""
        module = self.best
        ids = surgery.removable(module)
        too_few, enough = 0, len(ids)
        while enough - too_few > 1:
            count = (too_few + enough) // 2
            if self.improve(surgery.without(module, surplus(ids, count), bypass=False)):
                enough = count
            else:
                too_few = count

    def drop_runs(self) -> None:
        """Tries ever shorter runs of instructions, from the last to the first."""
        length = len(surgery.removable(self.best))
        while length > 1:
            length, stop = (length + 1) // 2, len(surgery.removable(self.best))
            while stop > 0:
                run = surgery.removable(self.best)[max(0, stop - length) : stop]
                any(self.improve(surgery.without(self.best, run, bypass=bypass)) for bypass in (False, True))
                stop -= length

    def enter_callee(self) -> None:
        """The failure may lie wholly within the body of a loop, a branch or a call."""
        module = self.best
        callers = [i for i in surgery.entry_of(module).instructions if i.opcode in ("while", "conditional", "call")]
        called = {number for caller in callers for number in caller.called_computation_ids}
        any(self.improve(surgery.tidied(module, callee)) for callee in module.computations if callee.id in called)

    def shrink_extents(self) -> None:
        for extent in extents.free_extents(self.best):
            # A window or a stride may rule out the smallest extents, which costs no run to find out.
            smaller = sorted({1, *(extent >> halvings for halvings in range(1, extent.bit_length()))})
            valid = [module for new in smaller if (module := extents.with_extent(self.best, extent, new))]
            low, high, middle = 0, len(valid), 0
            while low < high:
                low, high = (low, middle) if self.improve(valid[middle]) else (middle + 1, high)
                middle = (low + high) // 2
