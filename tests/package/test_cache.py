import base64
import errno
import json
import os
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest

import ranvier
from ranvier import api, compiler
from ranvier.api import cache
from ranvier.base.dtypes import DType
from ranvier.base.location import Source
from ranvier.graph import build
from ranvier.graph.ir import Graph, Model, located
from ranvier.options import Options, Settings
from tests.support.command import ranvier as command
from tests.support.command import ranvier_process


def model(scale=2, size=5, folder="/home/a", dtype=DType.F32):
    with located(Source("mul.1", "layer", f"{folder}/net.py", 3)):
        x = build.parameter(0, (size,), dtype, "x")
        graph = Graph((x,), (build.multiply(x, build.weight("w", (size,), dtype)),))
    return Model(graph, weights={"w": np.full(size, scale, dtype.numpy)})


@pytest.fixture
def compilations(monkeypatch):
    """Grows by one each time that the compiler really runs."""
    seen, real = [], compiler.compile_model
    monkeypatch.setattr(compiler, "compile_model", lambda *args: seen.append(args) or real(*args))
    return seen


def compiled(where, source=None, **options):
    return api.build(source or model(), Settings(Options(**options), cache=where and str(where)))


def test_a_hit_needs_neither_the_same_paths_nor_the_same_weights(tmp_path, compilations):
    compiled(tmp_path)
    other = model(scale=3, folder="/elsewhere")
    hit = compiled(tmp_path, other)
    assert len(compilations) == 1
    assert hit.run(np.ones(5, np.float32))[0].tolist() == [3] * 5
    assert hit.to_bytes() == compiled(False, other).to_bytes()


def test_the_graph_the_options_and_the_compiler_are_all_in_the_key(tmp_path, monkeypatch):
    compiled(tmp_path)
    compiled(tmp_path, model(size=6))
    compiled(tmp_path, target="trn1")
    monkeypatch.setattr(cache, "_compiler_digest", lambda: "another")
    compiled(tmp_path)
    assert len(list(tmp_path.iterdir())) == 4


def test_a_hit_repeats_the_notices(tmp_path, compilations):
    for _ in range(2):
        with pytest.warns(ranvier.Notice, match="nowhere"):
            compiled(tmp_path, auto_cast="all", keep_fp32=("nowhere",))
    assert len(compilations) == 1


def test_a_failure_is_never_stored(tmp_path):
    x = build.parameter(0, (2**20, 2**20), DType.F32)
    with pytest.raises(ranvier.InputError):
        compiled(tmp_path, Model(Graph((x,), (build.add(x, x),))))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:],
    ],
    ids=["empty", "cut", "changed"],
)
def test_a_damaged_entry_costs_one_compilation(tmp_path, compilations, damage):
    right = compiled(tmp_path).to_bytes()
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiled(tmp_path).to_bytes() == compiled(tmp_path).to_bytes() == right
    assert len(compilations) == 2


def test_an_entry_under_anothers_name_is_a_miss(tmp_path):
    compiled(tmp_path, model(size=6))
    (entry,) = tmp_path.iterdir()
    entry.rename(tmp_path / cache.Slot("", model(), Options()).name)
    assert compiled(tmp_path).inputs[0].shape == (5,)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_only_warns(tmp_path, monkeypatch, number):
    def fail(descriptor):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.warns(ranvier.Notice, match=os.strerror(number)):
        assert compiled(tmp_path).to_bytes() == compiled(False).to_bytes()
    assert not list(tmp_path.iterdir())


def test_an_entry_gives_away_nothing_of_the_model(tmp_path, compilations):
    x = build.parameter(0, (64,), DType.F32, "private_name")
    values = np.random.default_rng(0).normal(size=64).astype(np.float32)
    secret = Model(Graph((x,), (build.multiply(x, build.constant(values)),)))
    assert compiled(tmp_path, secret).to_bytes() == compiled(tmp_path, secret).to_bytes()
    assert len(compilations) == 1
    data = next(tmp_path.iterdir()).read_bytes()
    assert not any(part in data for part in (values.tobytes(), base64.b64encode(values.tobytes()), b"private_name"))
    assert len(zlib.compress(data)) >= len(data)


@pytest.mark.parametrize("exists", [False, True])
def test_the_default_cache_is_private_under_any_umask(tmp_path, monkeypatch, exists):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    before = os.umask(0)
    try:
        if exists:
            (tmp_path / "ranvier").mkdir()
        api.build(model(), Settings())
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in sorted(tmp_path.rglob("*"))] == [0o700, 0o600]


def test_an_entry_that_others_could_have_written_is_a_miss(tmp_path, compilations):
    compiled(tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.chmod(0o666)
    compiled(tmp_path)
    assert len(compilations) == 2 and entry.stat().st_mode & 0o777 == 0o600


def test_an_unknown_kind_of_url_only_warns():
    with pytest.warns(ranvier.Notice, match="cannot use the cache at nowhere://cache"):
        compiled("nowhere://cache")


def test_concurrent_compilations_agree(tmp_path):
    def compile_to(number):
        words = ["compile", "examples/digits/model.pb", "--cache_dir", tmp_path / "cache", "-o", tmp_path / f"{number}"]
        assert ranvier_process(*words).status == 0
        return (tmp_path / f"{number}").read_bytes()

    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(compile_to, range(3)))) == 1
    assert len(list((tmp_path / "cache").iterdir())) == 1


def test_the_flag_wins_over_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("NEURON_COMPILE_CACHE_URL", f"file://{tmp_path}/variable")
    words = ["compile", "examples/digits/model.pb", "--output", tmp_path / "out.rvr"]
    command(*words, "--no_cache")
    command(*words, f"--cache_dir={tmp_path}/flag")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["flag", "out.rvr"]
    assert "cache hit" not in command(*words, "--verbose", "info").out
    assert "cache hit" in command(*words, "--verbose", "info").out
    assert len(list((tmp_path / "variable").iterdir())) == 1


def test_prune_removes_the_oldest_and_only_what_is_ours(tmp_path):
    def entries(*words):
        return json.loads(command("cache", *words, "--cache_dir", tmp_path, "--json").out)["entries"]

    paths = [tmp_path / f"ranvier-{days:064x}.entry" for days in range(4)]
    for days, path in enumerate(paths):
        path.write_bytes(bytes(1024))
        os.utime(path, (0, path.stat().st_mtime - days * 86400))
    (tmp_path / f".{paths[0].name}.0.partial").touch()
    (tmp_path / "model.neff").touch()
    assert "4 entries, 4 KiB" in command("cache", "--cache_dir", tmp_path).out
    assert [entries("prune", "--older-than", 2.5), entries("prune", "--max-size", "2K")] == [3, 2]
    assert set(tmp_path.iterdir()) == {*paths[:2], tmp_path / "model.neff"}
    assert entries("prune") == 0
    assert [path.name for path in tmp_path.iterdir()] == ["model.neff"]


@pytest.fixture
def bucket(monkeypatch):
    """A bucket on a moto server on loopback, reached with made-up credentials."""
    s3fs = pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    variables = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "DEFAULT_REGION": "us-east-1"}
    variables |= {"ENDPOINT_URL": endpoint, "EC2_METADATA_DISABLED": "true"}
    variables |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    fsspec.filesystem("s3").mkdir("models")
    yield "s3://models"
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


def test_a_cache_on_s3(bucket, compilations):
    url = f"{bucket}/cache"
    with warnings.catch_warnings(action="error", category=ranvier.Notice):
        assert compiled(url).to_bytes() == compiled(url).to_bytes()
    assert len(compilations) == 1
    assert "1 entry" in command("cache", "--cache_dir", url).out
    assert "removed 1" in command("cache", "prune", "--cache_dir", url).out
    with pytest.warns(ranvier.Notice, match="cannot use the cache"):
        compiled("s3://no-such-bucket/cache")
