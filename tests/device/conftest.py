"""A machine with a Neuron chip and the vendor's software, all of it stand-ins."""

import ctypes
import gc
import os
from pathlib import Path

import pytest

from ranvier.runtime import cores
from ranvier.runtime.adapters import libnrt, machine
from tests.device.runtime import Runtime

COMPILER = """#!/bin/sh
echo run >> "$0.runs"
[ $# = 0 ] || { echo "unrecognized arguments: $*"; exit 2; }
[ -z "$COMPILER_SAYS" ] || { echo "$COMPILER_SAYS"; exit 70; }
"""


@pytest.fixture(autouse=True)
def _own_environment(tmp_path):
    before = dict(os.environ)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    yield
    os.environ.clear()
    os.environ.update(before)
    cores.forget()


class Toolchain:
    def __init__(self, folder):
        self.folder = folder
        (folder / "neuronx-cc").write_text(COMPILER)
        (folder / "neuronx-cc").chmod(0o755)
        self.install("0.6.0+1234.abc", "2.27.5334.0")

    def install(self, nki, compiler):
        for name, version in (("nki", nki), ("neuronx_cc", compiler)):
            (self.folder / f"{name}-0.dist-info").mkdir(exist_ok=True)
            (self.folder / f"{name}-0.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")

    @property
    def runs(self):
        log = self.folder / "neuronx-cc.runs"
        return len(log.read_text().split()) if log.exists() else 0


@pytest.fixture
def toolchain(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("toolchain")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.syspath_prepend(Path(__file__).with_name("toolchain"))
    os.environ["PATH"] += os.pathsep + str(folder)
    return Toolchain(folder)


@pytest.fixture
def install_chip(tmp_path, monkeypatch):
    def install(name):
        folder = tmp_path / "sys" / "neuron0" / "info" / "architecture"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "device_name").write_text(f"{name}\n")
        (tmp_path / "neuron0").touch()

    monkeypatch.setattr(machine, "DRIVER_FOLDER", tmp_path / "sys")
    monkeypatch.setattr(machine, "DEVICE_FOLDER", tmp_path)
    return install


@pytest.fixture
def nrt(install_chip, monkeypatch):
    """The runtime of a trn2 machine. Afterwards, nothing may have been leaked, or used after it was freed."""
    install_chip("Trainium2")
    runtime, load = Runtime(), ctypes.CDLL
    monkeypatch.setattr(
        ctypes,
        "CDLL",
        lambda name, *more, **rest: runtime.library if name == "libnrt.so.1" else load(name, *more, **rest),
    )
    monkeypatch.setattr(libnrt.atexit, "register", lambda function: None)
    monkeypatch.setattr(libnrt, "_started", None)
    os.environ["RANVIER_DEVICE"] = "neuron"
    yield runtime
    gc.collect()
    assert not runtime.crashes, runtime.crashes[0]
    assert not (runtime.tensors or runtime.sets or runtime.models or runtime.infos)
