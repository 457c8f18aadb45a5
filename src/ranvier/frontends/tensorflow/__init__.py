"""The front end for TensorFlow: frozen graphs and SavedModels, which TensorFlow's own bridge lowers to HLO."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ranvier.base import files
from ranvier.errors import InputError, UnsupportedError, notify, require_extra
from ranvier.frontends.hlo import limits, schema, xla
from ranvier.frontends.tensorflow import io_config as io_configs
from ranvier.frontends.tensorflow.io_config import IoConfig

__all__ = ["IoConfig", "is_saved_model", "to_hlo"]

_SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt")


def is_saved_model(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and any(os.path.isfile(Path(path, name)) for name in _SAVED_MODELS)


def to_hlo(path: files.StrPath, io_config: IoConfig | None = None) -> bytes:
    """An HLO proto, with the variables as constants and the parameters named after the inputs."""
    path, config = Path(path), io_configs.parse(io_config)
    path = path.parent if path.name in _SAVED_MODELS and path.is_file() else path
    if path.is_dir() and not is_saved_model(path):
        problem = f"{path} holds no saved_model.pb"
        raise InputError("unknown-format", f"{problem}. Give a SavedModel's folder, or a frozen GraphDef's file.")
    if not path.is_dir():
        with files.reading(path) as stream:
            if (size := os.fstat(stream.fileno()).st_size) > limits.FILE_BYTES:
                raise limits.exceeded(f"{path} holds {size:,} bytes", limits.FILE_BYTES, "Split the model.")
    require_extra("tensorflow", f"reading {path}")
    answer, proto = _bridged(path, config)
    if "problem" in answer:
        kind = UnsupportedError if answer["code"].startswith("unsupported") else InputError
        raise kind(answer["code"], f"{path}: {xla.summary(answer['problem'])}\n{answer['advice']}")
    for notice in answer["notices"]:
        notify(notice)
    return _named(proto, path.resolve().name.split(".")[0] or "model", answer["inputs"])


def _bridged(path: Path, config: object) -> tuple[dict[str, Any], bytes]:
    """TensorFlow runs in a process of its own, since a damaged graph can crash it, and it has its own copy of XLA."""
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("bridge.py"), path.absolute(), folder],
            input=json.dumps(config),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
            errors="replace",
        )
        if status := done.returncode:
            cause = signal.strsignal(-status) if status < 0 else done.stderr.strip().rpartition("\n")[2]
            problem = f"TensorFlow stopped while reading {path} ({xla.summary(str(cause))})"
            raise InputError("invalid-model", f"{problem}. Check that TensorFlow itself can run the model.")
        answer = json.loads(Path(folder, "answer.json").read_text())
        return answer, b"" if "problem" in answer else Path(folder, "module.pb").read_bytes()


def _named(proto: bytes, name: str, inputs: list[str]) -> bytes:
    module = schema.Module.FromString(proto)
    module.name = name
    (entry,) = (each for each in module.computations if each.id == module.entry_computation_id)
    for instruction in entry.instructions:
        if instruction.opcode == "parameter":
            instruction.name = inputs[instruction.parameter_number]
    return bytes(module.SerializeToString())
