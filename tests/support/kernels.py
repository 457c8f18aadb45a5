"""Small NKI kernels for testing the simulator, written inline."""

import numpy as np

from ranvier.sim import nki
from ranvier.sim.nki import isa as nisa
from ranvier.sim.nki import language as nl


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def tile(partitions, *free, dtype="float32", buffer=nl.sbuf):
    return nl.zeros((partitions, *free), dtype, buffer)


def output(value):
    """A tile, copied out to a new HBM tensor."""
    result = nl.ndarray(value.shape, value.dtype, nl.shared_hbm)
    nisa.dma_copy(result, value if value.buffer is nl.sbuf else nl.copy(value))
    return result


def on_tiles(body, *arrays):
    """Run `body` on the arrays loaded into SBUF, and give the tile or tiles that it returns."""

    def kernel(*tensors):
        results = body(*map(nl.load, tensors))
        return tuple(map(output, results)) if isinstance(results, tuple) else output(results)

    return nki.jit(kernel)(*arrays)


def compute(instruction, *arrays, shape=None, dtype=None, buffer=nl.sbuf):
    """The `dst` that `instruction(dst, *tiles)` writes. It is like the first array unless told otherwise."""

    def body(*tiles):
        dst = nl.ndarray(shape or tiles[0].shape, dtype or tiles[0].dtype, buffer)
        instruction(dst, *tiles)
        return dst

    return on_tiles(body, *arrays)
