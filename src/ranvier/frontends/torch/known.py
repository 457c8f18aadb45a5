"""Numbers and shapes that come from tensors which depend on no input or weight, such as a padding kept in a buffer.

Export takes every such number for data. Here those tensors are also computed for real, so the model gets the number.
"""

from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from ranvier.frontends.torch.captured import has_values
from ranvier.frontends.torch.loose import memory_of

aten = torch.ops.aten

_SHAPED_BY_VALUES = (torch.nonzero, Tensor.nonzero, torch.where, torch.argwhere, Tensor.argwhere)


class _Known(NamedTuple):
    value: Tensor
    buffers: frozenset[str]
    """Those that it was computed from."""


class KnownNumbers(TorchDispatchMode):
    """Knows what is made from nothing, and from the buffers that are neither in the state dict nor in `changing`."""

    def __init__(self, owner: nn.Module | None, changing: Collection[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._owner = owner or nn.Module()
        saved, state = self._owner.state_dict(), {memory_of(each) for each in changing if isinstance(each, Tensor)}
        self._buffers = {
            name: buffer.clone()
            for name, buffer in self._owner.named_buffers()
            if name not in saved and has_values(buffer) and memory_of(buffer) not in state
        }
        self._known: Any = WeakIdKeyDictionary()
        self._overwritten: set[Hashable] = set()
        self.read: set[str] = set()
        """The buffers behind the numbers that were given out. Those are wrong if the model changes one."""

    def __enter__(self) -> Any:
        """By now export has put fake tensors in the buffers' places."""
        for name, fake in self._owner.named_buffers():
            if name in self._buffers:
                self._known[fake] = _Known(self._buffers.pop(name), frozenset({name}))
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten._local_scalar_dense.default and (value := self.value_of(args[0])) is not None:
            with _disable_current_modes():
                return value.item()
        result = func(*args, **kwargs)
        fakes = [x for x in pytree.tree_leaves(result) if isinstance(x, FakeTensor)]
        if func._schema.is_mutable:
            written = [x for x in pytree.tree_leaves([args[:1], fakes]) if isinstance(x, Tensor)]
            self._overwritten |= {StorageWeakRef(x.untyped_storage()) for x in written}
        elif func in (aten.lift_fresh.default, aten.lift_fresh_copy.default) and has_values(args[0]):
            with _disable_current_modes():
                self._known[result] = _Known(args[0].clone(), frozenset())
        elif fakes:
            self._follow(func, (args, kwargs), fakes)
        return result

    def value_of(self, x: Any) -> Any:
        """The real tensor for a known fake one, and otherwise None."""
        known = self._lookup(x) if isinstance(x, FakeTensor) else None
        self.read |= known.buffers if known else set()
        return known and known.value

    def _lookup(self, fake: Tensor) -> _Known | None:
        known: _Known | None = self._known.get(fake)
        return None if StorageWeakRef(fake.untyped_storage()) in self._overwritten else known

    def _follow(self, func: Any, arguments: Any, results: list[FakeTensor]) -> None:
        leaves = pytree.tree_leaves(arguments)
        operands = [self._lookup(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        known = [operand for operand in operands if operand]
        is_symbolic = any(isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool) for leaf in leaves)
        if len(known) < len(operands) or is_symbolic or torch.Tag.nondeterministic_seeded in func.tags:
            return
        args, kwargs = pytree.tree_map_only(Tensor, lambda fake: self._known[fake].value, arguments)
        with _disable_current_modes():
            values = [x for x in pytree.tree_leaves(func(*args, **kwargs)) if isinstance(x, Tensor)]
        buffers = frozenset().union(*(operand.buffers for operand in known))
        for fake, value in zip(results, values, strict=True):
            self._known[fake] = _Known(value, buffers)


class KnownShapes(TorchFunctionMode):
    """Rewrites the ops whose shape depends on a known tensor, such as `x[mask]`, before export records them."""

    def __init__(self, numbers: KnownNumbers) -> None:
        super().__init__()
        self._numbers = numbers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            items = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(map(_is_mask, items)):
                args = (args[0], tuple(each for item in items for each in self._positions(item)), *args[2:])
        elif func in _SHAPED_BY_VALUES and (results := self._computed(func, args, kwargs)) is not None:
            return results
        elif func in (torch.repeat_interleave, Tensor.repeat_interleave) and len(args) > 1:
            repeats = self._numbers.value_of(args[1])
            if repeats is not None and repeats.numel() > 1:
                with _for_real():
                    kwargs = {"output_size": int(repeats.sum())} | kwargs
        return func(*args, **kwargs)

    def _positions(self, item: Any) -> tuple[Any, ...]:
        return (_is_mask(item) and self._computed(torch.where, (item,), {})) or (item,)

    def _computed(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The results as constants, if the only tensor among the arguments is the first, and is known."""
        if not args or any(isinstance(x, Tensor) for x in pytree.tree_leaves([args[1:], kwargs])):
            return None
        if (value := self._numbers.value_of(args[0])) is None:
            return None
        with _for_real():
            results = pytree.tree_map_only(Tensor, Tensor.numpy, func(value, *args[1:], **kwargs))
        return pytree.tree_map_only(np.ndarray, torch.tensor, results)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype is torch.bool and item.ndim > 0


@contextmanager
def _for_real() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield
