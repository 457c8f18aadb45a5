"""Chooses the queries of a block that go through each phase of an attention over short rows together."""

from ranvier.base.affine import ceil_div
from ranvier.base.dtypes import DType
from ranvier.schedule.attention.short.packing import Packing
from ranvier.schedule.tiles import Sizes, fill, tile_count, volume
from ranvier.target import MATMUL_MOVING_MAX, PARTITIONS, PSUM_BANK_BYTES

BANKS = 3
"""For one group's scores. The next group's take as many, and the later phases take the rest."""


def group_of(packing: Packing, block: Sizes, banks: int = BANKS) -> Sizes:
    """Its axes are in the order of their loops."""
    group = _of_windows(packing, block) if packing.upright else _of_rows(packing, block, banks)
    # A short last group in an inner loop would stop its pipeline. Layers take turns, since they can run at once.
    return dict(sorted(group.items(), key=lambda item: (block[item[0]] % item[1] == 0, item[0] in packing.layers)))


def _landing_tiles(dtype: DType) -> int:
    """How many transposed tiles a bank holds."""
    return PSUM_BANK_BYTES // dtype.bytes // PARTITIONS


def _of_rows(packing: Packing, block: Sizes, banks: int) -> Sizes:
    """As many tiles as fill so many banks with their scores, and one bank once a tile of their keys is transposed."""
    roles, tile = packing.roles, packing.rows(packing.slots | packing.roles.lanes)
    in_one, landing = MATMUL_MOVING_MAX // packing.length, _landing_tiles(roles.kernel.values[roles.values].dtype)
    most = min(banks * in_one, landing)
    whole = {axis: block[axis] for axis in roles.lanes}
    if tile_count(whole, packing.queries) <= max(most, min(BANKS * in_one, landing)):
        tile |= whole
    tile = {axis: min(size, block[axis]) for axis, size in tile.items()}
    counts = {axis: ceil_div(block[axis], size) for axis, size in tile.items() if axis not in packing.layers}
    each = tile_count({axis: tile[axis] for axis in whole}, packing.queries)
    order = sorted(counts, key=lambda axis: (axis not in whole, -counts[axis]))
    together = fill(order, counts, most // each, 2)
    return {axis: min(block[axis], size * together.get(axis, 1)) for axis, size in tile.items()}


def _of_windows(packing: Packing, block: Sizes) -> Sizes:
    """All layers, of as many windows as fill a bank with the scores of one layer, or with the results of one storey."""
    windows, in_a_storey = packing.windows, MATMUL_MOVING_MAX // volume(packing.slots | packing.queries)
    most = min(MATMUL_MOVING_MAX // packing.length, packing.storeys * in_a_storey, _landing_tiles(DType.F16))
    counts = {axis: ceil_div(block[axis], size) for axis, size in windows.items()}
    options: list[Sizes] = [{}]  # Numbers of tiles along at most two axes, the outer first.
    for axis in reversed(counts):
        for inner in [tiles for tiles in options if len(tiles) < 2]:
            options += [{axis: count} | inner for count in range(2, min(counts[axis], most // volume(inner)) + 1)]

    def steps(tiles: Sizes) -> int:
        """A group that has no two halves alike takes two. A short last one drains the pipeline."""
        is_even = next(iter(tiles.values()), 0) % packing.storeys == 0
        is_whole = all(counts[axis] % count == 0 for axis, count in tiles.items())
        return tile_count(counts, tiles) * (1 if is_even else 2) + (0 if is_whole else 1)

    tiles = min(options, key=steps)
    group = {axis: min(block[axis], size * tiles.get(axis, 1)) for axis, size in windows.items()}
    return packing.rows(group | packing.layers | packing.queries)
