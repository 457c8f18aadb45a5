"""A short, seeded run of the fuzzer, and everything that it has ever found."""

from pathlib import Path

import pytest

from ranvier import compiler
from ranvier.options import Options
from tests.fuzz import campaign
from tests.fuzz.generate import generate
from tests.fuzz.judge import judge

FINDS = sorted(Path(__file__).with_name("finds").glob("*.hlo"))


@pytest.mark.parametrize("seed", [*range(40), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(40, 500))])
def test_a_random_graph_matches_xla(seed):
    assert judge(generate(seed), campaign.options_for(seed)) is None


@pytest.mark.parametrize("path", FINDS, ids=lambda path: path.stem)
def test_a_find_stays_fixed(path):
    assert judge(*campaign.replayed(path)) is None


SLIGHTLY_WRONG = """HloModule m
ENTRY main {
  %normal.1 = f32[8,300] parameter(0)
  %normal.2 = f32[300,8] parameter(1)
  %rounded_dot.3 = f32[8,8] dot(%normal.1, %normal.2), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  %constant.4 = f32[] constant(0.375)
  %broadcast.5 = f32[8,8] broadcast(%constant.4), dimensions={}
  %rounded_multiply.6 = f32[8,8] multiply(%rounded_dot.3, %broadcast.5)
  ROOT %rounded_negate.7 = f32[8,8] negate(%rounded_multiply.6)
}
"""


def test_an_error_of_one_part_in_ten_thousand_is_found_and_shrunk(monkeypatch):
    assert judge(SLIGHTLY_WRONG, Options()) is None
    emit = compiler.module_text
    monkeypatch.setattr(compiler, "module_text", lambda *args: emit(*args).replace("0.375", "0.37504"))
    assert judge(SLIGHTLY_WRONG, Options()).kind == "mismatch"
    assert "dot" not in campaign.shrink(SLIGHTLY_WRONG, Options(), "package", "mismatch")
