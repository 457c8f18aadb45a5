"""Compiles JAX functions, through JAX's own lowering."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ranvier import api, flags
from ranvier.api.weights import weight_names
from ranvier.errors import InputError, UsageError
from ranvier.jax import meshes
from ranvier.jax.kernels import tracing_kernels
from ranvier.runtime import storage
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
    result = jax.random.wrap_key_data(result, impl=like.dtype._impl) if _is_key(like) else result
    # On a mesh with explicit axes, the sharding is part of the type.
    mesh = jax.sharding.get_mesh()
    return jax.device_put(result, like.sharding.spec) if mesh.explicit_axes and like.sharding else result


def _stablehlo(traced: Any) -> str:
    with jax.set_mesh(None):
        plain = meshes.on_one_core(traced.jaxpr, traced.fun_name) if meshes.uses_mesh(traced.jaxpr) else traced
        # For the CPU, JAX would lower linear algebra to calls of LAPACK.
        return str(plain.lower(lowering_platforms=("tpu",)).as_text(debug_info=True))


def _mark(leaf: Any) -> object:
    """Equal on two calls only if the values are. A JAX array never changes, and any other is read."""
    return id(leaf) if isinstance(leaf, jax.Array) else storage.digest(_to_numpy(leaf))


@dataclass
class _Variant:
    package: Package
    names: list[str]
    marks: Sequence[object]
    weights: Sequence[Any]
    """Those that are packed. Holding them keeps their identities from being used again."""


class Jitted:
    """A function that is compiled once for each set of shapes, types and static values."""

    def __init__(
        self,
        function: Callable[..., Any],
        numbers: Sequence[int],
        names: Sequence[str],
        weight_numbers: Sequence[int],
        compiler_args: str | Sequence[str] | None,
    ) -> None:
        functools.update_wrapper(self, function)
        parameters = inspect.signature(function).parameters.values() if numbers or names or weight_numbers else ()
        either_way = {index: p.name for index, p in enumerate(parameters) if p.kind is p.POSITIONAL_OR_KEYWORD}
        self._numbers = {*numbers, *(index for index, name in either_way.items() if name in names)}
        self._names = {*names, *(name for index, name in either_way.items() if index in numbers)}
        self._weights = {*weight_numbers, *(name for index, name in either_way.items() if index in weight_numbers)}
        takes_any = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        for number in weight_numbers:
            if number in self._numbers or number < 0 or not (takes_any or number < len(parameters)):
                problem = f"weight_argnums has {number}, which is static or is no argument of the function"
                raise UsageError("bad-option", f"{problem}. Count the arguments from 0.")
        self._jitted = jax.jit(
            function, static_argnums=sorted(self._numbers), static_argnames=self._names, keep_unused=True
        )
        self._settings = flags.parse(compiler_args)
        self._variants: dict[Any, _Variant] = {}

    def _leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[int, Any]]:
        """The inputs, and the weights by their position among all that JAX flattens."""
        given = [(index, x) for index, x in enumerate(args) if not {index, index - len(args)} & self._numbers]
        named = [(name, kwargs[name]) for name in sorted(kwargs) if name not in self._names]
        leaves = [(key in self._weights, leaf) for key, x in (*given, *named) for leaf in jax.tree.leaves(x)]
        weights = {position: leaf for position, (is_weight, leaf) in enumerate(leaves) if is_weight}
        return [leaf for is_weight, leaf in leaves if not is_weight], weights

    def _traced(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with tracing_kernels():
            return self._jitted.trace(*args, **kwargs)

    def _compiled(self, traced: Any, weights: Mapping[int, Any]) -> Package:
        abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in weights.values())
        marks = [None] if abstract else list(map(_mark, weights.values()))
        # JAX keeps one jaxpr for each signature that it has traced.
        variant = self._variants.get(traced.jaxpr)
        if variant is None or variant.marks != marks:
            arrays = {position: None if abstract else _to_numpy(leaf) for position, leaf in weights.items()}
            if variant is None or abstract:
                model = api.read_model(_stablehlo(traced))
                package, names = api.build(model, self._settings, weights=arrays or None), weight_names(model)
            else:  # A copy, since another thread may be running the old weights.
                package, names = copy.deepcopy(variant.package), variant.names
                package.replace_weights({names[position]: x for position, x in arrays.items() if x is not None})
            variant = self._variants[traced.jaxpr] = _Variant(package, names, marks, list(weights.values()))
        return variant.package

    def package(self, *args: Any, **kwargs: Any) -> Package:
        """The package for these arguments. It takes and returns their flattened arrays, but for the weights."""
        return self._compiled(self._traced(args, kwargs), self._leaves(args, kwargs)[1])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs, weights = self._leaves(args, kwargs)
        arrays = list(map(_to_numpy, inputs))
        traced = self._traced(args, kwargs)
        types, structure = jax.tree.flatten(traced.out_info)
        return jax.tree.unflatten(structure, map(_to_jax, self._compiled(traced, weights).run(*arrays), types))


def jit(
    function: Callable[..., Any],
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    weight_argnums: int | Iterable[int] = (),
    compiler_args: str | Sequence[str] | None = None,
) -> Jitted:
    """As `jax.jit`, but the function runs as a Ranvier package. `compiler_args` are the flags of `ranvier compile`.

    The arguments at `weight_argnums` are packed and uploaded once, and again only when a call gives other values.
    """
    numbers, weights = ([each] if isinstance(each, int) else list(each) for each in (static_argnums, weight_argnums))
    names = [static_argnames] if isinstance(static_argnames, str) else list(static_argnames)
    return Jitted(function, numbers, names, weights, compiler_args)
