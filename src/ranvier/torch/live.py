"""Tensors whose values are on the device. They are read each time that they are used, and a write goes through."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ranvier.torch.errors import InputRuntimeError

_aten = torch.ops.aten
_COPIES = (_aten.clone.default, _aten._to_copy.default)


class Source(ABC):
    """Where a live tensor, and each view of it, has its values."""

    name: str
    shape: Sequence[int]
    dtype: torch.dtype
    opaque: str | None = None
    """If the values can only be copied whole, why."""

    @abstractmethod
    def read(self) -> Tensor:
        """A contiguous copy."""

    @abstractmethod
    def write(self, value: Tensor) -> None: ...

    def tensor(self) -> "LiveTensor":
        return LiveTensor(self, torch.empty(self.shape, dtype=self.dtype, device="meta"))


class LiveTensor(Tensor):
    source: Source
    geometry: Tensor
    """On the meta device: which of the source's elements this tensor views."""

    @staticmethod
    def __new__(cls, source: Source, geometry: Tensor) -> "LiveTensor":
        with torch.inference_mode(False):
            tensor: LiveTensor = Tensor._make_wrapper_subclass(
                cls, geometry.shape, geometry.stride(), geometry.storage_offset(), dtype=geometry.dtype, storage_size=0
            )
        tensor.source, tensor.geometry = source, geometry
        return tensor

    @property
    def is_whole(self) -> bool:
        same_type = (self.geometry.shape, self.geometry.dtype) == (tuple(self.source.shape), self.source.dtype)
        return same_type and self.geometry.is_contiguous() and not self.geometry.storage_offset()

    def _within(self, whole: Tensor) -> Tensor:
        view = self.geometry
        storage = whole.untyped_storage()
        return torch.empty(0, dtype=view.dtype).set_(storage, view.storage_offset(), view.shape, view.stride())

    def _refuse(self, action: str, reason: str) -> InputRuntimeError:
        return InputRuntimeError("on-device", f"cannot {action} {self.source.name}: {reason}")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.source.name}>" if self.source.opaque else repr(plain(self))

    def __format__(self, spec: str) -> str:
        return format(plain(self), spec)

    def tolist(self) -> Any:
        return self.clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = plain(self).numpy()
        array.flags.writeable = False  # A write to this copy would be lost.
        return array

    def data_ptr(self) -> int:
        raise self._refuse("take the address of", "it is on the device. Use .clone() for a copy on the host.")

    def __dlpack__(self, **_: Any) -> Any:
        return self.data_ptr()

    def share_memory_(self) -> "LiveTensor":
        raise self._refuse("share the memory of", "it is on the device. Use .clone() for a copy on the host.")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return plain(self)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise self._refuse("change the shape or type of", "both were fixed when tracing. Trace the model again.")
        if value is not self:
            self.detach().copy_(value.detach())

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.namespace == "ranvier" or func.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
            return func.decompose(*args, **kwargs)  # In inference mode these arrive whole.
        live = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        if torch.Tag.inplace_view in func.tags:
            raise live[0]._refuse("change the shape of", "it was fixed when tracing.")
        for tensor in live:
            if tensor.source.opaque and not _copies_whole(func, args, kwargs, tensor):
                raise tensor._refuse(f"apply {func.overloadpacket.__name__} to", tensor.source.opaque)
        if func.is_view and isinstance(args[0], cls):
            views = func(args[0].geometry, *args[1:], **kwargs)
            if not any(view.is_conj() or view.is_neg() for view in pytree.tree_leaves(views)):
                return pytree.tree_map(lambda view: cls(args[0].source, view), views)
        return _on_copies(func, args, kwargs)


def _copies_whole(func: Any, args: Any, kwargs: Any, tensor: LiveTensor) -> bool:
    if func is _aten.copy_.default:
        return all((x.shape, x.dtype) == (tensor.shape, tensor.dtype) for x in args[:2])
    return func in (*_COPIES, _aten.detach.default, _aten.alias.default) and kwargs.get("dtype") in (None, tensor.dtype)


def _on_copies(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Runs `func` on the host, and writes back what it changed."""
    schema: Any = func._schema  # type: ignore[attr-defined]
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    targets = [given.get(x.name) for x in schema.arguments if x.alias_info and x.alias_info.is_write]
    written = [leaf for leaf in pytree.tree_leaves(targets) if isinstance(leaf, LiveTensor)]
    wholes: dict[Source, Tensor] = {}
    if func in (_aten.copy_.default, _aten.zero_.default, _aten.fill_.Scalar) and written and written[0].is_whole:
        others = [leaf for leaf in args[1:] if isinstance(leaf, LiveTensor) and leaf.source is written[0].source]
        if not others:  # The old values are not needed, and there may be none.
            wholes[written[0].source] = torch.empty(written[0].shape, dtype=written[0].dtype)
    originals: dict[int, tuple[Tensor, LiveTensor]] = {}

    def on_host(tensor: LiveTensor) -> Tensor:
        if tensor.source not in wholes:
            wholes[tensor.source] = tensor.source.read()
        copy = tensor._within(wholes[tensor.source])
        originals[id(copy)] = copy, tensor
        return copy

    args, kwargs = pytree.tree_map_only(LiveTensor, on_host, (args, kwargs))
    result = func(*args, **kwargs)
    for source in {tensor.source for tensor in written}:
        source.write(wholes[source])
    return pytree.tree_map_only(Tensor, lambda x: originals[id(x)][1] if id(x) in originals else x, result)


def plain(tensor: Tensor) -> Tensor:
    """`tensor`, or if it is live a copy on the host."""
    return tensor._within(tensor.source.read()) if isinstance(tensor, LiveTensor) else tensor
