"""A short, seeded run of the PyTorch fuzzer."""

import pytest

pytest.importorskip("torch")

from ranvier.torch import plan
from tests.torch_fuzz.generate import generate
from tests.torch_fuzz.judge import flags_for, judge, shrunk
from tests.torch_fuzz.program import Program


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 400), marks=pytest.mark.slow)], ids=str)
def test_random_programs_match_eager(seeds):
    outcomes = {seed: judge(generate(seed).text, flags_for(seed)) for seed in seeds}
    assert not {seed: outcome for seed, outcome in outcomes.items() if outcome.is_fault}
    assert sum(outcome.verdict == "right" for outcome in outcomes.values()) >= 0.7 * len(seeds)


def test_a_lost_write_is_found_and_shrunk(monkeypatch):
    program = Program((), ("data(call, (2, 3), F32)",), ("v0 = x0 + 1", "x0.t_()"), ("v0",))
    monkeypatch.setattr(plan, "_reshape_in_place", lambda *_: None)
    assert shrunk(program, "", "wrong").body == ("x0.t_()",)
