"""The zip file: reproducible when written, and checked when read. No member is extracted under its name."""

import hashlib
import io
import json
import lzma
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import IO, BinaryIO, cast

import numpy as np

from ranvier.base.dtypes import Array
from ranvier.errors import Error, InputError
from ranvier.runtime import storage

CHECKSUMS = "SHA256SUMS"
TEXT_BYTES_MAX = 2**30
_HEADER_BYTES = 30
_ZIP64_FIELD_BYTES = 20
_PADDING_FIELD = 0x4246
"""The kind of extra field that PyTorch too pads with. Readers skip it."""

Piece = bytes | Array
"""Part of a member."""

# What `zipfile` and `json` raise on broken input, and what reading a well-formed but wrong manifest raises.
_BROKEN = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, OSError, RuntimeError)
_MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError, OverflowError)


def write(stream: BinaryIO, members: Mapping[str, Sequence[Piece]]) -> None:
    """Members are stored, not deflated: they can then be mapped, and the bytes depend on no version of zlib."""
    with zipfile.ZipFile(stream, "w") as archive:
        sums = [f"{_write_member(archive, name, pieces)}  {name}\n" for name, pieces in members.items()]
        _write_member(archive, CHECKSUMS, ["".join(sums).encode()])


def _write_member(archive: zipfile.ZipFile, name: str, pieces: Sequence[Piece]) -> str:
    digest = hashlib.sha256()
    with adding(archive, name, aligned=not all(isinstance(piece, bytes) for piece in pieces)) as member:
        for chunk in _chunks(pieces):
            digest.update(chunk)
            member.write(chunk)
    return digest.hexdigest()


def adding(archive: zipfile.ZipFile, name: str, *, aligned: bool) -> IO[bytes]:
    """A stream for a new member. An aligned one may pass 4 GiB, and starts where an array of any type can."""
    info = zipfile.ZipInfo(name)
    info.external_attr = 0o100644 << 16
    if aligned:
        start = archive.start_dir + _HEADER_BYTES + len(name.encode()) + _ZIP64_FIELD_BYTES + 4
        padding = -start % storage.ALIGNMENT
        info.extra = struct.pack("<HH", _PADDING_FIELD, padding) + bytes(padding)
    return archive.open(info, "w", force_zip64=aligned)


def _chunks(pieces: Iterable[Piece]) -> Iterator[memoryview]:
    for piece in pieces:
        yield from [memoryview(piece)] if isinstance(piece, bytes) else (x.data for x in storage.chunks(piece))


def tensor_file(tensors: Mapping[str, Array]) -> list[Piece]:
    """A safetensors file as pieces that share the tensors' memory. The library itself would need a second copy.

    Every tensor is stored as bytes, since safetensors has no name for some of the chip's types. The format allows no
    gaps, so those of wide types come first, which keeps each one aligned.
    """
    ordered = sorted(tensors.items(), key=lambda item: -math.gcd(item[1].nbytes, 8))
    entries, start = {}, 0
    for name, tensor in ordered:
        entries[name] = {"dtype": "U8", "shape": [tensor.nbytes], "data_offsets": [start, start + tensor.nbytes]}
        start += tensor.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return [struct.pack("<Q", len(header)) + header, *(tensor for _, tensor in ordered)]


class _Stream(io.RawIOBase):
    """Reads an array as a file, without the copy that `BytesIO` would make."""

    def __init__(self, data: Array) -> None:
        self._data, self._position = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, len(self._data))[whence]
        if position < 0:
            raise OSError("a position lies before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        part = self._data[self._position :][: None if size < 0 else size]
        self._position += len(part)
        return part.tobytes()


class Reader:
    def __init__(self, data: Array) -> None:
        self._data = data
        self._archive = zipfile.ZipFile(cast(BinaryIO, _Stream(data)))
        self.names = self._archive.namelist()
        self._members = {info.filename: info for info in self._archive.infolist()}
        self._sums: dict[str, str] | None = None
        for name in self.names:
            if name.startswith(("/", "\\")) or ".." in name.replace("\\", "/").split("/"):
                raise ValueError(f"the entry {name!r} points outside its folder")

    def has(self, name: str) -> bool:
        return name in self._members

    def _info(self, name: str) -> zipfile.ZipInfo:
        if not self.has(name):
            raise ValueError(f"it has no {name}")
        return self._members[name]

    @property
    def sums(self) -> dict[str, str]:
        """The checksum of each member."""
        if self._sums is None:
            lines = (line.split("  ", 1) for line in self.unchecked(CHECKSUMS).decode().splitlines())
            self._sums = {name: digest for digest, name in lines}
        return self._sums

    def unchecked(self, name: str) -> bytes:
        if self._info(name).file_size > TEXT_BYTES_MAX:
            raise ValueError(f"{name} is past the limit of {TEXT_BYTES_MAX} bytes")
        with self._archive.open(name) as member:
            return member.read(TEXT_BYTES_MAX)

    def in_place(self, name: str, most_bytes: int | None = None) -> Array:
        """A member's bytes where they lie, unchecked. One that was zipped again is inflated, up to `most_bytes`."""
        info = self._info(name)
        if info.compress_type == zipfile.ZIP_STORED:
            lengths = struct.unpack_from("<HH", self._data.data, info.header_offset + _HEADER_BYTES - 4)
            return self._data[info.header_offset + _HEADER_BYTES + sum(lengths) :][: info.file_size]
        if info.file_size > (limit := TEXT_BYTES_MAX + (most_bytes or 0)):
            raise ValueError(f"{name} is past the limit of {limit} bytes")
        with self._archive.open(name) as member:
            parts = (np.frombuffer(x, np.uint8) for x in iter(partial(member.read, storage.CHUNK_BYTES), b""))
            return storage.keep([chain([np.empty(0, np.uint8)], parts)], info.file_size)[0]

    def check_crc(self, name: str) -> None:
        """For an archive of PyTorch's, which has no other checksums and does not look at these."""
        crc = 0
        for chunk in storage.chunks(self.in_place(name)):
            crc = zlib.crc32(chunk.data, crc)
        if crc != self._members[name].CRC:
            raise ValueError(f"{name} does not match its checksum")

    def array(self, name: str, most_bytes: int | None = None) -> Array:
        return self._verified(name, self.in_place(name, most_bytes))

    def read(self, name: str) -> bytes:
        data = self.unchecked(name)
        self._verified(name, np.frombuffer(data, np.uint8))
        return data

    def _verified(self, name: str, data: Array) -> Array:
        if storage.digest(data).hex() != self.sums.get(name):
            raise ValueError(f"{name} does not match its checksum")
        return data

    def tensors(self, name: str, sizes: Mapping[str, int]) -> dict[str, Array]:
        """The bytes of each tensor in a member that `tensor_file` made."""
        data = self.array(name, sum(sizes.values()))
        start = 8 + struct.unpack_from("<Q", data.data)[0]
        header = json.loads(data[8:start].tobytes())
        tensors = {key: data[start:][slice(*header[key]["data_offsets"])] for key in sizes}
        if any(len(tensors[key]) != size for key, size in sizes.items()):
            raise ValueError(f"{name} does not have the size that the manifest gives")
        return tensors


@contextmanager
def opened(source: io.BytesIO | Array, refuse: Callable[[str], InputError]) -> Iterator[Reader]:
    """Any sign of damage inside the block becomes the error that `refuse` makes of its description."""
    try:
        yield Reader(np.frombuffer(source.getvalue(), np.uint8) if isinstance(source, io.BytesIO) else source)
    except Error:
        raise
    except zipfile.BadZipFile as error:
        raise refuse(str(error).replace("Bad CRC-32", "wrong checksum")) from None
    except (*_BROKEN, *_MISSHAPEN) as error:
        raise refuse(str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}") from None
