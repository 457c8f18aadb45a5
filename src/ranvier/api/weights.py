"""Makes weights of a model's parameters, so that they are packed and uploaded once."""

import os
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ranvier.base import files
from ranvier.base.dtypes import Array
from ranvier.base.files import StrPath
from ranvier.errors import InputError
from ranvier.graph import build, ops
from ranvier.graph.ir import Graph, Model, Node, located, substituted
from ranvier.runtime import boundary, storage
from ranvier.runtime.failures import reporting

Weights = Mapping[Any, Any] | StrPath
"""Arrays by name or by position, or a `.npz` file, a safetensors file, or a folder of safetensors files."""


def bind(model: Model, weights: Weights) -> Model:
    """A key may name one of the model's own weights or state, as in a `.pt2` file, or else a parameter.

    A parameter that is given `None` becomes a weight without a value.
    """
    if isinstance(weights, str | os.PathLike):
        weights = _read_npz(weights) if os.fspath(weights).endswith(".npz") else storage.read_safetensors(weights)
    if not isinstance(weights, Mapping):
        problem = f"weights is a {type(weights).__name__}"
        raise InputError("wrong-weights", f"{problem}. Give a dict by name or position, or a safetensors file.")
    parameters = model.graph.parameters
    own = {node.op.name: node for node in model.graph.nodes if isinstance(node.op, ops.Weight)}
    own |= {_name(parameters[index]): parameters[index] for index in model.state}
    if own:  # A checkpoint may hold tensors that this program does not read.
        if missing := [name for name in own if name not in weights and name not in model.weights]:
            raise InputError("wrong-weights", f"no value was given for {missing[0]}. Give all the model's weights.")
        if weights and own.keys().isdisjoint(weights):
            raise InputError("wrong-weights", f"no name is that of one of the model's weights, such as {min(own)}.")
        values = {
            name: _checked(weights[name], name, node, is_complex=True) for name, node in own.items() if name in weights
        }
        return replace(model, weights={**model.weights, **values})
    places = _places(model)
    chosen: dict[int, Array | None] = {}
    for key, value in weights.items():
        if (index := places.get(key)) is None:
            listed = ", ".join(map(_name, parameters[:4])) + (", ..." if len(parameters) > 4 else "")
            problem = f"the model has no parameter {key!r}. It has {len(parameters)}: {listed}"
            raise InputError("wrong-weights", f"{problem}. Give each weight by its name, or its position from 0.")
        if index in chosen:
            raise InputError("wrong-weights", f"{_name(parameters[index])} is given twice.")
        node = parameters[index]
        chosen[index] = None if value is None else _checked(value, _name(node), node, index in model.complex_inputs)
    return _with_weights(model, chosen)


def _read_npz(path: StrPath) -> dict[str, Array]:
    with files.reading(path) as stream:
        try:
            return dict(np.lib.npyio.NpzFile(stream))
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError("wrong-weights", f"cannot read arrays from {path}: {error}.") from None


def _name(parameter: Node) -> str:
    assert isinstance(parameter.op, ops.Parameter)
    return parameter.op.name or str(parameter.op.index)


def _places(model: Model) -> dict[int | str, int]:
    """XLA calls the parameter `x` `x.1`, and either will do. In a file, a position is written as text."""
    names = {index: _name(node) for index, node in enumerate(model.graph.parameters) if index != model.seed}
    stems = {index: re.sub(r"\.\d+$", "", name) for index, name in names.items()}
    counts = Counter(stems.values())
    places: dict[int | str, int] = {stem: index for index, stem in stems.items() if counts[stem] == 1}
    places |= {key: index for index in names for key in (index, str(index))}
    return places | {name: index for index, name in names.items()}


def _checked(value: object, name: str, node: Node, is_complex: bool = False) -> Array:
    port = {"name": name, "shape": list(node.shape), "dtype": node.dtype.value, "complex": is_complex}
    with reporting("wrong-weights"):
        return boundary.checked(value, port)


def weight_names(model: Model) -> list[str]:
    """What each parameter is called once it is a weight."""
    names = [_name(node) for node in model.graph.parameters]
    return names if len(set(names)) == len(names) else list(map(str, range(len(names))))


def _with_weights(model: Model, values: Mapping[int, Array | None]) -> Model:
    old, names = model.graph.parameters, weight_names(model)
    numbers = {index: number for number, index in enumerate(i for i in range(len(old)) if i not in values)}
    new = {}
    for index, node in enumerate(old):
        with located(node.source):
            if index in values:
                new[node] = build.weight(names[index], node.shape, node.dtype)
            else:
                new[node] = build.parameter(numbers[index], node.shape, node.dtype, _name(node))
    if indices := [names[limit.parameter] for limit in model.limits if limit.parameter in values]:
        raise InputError("wrong-weights", f"{indices[0]} is checked as an index on each run, so it must stay an input.")
    return replace(
        model,
        graph=Graph(tuple(new[old[index]] for index in numbers), tuple(substituted(model.graph.outputs, new))),
        weights={names[index]: value for index, value in values.items() if value is not None},
        complex_inputs=frozenset(numbers[index] for index in model.complex_inputs if index in numbers),
        aliases={output: numbers[index] for output, index in model.aliases.items() if index in numbers},
        limits=tuple(replace(limit, parameter=numbers[limit.parameter]) for limit in model.limits),
        seed=None if model.seed is None else numbers[model.seed],
    )
