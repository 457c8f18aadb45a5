"""Undefined values spread exactly as far as they should, and NaNs are noticed where they are made."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from ranvier import sim
from tests.support.kernels import compute, nisa, nki, nl, normal, on_tiles, output, tile

STRICT = False
pytestmark = pytest.mark.filterwarnings("error::ranvier.sim.KernelWarning")


def holed():
    """A 4 x 8 tile in which only element (0, 5) is unwritten."""
    data = nl.ndarray((4, 8), "float32")
    nisa.dma_copy(data[1:], tile(3, 8))
    nisa.memset(data[0:1, :5], 1.0)
    nisa.memset(data[0:1, 6:], 1.0)
    return data


def into(instruction, *shape, buffer=nl.sbuf):
    def body(data):
        dst = tile(*shape, buffer=buffer)
        instruction(dst, data)
        return dst

    return body


def running_sum(dst, data):
    nisa.activation(tile(4, 8), nl.copy, data, reduce_op=nl.add, reduce_cmd=nisa.reduce_cmd.reset_reduce)
    nisa.activation(tile(4, 8), nl.copy, tile(4, 8), None, 1.0, nl.add, dst, nisa.reduce_cmd.reduce)


def flags(value):
    return nl.full((4, 8), value, "uint8")


@pytest.mark.parametrize(
    ("body", "count"),
    [
        (lambda x: nl.multiply(x, 0.0), 1),
        (lambda x: nl.copy(x.view("uint8")), 4),
        (lambda x: nl.copy(x, "int8"), 1),
        (into(lambda dst, x: nisa.tensor_scalar(dst, dst, nl.add, x[:, 5:6]), 4, 3), 3),
        (into(lambda dst, x: nisa.tensor_reduce(dst, nl.max, x.reshape((4, 2, 4)), 2), 4, 2), 1),
        (into(lambda dst, x: nisa.tensor_tensor_scan(dst, x, x, 0.0, nl.add, nl.add), 4, 8), 3),
        (into(running_sum, 4, 1), 1),
        (lambda x: nl.matmul(x, tile(4, 3), transpose_x=True), 3),
        (lambda x: nl.matmul(tile(4, 2), x, transpose_x=True), 2),
        (nl.transpose, 1),
        (into(nisa.dma_transpose, 8, 4), 1),
        (into(lambda dst, x: nisa.nc_stream_shuffle(dst, x, [0] * 32), 4, 8), 4),
        (into(lambda dst, x: nisa.tensor_copy_predicated(dst, x, flags(1)), 4, 8), 1),
        (into(lambda dst, x: nisa.tensor_copy_predicated(dst, x, flags(0)), 4, 8), 0),
        (into(lambda dst, x: nisa.select_reduce(dst, flags(0), x, 1.0), 4, 8), 0),
        (into(lambda dst, x: nisa.affine_select(dst, [[-1, 8]], 1, x, 0.0, nl.greater_equal), 4, 8), 0),
        (lambda x: nl.gather_flattened(x, nl.full((4, 2), 5, "uint32")), 2),
        (lambda x: nl.gather_flattened(x, nl.full((4, 2), 4, "uint32")), 0),
        (lambda x: nl.exp(x)[:, :5], 0),
    ],
)
def test_how_far_one_unwritten_element_spreads(body, count):
    kernel = nki.jit(lambda: output(body(holed())))
    if not count:
        assert np.isfinite(kernel()).all()
        return
    message = (
        rf"kernels.py:\d+: {count} of \d+ values written to HBM .* unwritten elements of the tile made at {__file__}"
    )
    with pytest.raises(sim.KernelError, match=message):
        kernel()


spans = st.tuples(st.integers(0, 5), st.integers(1, 6), st.integers(1, 2)).map(
    lambda s: slice(s[0], min(6, s[0] + s[1]), s[2])
)
blocks = st.tuples(spans.map(lambda s: slice(s.start, s.stop)), spans)


@given(st.lists(blocks, max_size=6), blocks, st.sampled_from([nl.sbuf, nl.private_hbm]))
def test_a_read_is_refused_exactly_when_it_meets_a_gap(writes, read, buffer):
    written = np.zeros((6, 6), bool)
    for block in writes:
        written[block] = True

    def kernel():
        data = nl.ndarray((6, 6), "float32", buffer)
        for block in writes:
            nisa.dma_copy(data[block], tile(*data[block].shape))
        seen = tile(*data[read].shape)
        nisa.dma_copy(seen, data[read])
        return output(seen)

    if written[read].all():
        assert not nki.jit(kernel)().any()
    else:
        with pytest.raises(sim.KernelError, match=f": {(~written[read]).sum()} of "):
            nki.jit(kernel)()


def test_a_loop_that_does_not_run_writes_nothing():
    @nki.jit
    def kernel(count):
        data, limit = nl.ndarray((1, 1), "float32"), nisa.register_alloc()
        nisa.register_load(limit, count)
        nl.fori_loop(0, limit, lambda i: nisa.memset(data, 2.0) and None)
        return output(data)

    assert kernel(np.int32([1])).item() == 2
    with pytest.raises(sim.KernelError, match="unwritten"):
        kernel(np.int32([0]))


def test_a_skipped_transfer_writes_nothing():
    @nki.jit
    def kernel(x, rows):
        data = nl.ndarray((2, 3), "float32")
        nisa.dma_copy(data, x.vector_select(0, nl.load(rows)), oob_mode=nisa.oob_mode.skip)
        return output(data)

    x = normal(4, 3)
    assert_array_equal(kernel(x, np.int32([[3], [0]])), x[[3, 0]])
    with pytest.raises(sim.KernelError, match="3 of 6 values"):
        kernel(x, np.int32([[3], [4]]))


def test_poison_cannot_be_an_address():
    with pytest.raises(sim.KernelError, match="used as an offset"):
        nki.jit(lambda x: output(nl.load(x.select(0, nl.ndarray((1, 1), "int32")))))(normal(4, 3))


def test_the_gaps_of_a_returned_tensor_are_poison_in_the_next_launch():
    @nki.jit
    def begin():
        result = nl.ndarray((2, 3), "float32", nl.shared_hbm)
        nisa.dma_copy(result[0], tile(1, 3))
        return result

    @nki.jit
    def finish(result):
        nisa.dma_copy(result[1], tile(1, 3))
        return result

    read = nki.jit(lambda x: output(nl.load(x)))
    for _ in range(2):
        half = begin()
        assert_array_equal(half, [[0] * 3, [np.nan] * 3])
        with pytest.raises(sim.KernelError, match="3 of 6 values"):
            read(half)
        assert not read(finish(half)).any()
    half = begin()
    half[1] = 5
    assert read(half).sum() == 15


@pytest.mark.parametrize(
    ("name", "value"), [("log", 0), ("sqrt", 0), ("sqrt", -1), ("rsqrt", 1e30), ("sin", 3.2), ("arctan", -2)]
)
def test_an_activation_out_of_range_matters_only_if_it_is_kept(name, value):
    def activate(x):
        nisa.activation(dst := tile(1, 2), getattr(nl, name), x)
        return dst

    x = np.float32([[1, value]])
    with pytest.raises(sim.KernelError, match=f"1 of 2 values .* nl.{name} of .* outside its range"):
        on_tiles(activate, x)
    assert on_tiles(lambda x: nl.where(nl.equal(x, 1.0), activate(x), 7.0), x)[0, 1] == 7


def test_an_activation_out_of_range_spoils_its_sum():
    with pytest.raises(sim.KernelError, match="1 of 2 values"):
        compute(
            lambda dst, x: nisa.activation_reduce(tile(2, 2), nl.log, x, nl.add, dst),
            np.float32([[1, 0], [1, 1]]),
            shape=(2, 1),
        )


@pytest.mark.parametrize(
    ("body", "arrays", "text"),
    [
        (lambda x: nl.copy(x, "int32"), [np.float32([[1, np.nan]])], "NaN to an integer"),
        (nl.left_shift, [np.int32([[1, 1]]), np.int32([[31, 32]])], "shift by the element's width"),
        (nl.maximum, [np.int32([[5, 2**30 + 1]]), np.int32([[1, 2]])], "nl.maximum of 32-bit integers"),
    ],
)
def test_an_undocumented_value_warns_only_if_it_is_kept(body, arrays, text):
    on_tiles(lambda *tiles: body(*tiles)[:, :1], *arrays)
    with pytest.warns(sim.KernelWarning, match=f"1 of 2 values .*{text}"):
        on_tiles(body, *arrays)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: nl.subtract(x, x),
        lambda x: nl.multiply(x, 0.0, "bfloat16"),
        lambda x: nl.matmul(tile(128, 128), x, transpose_x=True),
        lambda x: nl.matmul(tile(128, 1), x[:, -1:], transpose_x=True),
    ],
)
def test_making_a_nan_warns_and_carrying_one_does_not(body):
    x = np.ones((128, 512), np.float32)
    x[-1, -1] = np.inf
    with pytest.warns(sim.KernelWarning, match="status 1003") as caught:
        on_tiles(body, x)
    assert [each.filename for each in caught] == [__file__]
    with sim.simulating(strict=True), pytest.raises(sim.KernelError, match="nki-nan"):
        on_tiles(body, x)
    x[-1, -1] = np.nan
    assert np.isnan(on_tiles(body, x).astype(np.float32)).any()


def test_a_signalling_nan_in_the_data_is_not_a_new_one():
    assert np.isnan(on_tiles(lambda x: nl.add(x, 1.0), np.uint32([[0x7F800001]]).view(np.float32)))


def test_a_cached_launch_warns_again():
    kernel = nki.jit(lambda x: output(nl.load(x.ap([[-1, 3]], 2))))
    for _ in range(2):
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert kernel(np.int8([1, 2, 3])).ravel().tolist() == [3, 2, 1]
        assert len(caught) == 1


def test_a_pattern_may_count_a_views_own_elements_as_in_nki_0_3():
    x = normal(3, 8)
    with pytest.warns(sim.KernelWarning, match="NKI 0.3"):
        assert_array_equal(on_tiles(lambda x: x[:, 4:].ap([[4, 2], [1, 3]], 5), x), x[1:, 5:])


def test_topk_says_that_its_layout_is_a_guess():
    def body(x):
        values, indices = tile(16, 2, dtype="bfloat16"), tile(16, 2, dtype="uint32")
        nisa.topk(values, indices, nl.copy(x, "bfloat16"), 20)
        return indices

    with pytest.warns(sim.KernelWarning, match="topk"):
        assert on_tiles(body, np.arange(32, dtype=np.float32).reshape(2, 16).T)[0].tolist() == [18, 19]
