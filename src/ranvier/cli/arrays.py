"""The files that hold a model's inputs and outputs: `.npz`, `.npy` and `.safetensors`."""

import argparse
import math
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import safetensors

from ranvier import files
from ranvier.dtypes import DType
from ranvier.errors import InputError, UsageError
from ranvier.graph.ir import Array
from ranvier.program import Port

_NUMBERED = re.compile(r"(\D*)(\d+)")
_SAFETENSORS_TYPES = {
    **{str(dtype).upper().replace("S", "I"): dtype for dtype in DType},
    **{"BOOL": DType.PRED, "F8_E5M2": DType.F8E5M2},
}


def add_inputs(parser: argparse.ArgumentParser, otherwise: str = "") -> None:
    parser.add_argument(
        "--inputs",
        "-i",
        type=Path,
        nargs="+",
        action="extend",
        metavar="FILE",
        help=f"a .npz or .safetensors file, or one .npy file for each input{otherwise}",
    )


def read(paths: Sequence[Path], ports: Sequence[Port]) -> list[Array]:
    """One array for each port: matched by name if the names fit, else by the numbers in the names, else in order."""
    largest = max((math.prod(port.shape) for port in ports), default=0)
    found: list[tuple[str, Array]] = []
    for path in paths:
        arrays = _read_file(path, largest)
        names = [port.name for port in ports]
        found += arrays.items() if set(arrays) <= set(names) else _in_order(path, arrays, len(names))
    named = dict(found)
    if len(named) == len(found) and {port.name for port in ports} <= set(named):
        found = [(port.name, named[port.name]) for port in ports]
    elif len(found) == len(ports):
        _refuse_misplaced(found, ports)
    else:
        listed = ", ".join(f"{port.name}: {port.dtype.value}{list(port.shape)}" for port in ports[:8])
        problem = f"the model takes {len(ports)} inputs ({listed}{', ...' * (len(ports) > 8)}), but got {len(found)}"
        raise InputError("wrong-inputs", f"{problem}. `ranvier inspect` lists them all; give them with --inputs.")
    return [_retyped(array, port) for (_, array), port in zip(found, ports, strict=True)]


def _refuse_misplaced(found: Sequence[tuple[str, Array]], ports: Sequence[Port]) -> None:
    names = {port.name for port in ports}
    for (name, _), port in zip(found, ports, strict=True):
        if name in names and name != port.name:
            missing = min(names - set(dict(found)))
            raise InputError("wrong-inputs", f"{name} is given by name, but {missing} is not. Name all or none.")


def _in_order(path: Path, arrays: Mapping[str, Array], wanted: int) -> list[tuple[str, Array]]:
    numbered = [match for name in arrays if (match := _NUMBERED.fullmatch(name))]
    if len(numbered) == len(arrays) and len({match[1] for match in numbered}) == 1:
        return [(match[0], arrays[match[0]]) for match in sorted(numbered, key=lambda match: int(match[2]))]
    if path.suffix == ".safetensors" and 1 < len(arrays) <= wanted:
        advice = "Use the names that `ranvier inspect` shows, or number them: arg0, arg1 and so on."
        raise InputError("wrong-inputs", f"the names in {path} are not the model's, and it keeps no order. {advice}")
    return list(arrays.items())


def _retyped(array: Array, port: Port) -> Array:
    """NumPy's files have no name for bfloat16 and float8, and hold them as raw bytes."""
    raw = array.dtype.kind == "V" and array.dtype.name.startswith("void") and array.dtype.names is None
    return array.view(port.dtype.numpy) if raw and array.itemsize == port.dtype.bytes and port.dtype.is_float else array


def _read_file(path: Path, largest: int) -> dict[str, Array]:
    with files.reading(path) as stream:
        try:
            if path.suffix == ".safetensors":
                return {
                    name: np.frombuffer(tensor["data"], _SAFETENSORS_TYPES[tensor["dtype"]].numpy).reshape(
                        tensor["shape"]
                    )
                    for name, tensor in safetensors.deserialize(stream.read())
                }
            if path.suffix == ".npy":
                return {path.stem: _read_npy(stream)}
            with zipfile.ZipFile(stream) as members:
                return {name.removesuffix(".npy"): _read_npy(members.open(name)) for name in members.namelist()}
        except MemoryError:
            problem = f"it declares an array far past the model's largest input, of {largest} elements"
        except Exception as error:  # Three parsers, each with its own errors, and one of them Python's tokenizer.
            problem = str(error) or type(error).__name__
    advice = "Save the arrays again with numpy.savez, numpy.save or safetensors."
    raise InputError("unreadable-inputs", f"cannot read arrays from {path}: {problem}. {advice}")


def _read_npy(stream: IO[bytes]) -> Array:
    array: Array = np.lib.format.read_array(stream, allow_pickle=False)
    return array


def require_writable(path: Path, count: int) -> None:
    """Refuses before the run what would otherwise fail after it."""
    if path.suffix == ".npy" and count != 1:
        raise UsageError("bad-option", f"the model has {count} outputs, and {path} can hold one. Use a .npz file.")
    files.require_folder(path)


def write(path: Path, arrays: Sequence[Array]) -> None:
    named = {f"arr_{index}": array for index, array in enumerate(arrays)}
    with files.replacing(path) as stream:
        if path.suffix == ".npy":
            np.save(stream, arrays[0])
        elif path.suffix == ".safetensors":
            from safetensors.numpy import save

            stream.write(save(named))
        else:
            np.savez(stream, *arrays)
