"""Rules about the operands and operators of the compute engines, and about where tiles lie."""

from collections.abc import Collection, Iterator
from itertools import combinations

from ranvier.sim.dtypes import WORDS
from ranvier.sim.reported.catalogue import Breach
from ranvier.sim.reported.survey import DMAS, Survey
from ranvier.sim.trace import Access, Storage
from ranvier.target import PARTITIONS
from ranvier.target.ranges import TABLE_SETS_MAX, table_sets

_INTEGER_OPS_OF_GPSIMD = ("add", "subtract", "multiply")
_WITH_TWO_INPUTS = ("tensor_tensor", "scalar_tensor_tensor", "tensor_tensor_scan", "tensor_copy_predicated")


def check(survey: Survey) -> Iterator[Breach]:
    if survey.target.generation == 2:
        yield from _refused_on_v2(survey)
    for instruction in survey.each("tensor_copy_predicated"):
        if not isinstance(instruction.inputs[0], Access):
            yield Breach("R10", "`tensor_copy_predicated` has a constant as `src`", instruction.site)
    for instruction, _ in survey.shifted:
        if instruction.engine == "tensor" or (survey.target.generation == 2 and instruction.op not in DMAS):
            yield Breach("R22", f"an operand of `{instruction.op}` has a run-time offset", instruction.site)
    yield from _tables(survey)
    yield from _first_partitions(survey)
    yield from _addresses(survey)


def _refused_on_v2(survey: Survey) -> Iterator[Breach]:
    chip = survey.target.name
    for instruction in survey.each("activation"):
        if instruction.options["op"] == "copy" and isinstance(instruction.inputs[1], Access):
            yield Breach("R1", f"nl.copy has a tile as its `bias` on {chip}", instruction.site)
    for instruction in survey.each("tensor_scalar"):
        options = instruction.options
        if instruction.inputs[0].dtype == "int32" and "multiply" in (options["op0"], options["op1"]):
            yield Breach("R11", f"`tensor_scalar` multiplies int32 data on {chip}", instruction.site)
        if instruction.engine == "gpsimd":
            yield Breach("R18", f"`tensor_scalar` runs on GpSimd on {chip}", instruction.site, disputed=True)
    for instruction in survey.each("tensor_tensor"):
        op = instruction.options["op"]
        if instruction.engine == "gpsimd" and op != "power":
            dtype = instruction.inputs[0].dtype
            if dtype not in WORDS or op not in _INTEGER_OPS_OF_GPSIMD:
                yield Breach("R18", f"nl.{op} of {dtype} runs on GpSimd on {chip}", instruction.site)
    for instruction in survey.each("nc_transpose", "nc_matmul"):
        if instruction.engine == "tensor" and (dtype := instruction.dst.dtype) != "float32":
            yield Breach("R30", f"the Tensor engine transposes into {dtype} on {chip}", instruction.site)


def _tables(survey: Survey) -> Iterator[Breach]:
    functions: set[str] = set()
    for instruction in survey.each("activation"):
        if instruction.options["op"] not in functions:
            functions.add(instruction.options["op"])
            if len(functions) > TABLE_SETS_MAX and not _fit_tables(functions):
                what = f"with nl.{instruction.options['op']}, the kernel needs over {TABLE_SETS_MAX} activation tables"
                yield Breach("R12", what, instruction.site)
                return


def _fit_tables(functions: Collection[str]) -> bool:
    choices = [sets for sets in map(table_sets, functions) if sets]
    forced = {table for sets in choices if len(sets) == 1 for table in sets}
    open_choices = [sets for sets in choices if not sets & forced]
    candidates = {table for sets in open_choices for table in sets}
    return any(
        all(sets.intersection(extra) for sets in open_choices)
        for count in range(TABLE_SETS_MAX - len(forced) + 1)
        for extra in combinations(candidates, count)
    )


def _first_partitions(survey: Survey) -> Iterator[Breach]:
    for instruction in survey.each(*_WITH_TWO_INPUTS, *(("tensor_scalar", "activation") if survey.cautious else ())):
        inputs = [each for each in instruction.inputs if isinstance(each, Access) and each.storage.memory == "sbuf"]
        if len(inputs) < 2:
            continue
        one, other = inputs[0], inputs[-1]
        if one.first_partition != other.first_partition:
            starts = f"{one.first_partition} and {other.first_partition}"
            yield Breach("R16", f"two inputs in SBUF start at partitions {starts}", instruction.site)
        elif survey.cautious and len({each.storage for each in inputs}) > 1:
            small = [each.storage for each in inputs if each.storage.shape[0] < PARTITIONS and not each.storage.address]
            if small:
                what = f"one of two inputs in SBUF has {small[0].shape[0]} partitions, so it may be placed at another"
                yield Breach("R16", what, instruction.site, disputed=True)


def _addresses(survey: Survey) -> Iterator[Breach]:
    tiles = [tile for tile in survey.core.tiles if tile.memory == "sbuf" and tile.first >= 0]
    if not any(tile.address for tile in tiles):
        return
    longest: dict[bool, Storage] = {}
    for tile in sorted(tiles, key=lambda each: each.first):
        placed = tile.address is not None
        other = longest.get(not placed)
        if other and other.last >= tile.first and tile.site:
            what = f"this tile and the one made at {other.site} are live together, and only one has an `address`"
            yield Breach("R28", what, tile.site)
            return
        if placed not in longest or tile.last > longest[placed].last:
            longest[placed] = tile
