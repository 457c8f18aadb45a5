"""Checks and converts values between the model's own types and the device's. It is shipped in every package."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import as_strided

from .adapters import ArgumentError, dtype_named

Array = npt.NDArray[Any]
Json = dict[str, Any]

_NARROW_TYPES = {"float64": "float32", "int64": "int32", "uint64": "uint32"}


class IntegerRangeError(ArgumentError):
    """A 64-bit integer would be changed by narrowing."""


class CheckError(RuntimeError):
    """The model's framework would have raised an error for these values."""

    def __init__(self, kind: str, message: str, *, in_argument: bool = False) -> None:
        super().__init__(message)
        self.kind, self.in_argument = kind, in_argument


def arguments(manifest: Json) -> list[Json]:
    """The inputs that the caller passes. The others are state, and the seed."""
    return [port for port in manifest["inputs"] if "state" not in port and "role" not in port]


def results(manifest: Json) -> list[Json]:
    return [port for port in manifest["outputs"] if "state" not in port and "role" not in port]


def state_ports(manifest: Json) -> dict[str, Json]:
    return {port["state"]: port for port in manifest["inputs"] if "state" in port}


def device_bytes(port: Json) -> int:
    words = 2 if port["encoding"] == "pair" else 1
    return int(math.prod(port["shape"])) * words * device_dtype(port).itemsize


def device_dtype(port: Json) -> np.dtype[Any]:
    if port["encoding"] == "pair":
        return np.dtype(np.uint32)
    if port["encoding"] == "narrowed":
        return np.dtype(_NARROW_TYPES[port["dtype"]])
    return dtype_named("uint8" if port["dtype"] in ("bool", "float8_e4m3fn", "float8_e8m0fnu") else port["dtype"])


def spell(port: Json) -> str:
    return f"{port['name']}: {port['dtype']}{port['shape']}"


def miscount(ports: Sequence[Json], given: int) -> str:
    listed = ", ".join(map(spell, ports[:8])) + (", ..." if len(ports) > 8 else "")
    return f"the model takes {len(ports)} input{'s' * (len(ports) != 1)} ({listed}), but got {given}."


def checked(value: object, port: Json) -> Array:
    """`value` as an array of exactly the port's shape and type. Only Python's own numbers are converted."""
    dtype = dtype_named(port["dtype"])
    try:
        array = np.asarray(value)
        if not hasattr(value, "dtype") and array.dtype.kind in ("b" if dtype.kind == "b" else "biuf"):
            array = array if array.dtype.kind == "f" and dtype.kind in "iu" else np.asarray(value, dtype)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise ArgumentError(f"the value for {spell(port)} is not such an array: {error}") from None
    if port.get("complex") and array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    if list(array.shape) != port["shape"]:
        advice = "Shapes are fixed at compile time: compile again for this one."
    elif array.dtype.name != dtype.name:
        advice = f"Convert it with .astype({dtype.name!r})."
    else:
        return array.astype(dtype, copy=False)  # Settles the byte order.
    raise ArgumentError(f"expected {spell(port)}, but got {array.dtype.name}{list(array.shape)}. {advice}")


def encode(array: Array, port: Json) -> Array:
    """The flat tensor that stands for `array` on the device. It may share the array's memory."""
    flat = np.require(array, requirements=["C", "A"]).reshape(-1)
    flat, dtype = flat.view(dtype_named(port["dtype"])), device_dtype(port)
    if port["encoding"] != "narrowed":
        return flat.view(dtype)
    with np.errstate(over="ignore"):
        narrowed = flat.astype(dtype)
    if dtype.kind != "f" and (lost := flat[narrowed != flat]).size:
        raise IntegerRangeError(
            f"{spell(port)} holds {lost[0]}, which does not fit the chip's 32-bit integers. "
            "Compile with --native-int64 enabled to keep all 64 bits."
        )
    return narrowed


def decode(flat: Array, port: Json) -> Array:
    dtype = dtype_named(port["dtype"])
    flat = flat.view(device_dtype(port))
    converts = port["encoding"] == "narrowed" or dtype.kind == "b"
    flat = flat.astype(dtype) if converts else flat.view(dtype)
    if port.get("complex"):
        return flat.view(np.result_type(dtype, np.complex64)).reshape(port["shape"][:-1])
    return flat.reshape(port["shape"])


def check_limit(manifest: Json, limit: Json, array: Array) -> None:
    flat = np.ascontiguousarray(array).reshape(-1)[limit["offset"] :]
    values = as_strided(flat, limit["shape"], [stride * flat.itemsize for stride in limit["strides"]])
    outside = (values < limit["low"]) | (values > limit["high"])
    if limit["ignored"] is not None:
        outside &= values != limit["ignored"]
    if outside.any():
        name = manifest["inputs"][limit["input"]]["name"]
        found = f"the argument {name} holds {values[outside][0]}, outside {limit['low']} to {limit['high']}"
        raise CheckError(limit["kind"], f"{found}: {explain(manifest, limit)}", in_argument=True)


def explain(manifest: Json, check: Json) -> str:
    name, module, file, line = manifest["sources"][check["source"]]
    file = manifest["files"][file]
    place = ", ".join(filter(None, (module, file and f"{file}:{line}")))
    return f"{check['message']}, in {name or 'the model'}" + (f" ({place})." if place else ".")
