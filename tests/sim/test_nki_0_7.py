"""What NKI 0.7 adds to 0.6."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ranvier import sim
from tests.support.kernels import nisa, nki, nl, normal, on_tiles, output, tile

STRICT = False
pytestmark = pytest.mark.filterwarnings("error")
ncc = nki.collectives


def test_scalars_compute_offsets_and_bounds():
    @nki.jit
    def kernel(x, numbers):
        count, total = nisa.scalar_load(nl.load(numbers)), tile(1, 4)
        nl.fori_loop(
            0,
            7 - count,
            lambda _: nisa.tensor_tensor(total, total, nl.load(x[nl.ds(2 * count + 1, 1)]), nl.add) and None,
        )
        nisa.scalar_store(stored := tile(1, 1, dtype="int32"), -count * 100_000 * 100_000)
        return output(total), output(stored)

    x = normal(12, 4)
    for count in 1, 5:
        total, stored = kernel(x, np.int32([[count]]))
        assert_allclose(total[0], (7 - count) * x[2 * count + 1], rtol=1e-6)
        assert stored == np.int64(-count * 10**10).astype(np.int32)


@pytest.mark.parametrize("buffer", [nl.sbuf, nl.private_hbm])
@pytest.mark.parametrize("op", ["add", "maximum"])
def test_sendrecv_compute(op, buffer):
    def kernel(x):
        core, result = nl.program_id(), nl.empty_like(x)
        own, both = (nl.ndarray(x.shape[1:], x.dtype, buffer) for _ in range(2))
        nisa.dma_copy(own, x[core])
        nisa.sendrecv_compute(own, both, 1 - core, 1 - core, getattr(nl, op))
        nisa.dma_copy(result[core], both)
        return result

    x = normal(2, 3, 4)
    assert_array_equal(nki.jit(kernel)[2](x), [getattr(np, op)(*x)] * 2)


def test_scalar_tensor_tensor_sums():
    def body(x):
        total, command = tile(3, 1), nisa.reduce_cmd.reset_reduce
        nisa.scalar_tensor_tensor(
            x, x, nl.add, 1.0, nl.multiply, x, reduce_cmd=command, reduce_op=nl.add, reduce_res=total
        )
        return total

    x = normal(3, 5)
    assert_allclose(on_tiles(body, x)[:, 0], ((x + 1) * x).sum(1), rtol=1e-6)


def test_topk_sorts():
    def body(x):
        values = tile(16, 3, dtype="bfloat16")
        nisa.topk(values, tile(16, 3, dtype="uint32"), nl.copy(x, "bfloat16"), 32, sorted=True)
        return nl.copy(values, "float32")

    with pytest.warns(sim.KernelWarning, match="lays out"):
        assert on_tiles(body, np.arange(32, dtype=np.float32).reshape(16, 2))[0].tolist() == [31, 30, 29]


@pytest.mark.parametrize(
    ("op", "operand", "groups"),
    [("div", 2, ((0, 1), (2, 3))), ("mod", 2, ((0, 2), (1, 3))), ("bitwise_and", 0, ((0, 1, 2, 3),))],
)
def test_groups_from_an_operator(op, operand, groups):
    assert ncc.ReplicaGroup.from_partition_op(4, ncc.rg_partition_op[op], operand).value == groups


def test_the_environment_gives_the_cores_of_a_plain_launch(monkeypatch):
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "2")
    assert len(sim.trace_kernel(nki.jit(lambda: None)).cores) == 2


def test_regions_and_new_keywords_change_no_value():
    def kernel(x):
        nl.profiler_region_open("all")
        turned = nl.empty_like(x, buffer=nl.sbuf, transpose_axes=(1, 0))
        nisa.dma_transpose(turned, x)
        nisa.activation(turned, nl.relu, turned, engine=nisa.engine.scalar)
        nl.profiler_region_close()
        return output(turned)

    assert_array_equal(nki.jit(kernel)(normal(2, 3)), np.maximum(normal(2, 3).T, 0))


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (lambda: nl.profiler_region_open("left open"), "never closed"),
        (nl.profiler_region_close, "no profiler region is open"),
        (lambda: nisa.scalar_store(tile(1, 1, dtype="int32"), 3), "must be an NkiScalar"),
        (lambda: bool(nisa.scalar_load(tile(1, 1, dtype="int32"))), "has no value"),
        (lambda: nisa.activation(tile(1, 1), nl.exp, tile(1, 1), engine=nisa.engine.gpsimd), "NeuronCore-v4"),
        (lambda: nl.tiles(tile(4, 4), (2, 2)), "no tile or block grids"),
    ],
)
def test_refusal(body, text):
    with pytest.raises(sim.KernelError, match=text):
        nki.jit(lambda: body() and None)()
