"""The rules from devices that the text shows, each with a twin that is clean."""

import pytest

from ranvier.cli import main
from ranvier.lint import lint

KERNEL = """
import nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl

@nki.jit
def kernel(x, group, number):
    t = nl.ndarray((128, 8), nl.float32)
    words = nl.ndarray((128, 8), dtype=nl.int32, buffer=nl.sbuf)
    sums = nl.ndarray((8, 8), nl.float32, nl.psum)
    halves = nl.ndarray((8, 8), nl.bfloat16, nl.psum)
    unnamed = nl.ndarray((8, 8), nl.float32, nl.shared_hbm)
    named = nl.ndarray((8, 8), nl.float32, nl.shared_hbm, name="named")
    result = nl.ndarray((8, 8), nl.float32, nl.shared_hbm)
    def body(i):
        own = nl.ndarray((8, 8), nl.float32, nl.psum)
        {}
    nl.fori_loop(0, 2, body)
    return result
"""
CASES = [
    ("R1", "nisa.activation(t, nl.copy, t, bias={})", "t[:, 0:1]", "number"),
    ("R2", "nisa.core_barrier({}, (0, 1))", "unnamed", "named"),
    ("R2", "nisa.core_barrier(data={}, cores=(0, 1))", "unnamed", "result"),
    ("R2", "nisa.core_barrier({}, (0, 1))", "unnamed", "words"),
    ("R3", "nisa.nc_matmul({}[:, :4], t, t)", "sums", "own"),
    ("R7", "t.ap([[8, 128], [1, 2]], offset={}, scalar_offset=i)", "4", "0"),
    ("R8", "x.ap([[1, 8]], scalar_offset=words{})", "[0:1, 0:1]", ".ap([[8, 1], [1, 1]])"),
    ("R10", "nisa.tensor_copy_predicated(t, {}, words)", "-1.0", "t"),
    ("R11", "nisa.tensor_scalar(t, {}, nl.multiply, 2)", "words", "t"),
    ("R18", "nisa.tensor_tensor(t, {0}, {0}, nl.add, engine=nisa.engine.gpsimd)", "t", "words"),
    ("R18", "nisa.tensor_tensor(x, x, x, nl.{}, engine=nisa.engine.gpsimd)", "maximum", "multiply"),
    ("R19", "ncc.all_reduce([{}], [named], group, nl.add)", "x", "named"),
    ("R19", "ncc.all_gather([named], [{}], group, 0)", "result", "named"),
    ("R20", "ncc.all_reduce(srcs=[named], dsts=[{}], replica_group=group, op=nl.add)", "unnamed", "named"),
    ("R29", "x.ap([[{}, 4], [-1, 8]], offset=63)", "-8", "8"),
    ("R30", "nisa.nc_transpose({}, t)", "halves", "own"),
    ("not-on-hardware", "nisa.tensor_scalar(t, t, nl.{}, 2.0)", "power", "add"),
]


def source(line):
    return KERNEL.replace("{}", line)


@pytest.mark.parametrize(("rule", "line", "risky", "safe"), CASES)
def test_rule(rule, line, risky, safe):
    assert {each.rule for each in lint(source(line.format(risky)))} - ({"R3"} if rule == "R30" else set()) == {rule}
    assert lint(source(line.format(safe))) == []


def test_a_rule_of_one_chip_follows_the_target_or_the_docstring(tmp_path):
    text = source("nisa.activation(t, nl.copy, t, bias=t[:, 0:1])")
    assert lint(text, "trn2") == lint('"""For Trn2."""' + text) == []
    assert [each.rule for each in lint('"""For trn2."""' + text, "inf2")] == ["R1"]
    (path := tmp_path / "kernel.py").write_text(text)
    assert [main(["lint", "--strict", "--target", target, str(path)]) for target in ("trn1", "trn2")] == [1, 0]
