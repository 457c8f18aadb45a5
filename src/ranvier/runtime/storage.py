"""Large arrays live in files and are mapped, so that they take memory only while they are in use."""

import hashlib
import json
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from ranvier.base import files
from ranvier.base.dtypes import Array
from ranvier.errors import InputError
from ranvier.runtime.adapters import dtype_named

CHUNK_BYTES = 2**24
IN_MEMORY_BYTES = 2**25
"""Less than this is not worth a file descriptor."""
ALIGNMENT = 64
_HEADER_BYTES_MAX = 10**8
"""As in the safetensors library."""

_SAFETENSORS_TYPES = {
    **{
        f"{letter}{bits}": f"{kind}{bits}" for letter, kind in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{
        "BF16": "bfloat16",
        "BOOL": "bool",
        "F8_E5M2": "float8_e5m2",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E8M0": "float8_e8m0fnu",
        "C64": "complex64",
    },
}


class _Map(mmap.mmap):
    name: str
    descriptor: int
    stamp: tuple[int, int]


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def content(stream: IO[bytes], name: str) -> Array:
    """All of an open file as read-only bytes, which outlast the stream."""
    size, _ = stamp = _stamp(stream.fileno())
    if size <= IN_MEMORY_BYTES:  # So is a pipe.
        return np.frombuffer(stream.read(), np.uint8)
    mapped = _Map(stream.fileno(), 0, access=mmap.ACCESS_READ)
    mapped.name, mapped.descriptor, mapped.stamp = name, os.dup(stream.fileno()), stamp
    weakref.finalize(mapped, os.close, mapped.descriptor)
    return np.frombuffer(mapped, np.uint8)


def _map_of(array: Any) -> _Map | None:
    while array is not None and not isinstance(array, _Map):
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return array


def let_go(arrays: Iterable[Array]) -> None:
    """Gives back the pages of the files behind `arrays`. They are read again if they are needed."""
    for mapped in set(map(_map_of, arrays)):
        if mapped is not None:
            mapped.madvise(mmap.MADV_DONTNEED)


def require_unchanged(arrays: Iterable[Array]) -> None:
    for mapped in set(map(_map_of, arrays)):
        if mapped is not None and _stamp(mapped.descriptor) != mapped.stamp:
            problem = f"{mapped.name} was written to while its weights were in use"
            advice = "Load it again. To update a file that is in use, write a new one and rename it, as `save` does."
            raise InputError("damaged-package", f"{problem}. {advice}")


def chunks(array: Array) -> Iterator[Array]:
    """The bytes of any array in row-major order, without a copy of it all, or all its pages, in memory."""
    if array.nbytes <= CHUNK_BYTES:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        let_go([array])
        return
    rows = CHUNK_BYTES * len(array) // array.nbytes
    for start in range(0, len(array), rows or 1):
        yield from chunks(array[start : start + rows] if rows else array[start])


def digest(array: Array) -> bytes:
    total = hashlib.sha256()
    for chunk in chunks(array):
        total.update(chunk.data)
    return total.digest()


def keep(tensors: Iterable[Iterable[Array]], total_bytes: int) -> list[Array]:
    """Private copies, as bytes, of tensors that are each given in parts. Each is dropped before the next is asked for.

    If they are large they go to a temporary file that has no name, and so ends with the process.
    """
    if total_bytes <= IN_MEMORY_BYTES:
        return [np.concatenate([chunk for part in parts for chunk in chunks(part)]) for parts in tensors]
    spans = []
    with ExitStack() as stack:
        stack.enter_context(files.writing(f"a temporary file in {tempfile.gettempdir()} (TMPDIR)"))
        stream = stack.enter_context(tempfile.TemporaryFile())
        for parts in tensors:
            stream.write(bytes(-stream.tell() % ALIGNMENT))
            start = stream.tell()
            stream.writelines(chunk.data for part in parts for chunk in chunks(part))
            spans.append(slice(start, stream.tell()))
            del parts
        stream.seek(0)
        data = content(stream, "a temporary file")
    return [data[span] for span in spans]


def read_safetensors(path: files.StrPath) -> dict[str, Array]:
    """The tensors of a file, or of all the `.safetensors` files in a folder. None is read until it is used."""
    paths = sorted(Path(path).glob("*.safetensors")) if os.path.isdir(path) else [Path(path)]
    tensors: dict[str, Array] = {}
    for each in paths:
        found = _read_safetensors(each)
        if twice := sorted(found.keys() & tensors.keys()):
            raise InputError("wrong-weights", f"{twice[0]} is in two files of {path}. Name one of the files.")
        tensors |= found
    if not paths:
        raise InputError("wrong-weights", f"{path} holds no .safetensors file.")
    return tensors


def _read_safetensors(path: Path) -> dict[str, Array]:
    """The library would copy each tensor, and has no NumPy type for bfloat16."""
    with files.reading(path) as stream:
        data = content(stream, str(path))
    try:
        start = 8 + int(data[:8].view("<u8")[0])
        if start > min(len(data), _HEADER_BYTES_MAX):
            raise ValueError("it has no header")
        header = json.loads(data[8:start].tobytes())
        header.pop("__metadata__", None)
        return {
            name: data[start:][slice(*entry["data_offsets"])]
            .view(dtype_named(_SAFETENSORS_TYPES[entry["dtype"]]))
            .reshape(entry["shape"])
            for name, entry in header.items()
        }
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        problem = f"{path} is damaged, or is not a safetensors file ({type(error).__name__}: {error})"
        raise InputError("wrong-weights", f"{problem}. Save the weights with the safetensors library.") from None
