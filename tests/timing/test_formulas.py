"""The machine IR's cost and the profile are one model: for any code, they give each engine the same busy time."""

import pytest

from ranvier import compiler, timing
from ranvier.frontends import hlo
from ranvier.machine import cost
from ranvier.machine.code import Invoke
from ranvier.machine.ir import Piece
from ranvier.options import Options
from ranvier.target import TARGETS
from ranvier.timing import describe
from ranvier.timing.engines import TABLES
from tests.fuzz.generate import generate

pytestmark = pytest.mark.filterwarnings("ignore::ranvier.errors.Notice")


@pytest.mark.parametrize("seed", [*range(16), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(16, 200))])
def test_busy_times_agree(seed, monkeypatch):
    target, lnc = TARGETS["trn2" if seed % 2 else "inf2"], 1
    # The machine IR takes every transfer to use the first DMA engine, so the profile is made to as well.
    monkeypatch.setattr(describe, "_engines", lambda tile: describe.engine_bits(0, 1))
    codes, verify = [], compiler.verify_launch
    monkeypatch.setattr(compiler, "verify_launch", lambda code, *rest: codes.append(code) or verify(code, *rest))
    compiled = compiler.compile_model(hlo.read(generate(seed)), Options(target.name, lnc, narrow_float64=True))
    code_of = dict(zip((launch.name for launch in compiled.program.launches), codes, strict=True))

    for launch, _, _ in timing.profile(compiled).runs:
        calls = [step for step in code_of[launch.name].steps if isinstance(step, Invoke)]
        pieces = [Piece(call.function.body, (), ()) for call in calls]
        priced = cost.busy_ns(pieces, target)
        traced = dict(launch.work.engine_busy_ns)
        traced["scalar"] -= launch.work.chores_ns.get(("scalar", TABLES), 0)
        assert traced.pop("dma") == pytest.approx(priced["dma"], rel=0.02, abs=1)
        assert traced == pytest.approx({engine: priced[engine] for engine in traced}, abs=1)
