"""Bounded dynamic dimensions: results have their true size, and what lies past it never reaches them."""

import numpy as np
import pytest

from ranvier import UnsupportedError
from ranvier.frontends import hlo
from tests.support.run import assert_close, compile_graph
from tests.support.xla import module, scalar_computation

pytestmark = pytest.mark.filterwarnings(r"ignore:\[nki-nan\]")

X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
SIZED = "d = f32[<=8,3] set-dimension-size(p0, p1), dimensions={0}\n"
COMPUTATIONS = (
    scalar_computation("plus", ["f32"] * 2, "ROOT r = f32[] add(a, b)"),
    scalar_computation("less", ["f32"] * 2, "ROOT r = pred[] compare(a, b), direction=LT"),
    "twice {\nx = f32[<=8,3] parameter(0)\nROOT r = f32[<=8,3] add(x, x)\n}",
)
CASES = {
    "in a call": ("r = f32[<=8,3] call(d), to_apply=twice", lambda x: 2 * x),
    "size": ("r = s32[] get-dimension-size(d), dimensions={0}", lambda x: np.int32(len(x))),
    "sum": ("z = f32[] constant(0)\nr = f32[3] reduce(d, z), dimensions={0}, to_apply=plus", lambda x: x.sum(0)),
    "row sums": ("z = f32[] constant(0)\nr = f32[<=8] reduce(d, z), dimensions={1}, to_apply=plus", lambda x: x.sum(1)),
    "gram": ("r = f32[3,3] dot(d, d), lhs_contracting_dims={0}, rhs_contracting_dims={0}", lambda x: x.T @ x),
    "pairs": ("r = f32[<=8,<=8] dot(d, d), lhs_contracting_dims={1}, rhs_contracting_dims={1}", lambda x: x @ x.T),
    "flat": ("r = f32[<=24] reshape(d)", np.ravel),
    "turned": ("r = f32[3,<=8] transpose(d), dimensions={1,0}", np.transpose),
    "spread": ("r = f32[2,<=8,3] broadcast(d), dimensions={1,2}", lambda x: np.stack([x, x])),
    "sliced": ("r = f32[<=3,2] slice(d), slice={[1:7:2], [0:2]}", lambda x: x[1:7:2, :2]),
    "joined": ("r = f32[<=16,3] concatenate(d, d), dimensions={0}", lambda x: np.concatenate([x, x])),
    "sorted": ("r = f32[<=8,3] sort(d), dimensions={0}, to_apply=less", lambda x: np.sort(x, 0)),
    "gathered": (
        "s = f32[<=8,1] slice(d), slice={[0:8], [0:1]}\ni = s32[<=8,1] convert(s)\n"
        "t = s32[4] iota(), iota_dimension=0\n"
        "r = s32[<=8] gather(t, i), offset_dims={}, collapsed_slice_dims={0}, start_index_map={0}, "
        "index_vector_dim=1, slice_sizes={1}",
        lambda x: x[:, 0].astype(np.int32).clip(0, 3),
    ),
}


def text(body):
    return module([X, np.int32(0)], SIZED + body, *COMPUTATIONS)


@pytest.mark.parametrize("name", CASES)
def test_only_the_true_rows_count(name):
    body, reference = CASES[name]
    package = compile_graph(hlo.read(text(body)))
    for length in 0, 5, 8:
        padded = np.where(np.arange(8)[:, None] < length, X, np.float32(np.nan))
        (result,) = package.run(padded, np.int32(length), device="sim", strict=False)
        assert_close(result, reference(X[:length]), 1e-5)


def test_each_output_of_a_tuple_has_its_own_size():
    package = compile_graph(hlo.read(text("r = (f32[8,3], f32[<=8,3]) tuple(p0, d)")))
    assert [x.shape for x in package.run(X, np.int32(2), device="sim")] == [(8, 3), (2, 3)]


def test_an_op_that_cannot_be_padded_is_named():
    with pytest.raises(UnsupportedError, match="this reverse of a dynamic shape"):
        hlo.read(text("r = f32[<=8,3] reverse(d), dimensions={0}"))
