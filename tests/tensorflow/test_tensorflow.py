import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import ranvier
from ranvier import errors
from ranvier.frontends import tensorflow
from tests.support.command import python
from tests.support.command import ranvier as command

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    if find_spec("tensorflow") is None:
        pytest.skip("TensorFlow is not installed")
    folder = tmp_path_factory.mktemp("models")
    outcome = python(Path(__file__).with_name("make_models.py"), folder, timeout=600)
    assert outcome.status == 0, outcome.err
    return folder


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@slow
def test_a_command_line_of_neuron_cc_compiles_an_attention_block(models):
    flags = "--framework TENSORFLOW --pipeline compile SaveTemps --output graph_def.neff --verbose 35"
    status, _, err = command("compile", models / "attention.pb", *flags.split())
    assert status == 0 and "compiles for inf2" in err, err
    assert ranvier.load("graph_def.neff").options.target == "inf2"
    assert command("run", "graph_def.neff", "--inputs", models / "attention.npz", "--outputs", "y.npy").status == 0
    assert_close(np.load("y.npy"), np.load(models / "attention.npz")["expected"])


@slow
def test_an_io_config_cuts_a_graph(models):
    config = {"inputs": {"mixed:0": [[2, 7, 16], "float32"]}, "outputs": ["y:0"]}
    Path("cut.config").write_text(json.dumps(config), encoding="utf-8-sig")
    flags = ["--framework", "TENSORFLOW", "--io-config", "cut.config"]
    assert command("compile", models / "attention.pb", *flags, "--output", "cut.config").status == 2
    assert command("compile", models / "attention.pb", *flags).status == 0
    arrays = np.load(models / "attention.npz")
    assert_close(ranvier.load("attention.rvr").run(arrays["mixed"])[0], arrays["expected"])


@slow
def test_a_convolutional_network_of_keras(models):
    arrays = np.load(models / "convolutional.npz")
    package = ranvier.compile(models / "convolutional", io_config={"inputs": {"image": [[3, 17, 12, 3], "float32"]}})
    assert_close(package.run(arrays["image"])[0], arrays["expected"])
    status, _, err = command("compile", models / "convolutional")
    assert status == 0 and "compiled for 1" in err, err
    assert_close(ranvier.load("convolutional.rvr").run(arrays["image"][:1])[0], arrays["expected"][:1])


@slow
def test_a_saved_model_of_tensorflow_1_gives_its_outputs_in_the_order_of_their_keys(models):
    arrays, package = np.load(models / "legacy.npz"), ranvier.compile(models / "legacy")
    assert [port.name for port in package.inputs] == ["features"]
    for found, name in zip(package.run(arrays["features"]), ["first", "second", "size"], strict=True):
        assert_close(found, arrays[name])


@slow
@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("text.pb", None, "unsupported-op.*(AsString|StringLength)"),
        ("open.pb", None, "dynamic-shape.*other"),
        ("sized.pb", None, "unsupported-op.*constant"),
        ("unfrozen.pb", None, "not frozen"),
        ("counter", None, "changes a variable"),
        ("attention.npz", None, "not a GraphDef"),
        ("attention.pb", {"outputs": ["z:0"]}, "no tensor z:0.* x, mask, y"),
        ("attention.pb", {"inputs": {"x:0": [[2, 7, 16], "float16"]}}, "x:0 is float32"),
    ],
)
def test_what_is_wrong_with_a_model_is_named(models, name, config, message):
    with pytest.raises(ranvier.InputError, match=f"(?s){message}"):
        tensorflow.to_hlo(models / name, config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{", "is not JSON"),
        ('{"input": {}}', 'members "inputs" and "outputs"'),
        ('{"inputs": {"x": [[-1], "float32"]}}', "known sizes"),
        ('{"outputs": "y"}', "a list of names"),
        ("missing.json", "cannot read the io-config"),
    ],
)
def test_a_bad_io_config_is_named(config, message):
    status, _, err = command("compile", "graph.pb", "--framework", "TENSORFLOW", "--io-config", config)
    assert status in (1, 2) and message in err


def test_without_tensorflow_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda _: None)
    Path("graph.pb").write_bytes(b"\n\0")
    status, _, err = command("compile", "graph.pb", "--framework", "TENSORFLOW")
    assert status == 1 and "pip install '.[tensorflow]'" in err
