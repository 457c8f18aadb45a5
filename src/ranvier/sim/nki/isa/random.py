"""Random numbers. Equal seeds give equal streams, but not the streams that a device gives."""

from typing import Any

from ranvier.sim import rules
from ranvier.sim.dtypes import FLOATS, INTEGERS
from ranvier.sim.nki.isa import constants
from ranvier.sim.nki.isa.constants import engine
from ranvier.sim.tensor import NkiTensor
from ranvier.sim.tracer import NkiInstruction, tracer

STATE_WORDS = 6


def rng(dst: NkiTensor, engine: Any = engine.vector, name: Any = None) -> NkiInstruction:
    rules.tile("dst", dst)
    rules.has_dtype("dst", dst, INTEGERS - {"bool"})
    chosen = rules.choose_engine(rules.member(engine, constants.engine), ("vector", "gpsimd"))
    if chosen == "gpsimd":
        rules.needs_generation(3, "the GpSimd engine's generator")
        rules.for_gpsimd(dst=dst)
    return tracer().record("rng", chosen, (dst,), ())


def rand2(dst: NkiTensor, min: Any, max: Any, name: Any = None) -> NkiInstruction:
    rules.needs_generation(4)
    first = rules.tile("dst", dst)
    bounds = rules.column("min", min, dst, first), rules.column("max", max, dst, first)
    return tracer().record("rand2", "vector", (dst,), bounds)


def dropout(dst: NkiTensor, data: NkiTensor, prob: Any, name: Any = None) -> NkiInstruction:
    first = rules.elementwise(dst, "data", data)
    rules.same_dtype("data", data, dst)
    prob = rules.column("prob", prob, data, first, FLOATS if data.dtype in FLOATS else ("float32",))
    return tracer().record("dropout", "vector", (dst,), (data, prob))


def set_rng_seed(src_seeds: NkiTensor, name: Any = None) -> NkiInstruction:
    rules.sized("src_seeds", src_seeds, 1, 1)
    rules.within("the size in bytes of the seed", src_seeds.itemsize, 4, 4)
    return tracer().record("set_rng_seed", "vector", (), (src_seeds,))


def rand_set_state(src_seeds: NkiTensor, engine: Any = engine.gpsimd, name: Any = None) -> NkiInstruction:
    _check_state("src_seeds", src_seeds, engine)
    return tracer().record("rand_set_state", "gpsimd", (), (src_seeds,))


def rand_get_state(dst: NkiTensor, engine: Any = engine.gpsimd, name: Any = None) -> NkiInstruction:
    _check_state("dst", dst, engine)
    return tracer().record("rand_get_state", "gpsimd", (dst,), ())


def _check_state(role: str, state: NkiTensor, asked: Any) -> None:
    rules.needs_generation(3)
    if tracer().generation >= 4 and asked is engine.vector:
        rules.not_simulated("a state of the Vector engine's generator")
    rules.choose_engine(rules.member(asked, engine), ("gpsimd",))
    rules.tensor(role, state)
    rules.sized(role, state, state.shape[0], STATE_WORDS)
    rules.for_gpsimd(**{role: state})
    rules.has_dtype(role, state, ("uint32",))
