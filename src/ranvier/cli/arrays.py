"""The files that hold a model's inputs and outputs: `.npz`, `.npy` and `.safetensors`."""

import argparse
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import safetensors

from ranvier.base import files
from ranvier.base.dtypes import Array, DType
from ranvier.errors import InputError, UsageError
from ranvier.runtime import manifest, runner
from ranvier.runtime.program import Port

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
    places = _places(ports)
    found: list[tuple[str, Array]] = []
    for path in paths:
        arrays = _read_file(path)
        named = {places.get(name) for name in arrays} >= set(range(len(ports))) or set(arrays) <= set(places)
        found += arrays.items() if named else _in_order(path, arrays)
    by_place = {places[name]: array for name, array in found if name in places}
    if len(by_place) < len(ports):
        _require_positions(found, ports, places)
        by_place = {place: array for place, (_, array) in enumerate(found)}
    return [_checked(by_place[place], port) for place, port in enumerate(ports)]


def _places(ports: Sequence[Port]) -> dict[str, int]:
    """Each port's position, by its name. XLA calls the parameter `x` `x.1`, and either will do."""
    stems = [re.sub(r"\.\d+$", "", port.name) for port in ports]
    short = {stem: place for place, stem in enumerate(stems)} if len(set(stems)) == len(stems) else {}
    return short | {port.name: place for place, port in enumerate(ports)}


def _require_positions(found: Sequence[tuple[str, Array]], ports: Sequence[Port], places: Mapping[str, int]) -> None:
    if len(found) != len(ports):
        problem = runner.miscount([manifest.write_port(port) for port in ports], len(found))
        raise InputError("wrong-inputs", f"{problem} Give them with --inputs.")
    given = {places.get(name) for name, _ in found}
    for position, (name, _) in enumerate(found):
        if places.get(name, position) != position:
            missing = next(port.name for place, port in enumerate(ports) if place not in given)
            raise InputError("wrong-inputs", f"{name} is given by name, but {missing} is not. Name all or none.")


def _in_order(path: Path, arrays: Mapping[str, Array]) -> list[tuple[str, Array]]:
    numbered = [match for name in arrays if (match := _NUMBERED.fullmatch(name))]
    if len(numbered) == len(arrays) and len({match[1] for match in numbered}) == 1:
        return [(match[0], arrays[match[0]]) for match in sorted(numbered, key=lambda match: int(match[2]))]
    if path.suffix == ".safetensors" and len(arrays) > 1:
        advice = "Use the names that `ranvier inspect` shows, or number them: arg0, arg1 and so on."
        raise InputError("wrong-inputs", f"the names in {path} are not the model's, and it keeps no order. {advice}")
    return list(arrays.items())


def _checked(array: Array, port: Port) -> Array:
    # NumPy's files have no name for bfloat16 and float8, and hold them as raw bytes.
    if array.dtype == np.dtype((np.void, port.dtype.bytes)) and port.dtype.is_float:
        array = array.view(port.dtype.numpy)
    try:
        return runner.checked(array, manifest.write_port(port))
    except runner.ArgumentError as error:
        raise InputError("wrong-inputs", str(error)) from None


def _read_file(path: Path) -> dict[str, Array]:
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
            problem = "it declares an array larger than this machine's memory"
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
