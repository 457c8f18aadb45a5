# mypy: disable-error-code="import-not-found, untyped-decorator"
"""For each rule reported from devices, a kernel in the risky form or in the safe one. Both compute the same values.

This is NKI source: it is loaded afresh with whichever `nki` the device needs. Each `x` is 128 by 128 float32.
"""

from typing import Any

import nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl

Tensor = Any

SIDE = 128


def tile(columns: int = SIDE, dtype: Any = nl.float32) -> Tensor:
    return nl.ndarray((SIDE, columns), dtype=dtype, buffer=nl.sbuf)


def psum(columns: int = SIDE) -> Tensor:
    return nl.ndarray((SIDE, columns), dtype=nl.float32, buffer=nl.psum)


def filled(value: float, columns: int = SIDE, dtype: Any = nl.float32) -> Tensor:
    result = tile(columns, dtype)
    nisa.memset(dst=result, value=value)
    return result


def load(x: Tensor, dtype: Any = nl.float32) -> Tensor:
    result = tile(x.shape[1], dtype)
    nisa.dma_copy(dst=result[0 : x.shape[0], :], src=x)
    return result


def copied(x: Tensor, dtype: Any = nl.float32) -> Tensor:
    result = tile(x.shape[1], dtype)
    nisa.tensor_copy(dst=result, src=x, engine=nisa.engine.vector)
    return result


def add_to(total: Tensor, x: Tensor) -> None:
    nisa.tensor_tensor(dst=total, data1=total, data2=x, op=nl.add, engine=nisa.engine.vector)


def store(x: Tensor) -> Tensor:
    result = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm, name="result")
    if nl.program_id(0) == 0:
        nisa.dma_copy(dst=result, src=x)
    return result


def three_products(dst: Tensor, x: Tensor) -> None:
    for term in range(3):
        nisa.nc_matmul(dst=dst, stationary=x, moving=x, accumulate=term > 0)


def in_register(offset: Tensor) -> Any:
    register = nisa.register_alloc()
    nisa.register_load(register, offset)
    return register


def row_at(x: Tensor, index: Any, start: int = 0) -> Tensor:
    row = tile()[0:1, :]
    nisa.dma_copy(dst=row, src=x.ap(pattern=[[SIDE, 1], [1, SIDE]], offset=start, scalar_offset=index, indirect_dim=0))
    return row


def scratch(name: str, buffer: Any, rows: int = SIDE) -> Tensor:
    return nl.ndarray((rows, SIDE), dtype=nl.float32, buffer=buffer, name=name)


def collective_memory() -> Any:
    return nl.shared_hbm if nl.num_programs(0) == 2 else nl.private_hbm


def staged(x: Tensor, name: str, buffer: Any) -> Tensor:
    sent = scratch(name, buffer)
    nisa.dma_copy(dst=own_share(sent, buffer), src=own_share(x, buffer))
    return sent


def own_share(x: Tensor, buffer: Any) -> Tensor:
    if buffer == nl.private_hbm:
        return x
    rows = SIDE // nl.num_programs(0)
    return x[nl.ds(nl.program_id(0) * rows, rows), :]


@nki.jit
def copy_with_bias(x: Tensor, risky: bool) -> Tensor:
    values, bias, result = load(x), filled(3.0, 1), tile()
    if risky:
        nisa.activation(dst=result, op=nl.copy, data=values, bias=bias)
    else:
        nisa.tensor_scalar(dst=result, data=values, op0=nl.add, operand0=bias, engine=nisa.engine.vector)
    return store(result)


@nki.jit
def unnamed_scratch(x: Tensor, risky: bool) -> Tensor:
    shared = staged(x, "" if risky else "halves", nl.shared_hbm)
    nisa.core_barrier(data=shared, cores=(0, 1))
    return store(load(shared))


@nki.jit
def psum_from_outside(x: Tensor, risky: bool) -> Tensor:
    values, total, outside = load(x), filled(0.0), psum()

    def add_product(_: Any) -> None:
        product = outside if risky else psum()
        nisa.nc_matmul(dst=product, stationary=values, moving=values, accumulate=False)
        add_to(total, product)

    nl.fori_loop(0, 3, add_product)
    return store(total)


@nki.jit
def sums_in_parts(x: Tensor, pitch: int, risky: bool) -> Tensor:
    values, both = load(x), psum(2 * pitch)
    first = both[:, 0:SIDE] if risky else psum()
    second = both[:, pitch : pitch + SIDE] if risky else psum()
    three_products(first, values)
    three_products(second, values)
    total = copied(first)
    add_to(total, second)
    return store(total)


@nki.jit
def reused_accumulators(x: Tensor, risky: bool) -> Tensor:
    values, total, ring = load(x), filled(0.0), [psum(), psum()]
    for turn in range(8):
        sums = ring[turn % 2] if risky else psum()
        three_products(sums, values)
        add_to(total, sums)
    return store(total)


@nki.jit
def refilled_offset(x: Tensor, indices: Tensor, risky: bool) -> Tensor:
    total, offset = filled(0.0)[0:1, :], tile(1, nl.int32)
    for turn in range(indices.shape[0]):
        nisa.dma_copy(dst=offset[0:1, :], src=indices[turn : turn + 1, :], dge_mode=nisa.dge_mode.hwdge)
        index = offset.ap(pattern=[[1, 1], [1, 1]], offset=0) if risky else in_register(offset[0:1, :])
        add_to(total, row_at(x, index))
    return store(total)


@nki.jit
def static_offset_in_hbm(x: Tensor, risky: bool) -> Tensor:
    return store(row_at(x, in_register(filled(3 if risky else 5, 1, nl.int32)[0:1, :]), 2 * SIDE if risky else 0))


@nki.jit
def static_offset_on_chip(x: Tensor, risky: bool) -> Tensor:
    index = in_register(filled(3 if risky else 5, 1, nl.int32)[0:1, :])
    pattern = [[SIDE, SIDE], [1, 8]]
    return store(copied(load(x).ap(pattern=pattern, offset=2 if risky else 0, scalar_offset=index, indirect_dim=1)))


@nki.jit
def spelled_offset(x: Tensor, sliced: bool, risky: bool) -> Tensor:
    bare = nl.ndarray((1, 1), dtype=nl.int32, buffer=nl.sbuf)
    nisa.memset(dst=bare, value=5)
    if risky:
        return store(row_at(x, bare[0:1, :] if sliced else bare))
    return store(row_at(x, in_register(bare)))


@nki.jit
def static_load_in_loop(x: Tensor, risky: bool) -> Tensor:
    total, before = filled(0.0), load(x)

    def add_input(_: Any) -> None:
        add_to(total, load(x) if risky else before)

    nl.fori_loop(0, 3, add_input)
    return store(total)


@nki.jit
def predicated_constant(x: Tensor, risky: bool) -> Tensor:
    values = load(x)
    nisa.tensor_copy_predicated(dst=values, src=9.0 if risky else filled(9.0), predicate=copied(values, nl.uint8))
    return store(values)


@nki.jit
def integer_scaling(x: Tensor, named: bool, risky: bool) -> Tensor:
    values, result = copied(load(x), nl.int32), tile(SIDE, nl.int32)
    if risky:
        engine = nisa.engine.vector if named else nisa.engine.unknown
        nisa.tensor_scalar(dst=result, data=values, op0=nl.multiply, operand0=3, engine=engine)
    else:
        three = filled(3, SIDE, nl.int32)
        nisa.tensor_tensor(dst=result, data1=values, data2=three, op=nl.multiply, engine=nisa.engine.gpsimd)
    return store(result)


@nki.jit
def many_tables(x: Tensor, risky: bool) -> Tensor:
    """Each function of 1 is positive, and only its sign is kept."""
    functions = [nl.exp, nl.sigmoid, nl.silu, nl.gelu, nl.gelu_apprx_tanh, nl.sqrt, nl.rsqrt, nl.reciprocal]
    functions.append(nl.mish if risky else nl.tanh)
    total, ones = load(x), filled(1.0)
    for function in functions:
        value = tile()
        nisa.activation(dst=value, op=function, data=ones)
        nisa.tensor_scalar(dst=value, data=value, op0=nl.greater, operand0=0.0)
        add_to(total, value)
    return store(total)


@nki.jit
def collective_in_other_memory(x: Tensor, risky: bool) -> Tensor:
    buffer = collective_memory()
    if risky:
        buffer = nl.private_hbm if buffer == nl.shared_hbm else nl.shared_hbm
    sent, received = staged(x, "sent", buffer), scratch("received", buffer)
    ncc.all_reduce(srcs=[sent], dsts=[received], replica_group=ncc.ReplicaGroup([[0]]), op=nl.add)
    return store(load(received))


@nki.jit
def one_core_works(x: Tensor, risky: bool) -> Tensor:
    shared = scratch("shared", nl.shared_hbm)
    if not risky:
        nisa.dma_copy(dst=own_share(shared, nl.shared_hbm), src=own_share(x, nl.shared_hbm))
    elif nl.program_id(0) == 0:
        nisa.dma_copy(dst=shared, src=load(x))
    nisa.core_barrier(data=shared, cores=(0, 1))
    return store(load(shared))


@nki.jit
def single_trip(x: Tensor, risky: bool) -> Tensor:
    values, total = load(x), filled(0.0)

    def add_input(_: Any) -> None:
        add_to(total, values)

    if risky:
        nl.fori_loop(0, 1, add_input)
    else:
        add_to(total, values)
    return store(total)


@nki.jit
def short_tiles(x: Tensor, risky: bool) -> Tensor:
    """Four tiles of 32 partitions could share their columns, each in a quadrant of its own."""
    parts = []
    for quadrant in range(4):
        part = nl.ndarray((32 if risky else SIDE, SIDE), dtype=nl.float32, buffer=nl.sbuf)[0:32, :]
        nisa.dma_copy(dst=part, src=x[nl.ds(32 * quadrant, 32), :])
        parts.append(part)
    for quadrant in range(1, 4):
        add_to(parts[0], parts[quadrant])
    return store(parts[0])


@nki.jit
def floats_on_gpsimd(x: Tensor, risky: bool) -> Tensor:
    result, engine = tile(), nisa.engine.gpsimd if risky else nisa.engine.vector
    nisa.tensor_tensor(dst=result, data1=load(x), data2=load(x), op=nl.add, engine=engine)
    return store(result)


@nki.jit
def copy_at_an_offset(x: Tensor, risky: bool) -> Tensor:
    index = in_register(filled(5, 1, nl.int32)[0:1, :])
    window = (load(x) if risky else x).ap(pattern=[[SIDE, SIDE], [1, 8]], offset=0, scalar_offset=index, indirect_dim=1)
    return store(copied(window) if risky else load(window))


@nki.jit
def load_to_an_offset(x: Tensor, risky: bool) -> Tensor:
    wide, index = filled(0.0, 2 * SIDE), in_register(filled(5, 1, nl.int32)[0:1, :])
    moving = wide.ap(pattern=[[2 * SIDE, SIDE], [1, SIDE]], offset=0, scalar_offset=index, indirect_dim=1)
    nisa.dma_copy(dst=moving if risky else wide[:, 5 : 5 + SIDE], src=x)
    return store(wide[:, 5 : 5 + SIDE])


@nki.jit
def inferred_on_a_reused_tile(x: Tensor, risky: bool) -> Tensor:
    values, total, product = load(x), filled(0.0), psum()
    for _ in range(3):
        nisa.nc_matmul(dst=product, stationary=values, moving=values, accumulate=None if risky else False)
        add_to(total, product)
    return store(total)


@nki.jit
def interleaved_sums(x: Tensor, risky: bool) -> Tensor:
    values, both = load(x), psum(2 * SIDE)
    parts = [both[:, 0:SIDE], both[:, SIDE : 2 * SIDE]] if risky else [psum(), psum()]
    for term in range(6):
        nisa.nc_matmul(dst=parts[term % 2], stationary=values, moving=values)
    total = copied(parts[0])
    add_to(total, parts[1])
    return store(total)


@nki.jit
def mixed_addresses(x: Tensor, risky: bool) -> Tensor:
    placed = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.sbuf, address=(0, 0) if risky else None)
    nisa.dma_copy(dst=placed, src=x)
    total = filled(3.0)
    add_to(total, placed)
    return store(total)


@nki.jit
def reversed_rows(x: Tensor, risky: bool) -> Tensor:
    rows = tile()[0:4, :]
    if risky:
        nisa.dma_copy(dst=rows, src=x.ap(pattern=[[-SIDE, 4], [1, SIDE]], offset=3 * SIDE))
    else:
        for row in range(4):
            nisa.dma_copy(dst=rows[row : row + 1, :], src=x[3 - row : 4 - row, :])
    return store(rows)


@nki.jit
def narrow_transpose(x: Tensor, risky: bool) -> Tensor:
    result = nl.ndarray(x.shape, dtype=nl.bfloat16 if risky else nl.float32, buffer=nl.psum)
    nisa.nc_transpose(dst=result, data=load(x, nl.bfloat16), engine=nisa.engine.tensor)
    return store(copied(result))


@nki.jit
def wide_exchange(x: Tensor, risky: bool) -> Tensor:
    sent, received, other = filled(0.0, 2 * SIDE), tile(2 * SIDE), 1 - nl.program_id(0)
    nisa.dma_copy(dst=sent[:, SIDE : 2 * SIDE], src=x)
    engine = nisa.dma_engine.gpsimd_dma if risky else nisa.dma_engine.dma
    nisa.sendrecv(src=sent, dst=received, send_to_rank=other, recv_from_rank=other, pipe_id=0, dma_engine=engine)
    return store(received[:, SIDE : 2 * SIDE])


@nki.jit
def gather_within_hbm(x: Tensor, risky: bool) -> Tensor:
    rows = x.ap(pattern=[[SIDE, SIDE], [1, SIDE]], offset=0, vector_offset=filled(5, 1, nl.int32), indirect_dim=0)
    return store(rows if risky else load(rows))


@nki.jit
def part_of_a_buffer(x: Tensor, risky: bool) -> Tensor:
    buffer = collective_memory()
    received = scratch("received", buffer, 2 * SIDE)[SIDE : 2 * SIDE, :] if risky else scratch("received", buffer)
    ncc.all_reduce(srcs=[staged(x, "sent", buffer)], dsts=[received], replica_group=ncc.ReplicaGroup([[0]]), op=nl.add)
    return store(load(received))


@nki.jit
def gathers_in_a_row(x: Tensor, y: Tensor, risky: bool) -> Tensor:
    buffer, alone = collective_memory(), ncc.ReplicaGroup([[0]])
    sent, received = [staged(x, "a", buffer), staged(y, "b", buffer)], [scratch("c", buffer), scratch("d", buffer)]
    if risky:
        for each in range(2):
            ncc.all_gather(srcs=[sent[each]], dsts=[received[each]], replica_group=alone, collective_dim=0)
    else:
        ncc.all_gather(srcs=sent, dsts=received, replica_group=alone, collective_dim=0)
    total = load(received[0])
    add_to(total, load(received[1]))
    return store(total)
