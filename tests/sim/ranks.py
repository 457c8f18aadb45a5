"""One rank of `test_ranks`. Its argument names the case."""

import os
import sys
import time

import numpy as np
from numpy.testing import assert_array_equal

from ranvier import sim
from tests.support.kernels import nisa, nki, nl, output

ncc = nki.collectives
RANK = int(os.environ["RANK"])
EVERYONE = ncc.ReplicaGroup([[0, 1, 2, 3]])
PAIRS = ncc.ReplicaGroup([[0, 2], [3, 1]])
DATA = np.arange(4 * 4 * 3, dtype=np.float32).reshape(4, 4, 3)


def run(call, rows=4, lnc=1, data=DATA[RANK]):
    def kernel(x):
        result = nl.ndarray((rows, 3), x.dtype, nl.shared_hbm)
        call([x], [result])
        return result

    return nki.jit(kernel)[lnc](data)


def total(srcs, dsts):
    ncc.all_reduce(srcs, dsts, EVERYONE, nl.add)


def identify():
    tile = nl.ndarray((1, 2), "int32")
    nisa.register_store(tile[:, 0], ncc.rank_id())
    nisa.register_store(tile[:, 1], ncc.collective_permute_implicit_current_processing_rank_id(1, EVERYONE))
    gathered = nl.ndarray((1, 8), "int32")
    ncc.all_gather([tile], [gathered], EVERYONE, 1)
    return output(gathered)


def ragged(x, metadata):
    result = nl.ndarray((4, 3), x.dtype, nl.shared_hbm)
    ncc.all_to_all_v([x], [result], EVERYONE, metadata)
    return result, metadata


def agree():
    for lnc in (1, 2):
        assert_array_equal(run(total, lnc=lnc), DATA.sum(0))
    pair = [0, 2] if RANK % 2 == 0 else [3, 1]
    assert_array_equal(run(lambda *t: ncc.all_gather(*t, PAIRS, 0), 8), DATA[pair].reshape(8, 3))
    assert_array_equal(run(lambda *t: ncc.reduce_scatter(*t, EVERYONE, 0, nl.maximum), 1)[0], DATA.max(0)[RANK])
    assert_array_equal(run(lambda *t: ncc.all_to_all(*t, EVERYONE, 0)), DATA[:, RANK])
    moved = run(lambda *t: ncc.collective_permute(*t, [(0, 1), (1, 2)]))
    assert_array_equal(moved, DATA[RANK - 1] if RANK in (1, 2) else np.full((4, 3), np.nan))
    assert_array_equal(run(lambda s, d: ncc.collective_permute_implicit([s], [d], EVERYONE)), DATA[RANK - 1])
    doubled = run(lambda s, d: ncc.collective_permute_implicit_reduce([s], [s], [d], EVERYONE, nl.add))
    assert_array_equal(doubled, 2 * DATA[RANK - 1])
    assert nki.jit(identify)().tolist() == [[0, 3, 1, 0, 2, 1, 3, 2]]
    received, metadata = nki.jit(ragged)(DATA[RANK], np.uint32([[RANK] * 4, [0, 3, 6, 9], [0] * 4]))
    assert_array_equal(received, np.where(np.tri(4, 3, -1), DATA[:, RANK], np.nan))
    assert metadata[2].tolist() == [0, 1, 2, 3]


def disagree():
    rows = 2 if RANK == 3 else 4
    run(total, rows, data=DATA[RANK, :rows])


def die():
    run(total)
    if RANK == 3:
        os._exit(0)
    run(total)


def stall():
    run(total)
    if RANK == 3:
        time.sleep(float(os.environ["RANVIER_COLLECTIVE_TIMEOUT"]) + 3)
        os._exit(0)
    run(total)


if __name__ == "__main__":
    try:
        with sim.simulating(strict=True, device_rules=False):
            globals()[sys.argv[1]]()
        report = "agreed"
    except sim.KernelError as error:
        report = str(error)
    os.write(1, f"rank {RANK}: {report!r}\n".encode())
    os._exit(0)
