"""Views, access patterns, run-time offsets and device loops."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from ranvier import sim
from tests.support.kernels import compute, nisa, nki, nl, normal, on_tiles, output, tile

X = normal(4, 6, 8)
VIEWS = [
    (lambda t: t[1:3, ::2, -3:], X[1:3, ::2, -3:]),
    (lambda t: t[..., 2], X[..., 2]),
    (lambda t: t[:, nl.ds(1, 2)].slice(2, 1, 8, 3), X[:, 1:3, 1::3]),
    (lambda t: t.select(1, 4).expand_dim(1).broadcast(1, 3), X[:, 4:5].repeat(3, 1)),
    (lambda t: t.permute((0, 2, 1)), X.transpose(0, 2, 1)),
    (lambda t: t.reshape_dim(2, (2, -1)).flatten_dims(1, 2), X.reshape(4, 12, 4)),
    (lambda t: t[:, :, 0:1].squeeze_dim(2).reshape((4, 2, 3)), X[:, :, 0].reshape(4, 2, 3)),
    (
        lambda t: t.rearrange(("p", ("a", "b"), "c"), ("p", "b", "a", "c"), {"a": 2}),
        X.reshape(4, 2, 3, 8).swapaxes(1, 2),
    ),
    (lambda t: t[:, 1:].view("uint8"), X[:, 1:].view(np.uint8)),
    (lambda t: t.ap([[48, 2], [1, 3], [8, 2]], offset=49), X[1:3, :2, 1:4].swapaxes(1, 2)),
    (lambda t: t.ap([[96, 4], [2, 48]], offset=1, dtype="uint16"), X.reshape(4, -1).view(np.uint16)[:, 1::2]),
]


@pytest.mark.parametrize(("view", "expected"), VIEWS)
def test_views_agree_with_numpy(view, expected):
    assert_array_equal(on_tiles(view, X), expected, strict=True)
    assert_array_equal(nki.jit(lambda x: output(nl.load(view(x))))(X), expected, strict=True)


def test_an_integer_index_keeps_the_partition_axis():
    shapes = []
    nki.jit(lambda x: shapes.extend(t.shape for t in (x[1], x[1, 2, 3], tile(4, 6)[1], tile(4, 6)[1, 2])))(X)
    assert shapes == [(6, 8), (1,), (1, 6), (1, 1)]


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 4)), min_size=1, max_size=4), st.integers(0, 9), st.data())
def test_a_pattern_pairs_with_any_tile_of_its_size(pattern, offset, data):
    x = np.arange(200, dtype=np.int32)
    strides, shape = zip(*pattern, strict=True)
    expected = offset + np.tensordot(strides, np.indices(shape), 1)
    partitions = data.draw(st.sampled_from([n for n in range(1, 129) if expected.size % n == 0]))

    def kernel(x):
        dst = nl.ndarray((partitions, expected.size // partitions + 1), "int32")[:, 1:]
        nisa.dma_copy(dst, x.ap(pattern, offset))
        return output(dst)

    assert_array_equal(nki.jit(kernel)(x).ravel(), expected.ravel())


def test_engines_take_operands_that_cannot_be_flattened():
    actual = compute(lambda dst, x: nisa.tensor_copy(dst.permute((0, 2, 1)), x[:, :, :6]), X, shape=(4, 6, 6))
    assert_array_equal(actual, X[:, :, :6].swapaxes(1, 2))


def test_tiles_at_one_address_overlap():
    def body(x):
        first, second = (nl.ndarray((2, 4), "float32", address=(32, start)) for start in (16, 24))
        nisa.dma_copy(first, x)
        result = nl.ndarray((2, 2), "float32", nl.shared_hbm)
        nisa.dma_copy(result, second[:, :2])
        return result

    assert_array_equal(nki.jit(body)(X[0, :2, :4]), X[0, :2, 2:4])


def test_dma_transpose():
    assert_array_equal(compute(nisa.dma_transpose, X, shape=(8, 6, 4)), X.T)


def gather(x, rows, mode):
    dst = nl.full((rows.shape[0], 3), -1.0, "float32")
    nisa.dma_copy(dst, x.ap([[8, rows.shape[0]], [1, 3]], 2, vector_offset=nl.load(rows)), oob_mode=mode)
    return output(dst)


def test_gather_skips_or_faults_out_of_bounds():
    x, rows = X[0], np.int32([[5], [6], [-1], [0]])
    assert_array_equal(nki.jit(gather)(x, rows, nisa.oob_mode.skip), [x[5, 2:5], [-1] * 3, [-1] * 3, x[0, 2:5]])
    assert (nki.jit(gather)(x, rows[1:3], nisa.oob_mode.skip) == -1).all()
    with pytest.raises(sim.KernelError, match="index 6 leaves `x`; legal here are 0 to 5"):
        nki.jit(gather)(x, rows, nisa.oob_mode.error)


@nki.jit
def scatter(table, rows, values, add):
    place = table.vector_select(0, nl.load(rows))
    if add:
        nisa.dma_compute(place, [place, nl.load(values)], nl.add, oob_mode=nisa.oob_mode.skip)
    else:
        nisa.dma_copy(place, nl.load(values), oob_mode=nisa.oob_mode.skip)
    return table


@pytest.mark.parametrize("add", [False, True])
def test_scatter(add):
    values = np.float32([[2], [3], [4]])
    actual = scatter(np.ones((4, 1), np.float32), np.uint32([[3], [9], [0]]), values, add)
    assert actual[:, 0].tolist() == [4 + add, 1, 1, 2 + add]
    with pytest.raises(sim.KernelError, match="must be unique" if add else "which row wins"):
        scatter(actual, np.uint32([[1], [1], [0]]), values, add)


def test_gathering_transpose_reads_its_indices_by_column():
    def kernel(x, rows):
        dst = nl.ndarray((4, 144), "float16")
        nisa.dma_transpose(dst, x.ap([[4, 144], [1, 4]], vector_offset=nl.load(rows)))
        return output(dst)

    x, rows = normal(50, 4).astype(np.float16), np.random.default_rng(0).integers(50, size=(128, 2), dtype=np.uint32)
    assert_array_equal(nki.jit(kernel)(x, rows), x[rows.T.ravel()[:144]].T)


def test_a_scalar_offset_scales_by_the_tensors_shape():
    def kernel(x, index):
        offset = nl.load(index)
        on_chip = nl.copy(nl.load(x).ap([[48, 4], [1, 2]], 0, scalar_offset=offset, indirect_dim=1))
        return output(nl.load(x.ap([[1, 2], [2, 2]], 1, scalar_offset=offset))), output(on_chip)

    from_hbm, on_chip = nki.jit(kernel)(X, np.int32([[3]]))
    assert_array_equal(from_hbm, X[3, 0, 1:5].reshape(2, 2).T)
    assert_array_equal(on_chip, X[:, 3, :2])


def counted(limit, body):
    nl.fori_loop(1, limit, body, step=2)


def ranged(limit, body):
    for i in nl.dynamic_range(1, limit, 2):
        body(i)


@pytest.mark.parametrize("loop", [counted, ranged])
def test_a_counted_loop_follows_its_register(loop):
    @nki.jit
    def kernel(x, count):
        total, limit = tile(6, 8), nisa.register_alloc()
        nisa.register_load(limit, count)

        def body(i):
            nisa.tensor_tensor(total, total, nl.load(x[i]), nl.add)

        loop(limit, body)
        return output(total)

    for count in (4, 0, 2):
        assert_array_equal(kernel(X, np.int32([count])), X[1:count:2].sum(0))


def structured(register, body):
    nl.while_loop(register, body)


def bare(register, body):
    while register:
        body(register)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("loop", [structured, bare])
@pytest.mark.parametrize("count", [0, 4])
def test_a_while_loop_tests_first(loop, count):
    def kernel():
        total, left = tile(1, 1, dtype="int32"), tile(1, 1, dtype="int32")

        def body(register):
            nisa.register_store(left, register)
            nisa.tensor_tensor(total, total, left, nl.add)
            nisa.register_load(register, nl.subtract(left, 1))
            return register

        loop(nisa.register_alloc(count), body)
        return output(total)

    assert nki.jit(kernel)().item() == sum(range(count + 1))


def test_an_iota_can_start_at_a_loops_counter():
    def kernel():
        result = nl.ndarray((3, 2), "int32", nl.shared_hbm)

        def body(i):
            nisa.iota(row := tile(1, 2, dtype="int32"), [[10, 2]], offset=i)
            nisa.dma_copy(result[i], row)

        nl.fori_loop(0, 3, body)
        return result

    assert nki.jit(kernel)().tolist() == [[0, 10], [1, 11], [2, 12]]


def test_constants_and_printing(capsys):
    def kernel():
        nl.device_print("identity", nl.shared_identity_matrix(2))
        return output(nl.load_transpose2d(nl.shared_constant(X[0])))

    assert_array_equal(nki.jit(kernel)(), X[0].T)
    assert capsys.readouterr().out == "identity [[1 0]\n [0 1]]\n"
