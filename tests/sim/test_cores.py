"""Two cores: barriers, exchanges and races."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ranvier import sim
from tests.support.kernels import nisa, nki, nl, normal, tile

X = normal(2, 8)


def shared(name=""):
    return nl.ndarray((2, 8), "float32", nl.shared_hbm, name)


def swap(x, barrier):
    core, scratch, result = nl.program_id(), shared("scratch"), shared()
    nisa.dma_copy(scratch[core], x[core])
    if barrier:
        nisa.core_barrier({"scratch": scratch, "result": result}[barrier], (0, 1))
    nisa.dma_copy(result[core], scratch[1 - core])
    return result


def test_a_barrier_hands_data_over():
    kernel = nki.jit(swap)[2]
    for x in (X, X + 1):
        assert_array_equal(kernel(x, "scratch"), x[::-1])


def read_what_core_0_wrote(x):
    if nl.program_id() == 0:
        nisa.dma_copy(x[0, 2:4], tile(1, 2))
    else:
        nl.load(x[0, 3:5])


def overwrite_what_core_0_read(x):
    if nl.program_id() == 0:
        nl.load(x)
    else:
        nisa.dma_copy(x[1, 7], tile(1, 1))


def write_different_values(x):
    nisa.dma_copy(x[0], nl.full((1, 8), nl.program_id(), "float32"))


def scatter_to_one_row(x):
    nisa.dma_copy(x.vector_select(0, tile(1, 1, dtype="int32")), tile(1, 8))


def wait_alone(x):
    if nl.program_id():
        nisa.core_barrier(x, (0, 1))


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda x: swap(x, None), "put a `core_barrier` between"),
        (lambda x: swap(x, "result"), "no `core_barrier` on that tensor"),
        (read_what_core_0_wrote, "core 1 reads elements of `x` that core 0 writes at"),
        (overwrite_what_core_0_read, "core 0 reads elements of `x` that core 1 writes at"),
        (write_different_values, "core 1 writes elements of `x` that core 0 writes at"),
        (scatter_to_one_row, "core 1 writes elements"),
        (wait_alone, "the other has finished"),
        (lambda x: nisa.core_barrier([x, shared()][nl.program_id()], (0, 1)), "waits for something else"),
    ],
)
def test_a_race_is_an_error(kernel, message):
    kernel = nki.jit(kernel)[2]
    for _ in range(2):
        with pytest.raises(sim.KernelError, match=f"nki-race.*{message}"):
            kernel(X.copy())


def test_interleaved_writes_do_not_race():
    def kernel(x):
        nisa.dma_copy(x[:, nl.program_id() :: 2], nl.full((2, 4), nl.program_id(), "float32"))
        return x

    assert_array_equal(nki.jit(kernel)[2](X.copy()), [[0, 1] * 4] * 2)


def test_writing_the_same_values_twice_is_only_undocumented():
    with pytest.raises(sim.KernelError, match=r"nki-undocumented.*the same values"):
        nki.jit(lambda x: nisa.dma_copy(x, tile(2, 8)))[2](X.copy())


def test_a_race_that_depends_on_data_is_found_on_a_later_call():
    @nki.jit
    def kernel(x, rows):
        row = nl.load(rows[nl.program_id()])
        nisa.dma_copy(x.select(0, row), nl.full((1, 8), nl.program_id(), "float32"))

    kernel[2](X.copy(), np.int32([0, 1]))
    with pytest.raises(sim.KernelError, match="nki-race"):
        kernel[2](X.copy(), np.int32([1, 1]))


def test_sendrecv_swaps_tiles_and_their_poison():
    def kernel(x, width):
        core, result = nl.program_id(), shared()
        sent, received = nl.ndarray((1, 8), "float32"), nl.ndarray((1, 8), "float32")
        nisa.dma_copy(sent[:, :width], x[core, :width])
        nisa.sendrecv(sent, received, 1 - core, 1 - core, 0)
        nisa.dma_copy(result[core], received)
        return result

    assert_array_equal(nki.jit(kernel)[2](X, 8), X[::-1])
    with pytest.raises(sim.KernelError, match="2 of 8 values"):
        nki.jit(kernel)[2](X, 6)


def loop_by_data(counts):
    limit = nisa.register_alloc()
    nisa.register_load(limit, counts[nl.program_id()])
    nl.fori_loop(0, limit, lambda i: None)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda counts: nl.fori_loop(0, 1 + nl.program_id(), lambda i: None),
        lambda counts: nl.program_id() or nl.fori_loop(0, 1, lambda i: None),
        loop_by_data,
    ],
)
def test_both_cores_must_loop_alike(kernel):
    with pytest.raises(sim.KernelError, match="same control flow"):
        nki.jit(kernel)[2](np.int32([1, 2]))


def test_a_tile_can_be_sent_again_as_soon_as_it_is_overwritten():
    def kernel(x):
        core, result = nl.program_id(), shared()
        tiles = nl.ndarray((128, 16), "float32")
        own, other = tiles[:1, :8], tiles[:1, 8:]
        nisa.dma_copy(own, x[core], dge_mode=nisa.dge_mode.hwdge, engine=nisa.engine.sync)
        for _ in range(3):
            nisa.sendrecv(own, other, 1 - core, 1 - core, 0, nisa.dma_engine.gpsimd_dma)
            nisa.scalar_tensor_tensor(own, own, nl.multiply, 2.0, nl.add, other)
        nisa.dma_copy(result[core], own, dge_mode=nisa.dge_mode.hwdge, engine=nisa.engine.scalar)
        return result

    expected = X
    for _ in range(3):
        expected = 2 * expected + expected[::-1]
    assert_array_equal(nki.jit(kernel)[2](X), expected)


@pytest.mark.parametrize(
    ("dtypes", "pipes", "text"),
    [(("float32", "int32"), (0, 0), r"sends int32\[1, 8\]"), (("float32", "float32"), (0, 1), "waits for something")],
)
def test_the_two_sides_of_an_exchange_must_agree(dtypes, pipes, text):
    def kernel():
        core = nl.program_id()
        nisa.sendrecv(tile(1, 8, dtype=dtypes[core]), tile(1, 8, dtype=dtypes[core]), 1 - core, 1 - core, pipes[core])

    with pytest.raises(sim.KernelError, match=text):
        nki.jit(kernel)[2]()
