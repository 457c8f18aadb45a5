"""A fault is planted in one stage at a time, and `ranvier check` must name the op that it spoils."""

import re

import numpy as np
import pytest

from ranvier import compiler
from ranvier.graph import build
from ranvier.graph.ops import Fn
from tests.support.command import ranvier


def layer(name, module, line, text):
    return f'  {name} = {text}, metadata={{op_name="{module}" source_file="net.py" source_line={line}}}\n'


CONTRACTION = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
MODEL = (
    "HloModule net\nENTRY main {\n"
    + "".join(f"  {name} = f32[24,24] parameter({index})\n" for index, name in enumerate(("x", "a", "b", "c")))
    + layer("dot.1", "stem", 10, f"f32[24,24] dot(x, a), {CONTRACTION}")
    + layer("exp.2", "stem.act", 11, "f32[24,24] exponential(dot.1)")
    + layer("dot.3", "body", 20, f"f32[24,24] dot(exp.2, b), {CONTRACTION}")
    + layer("tanh.4", "body.act", 21, "f32[24,24] tanh(dot.3)")
    + layer("ROOT dot.5", "head", 30, f"f32[24,24] dot(tanh.4, c), {CONTRACTION}")
    + "}\n"
)


@pytest.fixture
def check(tmp_path):
    (tmp_path / "net.hlo").write_text(MODEL)
    return lambda *flags: ranvier("check", tmp_path / "net.hlo", "--no_cache", *flags)[:2]


def test_a_right_model_gets_no_diagnosis(check):
    status, out = check()
    assert status == 0
    assert "divergence" not in out


def test_a_wrong_kernel_is_named(check, monkeypatch):
    emit = compiler.module_text
    monkeypatch.setattr(compiler, "module_text", lambda *args: emit(*args).replace("nl.tanh", "nl.sigmoid"))
    status, out = check()
    assert status == 1
    assert "first divergence: tanh.4 (body.act, net.py:21)" in out
    assert re.search(r"in kernel \w+, which computes:\n( .*\n)*? +dot.3 \(body, net.py:20\)", out)
    assert "stem" not in out


def test_a_misread_op_is_named(check, monkeypatch):
    apply = build.apply
    monkeypatch.setattr(build, "apply", lambda fn, *args: apply(Fn.EXPM1 if fn is Fn.EXP else fn, *args))
    status, out = check()
    assert status == 1
    assert "first divergence: exp.2 (stem.act, net.py:11)" in out
    assert "before it is compiled" in out


def test_the_layer_that_casting_spoils_is_ranked_first_and_can_be_kept(check, tmp_path):
    random = np.random.default_rng(0)
    x, a, b, c = random.standard_normal((4, 24, 24), np.float32) / np.float32([1, 5000, 0.02, 5])[:, None, None]
    # The body sees values near 1 and takes differences of them, which rounding destroys.
    np.savez(tmp_path / "inputs.npz", x=x, a=a, b=b - b.mean(0), c=c)
    flags = "--inputs", tmp_path / "inputs.npz", "--auto-cast", "matmult", "--tolerance", "0.02"
    status, out = check(*flags)
    assert status == 1
    assert "first divergence: dot.3 (body" in out
    assert re.findall(r"^ +[\d.e-]+  (\w+)  \(net.py:(\d+)\)", out, re.MULTILINE)[0] == ("body", "20")
    status, out = check(*flags, "--keep-fp32", "body")
    assert status == 0
    assert sorted(re.findall(r"^ +[\d.e-]+  (\w+)", out, re.MULTILINE)) == ["head", "stem"]
