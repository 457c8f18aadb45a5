"""Rules about what the two cores of a launch share."""

from collections.abc import Iterator

from ranvier.sim.reported.catalogue import Breach
from ranvier.sim.reported.survey import Survey
from ranvier.sim.trace import Access, Storage


def check(first: Survey, second: Survey) -> Iterator[Breach]:
    yield from _unnamed_scratch(first, second)
    yield from _uneven_code(first, second)


def _unnamed_scratch(first: Survey, second: Survey) -> Iterator[Breach]:
    """Results are shared whatever their names. Without a barrier, reading the other core's part is a race instead."""
    returned = {result.storage for result in first.trace.results}
    for tensor in dict.fromkeys(barrier.options["data"] for barrier in first.each("core_barrier")):
        if tensor.name or not tensor.site:
            continue
        if _reads_from(first, second, tensor) or _reads_from(second, first, tensor):
            what = "each core gets its own copy of this unnamed `shared_hbm` tensor, but one reads what the other wrote"
            yield Breach("R2", what, tensor.site, disputed=tensor in returned)


def _reads_from(reader: Survey, writer: Survey, tensor: Storage) -> bool:
    reads = [each for use in reader.uses[tensor] if use.op != "core_barrier" for each in use.reads]
    writes = [each for use in writer.uses[tensor] for each in use.writes]
    (start, end), (other_start, other_end) = _hull(reads, tensor), _hull(writes, tensor)
    return start < other_end and other_start < end


def _hull(accesses: list[Access], tensor: Storage) -> tuple[int, int]:
    bounds = [each.bounds() for each in accesses if each.storage is tensor]
    return min((each[2] for each in bounds), default=0), max((each[3] for each in bounds), default=0)


def _uneven_code(first: Survey, second: Survey) -> Iterator[Breach]:
    """The vendor's compiler names a barrier by its place in each core's code.

    Its own kernels give the cores uneven shares, and let one of them store, but never leave one idle.
    """
    previous = [-1, -1]
    for barriers in zip(first.each("core_barrier"), second.each("core_barrier"), strict=False):
        counts = [barrier.position - start - 1 for barrier, start in zip(barriers, previous, strict=True)]
        previous = [barrier.position for barrier in barriers]
        if counts[0] != counts[1]:
            what = f"before this barrier, core 0 runs {counts[0]} instructions and core 1 runs {counts[1]}"
            yield Breach("R14", what, barriers[0].site, disputed=min(counts) > 0)
