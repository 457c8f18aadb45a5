"""Prices the parts of an attention over short rows."""

import math

from ranvier.base.affine import ceil_div
from ranvier.base.dtypes import DType
from ranvier.schedule.attention.biases import bias_cost
from ranvier.schedule.attention.short.packing import Packing, in_a_bank, turned_from
from ranvier.schedule.cost import VECTOR_SHARE, Cost, Streams, activation_ns, pass_ns, product_ns
from ranvier.schedule.estimate import block_cost, staging_cost
from ranvier.schedule.plan import Budget
from ranvier.schedule.tiles import Sizes, extents, tile_count, volume
from ranvier.target import PARTITIONS, Target


def group_count(block: Sizes, group: Sizes) -> float:
    """A short one costs less than a whole one, but more than its share."""
    return math.prod((block[axis] / size + ceil_div(block[axis], size)) / 2 for axis, size in group.items())


def _sizes(packing: Packing, block: Sizes) -> Sizes:
    assert packing.roles.scoring is not None
    return block | extents((*packing.roles.keys, *packing.roles.scoring.summed))


def keys_cost(packing: Packing, block: Sizes, budget: Budget) -> Cost:
    """To stage the keys and the values of one block."""
    roles, kernel, sizes = packing.roles, packing.roles.kernel, _sizes(packing, block)
    assert roles.scoring is not None
    elements = tile_count({axis: sizes[axis] for axis in kernel.axes_of[roles.values]}, roles.key_lanes)
    room = elements * kernel.values[roles.values].dtype.bytes
    cost = Cost() if packing.turns_values else staging_cost(kernel, roles.values, sizes, roles.key_lanes, budget)
    if not packing.upright and not turned_from(kernel, roles.values, sizes, roles.key_lanes):
        cost = cost.plus(Cost(vector_ns=pass_ns(elements, budget.target, narrow=True), sbuf_bytes=room, instructions=4))
    return cost.plus(staging_cost(kernel, roles.scoring.keys, sizes, packing.depth, budget))


def queries_cost(packing: Packing, block: Sizes, budget: Budget) -> Cost:
    """To stage the queries and the biases of one block, and to store its results."""
    roles, kernel, sizes = packing.roles, packing.roles.kernel, _sizes(packing, block)
    assert roles.scoring is not None
    cost = staging_cost(kernel, roles.scoring.queries, sizes, packing.depth, budget)
    cost = cost.plus(bias_cost(roles, packing.form, sizes, packing.depth, budget))
    return cost.plus(block_cost(kernel, roles.result_loads, sizes, packing.result_lanes, budget))


def group_cost(packing: Packing, group: Sizes, budget: Budget) -> Cost:
    if packing.upright:
        return _upright_cost(packing, group, budget.target)
    target, length = budget.target, packing.length
    dtype = packing.roles.kernel.values[packing.roles.values].dtype
    scored = packing.rows(packing.slots | packing.queries)
    tiles, turns = tile_count(group, scored), tile_count(extents(packing.roles.keys), packing.roles.key_lanes)
    banks = tile_count(group, in_a_bank(group, scored, length))
    tensor_ns, vector_ns = _mixing_ns(packing, group, turns, target)
    biases = packing.form.matmuls + bool(packing.form.stacks or packing.has_gaps)
    tensor_ns += tiles * (_product_ns(length, dtype, target) + biases * _product_ns(length, DType.BF16, target))
    tensor_ns += tiles * turns * product_ns(1, 1, PARTITIONS, target, fp32=dtype is DType.F32, transpose=True)
    vector_ns += (1 + packing.centres) * banks * pass_ns(tiles * length // banks, target)
    if packing.centres:
        shared_ns, scalar_ns = 0.0, turns * activation_ns(volume(group), target)
    else:
        shared_ns = turns * pass_ns(volume(group) * dtype.bytes // DType.F32.bytes, target)
        vector_ns += pass_ns(1, target)
        scalar_ns = tiles * activation_ns(length, target, reads_column=True)
    each = volume(packing.slots) * (1 + packing.form.matmuls + turns) + 1 + turns
    return Cost(
        tensor_ns=tensor_ns,
        vector_ns=Streams(vector_ns, scalar_ns, either_ns=shared_ns, moved_ns=shared_ns).as_vector_ns(),
        sbuf_bytes=3 * dtype.bytes * (tiles * length + turns * volume(group)),
        instructions=tiles * each + 6 * banks,
    )


def _mixing_ns(packing: Packing, group: Sizes, turns: int, target: Target) -> tuple[float, float]:
    """What a group's results take of Tensor and of Vector."""
    roles, dtype = packing.roles, packing.roles.kernel.values[packing.roles.values].dtype
    tile, length = packing.rows(roles.lanes), volume(roles.width) + 1
    tiles, banks = tile_count(group, tile), tile_count(group, in_a_bank(group, tile, length))
    each, in_bank = _product_ns(length, dtype, target), tiles * length // banks
    return tiles * (turns + (turns > 1)) * each, banks * (pass_ns(in_bank, target) + pass_ns(1, target))


def _upright_cost(packing: Packing, group: Sizes, target: Target) -> Cost:
    """Scalar has nearly as much to do as Vector, and neither can take the other's work."""
    length, layers, queries = packing.length, volume(packing.layers), volume(packing.queries)
    sizes = {axis: group[axis] for axis in packing.windows}
    windows, tiles = volume(sizes), tile_count(sizes, packing.windows)
    storeys = min(tiles, packing.storeys)
    scores, results, values = tiles * length, windows * queries, windows // storeys * volume(packing.result_lanes)
    turn_ns = product_ns(1, 1, PARTITIONS, target, fp32=False, transpose=True)
    # Heads, slots and storeys share the array, so each of these stands for several products.
    scoring_ns = tiles * max(1, packing.form.matmuls) * _product_ns(length, DType.BF16, target)
    mixing_ns = windows / storeys * _product_ns(queries, DType.BF16, target)
    tensor_ns = layers * (_product_ns(scores, DType.BF16, target) + scoring_ns + tiles / storeys * turn_ns) + mixing_ns
    vector_ns = 2 * layers * pass_ns(scores, target) + pass_ns(results, target)
    scalar_ns = layers * activation_ns(results // storeys, target) + 2 * activation_ns(results, target)
    if packing.turns_values:
        tensor_ns, scalar_ns = tensor_ns + windows * turn_ns, scalar_ns + activation_ns(values, target)
    elif storeys > 1:
        vector_ns += pass_ns(values, target, narrow=True)
    return Cost(
        tensor_ns=tensor_ns,
        vector_ns=max(vector_ns, scalar_ns) / VECTOR_SHARE,
        sbuf_bytes=DType.BF16.bytes * (layers * (scores + results // storeys) + values) + 2 * DType.F32.bytes * results,
        instructions=layers * (windows * (3 + packing.form.matmuls) + 8) + windows,
    )


def _product_ns(columns: int, dtype: DType, target: Target) -> float:
    return product_ns(PARTITIONS, PARTITIONS, columns, target, fp32=dtype is DType.F32)
