"""Rules about device loops."""

from bisect import bisect_left
from collections.abc import Iterator
from operator import attrgetter

from ranvier.sim.faults import describe
from ranvier.sim.reported.catalogue import Breach
from ranvier.sim.reported.survey import DMAS, Survey
from ranvier.sim.trace import Instruction, Loop, Storage, walk


def check(survey: Survey) -> Iterator[Breach]:
    for loop in survey.loops:
        for item in loop.body:
            if isinstance(item, Loop):
                yield Breach("R24", "this device loop is inside another", item.site)
        if len(survey.trace.cores) == 2 and loop.trips in (0, 1):
            yield Breach("R15", f"a device loop on two cores has a trip count of {loop.trips}", loop.site)
        if survey.target.generation == 2:
            yield from _static_loads(survey, loop)
    for tile, uses in survey.uses.items() if survey.loops else ():
        if tile.memory == "psum":
            yield from _psum_across(tile, uses, survey.loops)


def _static_loads(survey: Survey, loop: Loop) -> Iterator[Breach]:
    for instruction, _ in walk(loop.body):
        if instruction.op in DMAS and not any(each.shift for each in instruction.reads + instruction.writes):
            for source in instruction.reads:
                if source.storage in survey.trace.arguments:
                    what = f"a DMA in a device loop reads the argument `{source.storage.name}` with no run-time offset"
                    yield Breach("R9", what, instruction.site)


def _psum_across(tile: Storage, uses: list[Instruction], loops: list[Loop]) -> Iterator[Breach]:
    """A tile that a loop uses from outside is live from the loop's start to its end."""
    start, stop = (bisect_left(loops, position, key=attrgetter("position")) for position in (tile.first, tile.last))
    crossed = [loop for loop in loops[start:stop] if loop.end <= tile.last]
    if not crossed:
        return
    using = [loop for loop in crossed if any(loop.position < use.position < loop.end for use in uses)]
    products = [use for use in uses if use.engine == "tensor"]
    inside = [use for use in products if any(loop.position < use.position < loop.end for loop in using)]
    if inside:
        yield Breach("R3", f"a device loop writes PSUM from outside it, {describe(tile)}", inside[0].site)
    elif len(using) > 1:
        yield Breach("R3", f"two device loops use the same PSUM, {describe(tile)}", using[1].site)
    elif products:
        yield Breach("R3", f"PSUM is live across this device loop, {describe(tile)}", crossed[0].site)
