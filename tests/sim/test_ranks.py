"""Collectives, in one process and between four."""

import pytest
from numpy.testing import assert_array_equal

from ranvier import sim
from tests.support.kernels import nisa, nki, nl, normal
from tests.support.ranks import torchrun

ncc = nki.collectives


@nki.jit
def gather(x, ranks, rows):
    result = nl.ndarray((rows, 3), x.dtype, nl.shared_hbm)
    sent, received = nl.empty_like(x, buffer=nl.hbm, name="sent"), nl.empty_like(result, buffer=nl.hbm, name="received")
    nisa.dma_copy(sent, x)
    ncc.all_gather([sent], [received], ncc.ReplicaGroup([ranks]), 0)
    nisa.dma_copy(result, received)
    return result


def test_one_rank_needs_no_launcher():
    assert_array_equal(gather(normal(2, 3), (0,), 2), normal(2, 3))


@pytest.mark.parametrize(
    ("ranks", "rows", "message"),
    [((0, 1), 4, "torchrun --nproc-per-node 2"), ((0, 1), 3, r"needs a result of \(4, 3\)"), ((0, 0), 4, "disjoint")],
)
def test_a_collective_is_checked(ranks, rows, message):
    with pytest.raises(sim.KernelError, match=message):
        gather(normal(2, 3), ranks, rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "text", "count"),
    [("agree", "agreed", 4), ("disagree", "float32[2, 3]", 4), ("die", "has died", 3), ("stall", "within 20 s", 3)],
)
def test_four_ranks(case, text, count):
    pytest.importorskip("torch")
    done = torchrun(4, "tests.sim.ranks", case, RANVIER_COLLECTIVE_TIMEOUT="20")
    assert sum(text in line for line in done.stdout.splitlines()) == count, done.stdout + done.stderr
