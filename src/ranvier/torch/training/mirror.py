"""Keeps the user's tensors and the device's copies of them alike, without moving either until somebody looks.

After a step, each tensor is *guarded*: its class is swapped for a subclass that notices any use. The first use fetches
the device's value and swaps the class back. Before the next step, a tensor that is no longer guarded is compared with
its checksum, and sent again if it has changed. A tensor whose memory can be reached in another way, such as through a
view or an earlier `state_dict()`, cannot be guarded, and is fetched after every step.
"""

import threading
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from ranvier.base.torch_tensors import to_array
from ranvier.runtime.package import Package

_LINK = "_ranvier_link"
_WITHOUT_VALUES = frozenset(
    {"shape", "size", "ndim", "dim", "numel", "dtype", "device", "is_floating_point", "is_complex", "is_leaf"}
    | {"grad", "requires_grad", "requires_grad_", "__len__", "__hash__", "__torch_function__"}
)


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(np.ascontiguousarray(to_array(tensor)).reshape(-1).view(np.uint8).data)


@dataclass(eq=False)
class _Link:
    mirror: "Mirror"
    name: str
    tensor: Tensor
    type: tuple[torch.Size, torch.dtype]
    checksum: int
    """Of the host's values, when they were last the device's too."""
    is_behind: bool = False


def _link_of(tensor: Tensor) -> _Link | None:
    link: _Link | None = object.__getattribute__(tensor, "__dict__").get(_LINK)
    return link


def _look_at(tensor: Tensor) -> None:
    link = _link_of(tensor)
    if link and link.mirror.user != threading.get_ident():
        link.mirror.release(link)


class _Guard:
    def __getattribute__(self, name: str) -> Any:
        if name not in _WITHOUT_VALUES:
            _look_at(self)  # type: ignore[arg-type]
        return object.__getattribute__(self, name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_property = getattr(func, "__name__", "") in ("__get__", "__set__")
        if getattr(func.__self__ if is_property else func, "__name__", "") not in _WITHOUT_VALUES:
            for leaf in pytree.arg_tree_leaves(*args, **(kwargs or {})):
                if issubclass(type(leaf), _Guard):
                    _look_at(leaf)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class TensorOnDevice(_Guard, Tensor):
    pass


class ParameterOnDevice(_Guard, nn.Parameter):
    pass


_GUARDED: dict[type, type] = {Tensor: TensorOnDevice, nn.Parameter: ParameterOnDevice}
_UNGUARDED = {guarded: plain for plain, guarded in _GUARDED.items()}


def plain_type(tensor: Tensor) -> type:
    return _UNGUARDED.get(type(tensor), type(tensor))


def _can_be_guarded(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    # The tensor and `storage` itself are the two users that a storage must have.
    is_alone = torch._C._storage_Use_Count(storage._cdata) <= 2 and tensor._use_count() <= 1  # type: ignore[attr-defined]
    return is_alone and not storage.is_shared() and type(tensor) in _GUARDED


class Mirror:
    def __init__(self) -> None:
        self.holders: dict[str, Package] = {}
        """For each name that is state, a package that has it."""
        self.user: int | None = None
        self._links: dict[str, _Link] = {}
        self._lock = threading.RLock()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Inside, this thread's uses of a tensor fetch nothing, and those of other threads wait."""
        with self._lock:
            outer, self.user = self.user, threading.get_ident()
            try:
                yield
            finally:
                self.user = outer

    @property
    def on_device(self) -> list[Tensor]:
        return [link.tensor for name, link in self._links.items() if name in self.holders]

    @property
    def linked(self) -> dict[str, Tensor]:
        return {name: link.tensor for name, link in self._links.items()}

    def has_other_types(self, tensors: Mapping[str, Tensor]) -> bool:
        return any(name in self._links and self._links[name].type != (x.shape, x.dtype) for name, x in tensors.items())

    def refresh(self, tensors: Mapping[str, Tensor]) -> dict[str, int]:
        """Sends the state among `tensors` that the host has changed. Gives each one's checksum."""
        for name, tensor in tensors.items():
            link = self._links.get(name)
            if link and _link_of(tensor) is link:
                continue
            for other in filter(None, (link, _link_of(tensor))):
                other.mirror.release(other)
            value = checksum(tensor)
            if name in self.holders and (link is None or link.checksum != value):
                self.holders[name].write_state({name: to_array(tensor)})
            self._links[name] = _Link(self, name, tensor, (tensor.shape, tensor.dtype), value)
        return {name: self._links[name].checksum for name in tensors}

    def guard(self, names: Collection[str], written: Collection[str]) -> None:
        """After a step that has used `names`."""
        for link in map(self._links.__getitem__, names):
            link.is_behind |= link.name in written
            if _link_of(link.tensor) is link:
                continue
            if _can_be_guarded(link.tensor):
                vars(link.tensor)[_LINK] = link
                link.tensor.__class__ = _GUARDED[type(link.tensor)]
            else:
                self.release(link)

    def release(self, link: _Link) -> None:
        """Makes the tensor a plain one, with the device's value."""
        with self.in_use(), torch._C.DisableTorchFunction(), _disable_current_modes():
            if link.is_behind:
                np.copyto(to_array(link.tensor), self.holders[link.name].read_state([link.name])[link.name])
                link.checksum, link.is_behind = checksum(link.tensor), False
            if _link_of(link.tensor) is link:
                link.tensor.__class__ = plain_type(link.tensor)
                del vars(link.tensor)[_LINK]

    def release_all(self) -> None:
        for link in list(self._links.values()):
            self.release(link)

    def clear(self) -> None:
        self.release_all()
        self._links.clear()
        self.holders.clear()
