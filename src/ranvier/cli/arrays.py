"""The files that hold a model's inputs and outputs: `.npz`, `.npy` and `.safetensors`."""

import argparse
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

from ranvier.base import files
from ranvier.base.dtypes import Array, DType
from ranvier.errors import InputError, UsageError
from ranvier.runtime import manifest, runner
from ranvier.runtime.program import Port

_SUFFIXES = (".npz", ".npy", ".safetensors")
_NAMES_SHOWN = 8
_NUMBERED = re.compile(r"(\D*)(\d{1,9})")
_SAFETENSORS_TYPES = {
    **{str(dtype).upper().replace("S", "I"): dtype.numpy for dtype in DType},
    "BOOL": np.dtype(bool),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
}
_TWO_RAW_BYTES = np.dtype("V2")
"""How NumPy saves bfloat16. It has a name for every other number of that size, but for no kind of float8."""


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
    """One array for each port: by name if every port is named, else by a position that the user has stated."""
    places = _places(ports)
    contents = [(path, _read_file(path)) for path in paths]
    by_place: dict[int, Array] = {}
    twice = None
    for _, arrays in contents:
        for name in (name for name in arrays if name in places):
            twice = name if places[name] in by_place else twice
            by_place[places[name]] = arrays[name]
    if len(by_place) < len(ports):
        found = [item for path, arrays in contents for item in _in_stated_order(path, arrays, ports, places)]
        _require_positions(found, ports, places)
        by_place = {place: array for place, (_, array) in enumerate(found)}
    elif twice:
        raise InputError("wrong-inputs", f"{twice} is given twice. Give each input once.")
    return [_checked(by_place[place], port) for place, port in enumerate(ports)]


def _places(ports: Sequence[Port]) -> dict[str, int]:
    """Each port's position, by its name. XLA calls the parameter `x` `x.1`, and either will do."""
    stems = [re.sub(r"\.\d+$", "", port.name) for port in ports]
    short = {stem: place for place, stem in enumerate(stems)} if len(set(stems)) == len(stems) else {}
    return short | {port.name: place for place, port in enumerate(ports)}


def _in_stated_order(
    path: Path, arrays: Mapping[str, Array], ports: Sequence[Port], places: Mapping[str, int]
) -> list[tuple[str, Array]]:
    """The order of the files counts, and so do numbers in the names. The order within a file is an accident."""
    if len(arrays) <= 1 or arrays.keys() <= places.keys():
        return sorted(arrays.items(), key=lambda item: places.get(item[0], 0))
    numbered = sorted(filter(None, map(_NUMBERED.fullmatch, arrays)), key=lambda match: int(match[2]))
    counts = [int(match[2]) for match in numbered]
    one_series = len(numbered) == len(arrays) and len({match[1] for match in numbered}) == 1
    if one_series and counts == list(range(counts[0], counts[0] + len(counts))):
        return [(match[0], arrays[match[0]]) for match in numbered]
    problem = f"{path} holds {_listed(list(arrays))}, but the model's inputs are {_listed([p.name for p in ports])}"
    raise InputError("wrong-inputs", f"{problem}. Use those names, or number the arrays: arr_0, arr_1 and so on.")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")


def _require_positions(found: Sequence[tuple[str, Array]], ports: Sequence[Port], places: Mapping[str, int]) -> None:
    if len(found) != len(ports):
        problem = runner.miscount([manifest.write_port(port) for port in ports], len(found))
        raise InputError("wrong-inputs", f"{problem} Give them with --inputs.")
    alike = {name.casefold().strip(): place for name, place in places.items()}
    for position, (name, _) in enumerate(found):
        place = places.get(name, alike.get(name.casefold().strip(), position))
        if place != position:
            problem = f"{name} seems to be {ports[place].name}, but it stands in the place of {ports[position].name}"
            raise InputError("wrong-inputs", f"{problem}. Name all or none, exactly as the model does.")


def _checked(array: Array, port: Port) -> Array:
    if _is_float8(port.dtype.numpy) and array.dtype == np.float32:
        narrowed = array.astype(port.dtype.numpy)
        if not np.array_equal(narrowed.astype(np.float32), array, equal_nan=True):
            problem = f"the values for {port.name} are not all {port.dtype.value} numbers"
            raise InputError("wrong-inputs", f"{problem}. Round them to that type, and save them as float32.")
        array = narrowed
    elif array.dtype == _TWO_RAW_BYTES:
        array = array.view(ml_dtypes.bfloat16)
    elif array.dtype == np.dtype("V1"):
        problem = f"the array for {port.name} is of some 8-bit type that NumPy's files do not name"
        raise InputError("wrong-inputs", f"{problem}. Save its values as float32.")
    try:
        return runner.checked(array, manifest.write_port(port))
    except runner.ArgumentError as error:
        raise InputError("wrong-inputs", str(error)) from None


def _is_float8(dtype: np.dtype[np.generic]) -> bool:
    return dtype.name.startswith("float8")


def _read_file(path: Path) -> dict[str, Array]:
    with files.reading(path) as stream:
        try:
            if path.suffix.lower() == ".safetensors":
                return {
                    name: np.frombuffer(tensor["data"], _SAFETENSORS_TYPES[tensor["dtype"]]).reshape(tensor["shape"])
                    for name, tensor in safetensors.deserialize(stream.read())
                }
            loaded = np.load(stream, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return {path.stem: loaded}
            return {name: array for name, array in loaded.items() if isinstance(array, np.ndarray)}
        except MemoryError:
            problem = "it declares an array larger than this machine's memory"
        except Exception as error:  # Three parsers, each with its own errors, and one of them Python's tokenizer.
            problem = "it is not a file of plain numbers" if "pickle" in str(error) else f"{error}"
    advice = "Save the arrays again with numpy.savez, numpy.save or safetensors, and float8 values as float32."
    raise InputError("unreadable-inputs", f"cannot read arrays from {path}: {problem}. {advice}")


def require_writable(path: Path, count: int) -> None:
    """Refuses before the run what would otherwise fail after it."""
    is_stream = path.exists() and not path.is_file()
    if path.suffix.lower() not in _SUFFIXES and not is_stream:
        raise UsageError("bad-option", f"{path} must end in {' or '.join(_SUFFIXES)}, which says how to write it.")
    if path.suffix.lower() == ".npy" and count != 1:
        raise UsageError("bad-option", f"the model has {count} outputs, and {path} can hold one. Use a .npz file.")
    files.require_folder(path)


def write(path: Path, arrays: Sequence[Array]) -> None:
    """A float8 array that the file has no name for is written as float32, which holds each value exactly."""
    kind = path.suffix.lower()
    named = _SAFETENSORS_TYPES["F8_E5M2"] if kind == ".safetensors" else None
    arrays = [x.astype(np.float32) if _is_float8(x.dtype) and x.dtype != named else x for x in arrays]
    with files.replacing(path) as stream:
        if kind == ".npy":
            np.save(stream, arrays[0])
        elif kind == ".safetensors":
            from safetensors.numpy import save

            stream.write(save({f"arr_{index}": np.require(x, requirements="C") for index, x in enumerate(arrays)}))
        else:
            np.savez(stream, *arrays)
