"""How a traced module is called, saved and loaded."""

import copy
import io
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import ranvier.torch
from ranvier import Notice, Package
from tests.pytorch.support import assert_same, check, perturbed
from tests.support.command import python

Pair = namedtuple("Pair", "low high")


@dataclass
class Summary:
    total: torch.Tensor
    label: str


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 3)

    def forward(self, x, scale=1.0, extras=None, *, shift=None):
        y = self.layer(x) * scale + extras["bias"][0] + shift
        return {"y": y, 'odd "key"\n': Pair(y.amin(), y.amax()), "rest": [None, 7, y.argmax(-1)]}


@pytest.fixture(scope="module")
def nested():
    torch.manual_seed(0)
    model, x, extras, shift = Nested().eval(), torch.randn(4, 5), {"bias": [torch.randn(3)]}, torch.randn(())
    return model, check(model, x, 2.0, extras, shift=shift), (x, 2.0, extras), {"shift": shift}


def test_arguments_bind_by_the_signature(nested):
    model, traced, (x, _, extras), _ = nested
    keywords = {"shift": torch.tensor(3.0), "extras": extras, "x": x + 1}
    assert_same(traced(**keywords), model(scale=2.0, **keywords))
    assert isinstance(traced.package, Package)
    assert [port.name for port in traced.package.inputs] == ["x", "extras['bias'][0]", "shift"]


def test_jit_load_gives_plain_containers_and_load_gives_the_classes(nested, tmp_path):
    model, traced, args, kwargs = nested
    torch.jit.save(traced, tmp_path / "model.pt")
    expected = model(*args, **kwargs)
    plain = {key: tuple(value) if isinstance(value, Pair) else value for key, value in expected.items()}
    assert_same(torch.jit.load(tmp_path / "model.pt")(*args, **kwargs), plain)
    loaded = ranvier.torch.load(tmp_path / "model.pt")
    assert_same(loaded(*args, **kwargs), expected)
    assert loaded.package.source == traced.package.source
    assert_same(copy.deepcopy(traced)(*args, **kwargs), expected)


def test_a_saved_module_runs_in_a_fresh_process(nested, tmp_path):
    model, traced, args, kwargs = nested
    traced.save(tmp_path / "model.pt")
    torch.save((args, kwargs, model(*args, **kwargs)["y"]), tmp_path / "call.pt")
    script = (
        "import sys, torch, ranvier.torch\n"
        "args, kwargs, expected = torch.load(sys.argv[2])\n"
        "torch.testing.assert_close(torch.jit.load(sys.argv[1])(*args, **kwargs)['y'], expected)\n"
    )
    status, _, errors = python("-c", script, tmp_path / "model.pt", tmp_path / "call.pt")
    assert status == 0, errors


@pytest.mark.parametrize("convert", [torch.jit.script, lambda outer: torch.jit.trace(outer, torch.ones(2, 3))])
def test_a_traced_module_is_saved_inside_another(convert):
    layer, x, stream = nn.Linear(3, 4), torch.randn(2, 3), io.BytesIO()
    torch.jit.save(convert(nn.Sequential(ranvier.torch.trace(layer, x), nn.ReLU())), stream)
    assert_same(torch.jit.load(io.BytesIO(stream.getvalue()))(x), layer(x).relu())


def test_a_function_with_strided_and_repeated_inputs():
    x = torch.randn(4, 4).t()
    traced = ranvier.torch.trace(lambda a, b: Summary(a - 2 * b, "difference"), (x, x))
    result = traced(x, torch.ones(1).expand(4, 4))
    assert_same(result.total, x - 2)
    assert result.label == "difference"


def test_float64_narrows_only_when_asked():
    x = torch.randn(3, 5, dtype=torch.float64)
    with pytest.raises(ranvier.UnsupportedError, match="--narrow-float64"):
        ranvier.torch.trace(torch.tanh, x)
    check(torch.tanh, x, compiler_args="--narrow-float64")


def test_float64_inputs_narrow_for_a_float32_model():
    model, x = nn.Sequential(nn.Conv1d(3, 4, 2), nn.Linear(4, 2)), torch.randn(1, 3, 5, dtype=torch.float64)
    traced = ranvier.torch.trace(model, x)
    assert_same(traced(x), model(x.float()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_models_err_no_more_than_twice_as_much_as_eager(dtype):
    layers = [nn.Conv2d(3, 16, 3), nn.GroupNorm(4, 16), nn.SiLU(), nn.Flatten(2), nn.Linear(36, 32), nn.LayerNorm(32)]
    model, x = perturbed(nn.Sequential(*layers, nn.GELU(), nn.Softmax(-1))), torch.randn(2, 3, 8, 8)
    exact, narrow = model(x), copy.deepcopy(model).to(dtype)
    traced = ranvier.torch.trace(narrow, x.to(dtype), verify=True)
    assert traced.dtype == traced(x.to(dtype)).dtype == dtype
    assert (traced(x.to(dtype)) - exact).norm() <= 2 * (narrow(x.to(dtype)) - exact).norm()


@pytest.mark.parametrize("convert", [torch.jit.script, lambda model: torch.jit.trace(model, torch.ones(2, 3))])
def test_a_torchscript_module_is_traced_with_its_weights(convert):
    traced = check(convert(nn.Sequential(nn.Linear(3, 4), nn.ReLU())), torch.randn(2, 3))
    assert set(traced.package.weight_types) == {"0.weight", "0.bias"}


def test_written_inputs_are_written():
    def scale_in_place(x):
        return x.mul_(2).sum()

    x = torch.ones(3)
    traced = ranvier.torch.trace(scale_in_place, x)
    assert x.tolist() == [1, 1, 1]
    assert traced(x) == 6
    assert x.tolist() == [2, 2, 2]


def test_the_vendors_options_are_taken(tmp_path):
    with pytest.warns(Notice) as notices:
        traced = ranvier.torch.trace(
            nn.Linear(3, 2),
            [torch.ones(1, 3)],
            "by position",
            compiler_args=["--target", "inf2", "-O1"],
            compiler_workdir=tmp_path / "work",
            inline_weights_to_neff=False,
            cpu_backend=True,
            strict=False,
        )
    messages = " ".join(str(notice.message) for notice in notices)
    assert "positional" in messages and "strict" in messages
    assert (traced.package.options.target, traced.package.options.optlevel) == ("inf2", 1)
    assert ranvier.load(tmp_path / "work" / "graph.rvr").source == traced.package.source


def test_replace_weights_does_not_compile_again(monkeypatch, tmp_path):
    def build():
        return perturbed(nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4)))

    first, second, x = build(), build(), torch.randn(1, 2, 9)
    traced = ranvier.torch.trace(first, x)
    traced.save(tmp_path / "first.pt")
    monkeypatch.delattr("ranvier.compiler.compile_model")
    assert ranvier.torch.replace_weights(traced, second) is None
    assert_same(traced(x), second(x))
    loaded = torch.jit.load(tmp_path / "first.pt")
    with pytest.raises(ValueError, match=r"0\.bias is float32\[5\]"):
        ranvier.torch.replace_weights(loaded, second.state_dict() | {"0.bias": torch.ones(5)})
    assert_same(loaded(x), first(x))
    ranvier.torch.replace_weights(loaded, second.state_dict())
    torch.jit.save(loaded, tmp_path / "second.pt")
    assert_same(torch.jit.load(tmp_path / "second.pt")(x), second(x))


def test_each_op_is_credited_to_its_layer_and_line():
    model = nn.Sequential(nn.Linear(3, 3))

    def helper(x):
        return model(x)

    package = ranvier.torch.trace(helper, torch.ones(2, 3)).package
    sources = {x for step in package.program.steps for kernel in getattr(step, "kernels", ()) for x in kernel.sources}
    places = {(source.name, source.module, source.line) for source in sources if source.file.endswith("test_trace.py")}
    assert places == {("aten::linear", "0", helper.__code__.co_firstlineno + 1)}
