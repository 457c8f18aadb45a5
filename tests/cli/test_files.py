"""The files that commands read and write: arrays keep their names and types, and nothing is lost or left readable."""

import errno
import json
import os
import shlex
import shutil
import signal
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

from ranvier import InputError, compile, reproducer
from ranvier.base import files
from ranvier.base.dtypes import DType
from ranvier.base.location import Source
from ranvier.graph import build
from ranvier.graph.ir import Graph, Model, located
from ranvier.options import Options
from tests.support.command import python, ranvier
from tests.support.handmade import call, package, port, ramp

MODEL = Path(__file__).parents[2] / "examples" / "digits" / "model.pb"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def assert_refused(outcome, status, *words):
    assert outcome.status == status and "Traceback" not in outcome.err
    assert all(word in outcome.err for word in words), outcome.err


def save_sum():
    steps = [call("add", "x y", "z"), call("add", "z y", "sum")]
    package(steps, [port("x"), port("y")], [port("sum")]).save("sum.rvr")


def save_identity(dtype):
    ports = [port("x", dtype=dtype)]
    package([], ports, ports).save("same.rvr")


def zipped_by_a_desktop(x, y):
    np.savez("in.npz", x=x, y=y)
    with zipfile.ZipFile("in.npz", "a") as members:
        members.writestr(".DS_Store", "not an array")


class TestArrays:
    @pytest.mark.parametrize(
        "write",
        [
            lambda x, y: np.savez("in.npz", x, y),
            lambda x, y: np.savez_compressed("in.npz", y=np.asfortranarray(y), x=x.astype(">f4")),
            lambda x, y: np.savez("in.npz", y=y, x=x, labels=x),
            lambda x, y: np.savez("in.npz", p10=y, p9=x),
            zipped_by_a_desktop,
            lambda x, y: safetensors.numpy.save_file({"y": y, "x": x}, "in.SafeTensors"),
            lambda x, y: safetensors.numpy.save_file({"arg1": y, "arg0": x}, "in.safetensors"),
            lambda x, y: (np.save("in-first.npy", x), np.save("in-second.npy", y)),
        ],
    )
    def test_they_are_matched_by_name_number_or_the_order_of_the_files(self, write):
        save_sum()
        write(ramp(), ramp(10))
        assert ranvier("run", "sum.rvr", "--inputs", *sorted(Path().glob("in*")), "--outputs", "out.npy").status == 0
        assert_array_equal(np.load("out.npy"), ramp() + 2 * ramp(10))

    @pytest.mark.parametrize(
        ("name", "write", "words"),
        [
            ("in.npz", lambda name: None, "cannot read in.npz"),
            ("in.npz", lambda name: Path(name).touch(), "cannot read arrays"),
            ("in.npy", lambda name: Path(name).write_text("1,2,3"), "not a file of plain numbers"),
            ("in.safetensors", lambda name: Path(name).write_bytes(b"\xff" * 9), "cannot read arrays"),
            ("in.npz", lambda name: np.savez(name, [{}], [{}]), "cannot read arrays"),
            ("in.npz", lambda name: np.savez(name, ramp()), "takes 2 inputs"),
            ("in.npz", lambda name: np.savez(name, ramp(), ramp().T), "expected y: float32[2, 3]"),
            ("in.npz", lambda name: np.savez(name, y=ramp(), z=ramp()), "holds y, z, but the model's inputs are x, y"),
            ("in.npz", lambda name: np.savez(name, Y=ramp(), X=ramp()), "holds Y, X"),
            ("in.npz", lambda name: np.savez(name, size224=ramp(), size8=ramp()), "number the arrays"),
            ("in.safetensors", lambda name: safetensors.numpy.save_file({"a": ramp(), "b": ramp()}, name), "holds"),
        ],
    )
    def test_bad_files_are_refused(self, name, write, words):
        save_sum()
        write(name)
        assert_refused(ranvier("run", "sum.rvr", "--inputs", name, "--outputs", "out.npz"), 1, words)
        assert not Path("out.npz").exists()

    @pytest.mark.parametrize(
        ("names", "words"), [("Y X", "Y seems to be y"), ("y other", "y seems to be y"), ("x y x", "given twice")]
    )
    def test_files_that_contradict_their_names_are_refused(self, names, words):
        save_sum()
        for name in names.split():
            np.save(name, ramp())
        assert_refused(ranvier("run", "sum.rvr", "--inputs", *(f"{name}.npy" for name in names.split())), 1, words)

    def test_a_name_needs_no_xla_suffix(self):
        package([], [port("x.1"), port("y.2")], [port("x.1")]).save("first.rvr")
        np.savez("in.npz", y=ramp(10), x=ramp())
        ranvier("run", "first.rvr", "--inputs", "in.npz", "--outputs", "out.npy")
        assert_array_equal(np.load("out.npy"), ramp())

    def test_a_small_file_cannot_declare_a_huge_array(self):
        save_sum()
        with open("in.npy", "wb") as stream:
            np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": (2**45,)})
        assert_refused(ranvier("run", "sum.rvr", "--inputs", "in.npy"), 1, "cannot read arrays")

    @pytest.mark.parametrize("suffix", [".npz", ".NPY", ".safetensors"])
    @pytest.mark.parametrize("dtype", [DType.BF16, DType.F8E4M3, DType.F8E5M2], ids=str)
    def test_an_output_in_a_type_that_numpy_lacks_can_be_the_next_input(self, dtype, suffix):
        save_identity(dtype)
        np.save("in.npy", ramp().astype(dtype.numpy) if dtype is DType.BF16 else ramp())
        ranvier("run", "same.rvr", "--inputs", "in.npy", "--outputs", f"out{suffix}")
        expected = f"arr_0: {dtype.value}[2, 3]\n[[0 1 2]\n [3 4 5]]\n"
        assert ranvier("run", "same.rvr", "--inputs", f"out{suffix}").out == expected

    @pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
    @pytest.mark.parametrize(
        ("saved", "wanted"),
        [
            (ml_dtypes.bfloat16, DType.F16),
            (np.float16, DType.BF16),
            (ml_dtypes.float8_e4m3fn, DType.F8E4M3),
            (ml_dtypes.float8_e4m3fn, DType.F8E5M2),
            (np.uint8, DType.F8E5M2),
            (np.float32, DType.F8E5M2),
        ],
    )
    def test_none_is_read_as_another_type(self, saved, wanted, suffix):
        save_identity(wanted)
        arrays = {"x": ramp(9).astype(saved)}
        np.savez("in.npz", **arrays)
        safetensors.numpy.save_file(arrays, "in.safetensors")
        assert_refused(ranvier("run", "same.rvr", "--inputs", f"in{suffix}"), 1, "wrong-inputs")

    def test_an_output_of_an_unknown_kind_is_refused(self):
        save_sum()
        np.savez("in.npz", ramp(), ramp())
        assert_refused(ranvier("run", "sum.rvr", "-i", "in.npz", "-o", "out.csv"), 2, "must end in .npz")


@pytest.mark.parametrize(
    "line",
    [
        "run sum.rvr -i in.npz --outputs sum.rvr",
        "run sum.rvr -i in.npz --outputs ./in.npz",
        "run sum.rvr -i in.npz --outputs symbolic.npz",
        "compile model/graph.pb --logfile hard.pb",
        "compile model --output model/graph.pb",
        "compile model --output both --logfile both",
        "compile sum.rvr",
        "check model/graph.pb -i in.npz --logfile in.npz",
        "profile sum.rvr --html sum.rvr",
        "profile sum.rvr --trace sum.rvr",
        "reduce model --output model/graph.pb -- false {}",
        "exec --html script.py script.py",
    ],
)
def test_no_command_overwrites_what_it_reads(line):
    save_sum()
    np.savez("in.npz", ramp(), ramp())
    Path("script.py").write_text("pass")
    Path("model").mkdir()
    shutil.copy(MODEL, "model/graph.pb")
    os.link("model/graph.pb", "hard.pb")
    os.symlink("in.npz", "symbolic.npz")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert_refused(ranvier(*line.split()), 2, "Choose another file")
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("flags", [["--logfile", "/dev/full"], ["--output", "/dev/full"]])
def test_a_full_disk_is_not_called_a_bug(flags):
    outcome = ranvier("compile", MODEL, "--no_cache", *flags)
    assert_refused(outcome, 1, "[unwritable-file]", "Free some space")
    assert "bug" not in outcome.err


class TestReplacing:
    def test_a_killed_writer_leaves_the_old_file_and_the_next_one_clears_up(self):
        Path("kept").write_text("old")
        script = """
import os, signal
from ranvier.base import files
os.umask(0)
with files.replacing("kept") as stream:
    stream.write(b"secret"), stream.flush(), os.kill(os.getpid(), signal.SIGKILL)
"""
        assert python("-c", script).status == -signal.SIGKILL
        (left,) = Path().glob(".*")
        assert (left.stat().st_mode & 0o777, Path("kept").read_text()) == (0o600, "old")
        with files.replacing("kept") as stream:
            stream.write(b"new")
        assert {path.name: path.read_text() for path in Path().iterdir()} == {"kept": "new"}

    def test_a_disk_that_is_found_full_late_leaves_the_old_file(self, monkeypatch):
        def full(descriptor):
            raise OSError(errno.ENOSPC, "No space left on device")

        Path("kept").write_text("old")
        monkeypatch.setattr(os, "fsync", full)
        with pytest.raises(InputError, match="unwritable-file"), files.replacing("kept") as stream:
            stream.write(b"new")
        assert {path.name: path.read_text() for path in Path().iterdir()} == {"kept": "old"}

    def test_a_write_protected_file_is_kept(self, monkeypatch):
        Path("kept").touch(0o400)
        monkeypatch.setattr(os, "access", lambda path, _: bool(os.stat(path).st_mode & 0o200))  # Root may write to any.
        with pytest.raises(InputError, match="Permission denied"), files.replacing("kept"):
            pass

    def test_permissions_are_the_old_files_or_else_the_umasks(self):
        Path("plain").touch()
        Path("old").touch(0o640)
        for name in ("old", "n" * 255):
            with files.replacing(name):
                assert next(Path().glob(".*")).stat().st_mode & 0o777 == 0o600
        assert Path("old").stat().st_mode & 0o777 == 0o640
        assert Path("n" * 255).stat().st_mode == Path("plain").stat().st_mode

    def test_writers_of_one_file_leave_each_other_alone(self):
        def write(number):
            with files.replacing("shared") as stream:
                for _ in range(20):
                    stream.write(bytes([number])), stream.flush()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(write, range(60)))
        data = Path("shared").read_bytes()
        assert data == data[:1] * 20 and os.listdir() == ["shared"]


@pytest.mark.parametrize("dtype", [DType.PRED, DType.U8, DType.S32, DType.U32, DType.S64, DType.BF16], ids=str)
@pytest.mark.parametrize("size", [2, 4096])
def test_a_reproducer_holds_no_weights_and_no_folders(dtype, size):
    def reproduced(values):
        with located(Source("pick.1", "layer", "/home/someone/net.py", 3)):
            x = build.parameter(0, (size,), dtype)
            chosen = build.select(build.parameter(1, (size,), DType.PRED), x, build.constant(values))
        words = reproducer.leave(Model(Graph(tuple(chosen.args[1::-1]), (chosen,))), Options()).splitlines()[-1]
        path = Path(shlex.split(words)[2])
        assert path.stat().st_mode & 0o777 == 0o600
        return json.loads(path.read_text())

    values = (np.arange(size) % 2).astype(dtype.numpy)
    assert reproduced(values) == reproduced(values[::-1])
    assert "someone" not in str(reproduced(values))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
def test_hlo_text_as_people_and_the_vendor_save_it(ending):
    pytest.importorskip("jax")
    text = """\ufeff// Copied from a log.
HloModule m
ENTRY e {
  x = f32[3] parameter(0)
  y = f32[3] custom-call(x), custom_call_target="AwsNeuronTransferWithStaticRing", api_version=API_VERSION_UNSPECIFIED
  ROOT z = f32[3] add(x, y)
}"""
    Path("folder").mkdir()
    Path("folder/M.HLO").write_text(text, newline=ending)
    assert compile("folder").run([1, 2, 3])[0].tolist() == [2, 4, 6]
