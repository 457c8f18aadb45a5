"""Rules about DMAs and their run-time offsets."""

from collections import defaultdict
from collections.abc import Iterator
from math import prod

from ranvier.sim.faults import describe
from ranvier.sim.geometry import reach
from ranvier.sim.reported.catalogue import Breach
from ranvier.sim.reported.survey import DMAS, Survey
from ranvier.sim.trace import Access, Instruction, Storage

ELEMENTS_MAX = 2**31
DESCRIPTORS_MAX = 16_777_200
GPSIMD_DMA_BYTES_MAX = 512


def check(survey: Survey) -> Iterator[Breach]:
    for instruction, access in survey.shifted:
        yield from _run_time_offset(survey, instruction, access)
    if survey.target.generation >= 3 and survey.shifted:
        yield from _offsets_in_sbuf(survey)
    for tensor, uses in survey.uses.items():
        if not tensor.on_chip and prod(tensor.shape) > ELEMENTS_MAX:
            yield from _far_elements(tensor, uses)
    for instruction in survey.each("dma_copy"):
        dst, src = instruction.dst, instruction.inputs[0]
        if (src.strides[0] < 0 and src.shape[0] > 1) or (dst.strides[0] < 0 and dst.shape[0] > 1):
            yield Breach("R29", "a pattern in HBM has a negative stride on its first axis", instruction.site)
    for instruction in survey.each("sendrecv"):
        size = instruction.inputs[0].nbytes // instruction.inputs[0].shape[0]
        if instruction.options["dma_engine"] == "gpsimd_dma" and size > GPSIMD_DMA_BYTES_MAX:
            what = f"GpSimd's DMA sends {size} bytes a partition, which is over {GPSIMD_DMA_BYTES_MAX}"
            yield Breach("R31", what, instruction.site)
    yield from _descriptors(survey)


def _run_time_offset(survey: Survey, instruction: Instruction, access: Access) -> Iterator[Breach]:
    assert access.shift
    source, site, on_chip = access.shift.source, instruction.site, access.storage.on_chip
    if not access.shift.per_row and access.offset:
        yield Breach("R7", f"a `scalar_offset` comes with the static offset {access.offset}", site, not on_chip)
    if instruction.op not in DMAS:
        return
    if on_chip and access in instruction.outputs:
        yield Breach("R23", "a DMA writes SBUF at a run-time offset", site)
    if access.shift.per_row and not any(each.storage.on_chip for each in instruction.writes + list(instruction.inputs)):
        yield Breach("R33", "a DMA with a `vector_offset` goes from HBM to HBM", site)
    if isinstance(source, Access) and not access.shift.per_row:
        spelling = survey.core.spellings.get(source)
        if spelling == "slice":
            yield Breach("R8", "a `scalar_offset` is a slice", site)
        elif spelling is None:
            yield Breach("R8", "a `scalar_offset` is a bare tile", site, disputed=True)
        elif source.offset:
            yield Breach("R8", "a `scalar_offset` lies inside a larger tile", site, disputed=True)
    if survey.target.generation == 2 and survey.core.peak_sbuf_bytes > survey.target.sbuf_bytes:
        yield Breach("R25", "live tiles reach into the part of SBUF that a DMA with a run-time offset needs", site)


def _offsets_in_sbuf(survey: Survey) -> Iterator[Breach]:
    """Gathers have no other form, and the vendor's kernels fill offsets by DMA, even again and again on one queue.

    What is left is a tile that is refilled through another queue, where issuing in order does not help either.
    """
    offsets: defaultdict[Instruction, list[Storage]] = defaultdict(list)
    for instruction, access in survey.shifted:
        assert access.shift
        if instruction.op in DMAS and isinstance(access.shift.source, Access) and not access.shift.per_row:
            offsets[instruction].append(access.shift.source.storage)
    refills: dict[Storage, Instruction | None] = {}
    for instruction in survey.instructions if offsets else ():
        for tile in offsets.get(instruction, ()):
            refill = refills.setdefault(tile, None)
            if refill and _queue(refill) != _queue(instruction):
                what = "a DMA takes its `scalar_offset` from a tile that a DMA on another queue refills"
                yield Breach("R6", what, instruction.site)
            else:
                yield Breach("R6", "a DMA takes its `scalar_offset` from SBUF", instruction.site, disputed=True)
        for access in instruction.writes:
            if access.storage in refills:
                refills[access.storage] = instruction if instruction.op in DMAS else None


def _queue(dma: Instruction) -> str:
    """On v3 the default is software descriptors, and the hardware's are issued by Sync unless Scalar is named."""
    mode = dma.options["dge_mode"]
    if mode == "hwdge":
        return "scalar" if dma.options.get("engine") == "scalar" else "sync"
    return "stored" if mode == "none" else "gpsimd"


def _far_elements(tensor: Storage, uses: list[Instruction]) -> Iterator[Breach]:
    for use in uses:
        for access in use.reads + use.writes:
            if access.storage is tensor and use.op in DMAS:
                last = reach(access.shape, access.strides, access.offset)[1]
                if access.shift or last >= ELEMENTS_MAX:
                    yield Breach("R17", f"a DMA can reach past element 2^31 of {describe(tensor)}", use.site)


def _descriptors(survey: Survey) -> Iterator[Breach]:
    """A DMA that no engine describes at run time has a stored descriptor for each contiguous run."""
    stored = ("none",) if survey.target.hardware_dge else ("none", "unknown")
    copies = [each for each in survey.each("dma_copy") if each.options["dge_mode"] in stored]
    if sum(each.inputs[0].size for each in copies) <= DESCRIPTORS_MAX:
        return
    total = 0
    for instruction in copies:
        src, dst = instruction.inputs[0], instruction.dst
        if not src.shift and not dst.shift:
            total += max(src.nbytes // src.run_bytes, dst.nbytes // dst.run_bytes)
        if total > DESCRIPTORS_MAX:
            yield Breach("R32", f"by here the DMAs need over {DESCRIPTORS_MAX:,} descriptors", instruction.site)
            return
