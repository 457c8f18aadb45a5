"""Hostile and oversized models, through the whole compiler."""

import os
import resource
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import ranvier
from tests.support.command import python, ranvier_process

ROOT = Path(__file__).parent.parent


def assert_mutants_are_handled(path, count):
    status, refused, faults = python("-m", "tests.support.mutate", path, count, cwd=ROOT, timeout=3000)
    assert (status, faults) == (0, "")
    assert count // 4 < int(refused) < count


def test_a_damaged_proto_compiles_or_is_refused():
    assert_mutants_are_handled(ROOT / "examples" / "digits" / "model.pb", 60)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tril", "mnist_cnn_train", "patch_embed_attention", "small_cnn_b1"])
def test_many_damaged_protos_compile_or_are_refused(shared, name):
    assert_mutants_are_handled(shared / "hlo" / f"{name}.pb", 500)


def capped():
    resource.setrlimit(resource.RLIMIT_AS, (2 * 2**30, 2 * 2**30))


@pytest.mark.parametrize(
    "body",
    [
        "x = f32[1000000,1000000] parameter(0)\n ROOT y = f32[1000000,1000000] add(x, x)",
        "one = f32[] constant(1)\n ROOT y = f32[200000,200000] broadcast(one), dimensions={}",
        "i = s32[200000,200000] iota(), iota_dimension=1\n ROOT y = s32[200000,200000] multiply(i, i)",
    ],
    ids=["parameter", "constant", "iota"],
)
def test_a_small_file_that_declares_a_huge_tensor_costs_no_memory(body):
    pytest.importorskip("jax")
    text = f"HloModule huge\nENTRY main {{\n {body}\n}}\n"
    tracemalloc.start()
    try:
        with pytest.raises(ranvier.InputError, match=r"hbm-limit|tensor-limit"):
            ranvier.compile(text)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_a_tensor_that_fits_the_chip_but_not_the_host(tmp_path):
    text = "HloModule large\nENTRY main {\n ROOT y = s32[40000,40000] iota(), iota_dimension=1\n}\n"
    ranvier.compile(text).save(tmp_path / "large.rvr")
    status, _, err = ranvier_process("run", tmp_path / "large.rvr", preexec_fn=capped, env=os.environ)
    assert status == 1 and "host-memory" in err


@pytest.mark.parametrize("length", [2000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_long_chain_needs_no_recursion(length):
    pytest.importorskip("jax")
    steps = [f"v{i + 1} = f32[8] " + (f"tanh(v{i})" if i % 2 else f"add(v{i}, v0)") for i in range(length)]
    text = "\n".join(["HloModule chain", "ENTRY main {", "v0 = f32[8] parameter(0)", *steps, "}"])
    expected = x = np.linspace(-1, 1, 8, dtype=np.float32)
    for _ in range(length // 2):
        expected = np.tanh(expected + x)
    np.testing.assert_allclose(ranvier.compile(text).run(x)[0], expected, rtol=1e-5)


def test_names_from_a_model_never_become_code(tmp_path):
    pytest.importorskip("jax")
    name = r"\"\"\"'''\r\nraise SystemExit(9)\014#\\"
    text = f"""HloModule m
ENTRY main {{
  x = f32[4] parameter(0), metadata={{op_name="{name}"}}
  ROOT import = f32[4] negate(x), metadata={{op_name="{name}" source_file="coding: utf-7 {name}" source_line=1}}
}}"""
    ranvier.compile(text).save(tmp_path / "named.rvr")
    package = ranvier.load(tmp_path / "named.rvr")
    assert package.run(np.ones(4, np.float32))[0].tolist() == [-1] * 4
    mentions = [line for line in package.source.splitlines() if "SystemExit" in line]
    assert mentions and all(line.lstrip().startswith("#") for line in mentions)
