"""How a call's arguments map to the flat tensors of a compiled model."""

import dataclasses
import enum
import hashlib
import inspect
import secrets
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ranvier.errors import InputError

_BY_VALUE = (type(None), bool, int, float, complex, str, bytes, slice, range, torch.dtype, torch.device)
_DEPTH = 5
_identities: dict[int, tuple[str, object]] = {}
"""By address, while the object lives. One that cannot say when it dies is kept alive."""


def _spell(value: Any) -> str:
    """Equal for two frozen values only if the model cannot tell them apart."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, _BY_VALUE):
        return repr(value)
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    fingerprint = hashlib.sha256(_contents(value, _DEPTH).encode(errors="replace")).hexdigest()
    return f"the {type(value).__name__} with the fingerprint {fingerprint[:16]}"


def _contents(value: Any, depth: int) -> str:
    """A record of plain values is told by those values. Anything else is told by which object it is."""
    if isinstance(value, (*_BY_VALUE, enum.Enum, np.generic)):
        return repr(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    fields = _fields(value) if depth else None
    if fields is None:
        return _identity(value)
    listed = ", ".join(f"{name}={_contents(field, depth - 1)}" for name, field in fields)
    return f"{type(value).__module__}.{type(value).__qualname__}({listed})"


def _fields(value: Any) -> list[tuple[str, Any]] | None:
    if isinstance(value, list | tuple):
        return [("", item) for item in value]
    if isinstance(value, set | frozenset):
        return [("", item) for item in sorted(value, key=repr)]
    if isinstance(value, dict):
        return [(repr(key), item) for key, item in value.items()]
    if isinstance(value, torch.Tensor | types.ModuleType) or callable(value):
        return None
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return list(vars(value).items()) if getattr(value, "__dict__", None) else None


def _identity(value: Any) -> str:
    """Unlike an address, it is never given to another object, in this process or in one that loads the module."""
    if inspect.ismethod(value):  # Each mention of a method makes a new object.
        return _identity(value.__func__) + _identity(value.__self__)
    if id(value) not in _identities:
        try:
            weakref.finalize(value, _identities.pop, id(value), None)
            _identities[id(value)] = secrets.token_hex(8), None
        except TypeError:
            _identities[id(value)] = secrets.token_hex(8), value
    return _identities[id(value)][0]


def _leaves(name: str, value: Any) -> dict[str, Any]:
    leaves = {name + pytree.keystr(path): leaf for path, leaf in pytree.tree_flatten_with_path(value)[0]}
    for path, leaf in leaves.items():
        if isinstance(leaf, np.ndarray):
            raise InputError("wrong-inputs", f"the argument {path} is a NumPy array. Convert it with torch.from_numpy.")
    return leaves


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(
            inspect.signature(
                function.forward if isinstance(function, torch.nn.Module) else function
            ).parameters.values()
        )
    except (TypeError, ValueError):  # PyTorch's built-in and scripted functions have no signature.
        return []


@dataclass(frozen=True, slots=True)
class Arguments:
    """A path is a parameter's name and then any subscripts, such as `images[0]`."""

    names: tuple[str, ...]
    """Of the parameters that a call may give: first those that it may give by position."""
    positional: int
    tensors: tuple[str, ...]
    """The path of each input of the compiled model."""
    frozen: Mapping[str, str]
    """The value at each other path, from the example or the parameter's default."""
    ignored: tuple[str, ...] = ()
    """Those of `tensors` that the model never looks at, so that anything will do for them."""
    thin: tuple[str, ...] = ()
    """Those of which it needs only the shape, and which may as well have 1 on their last axis."""

    @staticmethod
    def of(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Arguments":
        parameters = _parameters(function)
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        names += [f"argument_{index}" for index in range(len(names), len(args))]
        keywords = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty and p.name not in given}
        leaves = {path: leaf for name, value in given.items() for path, leaf in _leaves(name, value).items()}
        tensors = tuple(path for path, leaf in leaves.items() if isinstance(leaf, torch.Tensor))
        for name, value in defaults.items():
            leaves |= {name + pytree.keystr(path): leaf for path, leaf in pytree.tree_flatten_with_path(value)[0]}
        frozen = {path: _spell(leaf) for path, leaf in leaves.items() if path not in tensors}
        return Arguments(tuple(dict.fromkeys([*names, *keywords, *kwargs])), len(names), tensors, frozen)

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if len(args) > self.positional:
            raise InputError(
                "wrong-inputs",
                f"the model takes {self.positional} positional arguments, and got {len(args)}. "
                f"It was traced with {', '.join(self.tensors)}.",
            )
        given = dict(zip(self.names, args, strict=False))
        if twice := [name for name in kwargs if name in given]:
            raise InputError("wrong-inputs", f"the argument {twice[0]} is given by position and by name. Drop one.")
        return {**given, **kwargs}

    def bind(self, given: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The tensors in `given`, by path. Every other value must be the one that was frozen."""
        tensors = {}
        for name, value in given.items():
            leaves = _leaves(name, value)
            for path, leaf in leaves.items():
                is_tensor = isinstance(leaf, torch.Tensor)
                if path in self.tensors and is_tensor:
                    tensors[path] = leaf
                elif path in self.tensors or _spell(leaf) != self.frozen.get(path, "None"):
                    traced = "a tensor" if path in self.tensors else self.frozen.get(path, "left out")
                    raise InputError(
                        "wrong-inputs",
                        f"the argument {path} is {'a tensor' if is_tensor else _spell(leaf)}, but it was {traced} when "
                        "the model was traced, and only the values of tensors may change. Pass what was traced, or "
                        "trace again with this argument in example_inputs or example_kwargs.",
                    )
            for path, traced in self.frozen.items():
                if (
                    path not in leaves
                    and traced != "None"
                    and (path == name or path.startswith((f"{name}[", f"{name}.")))
                ):
                    problem = f"the argument {path} is missing, but it was {traced} when the model was traced"
                    raise InputError("wrong-inputs", f"{problem}. Pass what was traced, or trace again.")
        return tensors


def split_example(
    function: Any, inputs: Any, keywords: Mapping[str, Any] | None = None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple holds the positional arguments. So does a list, unless `function` has room for only one."""
    kinds = [p.kind for p in _parameters(function) if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    takes_one = len(kinds) == 1 and kinds[0] is not inspect.Parameter.VAR_POSITIONAL
    is_several = type(inputs) is tuple or (type(inputs) is list and not (takes_one and len(inputs) > 1))
    return tuple(inputs) if is_several else () if inputs is None else (inputs,), dict(keywords or {})
