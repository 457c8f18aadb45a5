"""The ways in other than `trace`: `torch.compile`, `.pt2` files, the vendor's module names, and JAX."""

import numpy as np
import pytest
import torch
from torch import nn

import ranvier.torch
from ranvier import InputError, Notice
from tests.pytorch.support import assert_same, perturbed
from tests.support import command
from tests.support.run import assert_close


@pytest.fixture
def runs(monkeypatch):
    """The package of each run."""
    packages, run = [], ranvier.Package.run
    monkeypatch.setattr(ranvier.Package, "run", lambda self, *arrays: packages.append(self) or run(self, *arrays))
    torch.compiler.reset()
    return packages


def test_compile_specialises_for_every_shape_and_number(runs):
    layer = nn.Linear(3, 2)

    def model(x, scale):
        return layer(x).reshape(2 * len(x)) * scale

    compiled = torch.compile(model, backend="ranvier", options={"compiler_args": "--target inf2"})
    with torch.no_grad():
        for rows in [*range(2, 12), 5]:
            x = torch.randn(rows, 3)
            assert_same(compiled(x, rows / 3), model(x, rows / 3))
    assert (len(runs), len(set(runs)), runs[0].options.target) == (11, 10, "inf2")


def test_compile_notices_new_weights(runs):
    model, x = perturbed(nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3))), torch.randn(2, 2, 5)
    compiled = torch.compile(model, backend="ranvier")
    with torch.no_grad():
        assert_same(compiled(x), model(x))
        model[0].weight.data *= 2
        assert_same(compiled(x), model(x))
    assert runs[0] is runs[1] and runs[0].weight_types


def test_compile_takes_the_fused_transformer_ops(runs):
    layer, x = perturbed(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)), torch.randn(2, 5, 8)
    padding = torch.arange(5) > torch.tensor([[4], [2]])

    def model(x):
        return layer(x, src_key_padding_mask=padding), layer.self_attn(x, x, x)

    with torch.no_grad():
        assert_same(torch.compile(model, backend="ranvier", fullgraph=True)(x), model(x))


def test_compile_gives_gradients(runs):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.Linear(4, 1)), torch.randn(5, 3)
    ours, theirs = (
        torch.autograd.grad(function(x).square().sum(), list(model.parameters()))
        for function in (torch.compile(model, backend="ranvier"), model)
    )
    assert_same(ours, theirs)
    assert len(runs) == 2


def test_a_graph_break_is_announced(runs):
    def branch(x):
        return x + 1 if (x * 2).sum() > 0 else x

    with pytest.warns(Notice, match=r"test_entry_points\.py:\d+, so that step runs on the host"):
        assert torch.compile(branch, backend="ranvier")(torch.ones(2)).tolist() == [2, 2]


def test_a_pt2_file_compiles_and_checks(tmp_path):
    model, x = perturbed(nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3))).train(), torch.randn(2, 2, 5)
    path, output = tmp_path / "model.pt2", tmp_path / "model.rvr"
    torch.export.save(torch.export.export(model, (x,)), path)
    assert command.ranvier("compile", path, "--output", output)[0] == 0
    assert command.ranvier("check", path)[0] == 0
    package = ranvier.load(output)
    assert_close(package.run(x.numpy())[0], model(x).detach().numpy())
    assert_close(package.read_state()["1.running_var"], model[1].running_var.numpy())


def test_bad_pt2_files_are_refused(tmp_path):
    (tmp_path / "text.pt2").write_text("not a program")
    program = torch.export.export(nn.ReLU(), (torch.ones(3),), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.export.save(program, tmp_path / "dynamic.pt2")
    for name, advice in ("text.pt2", "torch.export.save"), ("dynamic.pt2", "without dynamic_shapes"):
        with pytest.raises(InputError, match=advice):
            ranvier.compile(tmp_path / name)


VENDOR_SCRIPT = """
import torch, torch_neuronx, torch_neuron
import torch.neuron

model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()).eval(), torch.randn(4, 4)
traced = torch_neuronx.trace(model, x)
torch.testing.assert_close(traced(x), model(x))
assert traced.package.options.optlevel == 1

spectrum = lambda x: torch.linalg.eigvals(model(x)).abs().sort().values
torch.neuron.trace(spectrum, example_inputs=[x], dynamic_batch_size=False).save("inf1.pt")
torch.testing.assert_close(torch.jit.load("inf1.pt")(x), spectrum(x))
try:
    torch_neuron.trace(spectrum, [x], fallback=False)
except AttributeError as error:
    print("refused", error)
"""


def test_a_script_for_the_vendors_packages_runs_unchanged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NEURON_CC_FLAGS", "-O1")
    (tmp_path / "script.py").write_text(VENDOR_SCRIPT)
    status, output, errors = command.ranvier_process("exec", "script.py")
    assert status == 0, errors
    assert "refused" in output and "linalg_eigvals" in output
    assert "compiles for inf2" in errors
    assert "aten::linear: 1" in errors and "aten::linalg_eigvals: 1" in errors


def test_jax_jit_compiles_once_for_each_signature(runs):
    jax = pytest.importorskip("jax")
    import ranvier.jax

    def layer(weights, x, key, power, unused=None):
        return {"y": jax.nn.softmax(x @ weights["w"]) ** power, "key": jax.random.fold_in(key, 1)}

    jitted, key = ranvier.jax.jit(layer, static_argnames="power"), jax.random.key(3)
    weights, x = {"w": np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)}, np.ones((2, 4), np.float32)
    for scale, power in (1, 2), (3, 2), (1, 3):
        actual, expected = (function(weights, x * scale, key, power, unused=1.5) for function in (jitted, layer))
        assert_close(actual["y"], expected["y"])
        assert actual["key"] == expected["key"]
    assert len(set(runs)) == 2
    with pytest.raises(InputError, match="transformation"):
        jax.grad(ranvier.jax.jit(jax.numpy.sin))(1.0)
