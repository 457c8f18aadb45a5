# mypy: disable-error-code="import-not-found, untyped-decorator"
"""The kernels of the self-test. This is NKI source: it is loaded afresh with whichever `nki` the device needs."""

from typing import Any

import nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl

Tensor = Any

OPERATORS = {
    "add": nl.add,
    "subtract": nl.subtract,
    "multiply": nl.multiply,
    "maximum": nl.maximum,
    "minimum": nl.minimum,
    "equal": nl.equal,
    "not_equal": nl.not_equal,
    "less": nl.less,
    "less_equal": nl.less_equal,
    "greater": nl.greater,
    "greater_equal": nl.greater_equal,
    "bitwise_and": nl.bitwise_and,
    "bitwise_or": nl.bitwise_or,
    "bitwise_xor": nl.bitwise_xor,
    "left_shift": nl.left_shift,
    "right_shift": nl.right_shift,
    "copy": nl.copy,
    "square": nl.square,
    "relu": nl.relu,
    "abs": nl.abs,
    "sign": nl.sign,
    "exp": nl.exp,
    "log": nl.log,
    "sqrt": nl.sqrt,
    "rsqrt": nl.rsqrt,
    "sin": nl.sin,
    "arctan": nl.arctan,
    "tanh": nl.tanh,
    "erf": nl.erf,
    "sigmoid": nl.sigmoid,
    "silu": nl.silu,
    "mish": nl.mish,
    "gelu": nl.gelu,
    "gelu_apprx_tanh": nl.gelu_apprx_tanh,
    "gelu_dx": nl.gelu_dx,
}
ENGINES = {
    "vector": nisa.engine.vector,
    "scalar": nisa.engine.scalar,
    "gpsimd": nisa.engine.gpsimd,
    "sync": nisa.engine.sync,
}
TYPES = {"float32": nl.float32, "bfloat16": nl.bfloat16, "float16": nl.float16, "int32": nl.int32}


def tile(shape: tuple[int, ...], dtype: Any) -> Tensor:
    """As in compiled kernels, it is part of a tile that has every partition."""
    return nl.ndarray((128, shape[1]), dtype=dtype, buffer=nl.sbuf)[0 : shape[0], :]


def like(x: Tensor) -> Tensor:
    return tile(x.shape, x.dtype)


def load(x: Tensor) -> Tensor:
    loaded = like(x)
    nisa.dma_copy(dst=loaded, src=x)
    return loaded


def in_register(offset: Tensor) -> Any:
    register = nisa.register_alloc()
    nisa.register_load(register, offset)
    return register


def is_first_core() -> bool:
    """With two cores, both compute and only one writes, so that they do not race."""
    core: int = nl.program_id(0)
    return core == 0


def store(x: Tensor) -> Tensor:
    result = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm, name="result")
    if is_first_core():
        nisa.dma_copy(dst=result, src=x)
    return result


def evict(x: Tensor) -> Tensor:
    copied = like(x)
    nisa.tensor_copy(dst=copied, src=x, engine=nisa.engine.vector)
    return store(copied)


@nki.jit
def copy_within_hbm(x: Tensor) -> Tensor:
    return store(x)


@nki.jit
def load_pattern(x: Tensor, offset: int, row_stride: int, column_stride: int, rows: int, columns: int) -> Tensor:
    result = tile((rows, columns), x.dtype)
    nisa.dma_copy(dst=result, src=x.ap(pattern=[[row_stride, rows], [column_stride, columns]], offset=offset))
    return store(result)


@nki.jit
def load_reshaped(x: Tensor, rows: int) -> Tensor:
    result = tile((rows, x.shape[0] * x.shape[1] // rows), x.dtype)
    nisa.dma_copy(dst=result, src=x)
    return store(result)


@nki.jit
def load_at_offset(x: Tensor, offset: Tensor, rows: int, columns: int) -> Tensor:
    result = tile((rows, columns), x.dtype)
    index = in_register(load(offset))
    source = x.ap(pattern=[[columns, rows], [1, columns]], offset=0, scalar_offset=index, indirect_dim=0)
    nisa.dma_copy(dst=result, src=source)
    return store(result)


@nki.jit
def gather_rows(x: Tensor, index: Tensor) -> Tensor:
    rows, columns = index.shape[0], x.shape[1]
    result = tile((rows, columns), x.dtype)
    source = x.ap(pattern=[[columns, rows], [1, columns]], offset=0, vector_offset=load(index), indirect_dim=0)
    nisa.dma_copy(dst=result, src=source)
    return store(result)


@nki.jit
def chain_of_gathers(table: Tensor, start: Tensor, length: int, producer: str) -> Tensor:
    index = load(start)
    for _ in range(length):
        found = like(index)
        nisa.dma_copy(
            dst=found, src=table.ap(pattern=[[1, 128], [1, 1]], offset=0, vector_offset=index, indirect_dim=0)
        )
        index = found
        if producer == "vector":
            index = like(found)
            nisa.tensor_scalar(dst=index, data=found, op0=nl.maximum, operand0=0, engine=nisa.engine.vector)
    return store(index)


@nki.jit
def load_on_queue(x: Tensor, queue: str) -> Tensor:
    result = like(x)
    nisa.dma_copy(dst=result, src=x, dge_mode=nisa.dge_mode.hwdge, engine=ENGINES[queue])
    return store(result)


@nki.jit
def scatter_rows(x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    rows, columns = updates.shape
    result = store(x)
    place = result.ap(pattern=[[columns, rows], [1, columns]], offset=0, vector_offset=load(index), indirect_dim=0)
    if is_first_core():
        nisa.dma_copy(dst=place, src=load(updates), oob_mode=nisa.oob_mode.skip)
    return result


@nki.jit
def transposing_load(x: Tensor) -> Tensor:
    result = tile((x.shape[1], x.shape[0]), x.dtype)
    nisa.dma_transpose(dst=result, src=x)
    return store(result)


@nki.jit
def transposing_load_of_blocks(x: Tensor) -> Tensor:
    """Each block of 128 columns goes to the partitions, and its rows lie along them."""
    rows, blocks = x.shape[0], x.shape[1] // 128
    result = tile((128, blocks * rows), x.dtype)
    nisa.dma_transpose(dst=result.reshape((128, 1, blocks, rows)), src=x.reshape((rows, 1, blocks, 128)))
    return store(result)


@nki.jit
def transposing_blocks(x: Tensor) -> Tensor:
    """Each block of 128 columns is transposed where it lies."""
    shape = (x.shape[0], 1, x.shape[1] // 128, 128)
    result = tile(x.shape, x.dtype)
    nisa.dma_transpose(dst=result.reshape(shape), src=load(x).reshape(shape))
    return store(result)


@nki.jit
def update_in_place(x: Tensor) -> Tensor:
    if is_first_core():
        values = load(x)
        nisa.tensor_scalar(dst=values, data=values, op0=nl.add, operand0=1.0)
        nisa.dma_copy(dst=x, src=values)
    return x


@nki.jit
def matmul_twice(stationary: Tensor, moving: Tensor) -> Tensor:
    left, right = load(stationary), load(moving)
    total = nl.ndarray((left.shape[1], right.shape[1]), dtype=nl.float32, buffer=nl.psum)
    nisa.nc_matmul(dst=total, stationary=left, moving=right, accumulate=False)
    nisa.nc_matmul(dst=total, stationary=left, moving=right, accumulate=True)
    return evict(total)


@nki.jit
def matmul_of_codes(stationary: Tensor, moving: Tensor) -> Tensor:
    """The bytes of `stationary` are read as 8-bit floats."""
    left, right = load(stationary).view(nl.float8_e4m3), load(moving)
    total = nl.ndarray((left.shape[1], right.shape[1]), dtype=nl.float32, buffer=nl.psum)
    nisa.nc_matmul(dst=total, stationary=left, moving=right, accumulate=False)
    return evict(total)


@nki.jit
def matmul_in_pairs(stationary: Tensor, moving: Tensor) -> Tensor:
    """Each operand has two rows in a partition, side by side, as the bytes of 8-bit floats."""
    left = load(stationary).view(nl.float8_e4m3).reshape((stationary.shape[0], 2, stationary.shape[1] // 2))
    right = load(moving).view(nl.float8_e4m3).reshape((moving.shape[0], 2, moving.shape[1] // 2))
    total = nl.ndarray((left.shape[2], right.shape[2]), dtype=nl.float32, buffer=nl.psum)
    nisa.nc_matmul(
        dst=total, stationary=left, moving=right, accumulate=False, perf_mode=nisa.matmul_perf_mode.double_row
    )
    return evict(total)


@nki.jit
def matmul_of_mx(stationary: Tensor, moving: Tensor, stationary_scale: Tensor, moving_scale: Tensor) -> Tensor:
    total = nl.ndarray((stationary.shape[1], moving.shape[1]), dtype=nl.float32, buffer=nl.psum)
    nisa.nc_matmul_mx(
        dst=total,
        stationary=load(stationary).view(nl.float8_e4m3fn_x4),
        moving=load(moving).view(nl.float8_e4m3fn_x4),
        stationary_scale=load(stationary_scale),
        moving_scale=load(moving_scale),
        accumulate=False,
    )
    return evict(total)


@nki.jit
def matmul_in_columns(stationary: Tensor, moving: Tensor, width: int) -> Tensor:
    """Each part of the array, `width` columns wide, sums into the partitions below it, in a tensor of its own."""
    left, right = load(stationary), load(moving)
    result = tile((128, right.shape[1]), nl.float32)
    for first in range(0, 128, width):
        total = nl.ndarray(result.shape, dtype=nl.float32, buffer=nl.psum)
        for term in range(2):
            nisa.nc_matmul(
                dst=total[first : first + width, :],
                stationary=left[:, first : first + width],
                moving=right,
                accumulate=term > 0,
                tile_position=(0, first),
                tile_size=(128, width),
            )
        nisa.tensor_copy(dst=result[first : first + width, :], src=total[first : first + width, :])
    return store(result)


@nki.jit
def matmul_in_parts(stationary: Tensor, moving: Tensor, height: int, width: int) -> Tensor:
    """Each part of the array's rows has a tensor. Zeros start its one sum, to which each part of the columns adds."""
    left, right, zeros = load(stationary), load(moving), tile(moving.shape, moving.dtype)
    nisa.memset(dst=zeros, value=0.0)
    size = right.shape[1]
    result = tile((128, 128 // height * size), nl.float32)
    for part in range(128 // height):
        row = part * height
        total = nl.ndarray((128, size), dtype=nl.float32, buffer=nl.psum)
        nothing = zeros[row : row + 1, :]
        nisa.nc_matmul(
            dst=total,
            stationary=nothing,
            moving=nothing,
            accumulate=False,
            tile_position=(row, 0),
            tile_size=(height, 128),
        )
        for term in range(2 * 128 // width):
            column = term * width % 128
            nisa.nc_matmul(
                dst=total[column : column + width, :],
                stationary=left[row : row + height, column : column + width],
                moving=right[row : row + height, :],
                accumulate=True,
                tile_position=(row, column),
                tile_size=(height, width),
            )
        nisa.tensor_copy(dst=result[:, part * size : (part + 1) * size], src=total)
    return store(result)


@nki.jit
def matmul_overlaid(stationary: Tensor, moving: Tensor) -> Tensor:
    """In each quarter of the array, a product overwrites the first 16 partitions of the one before it."""
    left, right = load(stationary), load(moving)
    size = right.shape[1] // 2
    result = tile((128, 2 * size), nl.float32)
    for part in range(2):
        row = 64 * part
        total = nl.ndarray((128, size), dtype=nl.float32, buffer=nl.psum)
        for product in range(4):
            column, count, half = product % 2 * 64, 64 - product // 2 * 48, product // 2
            nisa.nc_matmul(
                dst=total[column : column + count, :],
                stationary=left[row : row + 64, column : column + count],
                moving=right[row : row + 64, half * size : (half + 1) * size],
                accumulate=False,
                tile_position=(row, column),
                tile_size=(64, 64),
            )
        nisa.tensor_copy(dst=result[:, part * size : (part + 1) * size], src=total)
    return store(result)


@nki.jit
def matmul_in_quarters(stationary: Tensor, moving: Tensor, side: int) -> Tensor:
    """The last `side` rows of the array give each `side` partitions of one tile a product of their own."""
    left, right, top = load(stationary), load(moving), 128 - side
    total = nl.ndarray((128, right.shape[1]), dtype=nl.float32, buffer=nl.psum)
    for first in range(0, 128, side):
        nisa.nc_matmul(
            dst=total[first : first + side, :],
            stationary=left[top:128, first : first + side],
            moving=right[top:128, :],
            accumulate=False,
            tile_position=(top, first),
            tile_size=(side, side),
        )
    return evict(total)


@nki.jit
def matmul_into_parts(weight: Tensor, bias: Tensor, stationary: Tensor, moving: Tensor) -> Tensor:
    """One product, of a row that it walks twice, starts a sum. Two others each add to half of that."""
    row, left, right, width = load(bias), load(stationary), load(moving), bias.shape[1]
    total = nl.ndarray((left.shape[1], 2 * width), dtype=nl.float32, buffer=nl.psum)
    nisa.nc_matmul(
        dst=total, stationary=load(weight), moving=row.ap([[width, 1], [0, 2], [1, width]]), accumulate=False
    )
    for first in range(0, 2 * width, width):
        part = right[:, first : first + width]
        nisa.nc_matmul(dst=total[:, first : first + width], stationary=left, moving=part, accumulate=True)
    return evict(total)


def add_a_term(guest: tuple[Tensor, Tensor, list[Tensor]], turn: int) -> int:
    left, right, kept = guest
    if turn == 0:
        kept.append(nl.ndarray((left.shape[1], right.shape[1]), dtype=nl.float32, buffer=nl.psum))
    nisa.nc_matmul(dst=kept[0], stationary=left, moving=right, accumulate=turn > 0)
    return turn + 1


@nki.jit
def matmul_in_turns(stationary: Tensor, moving: Tensor) -> Tensor:
    """A called function keeps a sum open in a list, while its caller starts and finishes products in other banks."""
    left, right = load(stationary), load(moving)
    guest: tuple[Tensor, Tensor, list[Tensor]] = (left, right, [])
    turn = 0
    others = tile((left.shape[1], right.shape[1]), nl.float32)
    nisa.memset(dst=others, value=0.0)
    for _ in range(3):
        turn = add_a_term(guest, turn)
        product = nl.ndarray(others.shape, dtype=nl.float32, buffer=nl.psum)
        nisa.nc_matmul(dst=product, stationary=right, moving=left, accumulate=False)
        nisa.tensor_tensor(dst=others, data1=product, data2=others, op=nl.add)
    nisa.tensor_tensor(dst=others, data1=guest[2][0], data2=others, op=nl.add)
    return store(others)


@nki.jit
def matmul_of_two_types(stationary: Tensor, moving: Tensor) -> Tensor:
    total = nl.ndarray((stationary.shape[1], moving.shape[1]), dtype=nl.float32, buffer=nl.psum)
    nisa.nc_matmul(dst=total, stationary=load(stationary), moving=load(moving), accumulate=False)
    return evict(total)


@nki.jit
def exp_below_scaled_maximum(x: Tensor, scale: float) -> Tensor:
    data, offset, result = load(x), tile((x.shape[0], 1), nl.float32), tile(x.shape, nl.float32)
    nisa.tensor_reduce(dst=offset, op=nl.maximum, data=data, axis=(1,), negate=True)
    nisa.tensor_scalar(dst=offset, data=offset, op0=nl.multiply, operand0=scale)
    nisa.activation(dst=result, op=nl.exp, data=data, scale=scale, bias=offset)
    return store(result)


@nki.jit
def matmul_by_ones(stationary: Tensor, moving: Tensor) -> Tensor:
    left, right = load(stationary), load(moving)
    total = nl.ndarray((left.shape[1], right.shape[1]), dtype=nl.float32, buffer=nl.psum)
    nisa.nc_matmul(dst=total, stationary=left, moving=right, is_stationary_onezero=True, accumulate=False)
    return evict(total)


@nki.jit
def matmul_tfloat(stationary: Tensor, moving: Tensor) -> Tensor:
    left, right = tile(stationary.shape, nl.tfloat32), tile(moving.shape, nl.tfloat32)
    nisa.tensor_copy(dst=left, src=load(stationary))
    nisa.tensor_copy(dst=right, src=load(moving))
    total = nl.ndarray((left.shape[1], right.shape[1]), dtype=nl.float32, buffer=nl.psum)
    nisa.nc_matmul(dst=total, stationary=left, moving=right, accumulate=False)
    return evict(total)


@nki.jit
def transpose_on_tensor(x: Tensor, dtype: str) -> Tensor:
    result = nl.ndarray((x.shape[1], x.shape[0]), dtype=TYPES[dtype], buffer=nl.psum)
    nisa.nc_transpose(dst=result, data=load(x), engine=nisa.engine.tensor)
    return evict(result)


@nki.jit
def spread_column(column: Tensor) -> Tensor:
    """Every partition gets all of it."""
    rows = column.shape[0]
    loaded = nl.ndarray((128, 1), dtype=column.dtype, buffer=nl.sbuf)
    nisa.dma_copy(dst=loaded[0:rows, :], src=column)
    result = nl.ndarray((128, rows), dtype=column.dtype, buffer=nl.psum)
    nisa.nc_transpose(dst=result, data=loaded.ap([[1, rows], [0, 128]]), engine=nisa.engine.tensor)
    return evict(result)


@nki.jit
def sum_rows_in_pairs(x: Tensor) -> Tensor:
    """Two bfloat16 are transposed, and copied by Scalar, as one float32."""
    rows, pairs = x.shape[0], x.shape[1] // 2
    landing = nl.ndarray((pairs, rows), dtype=nl.float32, buffer=nl.psum)
    nisa.nc_transpose(dst=landing, data=load(x).view(nl.float32), engine=nisa.engine.tensor)
    turned, ones = tile((pairs, rows), nl.float32), tile((pairs, 1), x.dtype)
    nisa.tensor_copy(dst=turned, src=landing, engine=nisa.engine.scalar)
    nisa.memset(dst=ones, value=1.0)
    sums = nl.ndarray((rows, 1), dtype=nl.float32, buffer=nl.psum)
    for half in range(2):
        halves = turned.ap([[2 * rows, pairs], [2, rows]], offset=half, dtype=x.dtype)
        nisa.nc_matmul(dst=sums, stationary=halves, moving=ones, accumulate=half > 0)
    return evict(sums)


@nki.jit
def transpose_on_vector(x: Tensor) -> Tensor:
    result = tile((x.shape[1], x.shape[0]), x.dtype)
    nisa.nc_transpose(dst=result, data=load(x), engine=nisa.engine.vector)
    return store(result)


@nki.jit
def convert(x: Tensor, dtype: str, engine: str) -> Tensor:
    result = tile(x.shape, TYPES[dtype])
    nisa.tensor_copy(dst=result, src=load(x), engine=ENGINES[engine])
    return store(result)


@nki.jit
def copy_where(predicate: Tensor, on_true: Tensor, on_false: Tensor) -> Tensor:
    result = load(on_false)
    nisa.tensor_copy_predicated(dst=result, src=load(on_true), predicate=load(predicate))
    return store(result)


@nki.jit
def pick(x: Tensor, indices: Tensor) -> Tensor:
    result = tile(indices.shape, x.dtype)
    nisa.nc_n_gather(dst=result, data=load(x), indices=load(indices))
    return store(result)


@nki.jit
def scan(x: Tensor, op: str, first: float) -> Tensor:
    one, result = tile((x.shape[0], 1), x.dtype), like(x)
    nisa.memset(dst=one, value=1.0)
    ones = one.ap([[1, x.shape[0]], [0, x.shape[1]]])
    nisa.tensor_tensor_scan(dst=result, data0=ones, data1=load(x), initial=first, op0=nl.multiply, op1=OPERATORS[op])
    return store(result)


@nki.jit
def mean_and_variance(x: Tensor) -> Tensor:
    (rows, columns), loaded = x.shape, load(x)
    partials, result = tile((rows, 12), nl.float32), tile((rows, 2), nl.float32)
    nisa.bn_stats(dst=partials[:, 0:6], data=loaded[:, 0 : columns // 2])
    nisa.bn_stats(dst=partials[:, 6:12], data=loaded[:, columns // 2 : columns])
    nisa.bn_aggr(dst=result, data=partials)
    return store(result)


@nki.jit
def largest_sixteen(x: Tensor) -> Tensor:
    left, result = load(x), tile((x.shape[0], 16), x.dtype)
    nisa.max8(dst=result[:, 0:8], src=left)
    nisa.nc_match_replace8(dst=left, data=left, vals=result[:, 0:8], imm=0.0)
    nisa.max8(dst=result[:, 8:16], src=left)
    return store(result)


@nki.jit
def band(x: Tensor, width: int) -> Tensor:
    """The diagonal and `width` more below it, and then the largest of each row."""
    rows, columns = x.shape
    result, bounds = tile((rows, columns + 1), nl.float32), tile((rows, 2), nl.float32)
    nisa.iota(dst=bounds, pattern=[[width, 2]], offset=0, channel_multiplier=1)
    nisa.range_select(
        dst=result[:, 0:columns],
        on_true_tile=load(x),
        comp_op0=nl.greater_equal,
        comp_op1=nl.less_equal,
        bound0=bounds[:, 0:1],
        bound1=bounds[:, 1:2],
        reduce_cmd=nisa.reduce_cmd.reset_reduce,
        reduce_res=result[:, columns : columns + 1],
        reduce_op=nl.maximum,
        range_start=width,
        on_false_value=-3.4028235e38,
    )
    return store(result)


@nki.jit
def lower_triangle(x: Tensor) -> Tensor:
    result = load(x)
    nisa.affine_select(
        dst=result,
        pattern=[[-1, x.shape[1]]],
        offset=0,
        channel_multiplier=1,
        on_true_tile=result,
        on_false_value=float("-inf"),
        cmp_op=nl.greater_equal,
    )
    return store(result)


@nki.jit
def fill(x: Tensor, value: float, engine: str) -> Tensor:
    result = load(x)
    nisa.memset(dst=result[:, 0:8], value=value, engine=ENGINES[engine])
    return store(result)


@nki.jit
def iota(x: Tensor) -> Tensor:
    result = like(x)
    nisa.iota(dst=result, pattern=[[10, x.shape[1] // 4], [-1, 4]], offset=5, channel_multiplier=1000)
    return store(result)


@nki.jit
def tensor_tensor(left: Tensor, right: Tensor, op: str, engine: str) -> Tensor:
    result = like(left)
    nisa.tensor_tensor(dst=result, data1=load(left), data2=load(right), op=OPERATORS[op], engine=ENGINES[engine])
    return store(result)


@nki.jit
def tensor_scalar(x: Tensor, column: Tensor, op: str, engine: str) -> Tensor:
    result = like(x)
    nisa.tensor_scalar(dst=result, data=load(x), op0=OPERATORS[op], operand0=load(column), engine=ENGINES[engine])
    return store(result)


@nki.jit
def root_on_gpsimd(x: Tensor) -> Tensor:
    result = like(x)
    nisa.tensor_scalar(dst=result, data=load(x), op0=nl.rsqrt, operand0=0.0, engine=nisa.engine.gpsimd)
    return store(result)


@nki.jit
def tensor_scalar_twice(x: Tensor, column: Tensor) -> Tensor:
    result = like(x)
    nisa.tensor_scalar(
        dst=result, data=load(x), op0=nl.subtract, operand0=load(column), reverse0=True, op1=nl.maximum, operand1=0.5
    )
    return store(result)


@nki.jit
def largest_product(x: Tensor, column: Tensor) -> Tensor:
    largest = like(column)
    nisa.tensor_scalar_reduce(
        dst=like(x), data=load(x), op0=nl.multiply, operand0=load(column), reduce_op=nl.maximum, reduce_res=largest
    )
    return store(largest)


@nki.jit
def scalar_tensor_tensor(x: Tensor, column: Tensor, y: Tensor) -> Tensor:
    result = like(x)
    nisa.scalar_tensor_tensor(
        dst=result, data=load(x), op0=nl.multiply, operand0=load(column), op1=nl.subtract, operand1=load(y)
    )
    return store(result)


@nki.jit
def activation(x: Tensor, op: str) -> Tensor:
    result = like(x)
    nisa.activation(dst=result, op=OPERATORS[op], data=load(x))
    return store(result)


@nki.jit
def convert_by_activation(x: Tensor, dtype: str) -> Tensor:
    result = tile(x.shape, TYPES[dtype])
    nisa.activation(dst=result, op=nl.copy, data=load(x))
    return store(result)


@nki.jit
def summed_exponentials(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    total = like(bias)
    nisa.activation(
        dst=like(x),
        op=nl.exp,
        data=load(x),
        scale=load(scale),
        bias=load(bias),
        reduce_op=nl.add,
        reduce_res=total,
        reduce_cmd=nisa.reduce_cmd.reset_reduce,
    )
    return store(total)


@nki.jit
def sum_while_narrowing(x: Tensor) -> Tensor:
    total = tile((x.shape[0], 1), nl.float32)
    nisa.activation_reduce(dst=tile(x.shape, nl.bfloat16), op=nl.copy, data=load(x), reduce_op=nl.add, reduce_res=total)
    return store(total)


@nki.jit
def mask_bits(x: Tensor, mask: int) -> Tensor:
    result = like(x)
    nisa.tensor_scalar(dst=result.view(nl.int32), data=load(x).view(nl.int32), op0=nl.bitwise_and, operand0=mask)
    return store(result)


@nki.jit
def reciprocal(x: Tensor) -> Tensor:
    result = like(x)
    nisa.reciprocal(dst=result, data=load(x))
    return store(result)


@nki.jit
def reduce(x: Tensor, op: str, negate: bool = False) -> Tensor:
    result = tile((x.shape[0], 1), x.dtype)
    nisa.tensor_reduce(dst=result, op=OPERATORS[op], data=load(x), axis=(1,), negate=negate)
    return store(result)


@nki.jit
def sum_in_device_loop(x: Tensor, rows: int) -> Tensor:
    columns = x.shape[1]
    total, offset = tile((rows, columns), x.dtype), tile((1, 1), nl.int32)
    nisa.memset(dst=total, value=0.0)
    nisa.memset(dst=offset, value=0)

    def add_block(_: Any) -> None:
        block = like(total)
        index = in_register(offset)
        source = x.ap(pattern=[[columns, rows], [1, columns]], offset=0, scalar_offset=index, indirect_dim=0)
        nisa.dma_copy(dst=block, src=source)
        nisa.tensor_tensor(dst=total, data1=total, data2=block, op=nl.add)
        nisa.tensor_scalar(dst=offset, data=offset, op0=nl.add, operand0=rows)

    nl.fori_loop(0, x.shape[0] // rows, add_block)
    return store(total)


@nki.jit
def count_through_fresh_tiles(x: Tensor, trips: int, steps: int) -> Tensor:
    total = load(x)

    def add_steps(_: Any) -> None:
        value = total
        for _step in range(steps):
            fresh = like(x)
            nisa.tensor_scalar(dst=fresh, data=value, op0=nl.add, operand0=1.0)
            value = fresh
        nisa.tensor_copy(dst=total, src=value)

    nl.fori_loop(0, trips, add_steps)
    return store(total)


def half_of(x: Tensor, core: int) -> Tensor:
    rows = x.shape[0] // 2
    return x[nl.ds(core * rows, rows)]


@nki.jit
def swap_between_cores(x: Tensor, swaps: int) -> Tensor:
    core = nl.program_id(0)
    values = load(half_of(x, core))
    for swap in range(swaps):
        scratch = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm, name=f"scratch{swap}")
        nisa.dma_copy(dst=half_of(scratch, core), src=values)
        nisa.core_barrier(data=scratch, cores=(0, 1))
        values = load(half_of(scratch, 1 - core))
    result = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm, name="result")
    nisa.dma_copy(dst=half_of(result, core), src=values)
    return result


@nki.jit
def swap_through_sbuf(x: Tensor) -> Tensor:
    core = nl.program_id(0)
    sent = load(half_of(x, core))
    received = like(sent)
    nisa.sendrecv(src=sent, dst=received, send_to_rank=1 - core, recv_from_rank=1 - core, pipe_id=0)
    result = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm, name="result")
    nisa.dma_copy(dst=half_of(result, core), src=received)
    return result


@nki.jit
def swap_around_collective(x: Tensor) -> Tensor:
    core = nl.program_id(0)
    sent = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm, name="sent")
    received = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm, name="received")
    result = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm, name="result")
    nisa.dma_copy(dst=half_of(sent, core), src=half_of(x, core))
    ncc.all_reduce(srcs=[sent], dsts=[received], replica_group=ncc.ReplicaGroup([[0]]), op=nl.add)
    nisa.dma_copy(dst=half_of(result, core), src=half_of(received, 1 - core))
    return result


@nki.jit
def exchange_with_itself(x: Tensor, kind: str) -> Tensor:
    buffer = nl.shared_hbm if nl.num_programs(0) == 2 else nl.private_hbm
    sent = nl.ndarray(x.shape, dtype=x.dtype, buffer=buffer, name="sent")
    received = nl.ndarray(x.shape, dtype=x.dtype, buffer=buffer, name="received")
    if is_first_core():
        nisa.dma_copy(dst=sent, src=x)
    alone = ncc.ReplicaGroup([[0]])
    if kind == "all_reduce":
        ncc.all_reduce(srcs=[sent], dsts=[received], replica_group=alone, op=nl.add)
    elif kind == "all_gather":
        ncc.all_gather(srcs=[sent], dsts=[received], replica_group=alone, collective_dim=0)
    elif kind == "reduce_scatter":
        ncc.reduce_scatter(srcs=[sent], dsts=[received], replica_group=alone, collective_dim=0, op=nl.add)
    elif kind == "all_to_all":
        ncc.all_to_all(srcs=[sent], dsts=[received], replica_group=alone, collective_dim=0)
    else:
        ncc.collective_permute(srcs=[sent], dsts=[received], source_target_pairs=[(0, 0)])
    return store(received)


@nki.jit
def row_of_rank(x: Tensor) -> Tensor:
    row = tile((1, x.shape[1]), x.dtype)
    source = x.ap(pattern=[[x.shape[1], 1], [1, x.shape[1]]], offset=0, scalar_offset=ncc.rank_id(), indirect_dim=0)
    nisa.dma_copy(dst=row, src=source)
    return store(row)
