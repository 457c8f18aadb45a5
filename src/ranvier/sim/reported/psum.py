"""Rules about the sums that the Tensor engine keeps in one PSUM tensor."""

from collections.abc import Iterator
from dataclasses import dataclass

from ranvier.sim.geometry import Region, overlap
from ranvier.sim.reported.catalogue import Breach
from ranvier.sim.reported.survey import Survey
from ranvier.sim.trace import Access, Instruction, Storage


@dataclass(slots=True, eq=False)
class _Chain:
    """A product that starts a sum, and those that are added to it."""

    start: Instruction
    place: Access
    terms: int = 1
    read: bool = False


def check(survey: Survey) -> Iterator[Breach]:
    summed = {each.dst.storage for each in survey.each("nc_matmul", "nc_matmul_mx") if each.options["accumulate"]}
    for tile, uses in survey.uses.items():
        if tile.memory != "psum":
            continue
        if tile in summed:
            yield from _chains(survey, tile, uses)
        if tile in survey.core.unproven and not tile.address and survey.target.generation >= 3:
            yield from _unwritten_exponents(tile, uses)


def _chains(survey: Survey, tile: Storage, uses: list[Instruction]) -> Iterator[Breach]:
    chains: list[_Chain] = []
    """Those that no later one has overwritten, oldest first."""
    summed: _Chain | None = None
    for use in uses:
        if use.engine != "tensor":
            for access in use.reads:
                for chain in chains if access.storage is tile else ():
                    chain.read = chain.read or _meet(chain.place, access)
            continue
        dst = use.dst
        if not use.options.get("accumulate"):
            chains = [chain for chain in chains if not _meet(chain.place, dst)]
            if not survey.target.psum_holds_several_sums and any(chain.terms > 1 for chain in chains):
                yield _several_sums(survey, use)
                return
            chains.append(_Chain(use, dst))
            continue
        own = next((chain for chain in reversed(chains) if _meet(chain.place, dst)), None)
        if own is None:
            continue
        own.terms += 1
        inferred = use.options["inferred"]
        if inferred and own.read:
            yield Breach("R26", "`accumulate=None` adds to a product that has been read already", use.site)
            return
        if own is not chains[-1] and not survey.target.psum_holds_several_sums:
            yield _several_sums(survey, use)
            return
        if own is not chains[-1]:
            yield Breach("R27", "sums in parts of one PSUM tensor are interleaved", use.site, disputed=inferred)
        if summed not in (None, own) and not inferred and survey.target.generation >= 3:
            yield Breach("R5", "a PSUM tensor holds a second sum with an explicit `accumulate=`", use.site)
            return
        summed = own


def _several_sums(survey: Survey, use: Instruction) -> Breach:
    what = f"on {survey.target.name}, parts of one PSUM tensor hold sums, and all but the last lose their first term"
    return Breach("R4", what, use.site)


def _meet(one: Access, other: Access) -> bool:
    return (one.offset == other.offset and one.dtype == other.dtype) or overlap(one, other)


def _unwritten_exponents(tile: Storage, uses: list[Instruction]) -> Iterator[Breach]:
    written = Region(tile.shape[0])
    for use in uses:
        if use.op == "activation" and use.options["op"] == "exp":
            data = use.inputs[0]
            if data.storage is tile and not written.covers(data):
                yield Breach("R5", "nl.exp reads a part of a PSUM tensor that was never written", use.site)
                return
        for access in use.writes:
            if access.storage is tile:
                written.add(access)
