"""What a core's engines remember between instructions, and the instructions that draw random numbers."""

from typing import Any

import numpy as np

from ranvier.sim.dtypes import BITS, FLOAT32, Array
from ranvier.sim.replay.convert import store, widen
from ranvier.sim.replay.functions import ACTIVATIONS, IDENTITIES, UFUNCS
from ranvier.target import PARTITIONS


class Engine:
    """One engine's reduction registers and generator, with one lane for each partition."""

    def __init__(self) -> None:
        self.registers = np.zeros((PARTITIONS, 1), FLOAT32)
        self.seeds = np.zeros((PARTITIONS, 6), np.uint32)
        self.activations = ACTIVATIONS

    def reduce(self, op: str, command: str, values: Array, result: Array | None, initial: Any = None) -> Array:
        """Obey a `reduce_cmd`, write the registers to `result`, and give them."""
        registers = self.start(op, command, len(values), initial)
        if command not in ("idle", "reset"):
            ufunc = UFUNCS[op]
            ufunc(registers, ufunc.reduce(values, 1, keepdims=True), out=registers)
        if result is not None:
            store(result, registers)
        return registers

    def start(self, op: str, command: str, lanes: int, initial: Any) -> Array:
        registers = self.registers[:lanes]
        if command == "load_reduce":
            registers[...] = initial
        elif command in ("reset", "reset_reduce"):
            registers.fill(IDENTITIES[op])
        return registers

    def draw(self, shape: tuple[int, ...]) -> Array:
        """Random words. The seeds are the generator's whole state, so saving and restoring them repeats a stream."""
        generator = np.random.default_rng(self.seeds.ravel())
        self.seeds = generator.integers(2**32, size=self.seeds.shape, dtype=np.uint32)
        return generator.integers(2**32, size=shape, dtype=np.uint32)


def rng(engine: Engine, dst: Array) -> None:
    dst.view(BITS[dst.itemsize])[...] = engine.draw(dst.shape)


def rand2(engine: Engine, dst: Array, low: Any, high: Any) -> None:
    store(dst, (widen(low) + engine.draw(dst.shape) / 2**32 * (widen(high) - widen(low))).astype(FLOAT32))


def dropout(engine: Engine, dst: Array, data: Array, prob: Any) -> None:
    dst[...] = np.where(engine.draw(dst.shape) / 2**32 < widen(prob), np.zeros(1, data.dtype), data)


def set_rng_seed(engine: Engine, seed: Array) -> None:
    engine.seeds[...] = seed.view(np.uint32)


def rand_set_state(engine: Engine, seeds: Array) -> None:
    engine.seeds[...] = 0
    engine.seeds[: len(seeds)] = seeds


def rand_get_state(engine: Engine, dst: Array) -> None:
    dst[...] = engine.seeds[: len(dst)]
