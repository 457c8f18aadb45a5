"""The zip file: reproducible when written, and checked when read. Nothing is ever extracted to disk."""

import hashlib
import json
import lzma
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np

from ranvier.errors import InputError
from ranvier.runtime.runner import Array

CHECKSUMS = "SHA256SUMS"
TEXT_BYTES_MAX = 2**30
_CHUNK_BYTES = 2**24
_ZIP64_BYTES = 2**30

Piece = bytes | Array
"""Part of a member. An array is flat and holds `uint8`."""

# What `zipfile` and `json` raise on broken input, and what reading a well-formed but wrong manifest raises.
_BROKEN = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, OSError, RuntimeError)
_MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError, OverflowError)


def write(stream: BinaryIO, members: Mapping[str, Sequence[Piece]]) -> None:
    """Members are stored, not deflated: weights hardly shrink, and the bytes then depend on no version of zlib."""
    with zipfile.ZipFile(stream, "w") as archive:
        sums = [f"{_write_member(archive, name, pieces)}  {name}\n" for name, pieces in members.items()]
        _write_member(archive, CHECKSUMS, ["".join(sums).encode()])


def _write_member(archive: zipfile.ZipFile, name: str, pieces: Sequence[Piece]) -> str:
    info = zipfile.ZipInfo(name)
    info.external_attr = 0o100644 << 16
    digest = hashlib.sha256()
    with archive.open(info, "w", force_zip64=sum(map(len, pieces)) > _ZIP64_BYTES) as member:
        for chunk in _chunks(pieces):
            digest.update(chunk)
            member.write(chunk)
    return digest.hexdigest()


def _chunks(pieces: Iterable[Piece]) -> Iterator[memoryview]:
    for piece in pieces:
        view = memoryview(piece) if isinstance(piece, bytes) else piece.data
        yield from (view[start : start + _CHUNK_BYTES] for start in range(0, len(view), _CHUNK_BYTES))


def tensor_file(tensors: Mapping[str, Array]) -> list[Piece]:
    """A safetensors file as pieces that share the tensors' memory. The library itself would need a second copy."""
    data = {name: tensor.reshape(-1).view(np.uint8) for name, tensor in tensors.items()}
    return [_tensor_header({name: len(piece) for name, piece in data.items()}), *data.values()]


def _tensor_header(sizes: Mapping[str, int]) -> bytes:
    """Every tensor is stored as bytes, since safetensors has no name for some of the chip's types."""
    entries, start = {}, 0
    for name, size in sizes.items():
        entries[name] = {"dtype": "U8", "shape": [size], "data_offsets": [start, start + size]}
        start += size
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return struct.pack("<Q", len(header)) + header


class Reader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        for name in archive.namelist():
            if name.startswith(("/", "\\")) or ".." in name.replace("\\", "/").split("/"):
                raise ValueError(f"the entry {name!r} points outside its folder")

    def has(self, name: str) -> bool:
        return name in self._archive.namelist()

    def listed(self) -> list[str]:
        return [line.split("  ", 1)[1] for line in self.unchecked(CHECKSUMS).decode().splitlines()]

    def unchecked(self, name: str) -> bytes:
        if not self.has(name):
            raise ValueError(f"it has no {name}")
        with self._archive.open(name) as member:
            if self._archive.getinfo(name).file_size > TEXT_BYTES_MAX:
                raise ValueError(f"{name} is past the limit of {TEXT_BYTES_MAX} bytes")
            return member.read(TEXT_BYTES_MAX)

    def verify(self, name: str, pieces: Iterable[Piece]) -> None:
        digest = hashlib.sha256()
        for chunk in _chunks(pieces):
            digest.update(chunk)
        if f"{digest.hexdigest()}  {name}".encode() not in self.unchecked(CHECKSUMS).splitlines():
            raise ValueError(f"{name} does not match its checksum")

    def read(self, name: str) -> bytes:
        data = self.unchecked(name)
        self.verify(name, [data])
        return data

    def tensors(self, name: str, sizes: Mapping[str, int]) -> dict[str, Array]:
        """The bytes of each tensor in a member that `tensor_file` made."""
        header = _tensor_header(sizes)
        if self._archive.getinfo(name).file_size != len(header) + sum(sizes.values()):
            raise ValueError(f"{name} does not have the size that the manifest gives")
        tensors = {key: np.empty(size, np.uint8) for key, size in sizes.items()}
        with self._archive.open(name) as member:
            found = member.read(len(header))
            for chunk in _chunks(tensors.values()):
                chunk[:] = member.read(len(chunk))
        self.verify(name, [found, *tensors.values()])
        return tensors


@contextmanager
def opened(stream: BinaryIO, refuse: Callable[[str], InputError]) -> Iterator[Reader]:
    """Any sign of damage inside the block becomes the error that `refuse` makes of its description."""
    try:
        with zipfile.ZipFile(stream) as archive:
            yield Reader(archive)
    except zipfile.BadZipFile as error:
        raise refuse(str(error).replace("Bad CRC-32", "wrong checksum")) from None
    except (*_BROKEN, *_MISSHAPEN) as error:
        raise refuse(str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}") from None
