"""`--output x.neff`, loaded and bound by name as the vendor's frameworks do it."""

import ctypes
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.device.runtime import Runtime
from tests.support.command import ranvier

jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch, toolchain):
    monkeypatch.chdir(tmp_path)


def compiled(text, *flags):
    Path("module.mlir").write_text(text)
    return ranvier("compile", "module.mlir", "--framework", "XLA", "-O1", *flags, "--output", "module.neff")


def execute(target, lnc, inputs, outputs):
    """Both map names to arrays, which stand for device memory: one array may be in both."""
    runtime, handle, data = Runtime(target), ctypes.c_void_p(), Path("module.neff").read_bytes()
    runtime.lnc = lnc
    assert not runtime.nrt_load(data, len(data), 0, -1, ctypes.addressof(handle))
    for name, arrays in (("in", inputs), ("out", outputs)):
        runtime.sets[name] = {key: id(array) for key, array in arrays.items()}
        for array in arrays.values():
            runtime.tensors[id(array)] = type("Tensor", (), {"core": 0, "data": array.reshape(-1).view(np.uint8)})
    assert not runtime.nrt_execute(handle.value, "in", "out")
    return runtime.models[handle.value]


@pytest.mark.parametrize(("target", "lnc"), [("trn1", 1), ("trn2", 2)])
def test_it_has_the_vendors_names_types_and_aliases(target, lnc):
    random = np.random.default_rng(0)
    table = random.normal(size=(5, 3)).astype(ml_dtypes.bfloat16)

    def step(cache, other, row, place, unused):
        cache = jax.lax.dynamic_update_slice(cache, row, (place, jnp.int64(0)))
        total = cache.sum(0) + other
        return total > 0, cache, total, total, row, place * 3, cache * table.astype(np.float32), row[0]

    cache, other, row = (random.normal(size=shape).astype(np.float32) for shape in ((5, 3), 3, (1, 3)))
    arguments = [cache, other, row, np.array(2), np.ones(2, np.int8)]
    with jax.enable_x64():
        function = jax.jit(step, donate_argnums=(0, 1), keep_unused=True)
        text = function.lower(*arguments).as_text()
        expected = [np.array(each) for each in step(*arguments)]
    status, out, err = compiled(text, "--target", target, "--lnc", lnc)
    assert (status, err) == (0, "") and "Compiler status PASS" in out
    outputs = [np.empty_like(each) for each in expected]
    for source, place in re.findall(r"%arg(\d): [^%]*?tf.aliasing_output = (\d)", text):
        outputs[int(place)] = arguments[int(source)]
    assert sum(any(each is argument for argument in arguments) for each in outputs) == 2
    named = [{f"{stem}{n}": x for n, x in enumerate(xs)} for stem, xs in (("input", arguments), ("output", outputs))]
    model = execute(target, lnc, *named)
    assert [spec["name"] for spec in model.outputs] == list(named[1])
    for ours, theirs in zip(outputs, expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-6)


def test_names_that_the_model_states_are_kept_and_inputs_may_change_places():
    text = """HloModule m, input_output_alias={ {0}: (0, {}, must-alias), {1}: (1, {}, must-alias) }
    ENTRY e {
      a = s32[3] parameter(0), frontend_attributes={neff_input_names="left"}
      b = s32[3] parameter(1), frontend_attributes={neff_input_names="right"}
      ROOT t = (s32[3], s32[3]) tuple(b, a), frontend_attributes={neff_output_names="first,second"}
    }"""
    assert compiled(text).status == 0
    a, b = np.int32([1, 2, 3]), np.int32([4, 5, 6])
    execute("trn2", 2, {"left": a, "right": b}, {"first": a, "second": b})
    assert_array_equal([a, b], [[4, 5, 6], [1, 2, 3]])


@pytest.mark.parametrize(
    ("function", "flags", "words"),
    [
        (lambda x: jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: x + 1, x), [], "loop whose end depends on data"),
        (lambda x: jnp.tanh(jnp.tanh(x @ x) @ x) @ x, ["--max-instructions", 1000], "as --max-instructions is 1,000"),
        (lambda x: x.astype(np.float64) * 1.1, ["--narrow-float64"], "which is float64"),
    ],
)
def test_a_model_that_needs_the_host_is_told_why(toolchain, function, flags, words):
    with jax.enable_x64():
        text = jax.jit(function).lower(np.ones((2048, 2048), np.float32)).as_text()
    status, _, err = compiled(text, *flags)
    assert status == 1 and "[not-one-neff]" in err and words in err
    assert not toolchain.runs and not Path("module.neff").exists()


def test_a_name_stays_text():
    text = 'HloModule m\nENTRY e { ROOT a = s32[3] parameter(0), frontend_attributes={neff_input_names="a=exit()"} }'
    assert "cannot be the name" in compiled(text).err
