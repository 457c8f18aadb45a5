"""Remembers the Python objects that a function can reach, to say later what has changed and to put it back."""

import functools
import operator
import os
import random
import sys
import sysconfig
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, IntEnum
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ranvier.frontends.torch.recording.draws import is_default_generator
from ranvier.frontends.torch.recording.held import is_plain, memory_of
from ranvier.frontends.torch.recording.tensor import Recorded

Members = dict[Any, Any]
Access = tuple[Callable[[], "Opaque"], Callable[[Any], Any]]

ABSENT: Any = object()
PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, Enum, np.generic, torch.dtype, torch.device)
"""Values that are compared by what they say."""

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_INSTALLED = tuple(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "purelib", "platlib"))
_OPEN_PACKAGES = ("__main__", "types", "argparse", "collections")
_LARGEST_COPIED = 1 << 20


class Scope(IntEnum):
    """How an object is reached. The first that applies counts."""

    MODEL = 0
    FUNCTION = 1
    """Through the variables of the function that is traced."""
    ARGUMENT = 2
    ELSEWHERE = 3
    """Through hooks, and the variables of the model's methods and classes."""


@dataclass(eq=False, slots=True)
class Holder:
    """Something with members that can change: a container, an object's attributes, a variable."""

    path: str
    scope: Scope
    read: Callable[[], Members]
    put: Callable[[Any, Any], None]
    """Sets one member, or removes it if the value is `ABSENT`."""
    before: Members
    container: Any = None

    def name(self, key: Any) -> str:
        return f"{self.path}.{key}".strip(".") if isinstance(key, int | str) else self.path

    def restore(self) -> None:
        if isinstance(self.container, list | deque | set | dict):
            refill(self.container, self.before)
        else:
            for change in self.changes():
                self.put(change.key, change.old)

    def changes(self) -> list["Change"]:
        now, before = self.read(), self.before
        if (
            len(now) == len(before)
            and all(map(operator.is_, now.values(), before.values()))
            and now.keys() == before.keys()
        ):
            return []
        pairs = ((key, before.get(key, ABSENT), now.get(key, ABSENT)) for key in {**before, **now})
        return [Change(self, key, old, new) for key, old, new in pairs if not is_same(old, new)]


@dataclass(frozen=True, eq=False, slots=True)
class Change:
    holder: Holder
    key: Any
    old: Any
    new: Any

    @property
    def name(self) -> str:
        is_sequence = isinstance(self.holder.container, list | deque | set)
        return self.holder.path if is_sequence else self.holder.name(self.key)


@dataclass(frozen=True, slots=True)
class Opaque:
    """The state of something that is not made of Python objects. It is compared by `summary`."""

    summary: Hashable
    state: Any = None


def is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(is_same, old, new))
    if isinstance(old, Opaque):
        return bool(old.summary == new.summary)
    return repr(old) == repr(new) if isinstance(old, PLAIN) else isinstance(old, MethodType) and old == new


def refill(container: Any, members: Members) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in members.items():
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(members.values())


def members_of(container: Any) -> Members:
    if isinstance(container, dict):
        return dict(container.items())
    return {x: x for x in container} if isinstance(container, set | frozenset) else dict(enumerate(container))


def _put_item(container: Any, key: Any, value: Any) -> None:
    if value is ABSENT:
        del container[key]
    else:
        container[key] = value


def _put_attribute(owner: Any, key: str, value: Any) -> None:
    if value is ABSENT:
        delattr(owner, key)
    else:
        (setattr if isinstance(owner, type) else object.__setattr__)(owner, key, value)


def _is_users(file: str | None) -> bool:
    return bool(file) and not str(file).startswith((*_INSTALLED, "<frozen")) and "site-packages" not in str(file)


@functools.lru_cache(maxsize=1024)
def _is_users_class(kind: type) -> bool:
    name = str(kind.__module__)
    is_installed = name.partition(".")[0] in ("ranvier", *sys.stdlib_module_names) and name != "__main__"
    return not is_installed and _is_users(getattr(sys.modules.get(name), "__file__", name))


@functools.lru_cache(maxsize=1024)
def _is_closed(kind: type) -> bool:
    """Loggers, locks, queues, files and the like are no state of a model, and other threads change them."""
    package = str(kind.__module__).partition(".")[0]
    return package in ("ranvier", "_pytest", "tqdm", *sys.stdlib_module_names) and package not in _OPEN_PACKAGES


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[str]:
    slotted = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for base in slotted for name, x in vars(base).items() if isinstance(x, MemberDescriptorType)]


def _names_in(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for x in code.co_consts if isinstance(x, CodeType) for name in _names_in(x))]


class Snapshot:
    """`roots` gives each root its path and scope. `ignored` objects are neither entered nor watched."""

    def __init__(self, roots: list[tuple[str, Any, Scope]], ignored: Mapping[int, Any] | None = None) -> None:
        self.holders: list[Holder] = []
        self.tensors: list[tuple[str, Tensor, Scope]] = []
        self.arrays: list[np.ndarray] = []
        self.layers: dict[int, tuple[str, nn.Module]] = {}
        self.by_container: dict[int, Holder] = {}
        self.places: dict[int, list[Holder]] = {}
        """What holds each tensor, by the tensor's id."""
        self._seen: dict[int, Any] = dict(ignored or {})  # Holding each object keeps its id from being reused.
        self._queues: list[deque[tuple[str, Any]]] = [deque() for _ in Scope]
        for path, root, scope in roots:
            self._queues[scope].append((path, root))
        with torch._C.DisableTorchFunction():
            while (scope := next((scope for scope in Scope if self._queues[scope]), None)) is not None:  # type: ignore[assignment]
                queue = self._queues[scope]
                while queue:
                    path, value = queue.popleft()
                    if id(value) not in self._seen:
                        self._seen[id(value)] = value
                        self._visit(path, value, scope)

    def changes(self) -> list[Change]:
        with torch._C.DisableTorchFunction():
            return [change for holder in self.holders for change in holder.changes()]

    def restore(self) -> None:
        with torch._C.DisableTorchFunction():
            for holder in self.holders:
                if holder.changes():
                    holder.restore()

    def _follow(self, path: str, value: Any, scope: Scope) -> None:
        if not isinstance(value, PLAIN) and value is not ABSENT and id(value) not in self._seen:
            self._queues[scope].append((path, value))

    def _watch(self, path: str, scope: Scope, read: Callable[[], Members], put: Any, container: Any = None) -> Holder:
        holder = Holder(path, scope, read, put, read(), container)
        self.holders.append(holder)
        for value in holder.before.values():
            if issubclass(type(value), Tensor):
                self.places.setdefault(id(value), []).append(holder)
        if container is not None:
            self.by_container[id(container)] = holder
        return holder

    def _enter(self, holder: Holder) -> None:
        for key, value in holder.before.items():
            if not isinstance(value, PLAIN):
                self._follow(holder.name(key), value, holder.scope)

    def _container(self, path: str, value: Any, scope: Scope) -> Holder:
        self._seen[id(value)] = value
        return self._watch(
            path, scope, functools.partial(members_of, value), functools.partial(_put_item, value), value
        )

    def _visit(self, path: str, value: Any, scope: Scope) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self._visit_tensor(path, value, scope)
        elif issubclass(kind, nn.Module):
            self._visit_layer(path, value, scope)
        elif issubclass(kind, dict | list | deque | set):
            self._enter(self._container(path, value, scope))
            self._visit_object(path, value, scope)
        elif issubclass(kind, tuple | frozenset):
            for index, item in enumerate(value):
                self._follow(f"{path}.{index}", item, scope)
        elif issubclass(kind, FunctionType):
            self._visit_function(value, Scope.FUNCTION if scope is Scope.FUNCTION else Scope.ELSEWHERE)
        elif issubclass(kind, MethodType):
            self._follow(path or "self", value.__self__, scope)
            self._follow(path, value.__func__, scope)
        elif issubclass(kind, functools.partial):
            for name, part in {"function": value.func, **dict(enumerate(value.args)), **value.keywords}.items():
                self._follow(f"{path}.{name}".strip("."), part, scope)
        elif issubclass(kind, staticmethod | classmethod | property):
            self._follow(path, getattr(value, "__func__", None) or value.fget, scope)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif not self._visit_opaque(path, value, scope):
            self._visit_object(path, value, scope)

    def _visit_object(self, path: str, value: Any, scope: Scope) -> None:
        kind: Any = type(value)
        if _is_closed(kind) or isinstance(value, ModuleType):
            return
        with suppress(AttributeError):
            self._enter(self._container(path, object.__getattribute__(value, "__dict__"), scope))
        if slots := _slots(kind):

            def read() -> Members:
                return {name: x for name in slots if (x := getattr(value, name, ABSENT)) is not ABSENT}

            self._enter(self._watch(path, scope, read, functools.partial(_put_attribute, value)))
        self._follow("", type(value), Scope.ELSEWHERE)

    def _visit_layer(self, path: str, layer: nn.Module, scope: Scope) -> None:
        scope = Scope.FUNCTION if scope is Scope.ARGUMENT else scope
        self.layers[id(layer)] = path, layer
        if isinstance(layer, torch.jit.ScriptModule):
            self._visit_script(path, layer, scope)
            return
        attributes = self._container(path, vars(layer), scope)
        for name in _REGISTRIES:
            self._enter(self._container(path, attributes.before[name], scope))
        for key, value in attributes.before.items():
            if not isinstance(value, PLAIN):
                self._follow(attributes.name(key), value, Scope.ELSEWHERE if key.endswith("_hooks") else scope)
        self._follow("", type(layer), Scope.ELSEWHERE)

    def _visit_script(self, path: str, layer: Any, scope: Scope) -> None:
        """TorchScript keeps the attributes itself."""
        members = torch._C._jit_debug_module_iterators(layer._c)["named_attributes"]  # type: ignore[attr-defined]
        names = [name for name, value in members if not isinstance(value, torch.ScriptModule | torch.ScriptObject)]

        def read() -> Members:
            values = {name: layer._c.getattr(name) for name in names}
            return {name: tuple(x) if isinstance(x, list) else x for name, x in values.items() if type(x) is not dict}

        self._enter(self._watch(path, scope, read, layer._c.setattr))
        for name, child in layer.named_children():
            self._follow(f"{path}.{name}".strip("."), child, scope)

    def _visit_tensor(self, path: str, tensor: Tensor, scope: Scope) -> None:
        self.tensors.append((path, tensor, scope))
        if isinstance(tensor, Recorded):
            return
        if hasattr(type(tensor), "__tensor_flatten__"):
            parts = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}  # type: ignore[attr-defined]
            several = sum(isinstance(part, Tensor) for part in parts.values()) > 1
            for name, part in parts.items():
                self._follow(f"{path}.{name}" if several else path, part, scope)
        for hooks in tensor._backward_hooks, tensor._post_accumulate_grad_hooks:
            self._follow(f"{path}.hooks", hooks, Scope.ELSEWHERE)

        def read() -> Members:
            members = {"grad": tensor.grad if tensor.is_leaf else None, "requires_grad": tensor.requires_grad}
            hooks = len(tensor._backward_hooks or ()) + len(tensor._post_accumulate_grad_hooks or ())
            return members | {"hooks": hooks, "data": Opaque(memory_of(tensor))}

        def put(key: str, value: Any) -> None:
            if key == "requires_grad" and not tensor.is_leaf:
                tensor.detach_()
            if key in ("grad", "requires_grad"):
                setattr(tensor, key, value)

        if is_plain(tensor):
            self._watch(path, scope, read, put, tensor)

    def _visit_function(self, function: FunctionType, scope: Scope) -> None:
        code = function.__code__
        if function.__globals__.get("__name__", "").partition(".")[0] == "ranvier":
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                self._enter(
                    self._watch(
                        "", scope, functools.partial(_in_cell, name, cell), functools.partial(_put_in_cell, cell)
                    )
                )
        if _is_users(code.co_filename):
            for index, default in enumerate(
                (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
            ):
                self._follow(f"{function.__name__}.defaults.{index}", default, scope)
            self._enter(self._container(function.__name__, vars(function), scope))
            self._visit_variables("", function.__globals__, _names_in(code), scope)

    def _visit_variables(self, path: str, variables: dict[str, Any], names: list[str], scope: Scope) -> None:
        """Only those that the code names."""

        def read() -> Members:
            return {name: variables[name] for name in names if name in variables}

        holder = self._watch(path, scope, read, functools.partial(_put_item, variables))
        self._enter(holder)
        for name, value in holder.before.items():
            if isinstance(value, ModuleType) and not path and _is_users(getattr(value, "__file__", None)):
                self._visit_variables(name, vars(value), names, scope)

    def _visit_class(self, kind: type) -> None:
        if _is_users_class(kind):

            def read() -> Members:
                return {name: x for name, x in vars(kind).items() if not name.startswith("__") or callable(x)}

            self._enter(self._watch(kind.__name__, Scope.ELSEWHERE, read, functools.partial(_put_attribute, kind)))
            for base in kind.__bases__:
                self._follow("", base, Scope.ELSEWHERE)

    def _visit_opaque(self, path: str, value: Any, scope: Scope) -> bool:
        access = _state_access(value)
        if access:
            get, put = access
            self._watch(path, scope, lambda: {"": get()}, lambda _, old: put(old.state))
            self.arrays += [value] if isinstance(value, np.ndarray) else []
        return access is not None


def _in_cell(name: str, cell: CellType) -> Members:
    try:
        return {name: cell.cell_contents}
    except ValueError:  # The variable has no value yet.
        return {}


def _put_in_cell(cell: CellType, _: str, value: Any) -> None:
    _put_attribute(cell, "cell_contents", value)


def _state_access(value: Any) -> Access | None:
    """How to get and to set the state of an array or a generator."""

    def pair(get: Callable[[], Any], put: Callable[[Any], Any], summary: Callable[[Any], Hashable]) -> Access:
        return lambda: Opaque(summary(state := get()), state), put

    if isinstance(value, np.ndarray) and not value.dtype.hasobject and value.flags.writeable:
        if value.nbytes > _LARGEST_COPIED:
            return lambda: Opaque(zlib.crc32(np.ascontiguousarray(value).data)), lambda _: None
        return pair(value.copy, functools.partial(np.copyto, value), np.ndarray.tobytes)
    if isinstance(value, torch.Generator) and not is_default_generator(value):
        return pair(value.get_state, value.set_state, lambda state: state.numpy().tobytes())
    if type(value) is random.Random:
        return pair(value.getstate, value.setstate, hash)
    if isinstance(value, np.random.RandomState):
        return pair(value.get_state, value.set_state, lambda state: (state[1].tobytes(), *state[2:]))
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return pair(lambda: bits.state, functools.partial(setattr, bits, "state"), repr)
    return None


def global_generators() -> Iterator[tuple[str, Any, Scope]]:
    """Roots for what `random.random` and `numpy.random.rand` draw from."""
    yield "the state of Python's random", random.random.__self__, Scope.ELSEWHERE  # type: ignore[attr-defined]
    yield "the state of numpy.random", np.random.rand.__self__, Scope.ELSEWHERE  # type: ignore[attr-defined]
