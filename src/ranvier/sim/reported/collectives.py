"""Rules about the buffers of collectives."""

from collections.abc import Iterator
from itertools import pairwise

from ranvier.sim.faults import describe
from ranvier.sim.reported.catalogue import Breach
from ranvier.sim.reported.survey import Survey
from ranvier.sim.trace import Access, Instruction

COLLECTIVES = (
    *("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "all_gather_v", "all_to_all_v"),
    *("collective_permute", "collective_permute_implicit", "collective_permute_implicit_reduce"),
)


def check(survey: Survey) -> Iterator[Breach]:
    for instruction in survey.each(*COLLECTIVES):
        # A ragged collective's second operands are its metadata.
        count = 1 if instruction.op.endswith("_v") else None
        sources, results = list(instruction.inputs[:count]), instruction.writes[:count]
        if sources[0].storage.on_chip:
            yield from _in_sbuf(survey, instruction, sources + results)
        else:
            yield from _in_hbm(survey, instruction, sources, results)
    for first, second in pairwise(survey.each("all_gather")):
        if second.position == first.position + 1 and not first.dst.storage.on_chip:
            yield Breach("R36", "this `all_gather` directly follows another", second.site)


def _in_sbuf(survey: Survey, instruction: Instruction, buffers: list[Access]) -> Iterator[Breach]:
    least, size = max(2, len(instruction.options["groups"][0])), min(each.free_size for each in buffers)
    if survey.target.generation == 2:
        yield Breach("R21", f"a collective has buffers in SBUF on {survey.target.name}", instruction.site)
    elif size < least:
        yield Breach("R21", f"a collective's tile has a free size of {size}, below {least}", instruction.site)


def _in_hbm(survey: Survey, instruction: Instruction, sources: list[Access], results: list[Access]) -> Iterator[Breach]:
    trace, site = survey.trace, instruction.site
    returned = {result.storage for result in trace.results}
    for access in sources + results:
        tensor = access.storage
        if tensor in trace.arguments or tensor in returned:
            role = "argument" if tensor in trace.arguments else "result"
            yield Breach("R19", f"a collective uses the kernel's own {role}, {describe(tensor)}", site)
            continue
        if not tensor.name:
            yield Breach("R20", f"a collective's buffer has no name, {describe(tensor)}", site)
        if len(trace.cores) == 1 and tensor.memory == "shared_hbm" and access in sources:
            # The vendor's own tests do this on trn2.
            what = "on one core, a collective's source is in `nl.shared_hbm`"
            yield Breach("R13", what, site, disputed=survey.target.generation >= 3)
        if len(trace.cores) == 2 and tensor.memory == "private_hbm":
            yield Breach("R34", "on two cores, a collective's buffer is in `nl.private_hbm`", site)
        if access.nbytes < tensor.nbytes:
            coalesced = len(sources) > 1 and not instruction.op.startswith("collective_permute")
            yield Breach("R35", f"a collective uses only a part of {describe(tensor)}", site, not coalesced)
