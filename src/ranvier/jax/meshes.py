"""Turns a function over a mesh of devices into one for a single core, with the same values.

A sharding changes no value, so it is dropped. `shard_map` becomes a `vmap` over each of its axes, under which the
collectives are sums and gathers of whole arrays.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp
from jax.extend import core, source_info_util

from ranvier.errors import UnsupportedError

Axes = Mapping[Any, int]
"""The size of each axis that is being mapped."""

_KEEP_VALUES = frozenset({"device_put", "mesh_cast", "pvary", "reshard", "sharding_constraint"})
_INLINED = frozenset({"checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"})


def uses_mesh(jaxpr: core.ClosedJaxpr) -> bool:
    variables = [*jaxpr.jaxpr.invars, *(x for equation in _equations(jaxpr.jaxpr) for x in equation.outvars)]
    is_placed = any(hasattr(x.aval, "sharding") and not x.aval.sharding.mesh.empty for x in variables)
    return is_placed or any(each.primitive.name in {"shard_map", *_KEEP_VALUES} for each in _equations(jaxpr.jaxpr))


def on_one_core(jaxpr: core.ClosedJaxpr, name: str) -> Any:
    """Traced anew, as a function of the flat arguments."""

    def function(*arguments: Any) -> Any:
        return _evaluate(jaxpr, {}, *arguments)

    function.__name__ = name
    return jax.jit(function, keep_unused=True).trace(*map(_plain, jaxpr.in_avals))


def _equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _plain(value: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(value.shape, value.dtype, weak_type=value.weak_type)  # type: ignore[no-untyped-call]


def _gathered(constant: Any) -> Any:
    return jax.device_get(constant) if isinstance(constant, jax.Array) and len(constant.devices()) > 1 else constant


def _evaluate(function: Any, axes: Axes, /, *arguments: Any) -> list[Any]:
    jaxpr, constants = (function.jaxpr, function.consts) if isinstance(function, core.ClosedJaxpr) else (function, ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(_gathered, constants), *arguments], strict=True))

    def read(x: Any) -> Any:
        return _gathered(x.val) if isinstance(x, core.Literal) else values[x]

    for equation in jaxpr.eqns:
        names = source_info_util.current_name_stack() + equation.source_info.name_stack
        with source_info_util.user_context(equation.source_info.traceback, name_stack=names):
            results = _apply(equation.primitive, equation.params, list(map(read, equation.invars)), axes)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(primitive: core.Primitive, settings: Mapping[str, Any], operands: list[Any], axes: Axes) -> Sequence[Any]:
    name = primitive.name
    if name in _KEEP_VALUES:
        return operands
    if name in _INLINED:
        return _evaluate(settings.get("jaxpr") or settings["call_jaxpr"], axes, *operands)
    if name == "shard_map":
        return _mapped(settings, operands, axes)
    if settings.get("axis_index_groups"):
        problem = f"{name} has axis_index_groups, and the whole mesh runs on one core"
        raise UnsupportedError("unsupported-op", f"{problem}. Give the groups an axis of the mesh.")
    if name == "psum_invariant":
        return [lax.psum(x, settings["axes"]) for x in operands]  # type: ignore[no-untyped-call]
    if name in _EXCHANGES:
        names = settings["axis_name"] if isinstance(settings["axis_name"], tuple) else (settings["axis_name"],)
        return [_EXCHANGES[name](x, names, axes, settings) for x in operands]
    plain = {key: _without_mesh(value, axes) for key, value in settings.items()}
    results = primitive.bind(*operands, **plain)  # type: ignore[no-untyped-call]
    return results if primitive.multiple_results else [results]


def _without_mesh(setting: Any, axes: Axes) -> Any:
    if isinstance(setting, core.ClosedJaxpr):
        trace = jax.make_jaxpr(partial(_evaluate, setting, axes), axis_env=list(axes.items()))
        return trace(*map(_plain, setting.in_avals))
    if isinstance(setting, core.Jaxpr) and not setting.constvars:
        return _without_mesh(core.ClosedJaxpr(setting, ()), axes).jaxpr
    if isinstance(setting, tuple) and any(isinstance(item, core.ClosedJaxpr) for item in setting):
        return getattr(setting, "_make", tuple)([_without_mesh(item, axes) for item in setting])
    return None if isinstance(setting, jax.sharding.Sharding) else setting


def _everyones(x: Any, names: Sequence[Any]) -> Any:
    """Each shard's `x`, along a new first axis. `vmap` gathers over one axis of the mesh at a time."""
    gathered = x
    for name in reversed(names):
        gathered = lax.all_gather(gathered, name)
    return gathered.reshape(-1, *x.shape)


def _own_part(x: Any, axis: int, names: Sequence[Any], axes: Axes) -> Any:
    size = x.shape[axis] // math.prod(axes[name] for name in names)
    return lax.dynamic_slice_in_dim(x, lax.axis_index(names) * size, size, axis)


def _gather(x: Any, names: Sequence[Any], axes: Axes, settings: Mapping[str, Any]) -> Any:
    join = jnp.concatenate if settings["tiled"] else jnp.stack
    return join(_everyones(x, names), settings["all_gather_dimension"])


def _scatter_sum(x: Any, names: Sequence[Any], axes: Axes, settings: Mapping[str, Any]) -> Any:
    part = _own_part(lax.psum(x, names), settings["scatter_dimension"], names, axes)  # type: ignore[no-untyped-call]
    return part if settings["tiled"] else part.squeeze(settings["scatter_dimension"])


def _all_to_all(x: Any, names: Sequence[Any], axes: Axes, settings: Mapping[str, Any]) -> Any:
    parts = _own_part(_everyones(x, names), settings["split_axis"] + 1, names, axes)
    return jnp.concatenate(parts, settings["concat_axis"])


def _permute(x: Any, names: Sequence[Any], axes: Axes, settings: Mapping[str, Any]) -> Any:
    """JAX numbers the shards in the mesh's order of axes here. A shard that is no target gets zeros."""
    names = tuple(name for name in axes if name in names)
    everyones = _everyones(x, names)
    sources = np.full(len(everyones), len(everyones))
    for source, target in settings["perm"]:
        sources[target] = source
    return jnp.concatenate([everyones, jnp.zeros_like(x)[None]])[sources][lax.axis_index(names)]


_EXCHANGES = {
    "all_gather": _gather,
    "all_gather_invariant": _gather,
    "all_to_all": _all_to_all,
    "ppermute": _permute,
    "reduce_scatter": _scatter_sum,
}


def _mapped(settings: Mapping[str, Any], operands: Sequence[Any], outer: Axes) -> list[Any]:
    manual = settings.get("newly_manual_axes") or settings["manual_axes"]
    own = {name: size for name, size in settings["mesh"].shape.items() if name in manual}
    specs = settings["in_specs"]
    function: Callable[..., Any] = partial(_evaluate, settings["jaxpr"], {**outer, **own})
    for name, size in reversed(own.items()):
        places = tuple(0 if any(name in names for names in _splits(spec, own)) else None for spec in specs)
        function = jax.vmap(function, places, axis_name=name, axis_size=size)
    results = function(*(_into_shards(x, _splits(spec, own), own) for x, spec in zip(operands, specs, strict=True)))
    return [_from_shards(x, _splits(spec, own), own) for x, spec in zip(results, settings["out_specs"], strict=True)]


def _splits(spec: Any, own: Axes) -> list[list[Any]]:
    """For the leading axes of an array, the axes of the mesh that each is split over."""
    if spec.unreduced:
        raise UnsupportedError("unsupported-op", "shard_map has an unreduced value. Sum it with psum.")
    return [[name for name in (each if isinstance(each, tuple) else [each]) if name in own] for each in spec]


def _into_shards(x: Any, splits: Sequence[Sequence[Any]], own: Axes) -> Any:
    """The axes of the mesh that split `x` come first."""
    shape: list[int] = []
    places: dict[Any, int] = {}
    for extent, names in zip(x.shape, splits, strict=False):
        places |= {name: len(shape) + index for index, name in enumerate(names)}
        shape += [*(own[name] for name in names), extent // math.prod(own[name] for name in names)]
    split = jnp.reshape(x, [*shape, *x.shape[len(splits) :]])
    return jnp.moveaxis(split, [places[name] for name in own if name in places], range(len(places)))


def _from_shards(x: Any, splits: Sequence[Sequence[Any]], own: Axes) -> Any:
    """`x` starts with every axis of the mesh. Along one that does not split it, the first shard stands for all."""
    named = [name for name in own if any(name in names for names in splits)]
    x = x[tuple(slice(None) if name in named else 0 for name in own)]
    order, shape = [], []
    for axis, names in zip(range(len(named), x.ndim), [*splits, *[[]] * x.ndim], strict=False):
        order += [*map(named.index, names), axis]
        shape.append(x.shape[axis] * math.prod(own[name] for name in names))
    return jnp.transpose(x, order).reshape(shape)
