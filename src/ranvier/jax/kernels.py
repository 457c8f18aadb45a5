"""Hand-written NKI kernels. While a function is traced, the call of one is a custom call."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from ranvier.base.dtypes import DType

_TRACED_BY_RANVIER = jax.make_user_context(False)  # type: ignore[no-untyped-call]
"""Keeps these traces apart from plain ones in JAX's caches."""


@contextmanager
def tracing_kernels() -> Iterator[None]:
    if not {"nki", "ranvier.sim.kernel"} & sys.modules.keys():
        yield
        return
    from ranvier.frontends import nki

    with nki.intercepting(_trace), _TRACED_BY_RANVIER(True):
        yield


def _entering(x: Any) -> jax.Array:
    array = jax.numpy.asarray(x)
    return array.astype(np.uint8) if array.dtype == bool else array


def _trace(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """An array never changes, so a write to an argument shows only if the kernel returns that."""
    from ranvier.frontends import nki

    def type_of(x: Any) -> Any:
        return x.shape, DType(jax.eval_shape(_entering, x).dtype.name)

    read, given = nki.read_call(function, args, kwargs, lambda x: isinstance(x, jax.Array | np.ndarray), type_of)
    if read is None:
        return NotImplemented
    arrays, outputs = list(map(_entering, given)), read.kernel.outputs
    call = jax.ffi.ffi_call(
        "RanvierKernel",
        [jax.ShapeDtypeStruct(x.shape, x.dtype.numpy) for x in outputs],  # type: ignore[no-untyped-call]
        vmap_method="sequential",
        custom_call_api_version=2,
        legacy_backend_config=read.kernel.key,
    )
    results = call(*arrays) if outputs else []
    written = {x.operand: value for x, value in zip(outputs, results, strict=True)}
    return read.deliver([*(written.get(number, x) for number, x in enumerate(arrays)), *results])
