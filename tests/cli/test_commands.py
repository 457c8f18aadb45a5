import io
import json
import shlex
import shutil
import signal
import tempfile
import time
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ranvier import InternalError, compiler, load
from ranvier.base import progress
from ranvier.cli import COMMANDS
from ranvier.runtime import archive
from tests.support.command import python, ranvier
from tests.support.handmade import package, port

DIGITS = Path(__file__).parents[2] / "examples" / "digits"
MODEL, INPUTS = DIGITS / "model.pb", DIGITS / "inputs.npz"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def assert_refused(outcome, status, *words):
    assert outcome.status == status and "Traceback" not in outcome.err
    assert all(word in outcome.err for word in words), outcome.err


def test_help_and_the_core_import_nothing_heavy():
    script = f"""
import sys, ranvier, ranvier.cli
assert "numpy" not in sys.modules
ranvier.compile({str(MODEL)!r}, cache=False).save("digits.rvr")
ranvier.load("digits.rvr").run([[[0] * 8] * 8] * 10)
print([name for name in ("jax", "jaxlib", "torch", "nki") if name in sys.modules])
"""
    assert python("-c", script) == (0, "[]\n", "")


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command):
    status, out, _ = ranvier(command, "--help")
    assert status == 0 and out.startswith(f"usage: ranvier {command}")


@pytest.mark.parametrize(
    "words", ["", "transpile", "compile", "compile a b", "run", "compile a --lnc 3", "cache --max-size 1G"]
)
def test_bad_usage_exits_with_2(words):
    assert_refused(ranvier(*words.split()), 2, "error")


@pytest.mark.parametrize(
    "line",
    [
        "compile tril.pb --framework XLA --target trn1 --model-type transformer --auto-cast none --output tril.neff",
        "compile --target=trn1 --framework=XLA model.hlo_module.pb --output model.neff --verbose=35",
        "compile workdir/model --framework XLA --target trn1 --output workdir/graph.neff",
        "--target=trn1 compile tril.pb --internal-hlo2penguin-options=--verbose --output file.neff",
    ],
)
def test_the_vendors_command_lines(line):
    Path("workdir/model").mkdir(parents=True)
    for name in ("tril.pb", "model.hlo_module.pb", "workdir/model/graph.hlo"):
        shutil.copy(MODEL, name)
    words = line.split()
    status, out, err = ranvier(*words)
    assert status == 0 and "Compiler status PASS" in out and err.count("not a NEFF") == 1
    assert load(words[words.index("--output") + 1]).options.target == "trn1"


def test_compile_inspect_and_run():
    assert ranvier("compile", MODEL).status == 0
    facts = json.loads(ranvier("inspect", "model.rvr", "--json").out)
    assert (facts["target"], facts["lnc"], facts["inputs"][0]["shape"]) == ("trn2", 2, [10, 8, 8])
    per_image = 64 * 9 * 32 + 16 * 32 * 96 + 2 * 16 * 16 * 32 + 512 * 10
    assert facts["macs"] == 10 * per_image
    assert facts["kernels"] > 0 and facts["hbm_peak_bytes"] > facts["weight_bytes"] > 0
    assert all(0 < launch["instructions"] <= 100_000 for launch in facts["launches"])
    assert f"{10 * per_image:,}" in ranvier("inspect", "model.rvr").out
    assert ranvier("inspect", "model.rvr", "--source").out == load("model.rvr").source
    assert ranvier("run", "model.rvr", "--inputs", INPUTS, "--outputs", "out.npz").status == 0
    assert np.load("out.npz")["arr_0"].argmax(axis=1).tolist() == list(range(10))


def test_the_same_input_gives_the_same_bytes_in_another_process():
    shutil.copy(MODEL, "renamed.pb")
    ranvier("compile", MODEL, "--no_cache")
    assert python("-m", "ranvier", "compile", "renamed.pb", "--no_cache").status == 0
    assert Path("model.rvr").read_bytes() == Path("renamed.rvr").read_bytes()


def test_the_log_and_the_stages():
    status, out, _ = ranvier("compile", MODEL, "--verbose", "info", "--logfile", "log.txt", "--dump-ir", "ir/stages")
    log = Path("log.txt").read_text()
    assert status == 0 and out.startswith(log)
    assert all(word in log for word in ("MACs: 890880", "convolution", "optimize"))
    stages = sorted(Path("ir/stages").iterdir())
    assert len(stages) >= 5 and all(stage.stat().st_size for stage in stages)
    assert stages[-1].read_text() == load("model.rvr").source


def test_auto_cast_really_casts():
    results = []
    for flags in ([], ["--auto-cast", "matmult", "--auto-cast-type", "bf16"]):
        ranvier("compile", MODEL, *flags)
        results += load("model.rvr").run(np.load(INPUTS)["images"])
    assert 1e-5 < np.abs(results[0] - results[1]).max() < 0.05


def test_check_compares_with_xla():
    pytest.importorskip("jax")
    status, out, _ = ranvier("check", MODEL, "--inputs", INPUTS)
    assert status == 0 and "matches XLA CPU" in out
    assert ranvier("check", MODEL, "--target", "inf2").status == 0
    status, out, _ = ranvier("check", MODEL, "--auto-cast", "all", "--auto-cast-type", "fp8_e4m3")
    assert status == 1 and "does not match XLA CPU" in out


def test_list_operators():
    status, out, _ = ranvier("list-operators", "--framework", "XLA")
    assert status == 0 and {"Add", "Dot", "ConvGeneralDilated"} <= set(out.splitlines())
    assert_refused(ranvier("list-operators", "--framework", "TENSORFLOW"), 1, "own bridge")


@pytest.mark.parametrize(
    "content", [None, b"", MODEL.read_bytes()[:20000], b"\xff" * 100], ids=["missing", "empty", "cut", "noise"]
)
def test_a_bad_model_leaves_the_old_output_whole(content):
    if content is not None:
        Path("bad.pb").write_bytes(content)
    Path("bad.rvr").write_text("old")
    outcome = ranvier("compile", "bad.pb", "--logfile", "log.txt")
    assert_refused(outcome, 1, "error [", "bad.pb")
    assert Path("log.txt").read_text() == outcome.err
    assert Path("bad.rvr").read_text() == "old"


def test_a_bad_output_is_refused_before_the_work():
    assert_refused(
        ranvier("compile", "absent.pb", "--output", "nowhere/model.rvr"), 1, "cannot write nowhere/model.rvr"
    )
    assert_refused(ranvier("compile", "absent.pb", "--output", "."), 1, "Is a directory")
    assert_refused(ranvier("compile", "model.pb", "--output", "./model.pb"), 2, "would overwrite the model")


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_compilation_leaves_the_old_output_whole(monkeypatch, number):
    Path("model.rvr").write_text("old")
    monkeypatch.setattr(archive, "write", lambda stream, _: (stream.write(b"half"), signal.raise_signal(number)))
    assert_refused(ranvier("compile", MODEL, "--no_cache"), 128 + number)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"model.rvr": "old"}


def test_a_long_run_shows_a_bar_only_on_a_terminal(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    for terminal in (False, True):
        stream = io.StringIO()
        stream.isatty = lambda terminal=terminal: terminal
        with redirect_stderr(stream), progress.bar("[simulating]", 2) as advance:
            advance(2)
            while terminal and not stream.getvalue():
                time.sleep(0.01)
        assert ("[simulating]" in stream.getvalue() and "100%" in stream.getvalue()) == terminal


def test_our_own_bug_leaves_a_reproducer_without_weights(monkeypatch):
    seen = []

    def fail(model, options, observer):
        seen.append(options)
        raise InternalError("internal", "in pass `schedule`")

    with monkeypatch.context() as patch:
        patch.setattr(compiler, "compile_model", fail)
        outcome = ranvier("compile", MODEL, "--no_cache", "--target", "inf2", "--auto-cast", "matmult", "-O1")
    assert_refused(outcome, 70, "internal error [internal] in pass `schedule`", "bug in Ranvier")
    replay = shlex.split(outcome.err.splitlines()[-1])
    assert Path(replay[2]).stat().st_size < MODEL.stat().st_size / 2
    assert ranvier(*replay[1:], "--output", "replayed.rvr").status == 0
    replayed = load("replayed.rvr")
    assert replayed.options == seen[0]
    assert_array_equal(replayed.run(np.load(INPUTS)["images"])[0], np.full((10, 10), 0.1, np.float32))


def test_any_other_exception_is_our_bug_too(monkeypatch):
    monkeypatch.setattr("ranvier.frontends.hlo.read", lambda source: {}["key"])
    assert_refused(ranvier("compile", MODEL), 70, "in pass `read`: KeyError")
    monkeypatch.setattr("ranvier.cli.inspect.load", lambda path: {}["key"])
    assert_refused(ranvier("inspect", "model.rvr"), 70, "KeyError", "bug in Ranvier")


def test_names_from_a_model_stay_text():
    ports = [port("[red]\x1b[2J:smile:")]
    package([], ports, ports).save("named.rvr")
    assert "[red]\\x1b[2J:smile:" in ranvier("inspect", "named.rvr").out
    assert_refused(ranvier("run", "named.rvr"), 1, "[red]\\x1b[2J")
