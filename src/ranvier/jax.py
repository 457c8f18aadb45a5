"""Compiles JAX functions, through JAX's own lowering."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from ranvier import api, flags
from ranvier.errors import InputError
from ranvier.runtime.package import Package

__all__ = ["Jitted", "jit"]


def _is_key(x: Any) -> bool:
    return bool(jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key))


def _to_numpy(leaf: Any) -> np.ndarray[Any, Any]:
    if isinstance(leaf, jax.core.Tracer):
        advice = "Apply grad, vmap or jit first, and ranvier.jax.jit last."
        raise InputError("wrong-inputs", f"a compiled function cannot run inside a JAX transformation. {advice}")
    array = jax.numpy.asarray(leaf)
    return np.asarray(jax.random.key_data(array) if _is_key(array) else array)


def _to_jax(array: np.ndarray[Any, Any], like: Any) -> jax.Array:
    result = jax.numpy.asarray(array)
    return jax.random.wrap_key_data(result, dtype=like.dtype) if _is_key(like) else result


class Jitted:
    """A function that is compiled once for each set of shapes, types and static values."""

    def __init__(
        self,
        function: Callable[..., Any],
        numbers: Sequence[int],
        names: Sequence[str],
        compiler_args: str | Sequence[str] | None,
    ) -> None:
        functools.update_wrapper(self, function)
        parameters = inspect.signature(function).parameters.values() if numbers or names else ()
        either_way = {index: p.name for index, p in enumerate(parameters) if p.kind is p.POSITIONAL_OR_KEYWORD}
        self._numbers = {*numbers, *(index for index, name in either_way.items() if name in names)}
        self._names = {*names, *(name for index, name in either_way.items() if index in numbers)}
        self._jitted = jax.jit(
            function, static_argnums=sorted(self._numbers), static_argnames=self._names, keep_unused=True
        )
        self._settings = flags.parse(compiler_args)
        self._packages: dict[Any, Package] = {}

    def _compiled(self, traced: Any) -> Package:
        # JAX keeps one jaxpr for each signature that it has traced.
        if traced.jaxpr not in self._packages:
            # For the CPU, JAX would lower linear algebra to calls of LAPACK.
            text = traced.lower(lowering_platforms=("tpu",)).as_text(debug_info=True)
            self._packages[traced.jaxpr] = api.build(api.read_model(text), self._settings)
        return self._packages[traced.jaxpr]

    def package(self, *args: Any, **kwargs: Any) -> Package:
        """The package for these arguments. It takes and returns their flattened arrays."""
        return self._compiled(self._jitted.trace(*args, **kwargs))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        positional = [x for index, x in enumerate(args) if not {index, index - len(args)} & self._numbers]
        keywords = {name: x for name, x in kwargs.items() if name not in self._names}
        arrays = list(map(_to_numpy, jax.tree.leaves((positional, keywords))))
        traced = self._jitted.trace(*args, **kwargs)
        types, structure = jax.tree.flatten(traced.out_info)
        return jax.tree.unflatten(structure, map(_to_jax, self._compiled(traced).run(*arrays), types))


def jit(
    function: Callable[..., Any],
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    compiler_args: str | Sequence[str] | None = None,
) -> Jitted:
    """As `jax.jit`, but the function runs as a Ranvier package. `compiler_args` are the flags of `ranvier compile`."""
    numbers = [static_argnums] if isinstance(static_argnums, int) else list(static_argnums)
    names = [static_argnames] if isinstance(static_argnames, str) else list(static_argnames)
    return Jitted(function, numbers, names, compiler_args)
