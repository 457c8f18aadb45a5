"""Each rule refuses a kernel that breaks it, and says where."""

import re

import pytest

from ranvier import sim
from tests.support.kernels import nisa, nki, nl, tile


def psum(*shape, dtype="float32"):
    return tile(*shape, dtype=dtype, buffer=nl.psum)


def words(*shape):
    return tile(*shape, dtype="int32")


def hbm(*shape, dtype="float32"):
    return nl.ndarray(shape, dtype, nl.shared_hbm)


def looping(body):
    return lambda: nl.fori_loop(0, 2, lambda i: body(i) and None)


def use_after_loop():
    made = []
    nl.fori_loop(0, 2, lambda i: made.append(tile(1, 1)))
    nl.copy(made[0])


def branch_on_register():
    if nisa.register_alloc(1):
        tile(1, 1)


def loop_in_order():
    with nl.no_reorder():
        nl.fori_loop(0, 2, print)


def depend_on_loop():
    handles = []
    nl.fori_loop(0, 2, lambda i: handles.append(nisa.memset(tile(1, 1), 1.0)))
    nisa.memset(tile(1, 1), 1.0).depends_on(*handles)


def add_after_overwriting():
    dst = psum(2, 2)
    nisa.nc_matmul(dst, tile(2, 2), tile(2, 2), accumulate=False)
    nisa.memset(dst[:, 1:], 0.0)
    nisa.nc_matmul(dst, tile(2, 2), tile(2, 2), accumulate=True)


def sum_across_loop():
    dst = psum(2, 2)
    nisa.nc_matmul(dst, tile(2, 2), tile(2, 2), accumulate=False)
    looping(lambda i: nisa.nc_matmul(dst, tile(2, 2), tile(2, 2), accumulate=True))()


def shift_in_place():
    data = tile(2, 8)
    nisa.tensor_copy(data[:, 1:], data[:, :7])


def keep_live(count, *shape, buffer):
    tiles = [tile(*shape, buffer=buffer) for _ in range(count)]
    for each in tiles:
        nisa.memset(each, 1.0)


RULES = {
    "nki-partition": [
        (lambda: tile(129, 1), "reaches partition 128"),
        (lambda: nl.copy(tile(8, 4)[5:6]), "starts at partition 5"),
        (lambda: nl.copy(tile(128, 4)[32:96]), "64 partitions starts at 0, 64"),
        (lambda: nl.copy(nl.ndarray((4, 4), "float32", address=(16, 0))), "starts at partition 16"),
        (lambda: tile(8, 4)[::2], "the step is 2"),
        (lambda: tile(1, 4).broadcast(0, 8), "partition axis"),
        (lambda: tile(8, 4).permute((1, 0)), "partition axis"),
        (lambda: tile(8, 4).reshape((4, 8)), "partition axis"),
        (lambda: tile(8, 4).ap([[0, 8], [1, 4]]), "first stride must be the tile's 4"),
        (looping(lambda i: tile(8, 4)[i]), "only along a free axis"),
    ],
    "nki-bounds": [
        (lambda: tile(8, 4)[:, 2:5], "2:5 is empty or outside axis 1"),
        (lambda: hbm(8)[8], "outside axis 0"),
        (lambda: hbm(8).ap([[3, 4]]), "elements 0 to 9 of a tensor of 8"),
        (lambda: tile(8, 4).ap([[4, 8], [1, 4]], 1), "elements 1 to 4"),
        (lambda: nisa.nc_n_gather(tile(1, 1), tile(1, 4), nl.full((1, 1), 4, "uint32")), "index 4 is outside"),
    ],
    "nki-view": [
        (lambda: tile(8, 4, 4)[:, :, :2].reshape((8, 8)), "without a copy"),
        (lambda: tile(8, 3, dtype="uint8").view("float32"), "whole float32 elements"),
        (lambda: hbm(8, 4).ap([[4, 1]], scalar_offset=tile(1, 1)), "integer tile"),
        (lambda: hbm(8, 4).ap([[4, 1]], scalar_offset=words(1, 1), vector_offset=words(1, 1)), "exclude each other"),
        (looping(lambda i: hbm(8, 4)[i, i]), "only one run-time offset"),
        (lambda: tile(8, 4).vector_select(0, words(8, 1)), "of an HBM tensor"),
    ],
    "nki-memory": [
        (lambda: nisa.dma_copy(hbm(2, 2), psum(2, 2)), "but it is in psum"),
        (lambda: nisa.tensor_copy(tile(2, 2), hbm(2, 2)), "must be in sbuf or psum"),
        (lambda: nisa.tensor_tensor(tile(2, 2), psum(2, 2), psum(2, 2), nl.add), "both be in PSUM"),
        (lambda: nisa.tensor_tensor(psum(2, 2), tile(2, 2), tile(2, 2), nl.power), "for the GpSimd engine"),
        (lambda: nisa.iota(psum(2, 2), [[1, 2]]), "for the GpSimd engine"),
        (lambda: nisa.nc_matmul(tile(2, 2), tile(2, 2), tile(2, 2)), "`dst` must be in psum"),
        (lambda: nisa.nc_matmul(psum(2, 600)[:, 500:520], tile(2, 2), tile(2, 20)), "bytes 2000 to 2079"),
        (lambda: nisa.nc_transpose(psum(8, 8), psum(8, 8)), "for the Tensor engine"),
    ],
    "nki-shape": [
        (lambda: nl.ndarray((8,), "float32"), "2 to 5 axes"),
        (lambda: nisa.tensor_copy(tile(2, 3), tile(3, 2)), "needs 3 partitions of 2"),
        (lambda: nisa.dma_copy(tile(2, 3), hbm(5)), "they must match"),
        (lambda: nisa.dma_copy(tile(4, 1), hbm(8, 1).ap([[1, 4]], vector_offset=words(2, 1))), "must be (4, 1)"),
        (lambda: nisa.nc_matmul(psum(2, 513), tile(2, 2), tile(2, 513)), "`moving` is 513"),
        (lambda: nisa.nc_matmul(psum(2, 2), tile(3, 2), tile(2, 2)), "partitions of `moving` is 2, but must be 3"),
        (lambda: nisa.nc_transpose(tile(33, 2), tile(2, 33), nisa.engine.vector), "is 33"),
        (lambda: nisa.tensor_reduce(tile(2, 4), nl.add, tile(2, 3, 4), 1), "only the last free axes"),
        (lambda: nisa.tensor_scalar(tile(2, 2), tile(2, 2), nl.add, tile(2, 2)), "needs 2 partitions of 1"),
        (lambda: nisa.iota(tile(2, 4), [[1, 3]]), "is 3, but must be 4"),
        (lambda: nl.copy(tile(1, 40000)[:, ::33000]), "a stride of `src` is 33000"),
        (lambda: tile(1, 8192, dtype="bfloat16", buffer=nl.psum), "between 1 and 4096"),
        (lambda: nisa.bn_stats(tile(2, 6), tile(2, 513)), "between 1 and 512"),
        (lambda: nisa.max8(tile(2, 8), tile(2, 7)), "between 8 and 16384"),
        (lambda: nl.ndarray((1, 1), "float32", address=(0, 2)), "multiple of 4"),
    ],
    "nki-dtype": [
        (lambda: nl.ndarray((1, 1), "int64"), "no type int64"),
        (lambda: nisa.nc_matmul(psum(2, 2), words(2, 2), words(2, 2)), "`stationary` is int32"),
        (lambda: nisa.nc_matmul(psum(2, 2), tile(2, 2), tile(2, 2, dtype="bfloat16")), "float32 or tfloat32"),
        (lambda: nisa.nc_matmul(psum(2, 2, dtype="bfloat16"), tile(2, 2), tile(2, 2)), "`dst` is bfloat16"),
        (lambda: nisa.nc_transpose(psum(2, 2), tile(2, 2, dtype="bfloat16")), "must be equal"),
        (lambda: nisa.tensor_scalar(words(2, 2), words(2, 2), nl.add, words(2, 1)), "`operand0` is int32"),
        (lambda: nl.bitwise_and(tile(2, 2), tile(2, 2)), "`dst` is float32"),
        (lambda: nisa.tensor_copy_predicated(tile(2, 2), tile(2, 2), tile(2, 2)), "`predicate` is float32"),
        (lambda: nisa.nc_n_gather(tile(2, 2), tile(2, 2), words(2, 2)), "must be uint32"),
        (lambda: nisa.dma_copy(words(2, 2), hbm(2, 2), dge_mode=nisa.dge_mode.hwdge), "must be equal"),
    ],
    "nki-operator": [
        (lambda: nl.divide(tile(2, 2), tile(2, 2)), "cannot be nl.divide"),
        (lambda: nl.abs_max(tile(2, 2), 1.0), "cannot be nl.abs_max"),
        (lambda: nisa.activation(tile(2, 2), nl.cos, tile(2, 2)), "cannot be nl.cos"),
        (lambda: nisa.tensor_reduce(tile(2, 1), nl.equal, tile(2, 2), 1), "cannot be nl.equal"),
        (lambda: nisa.tensor_scalar(words(2, 2), words(2, 2), nl.add, 1, op1=nl.bitwise_or, operand1=1), "`op1`"),
    ],
    "nki-operand": [
        (lambda: nl.ndarray((1, 1), "float32", "sbuf"), "such as nl.sbuf"),
        (lambda: [nl.ndarray((1, 1), "int8", name="x") for _ in range(2)], "is named 'x' too"),
        (lambda: nisa.dma_transpose(tile(2, 2), hbm(2, 2), oob_mode=nisa.oob_mode.skip), "needs a source with"),
        (lambda: nisa.memset(words(1, 1), 1.0), "32-bit integer"),
        (lambda: nisa.memset(tile(1, 1, dtype="uint8"), 256), "does not fit uint8"),
        (lambda: nisa.tensor_copy(tile(1, 1), 1.0), "must be a tensor"),
        (lambda: nisa.tensor_scalar(tile(1, 1), tile(1, 1), nl.abs, 2.0), "is unary"),
        (lambda: nisa.nc_matmul(psum(2, 2), tile(2, 2), tile(2, 2), tile_size=(64, 64)), "come together"),
    ],
    "nki-engine": [
        (
            lambda: nisa.tensor_scalar(tile(1, 1), tile(1, 1), nl.maximum, 0.0, engine=nisa.engine.scalar),
            "not on scalar",
        ),
        (lambda: nisa.dma_copy(tile(1, 1), hbm(1), engine=nisa.engine.sync), "only for `dge_mode.hwdge`"),
    ],
    "nki-target": [
        (lambda: nisa.exponential(tile(1, 1), tile(1, 1)), "needs NeuronCore-v4"),
        (lambda: nisa.dma_copy(tile(1, 1), hbm(1), priority=0), "`priority` needs"),
    ],
    "nki-accumulate": [
        (lambda: nisa.nc_matmul(psum(2, 2), tile(2, 2), tile(2, 2), accumulate=True), "no matmul wrote last"),
        (add_after_overwriting, "no matmul wrote last"),
    ],
    "nki-loop": [
        (looping(lambda i: i + 1), "has no value"),
        (looping(lambda i: i == 0), "has no value"),
        (looping(lambda i: nisa.register_move(i, 0)), "read-only"),
        (lambda: nl.fori_loop(0, 2, lambda i: tile(1, 1)), "must return nothing"),
        (lambda: nl.fori_loop(2, 0, print, -1), "must be positive"),
        (use_after_loop, "after its device loop"),
        (branch_on_register, "no `if` on a register"),
        (loop_in_order, "inside `no_reorder`"),
        (depend_on_loop, "cannot leave the device loop"),
    ],
    "nki-launch": [
        (lambda: nl.ndarray((1, 1), "float32", nl.hbm), "needs `buffer=nl.shared_hbm`"),
        (lambda: nisa.core_barrier(hbm(1), (0, 1)), "needs both cores"),
    ],
    "nki-capacity": [
        (lambda: tile(1, 53247), "212,988 bytes a partition"),
        (lambda: nl.ndarray((1, 513), "float32", nl.psum, address=(0, 7 * 2048)), "psum has 16,384"),
        (lambda: keep_live(6, 1, 10000, buffer=nl.sbuf), "240,000 bytes of each SBUF partition are live"),
        (lambda: keep_live(9, 1, 1, buffer=nl.psum), "9 PSUM banks are live"),
    ],
    "nki-undocumented": [
        (lambda: hbm(8).ap([[-1, 2]], 4), "negative strides"),
        (lambda: hbm(8)[2:].ap([[1, 2]], 0), "replaces or adds"),
        (lambda: nl.add(tile(64, 2)[:32], tile(64, 2)[32:]), "here 32 and 0"),
        (lambda: nisa.dma_copy(hbm(8).ap([[0, 2]]), tile(2, 1)), "stride of 0"),
        (lambda: nl.copy(tile(1, 3, 3, 3, 3)[:, :2, :2, :2, :2]), "4 free axes"),
        (looping(lambda i: looping(lambda j: None)()), "nested device loops"),
        (sum_across_loop, "across the edge of a device loop"),
        (lambda: nl.add(tile(2, 2), tile(2, 1)), "whether nl.add broadcasts"),
        (lambda: nl.power(tile(2, 2), 2.0), "a constant exponent"),
        (lambda: nl.matmul(tile(2, 2), tile(2, 2)), "without `transpose_x`"),
        (shift_in_place, "a different part"),
        (lambda: nisa.activation(tile(1, 1), nl.exp, tile(1, 1), reduce_op=nl.add, reduce_res=tile(1, 1)), "a reset"),
        (lambda: nl.add(tile(1, 1), nl.ndarray((1, 1), "float32", address=(0, 0))), "mixing tiles"),
        (lambda: nl.ndarray((1, 1), "bfloat16", address=(0, 2)), "not a multiple of 4"),
        (lambda: nisa.nc_transpose(psum(2, 2, dtype="int32"), words(2, 2)), "transposes int32"),
    ],
}
ON_V2 = [
    (lambda: nisa.tensor_copy(tile(1, 1), tile(1, 1), nisa.engine.scalar), "not on scalar"),
    (lambda: nisa.activation(tile(1, 1), nl.exp, tile(1, 1), bias=1.0), "a constant `bias` needs"),
    (lambda: nisa.activation(tile(1, 1), nl.reciprocal, tile(1, 1), bias=tile(1, 1)), "with nl.reciprocal needs"),
    (lambda: nisa.dma_copy(tile(1, 1), hbm(1), dge_mode=nisa.dge_mode.hwdge), "needs NeuronCore-v3"),
    (
        lambda: nisa.nc_matmul(psum(2, 2), tile(2, 2), tile(2, 2), tile_position=(0, 0), tile_size=(32, 128)),
        "(64, 128)",
    ),
    (lambda: tile(1, 45057), "sbuf has 180,224"),
]


def refusal(body, code):
    def kernel():
        result = body()
        return result if code == "nki-launch" else None

    with pytest.raises(sim.KernelError) as caught:
        nki.jit(kernel)()
    assert re.match(r"\S*tests/\S+\.py:\d+: ", caught.value.message)
    return caught.value


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("code", "body", "text"), [(code, *case) for code, cases in RULES.items() for case in cases])
def test_rule(code, body, text):
    with sim.configured(device_rules=False):
        error = refusal(body, code)
    assert text in error.message
    assert error.code == code


@pytest.mark.parametrize(("body", "text"), ON_V2)
def test_rule_of_v2_alone(body, text):
    sim.trace_kernel(nki.jit(lambda: body() and None))
    with sim.simulating("trn1"):
        assert text in refusal(body, None).message


def test_an_error_names_the_line_and_the_call():
    def kernel():
        data = tile(8, 4)
        nisa.tensor_copy(dst=data[0:1], src=data[5:6])

    assert refusal(kernel, None).message.startswith(f"{__file__}:{kernel.__code__.co_firstlineno + 2}: tensor_copy: ")


def test_dead_tiles_take_no_room_but_a_loop_keeps_what_it_carries():
    def kernel(looped):
        carried = tile(1, 1000)

        def body(i):
            nisa.memset(carried, 1.0)
            for _ in range(50):
                tile(1, 10000)

        nl.fori_loop(0, 2, body) if looped else body(0)

    peaks = [sim.trace_kernel(nki.jit(kernel), looped).cores[0].peak_sbuf_bytes for looped in (False, True)]
    assert peaks == [40000, 44000]
