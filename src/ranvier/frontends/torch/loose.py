"""State that export would lose: assigned buffers, and tensors that a model holds without registering them.

Export takes the latter, such as those of a `StaticCache`, for constants: it runs in-place ops on the real tensors, and
then refuses the graph. Here they are treated as buffers, so that those which the model changes become state.
"""

import re
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from logging import Logger
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ranvier.errors import Notice
from ranvier.frontends.torch.captured import has_values

_WRITES = re.compile(r"\w*[^_]_|__(setitem|i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift))__")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


class UndoWrites(TorchFunctionMode):
    """Remembers the values of the real tensors that are written inside it."""

    def __init__(self) -> None:
        super().__init__()
        self._saved: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_dynamo_compiling():
            name = getattr(func, "__name__", "").partition(".")[0]
            writes = _WRITES.fullmatch(name) or kwargs.get("inplace")
            for tensor in pytree.tree_leaves([args[:1] if writes else (), kwargs.get("out")]):
                if type(tensor) in (Tensor, nn.Parameter) and has_values(tensor):
                    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
                        self._saved.append((tensor, tensor.clone()))
        return func(*args, **kwargs)

    def restore(self) -> None:
        with torch.no_grad():
            for tensor, value in reversed(self._saved):
                tensor.copy_(value)


class BufferAssignments:
    """Export notices `self.buffer = value` only in the outermost module, and silently drops it in any other."""

    def __init__(self, owner: nn.Module | None) -> None:
        layers = [] if owner is None else owner.named_modules()
        self._before = [
            (f"{path}.{key}".lstrip("."), layer._buffers, key, tensor)
            for path, layer in layers
            for key, tensor in layer._buffers.items()
        ]

    def write_in_place(self, results: list[Tensor]) -> list[Tensor]:
        """Turns each assignment since then into a write. Gives `results`, safe from those writes."""
        writes = []
        for name, buffers, key, old in self._before:
            new = buffers[key] if key in buffers else None  # noqa: SIM401  (TorchScript's buffers have no `get`)
            if new is old or new is None:
                continue
            buffers[key] = old
            if old is not None and (new.shape, new.dtype) == (old.shape, old.dtype):
                writes.append((old, new.clone()))
            else:
                message = f"the model gives the buffer {name} another shape or type, which the next call will not see."
                warnings.warn(
                    f"{message} For state, allocate it at its full size before tracing.", Notice, stacklevel=2
                )
        results = [tensor.clone() for tensor in results] if writes else results
        for old, new in writes:
            old.copy_(new)
        return results


def constants_as_buffers(program: ExportedProgram) -> None:
    for spec in program.graph_signature.input_specs:
        if spec.kind is InputKind.CONSTANT_TENSOR:
            spec.kind, spec.persistent = InputKind.BUFFER, False


def _reachable(owner: nn.Module | None) -> Iterator[tuple[str, Any]]:
    """Each object that `owner` holds, directly or not, with its shortest attribute path."""
    seen: dict[int, Any] = {}  # Holding each object keeps its id from being reused.
    queue: deque[tuple[str, Any]] = deque([("", owner)])
    while queue:
        path, value = queue.popleft()
        if id(value) in seen or isinstance(value, type | ModuleType | FunctionType | Logger):
            continue
        seen[id(value)] = value
        yield path.removeprefix("."), value
        members: dict[Any, Any] = {} if isinstance(value, Tensor) else dict(getattr(value, "__dict__", {}))
        if isinstance(value, nn.Module):
            registered = {
                **dict(value._parameters.items()),
                **dict(value._buffers.items()),
                **dict(value._modules.items()),
            }
            members = registered | {key: x for key, x in members.items() if key not in _MODULE_INTERNALS}
        elif isinstance(value, list | tuple | dict):
            members = dict(value.items() if isinstance(value, dict) else enumerate(value))
        queue += [(f"{path}.{key}", x) for key, x in members.items() if not isinstance(x, str | int | float | None)]


def memory_of(tensor: Tensor) -> Hashable:
    """Equal for two tensors that are the same elements."""
    return (
        StorageWeakRef(tensor.untyped_storage()),
        tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
    )


def paths_in(owner: nn.Module | None) -> dict[Hashable, str]:
    """The path of each tensor's memory. Unlike export's names for loose tensors, these hold for every trace."""
    tensors = [(path, x) for path, x in _reachable(owner) if isinstance(x, Tensor) and x.layout is torch.strided]
    return {memory_of(tensor): path for path, tensor in reversed(tensors)}


@contextmanager
def assignments_undone(owner: nn.Module | None) -> Iterator[None]:
    """Export restores the attributes of modules, but leaves its fake tensors in the other objects that they hold."""
    held = [
        (path, x) for path, x in _reachable(owner) if hasattr(x, "__dict__") and not isinstance(x, nn.Module | Tensor)
    ]
    before = [dict(vars(value)) for _, value in held]
    try:
        yield
    finally:
        for (path, value), old in zip(held, before, strict=True):
            fakes = [key for key, x in vars(value).items() if isinstance(x, FakeTensor) and x is not old.get(key)]
            if fakes:
                vars(value).clear()
                vars(value).update(old)
                warnings.warn(
                    f"the model assigns a tensor to {path}.{fakes[0]}, which the next call will not see. For state, "
                    "allocate it before tracing (a StaticCache has early_initialization) and write it in place.",
                    Notice,
                    stacklevel=2,
                )
