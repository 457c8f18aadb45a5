"""Parameters as weights, weights in files, and what the host does around a run: checks and seeds."""

import io
import json
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import ranvier
from ranvier import api
from ranvier.base.dtypes import DType
from ranvier.base.location import Source
from ranvier.graph import build
from ranvier.graph.ir import Check, Graph, Limit, Model
from ranvier.options import Settings
from ranvier.runtime import storage
from tests.support import command
from tests.support.handmade import call, package, port, ramp
from tests.support.run import assert_close

X, W, B = np.ones((2, 3), np.float32), np.arange(12, dtype=np.float32).reshape(3, 4), np.float32([1, 2, 3, 4])


@pytest.fixture(scope="module")
def dense():
    jax = pytest.importorskip("jax")
    lowered = jax.jit(lambda w, x, b: x @ w + b).lower(W, X, B)
    return lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()


def test_bound_parameters_are_uploaded_once(dense):
    names = [port.name for port in ranvier.compile(dense).inputs]
    model = ranvier.compile(dense, weights={0: W, names[2]: B})
    model.run(X)
    model.traffic.reset()
    assert_close(model.run(2 * X)[0], 2 * X @ W + B)
    assert ([port.name for port in model.inputs], model.traffic.uploaded_bytes) == ([names[1]], X.nbytes)


@pytest.mark.parametrize(
    ("weights", "message"),
    [({3: B}, "no parameter 3"), ({0: W.T}, r"but got float32\[4, 3\]"), ({0: W, "0": W}, "twice"), ([W], "a list")],
)
def test_wrong_weights_are_named(dense, weights, message):
    with pytest.raises(ranvier.InputError, match=f"wrong-weights.*{message}"):
        ranvier.compile(dense, weights=weights)


@pytest.mark.parametrize("name", ["w.safetensors", "w.npz"])
def test_weights_come_from_a_file(dense, tmp_path, name):
    (tmp_path / "model.pb").write_bytes(dense)
    save_file({"0": W, "2": B}, tmp_path / "w.safetensors")
    np.savez(tmp_path / "w.npz", **{"0": W, "2": B})
    words = "compile", tmp_path / "model.pb", "--weights", tmp_path / name, "--output"
    assert command.ranvier(*words, tmp_path / "model.rvr")[0] == 0
    assert_close(ranvier.load(tmp_path / "model.rvr").run(X)[0], X @ W + B)
    assert "would overwrite" in command.ranvier(*words, tmp_path / name)[2]


def test_weights_without_values_compile_and_save_but_do_not_run(dense):
    model = ranvier.Package.from_bytes(ranvier.compile(dense, weights={0: None}).to_bytes())
    with pytest.raises(ranvier.InputError, match="without values"):
        model.run(X, B)
    model.replace_weights(dict.fromkeys(model.weight_types, W))
    assert_close(model.run(X, B)[0], X @ W + B)


def test_jit_packs_its_weights_again_only_when_they_change():
    jax = pytest.importorskip("jax")
    import ranvier.jax

    jitted = ranvier.jax.jit(lambda x, weights: x @ weights["w"] + weights["b"], weight_argnums=1)
    weights = {"w": W.copy(), "b": jax.numpy.asarray(B)}
    jitted(X, weights)
    traffic = jitted.package(X, weights).traffic
    traffic.reset()
    assert_close(jitted(X, weights), X @ W + B)
    assert traffic.uploaded_bytes == X.nbytes
    weights["w"] *= 2
    assert_close(jitted(X, weights), 2 * X @ W + B)
    assert_close(jitted(weights=weights | {"b": -B}, x=X), 2 * X @ W - B)


def test_complex_arrays_cross_the_boundary():
    pytest.importorskip("jax")
    import ranvier.jax

    z = np.complex64([1 + 2j, 3 - 1j])
    assert_array_equal(ranvier.jax.jit(lambda a, b: a * b, weight_argnums=0)(z, z.conj() + 1j), z * (z.conj() + 1j))


@pytest.fixture
def everything_is_large(monkeypatch):
    monkeypatch.setattr(storage, "IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr(storage, "CHUNK_BYTES", 2**14)
    monkeypatch.setattr("ranvier.runtime.packing._GROUP_BYTES", 1000)


def test_no_stage_holds_all_the_weights(everything_is_large, tmp_path):
    weights = {f"w{index}": np.full(2**17, index, np.float32) for index in range(32)}
    save_file(weights, tmp_path / "w.safetensors")
    tracemalloc.start()
    model = package([], [], [port("w7", (2**17,))], weights=weights)
    model.replace_weights(tmp_path)
    model.save(tmp_path / "model.rvr")
    loaded = ranvier.load(tmp_path / "model.rvr")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.3 * 32 * 2**19
    assert (loaded.run()[0] == 14).all()


def test_a_mapped_file_may_be_saved_over_but_not_written_into(everything_is_large, tmp_path):
    path = tmp_path / "model.rvr"
    package([call("add", "x w", "y")], [port("x")], [port("y")], weights={"w": ramp()}).save(path)
    first = ranvier.load(path)
    first.save(path)
    second = ranvier.load(path)
    path.write_bytes(b"another file")
    assert_array_equal(first.run(ramp())[0], 3 * ramp())
    with pytest.raises(ranvier.InputError, match="written to while its weights were in use"):
        second.run(ramp())


def test_safetensors_files_are_read_in_their_own_types_or_refused(tmp_path):
    save_file({"w": ramp().astype(ml_dtypes.bfloat16)}, tmp_path / "w.safetensors", {"format": "pt"})
    (read,) = storage.read_safetensors(tmp_path).values()
    assert (read.dtype, read.tolist()) == (ml_dtypes.bfloat16, ramp().tolist())
    data = (tmp_path / "w.safetensors").read_bytes()
    for damaged in data[:-2], b"", b"not a file of tensors":
        (tmp_path / "w.safetensors").write_bytes(damaged)
        with pytest.raises(ranvier.InputError, match="damaged"):
            storage.read_safetensors(tmp_path)


def checked(kind):
    """Its status is its second input, and every other element of its first must be 0 to 9, or -100."""
    x, status = build.parameter(0, (4,), DType.S32, "x"), build.parameter(1, (), DType.S32, "status")
    check = Check(kind, "it went wrong", Source("op", "layer", "/home/someone/net.py", 7))
    limit = Limit(check, 0, 0, 9, -100, 1, (2,), (2,))
    return api.build(Model(Graph((x, status), (x, status)), checks=(check,), limits=(limit,)), Settings())


@pytest.mark.parametrize(
    ("kind", "error"), [("index", IndexError), ("division", ZeroDivisionError), ("assertion", RuntimeError)]
)
def test_a_failed_check_raises_as_eager_does_with_the_line(kind, error):
    model, x = ranvier.Package.from_bytes(checked(kind).to_bytes()), np.int32([50, 9, 50, -100])
    assert_array_equal(model.run(x, 0), [x])
    with pytest.raises(error, match=r"failed-check\] it went wrong, in op \(layer, net.py:7\)"):
        model.execute(x, 1)
    with pytest.raises(error, match="x holds 10, outside 0 to 9"):
        model.run(*model.put(x + 1, 0))


def test_no_member_names_the_authors_folders():
    data = checked("index").to_bytes()
    assert b"home/someone" not in data
    assert "net.py" in json.loads(zipfile.ZipFile(io.BytesIO(data)).read("manifest.json"))["files"]


def test_each_run_draws_a_fresh_seed_unless_it_is_given_one():
    seed = build.parameter(0, (2, 2), DType.U32, "seed")
    model = api.build(Model(Graph((seed,), (seed,)), seed=0), Settings())
    drawn = [model.run(seed=given)[0].tobytes() for given in (None, None, 1, 1)]
    assert (model.inputs, len(set(drawn)), drawn[2]) == ((), 3, drawn[3])


@pytest.mark.slow
def test_bert_with_bound_weights_uploads_only_its_inputs(shared):
    from ranvier.frontends.hlo.oracle import Oracle
    from tests.pytorch.support import import_file

    path = shared / "hlo" / "bert_base.pb"
    types = [node.dtype.numpy for node in api.read_model(path).graph.parameters]
    arrays = import_file(shared / "hlo" / "inputs.py").inputs_for(path, types)
    roles = [parameter["role"] for parameter in json.loads(path.with_suffix(".json").read_text())["parameters"]]
    weights = {index: array for index, array in enumerate(arrays) if roles[index] != "input"}
    inputs = [array for index, array in enumerate(arrays) if index not in weights]
    model = ranvier.compile(path, weights=weights)
    model.run(*inputs)
    model.traffic.reset()
    for ours, theirs in zip(model.run(*inputs), Oracle(path)(*arrays), strict=True):
        assert_close(ours, theirs)
    assert model.traffic.uploads == len(inputs)
    assert model.traffic.uploaded_bytes <= sum(array.nbytes for array in inputs)
