"""Catches the calls of kernels while a model is traced, and learns their results from the simulator's trace."""

import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum
from functools import cache, wraps
from typing import Any

import numpy as np

from ranvier import sim
from ranvier.base.affine import row_major
from ranvier.base.dtypes import Array, DType
from ranvier.errors import UnsupportedError
from ranvier.frontends.nki.bundle import Operand, bundle
from ranvier.graph.handwritten import IMPORTS, Handwritten, Output, Type
from ranvier.sim.arguments import map_tensors
from ranvier.sim.kernel import Kernel
from ranvier.sim.objects import NKIObject
from ranvier.sim.settings import current_settings
from ranvier.sim.tensor import NkiTensor
from ranvier.sim.trace import Storage, walk
from ranvier.sim.tracer import is_tracing

Handler = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]
"""Given a kernel and its arguments. It may decline with `NotImplemented`."""

_RANDOM = ("rng", "rand", "dropout", "set_rng_seed")

_handler: ContextVar[Handler | None] = ContextVar("handler", default=None)
_known: dict[str, Handwritten] = {}


@dataclass(frozen=True)
class Read:
    kernel: Handwritten
    returned: Any
    """What the kernel returns, with an `Operand` for each tensor. Those count the operands, and then the outputs."""

    def deliver(self, tensors: Sequence[Any]) -> Any:
        return _filled(self.returned, tensors)


def _filled(value: Any, tensors: Sequence[Any]) -> Any:
    return map_tensors(value, lambda x: isinstance(x, Operand), lambda x: tensors[x.number])


def known(key: str) -> Handwritten:
    """A framework's graph holds only the key, so that no model file can bring code to run while it is compiled."""
    if key not in _known:
        problem = "the model calls an NKI kernel that another process traced"
        raise UnsupportedError("unsupported-kernel", f"{problem}. Give the function itself to `trace` or `jit`.")
    return _known[key]


@contextmanager
def intercepting(handler: Handler | None) -> Iterator[None]:
    _intercept(Kernel)
    if jit := getattr(sys.modules.get("nki"), "jit", None):
        _intercept(_kernel_class(jit))
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


@cache
def _kernel_class(jit: Callable[..., Any]) -> type:
    def nothing() -> None:
        pass

    return type(jit(nothing))


@cache
def _intercept(kind: Any) -> None:
    """NKI has no hook for another framework. Outside `intercepting`, a call is as it was."""
    launch = kind.__call__

    @wraps(launch)
    def call(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        handler = _handler.get()
        result = NotImplemented if handler is None or is_tracing() else handler(kernel, args, kwargs)
        return launch(kernel, *args, **kwargs) if result is NotImplemented else result

    kind.__call__ = call


def read_call(
    kernel: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    is_tensor: Callable[[Any], bool],
    type_of: Callable[[Any], Type],
) -> tuple[Read | None, list[Any]]:
    """Also gives the tensors among the arguments. A call without any is not read."""
    tensors: list[Any] = []

    def operand(tensor: Any) -> Operand:
        tensors.append(tensor)
        return Operand(len(tensors) - 1)

    args, kwargs = map_tensors((args, kwargs), is_tensor, operand)
    if not tensors:
        return None, []
    text, entry = bundle(kernel.func, args, kwargs, len(tensors))
    types, cores = tuple(map(type_of, tensors)), getattr(kernel, "lnc", None) or 1
    if unfit := next((dtype for _, dtype in types if dtype.bits == 64), None):
        problem = f"the kernel {kernel.func.__name__} is given a {unfit.value} tensor"
        raise UnsupportedError("unsupported-kernel", f"{problem}. Convert it to 32 bits first.")
    target = current_settings().resolve_target().name
    try:
        read = _read(kernel.func.__name__, text, entry, types, cores, target)
    except sim.KernelError:
        if isinstance(kernel, Kernel):  # The kernel's own trace names its own lines.
            args, kwargs = _filled((args, kwargs), _specs(types))
            with sim.configured(target, lnc=cores):
                sim.trace_kernel(kernel, *args, **kwargs)
        raise
    _known[read.kernel.key] = read.kernel
    return read, tensors


def _specs(types: Sequence[Type]) -> list[sim.Spec]:
    return [sim.Spec(shape or (1,), dtype.value) for shape, dtype in types]


def _entry(text: str, name: str) -> Any:
    return getattr(sim.load_module(f"{IMPORTS}\n\n{text}"), name)


@cache
def _read(name: str, text: str, entry: str, types: tuple[Type, ...], cores: int, target: str) -> Read:
    function, seen = _entry(text, entry), []

    def probe(*tensors: NkiTensor) -> Any:
        seen.append(function(*tensors))
        return seen[-1]

    with sim.configured(target, lnc=cores), warnings.catch_warnings(action="ignore", category=sim.KernelWarning):
        trace = sim.trace_kernel(Kernel(probe), *_specs(types))
    steps = [instruction for core in trace.cores for instruction, _ in walk(core.body)]
    if draw := next((step.op for step in steps if step.op.startswith(_RANDOM)), None):
        problem = f"the kernel {name} uses {draw}, whose generator a compiled model cannot keep in step"
        raise UnsupportedError("unsupported-kernel", f"{problem}. Draw outside it, and pass the numbers in.")
    written = {access.storage for step in steps if step.op != "core_barrier" for access in step.writes}
    numbers: dict[Storage, int] = {storage: number for number, storage in enumerate(trace.arguments)}
    outputs = [Output("", *types[number], number) for storage, number in numbers.items() if storage in written]
    shapes = {storage: storage.shape for storage in numbers}
    for path, tensor in _tensors(seen[0], ""):
        storage = tensor.storage
        if storage not in numbers:
            numbers[storage], shapes[storage] = len(types) + len(outputs), tensor.shape
            outputs.append(Output(path, tensor.shape, _element_type(name, tensor.dtype)))
        if tensor.shape != shapes[storage] or not _is_whole(tensor):
            problem = f"the kernel {name} returns a view of a tensor"
            raise UnsupportedError("unsupported-kernel", f"{problem}. Return the whole, and take the view outside.")
    returned = map_tensors(seen[0], lambda x: isinstance(x, NkiTensor), lambda x: Operand(numbers[x.storage]))
    return Read(Handwritten(name, text, entry, types, tuple(outputs), cores, target), returned)


def _is_whole(tensor: NkiTensor) -> bool:
    axes = zip(tensor.shape, tensor.strides, row_major(tensor.shape), strict=True)
    in_order = all(extent == 1 or stride == dense for extent, stride, dense in axes)
    is_all = math.prod(tensor.shape) == math.prod(tensor.storage.shape)
    return in_order and is_all and tensor.dtype == tensor.storage.dtype


def _element_type(kernel: str, name: str) -> DType:
    try:
        return DType(name)
    except ValueError:
        problem = f"the kernel {kernel} returns {name}, which a model cannot hold"
        raise UnsupportedError("unsupported-kernel", f"{problem}. Return another type.") from None


def _tensors(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each tensor in `value`, with the subscripts that lead to it."""
    if isinstance(value, NkiTensor | np.ndarray):
        yield path, value
    elif isinstance(value, tuple | list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(item, f"{path}[{key!r}]")
    elif isinstance(value, NKIObject) and not isinstance(value, Enum):
        for key, item in vars(value).items():
            yield from _tensors(item, f"{path}.{key}")


def simulate(kernel: Handwritten, arrays: Sequence[Array]) -> list[Array]:
    """The values of its outputs."""
    copies = [array.reshape(array.shape or (1,)).copy() for array in arrays]
    with sim.configured(kernel.target, lnc=kernel.cores), intercepting(None):
        returned = Kernel(_entry(kernel.text, kernel.entry))(*copies)
    found = dict(_tensors(returned, ""))
    return [(found[x.path] if x.operand is None else copies[x.operand]).reshape(x.shape) for x in kernel.outputs]
