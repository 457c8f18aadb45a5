"""Works out the shapes, strides and types of an op's results, with PyTorch's fake tensors."""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.symbolic_shapes import _constrain_range_for_size

from ranvier.frontends.torch.captured import is_static, varying_axes
from ranvier.frontends.torch.recording.cells import View
from ranvier.frontends.torch.recording.geometry import Geometry
from ranvier.frontends.torch.recording.numbers import SYMBOLS, Numbers
from ranvier.frontends.torch.recording.tape import Tape

aten = torch.ops.aten

_UNIQUE = (aten._unique2.default, aten._unique.default, aten.unique_dim.default, aten.unique_consecutive.default)
_RECURRENT = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """An op's arguments or results, with each leaf changed. A `View` is a leaf."""
    if isinstance(value, dict):
        return {key: mapped(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, View):
        return [mapped(change, item) for item in value]
    return change(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, value)
    return found


def geometry_of(example: Tensor) -> Geometry | None:
    if example.layout is not torch.strided or not is_static(example):
        return None
    return Geometry.of(example) if is_placed(example) else Geometry.dense(tuple(map(int, example.shape)), example.dtype)


def is_placed(example: Tensor) -> bool:
    """Whether its strides and offset are known."""
    numbers = [*example.stride(), example.storage_offset()] if example.layout is torch.strided else []
    return not any(isinstance(x, torch.SymInt) and x.node.expr.free_symbols for x in numbers)


class Inferred(NamedTuple):
    results: Any
    """With fake tensors. The offset of a view counts from its operand's."""
    is_aliased: bool
    """Whether a result has an operand's storage."""


class Shapes:
    def __init__(self, tape: Tape, numbers: Numbers) -> None:
        self._tape, self._numbers = tape, numbers
        self._known: dict[Hashable, Inferred] = {}

    def infer(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Inferred:
        """The tensors among the arguments are views."""
        operands = leaves([args, kwargs])
        if any(isinstance(x, SYMBOLS) or (isinstance(x, View) and not x.geometry) for x in operands):
            return self._run(op, args, kwargs, is_symbolic=True)
        # Unlike ==, a text tells 1 from 1.0.
        plain = mapped(lambda x: _placed(x)._replace(offset=0) if isinstance(x, View) else x, [args, kwargs])
        key = op, repr(plain), torch.get_default_dtype()
        if key in self._known:
            return self._known[key]
        if op in _RECURRENT:
            inferred = self._recurrent(op, args)
        elif op.name() == "aten::_grouped_mm":
            inferred = self._grouped(args)
        else:
            inferred = self._run(op, args, kwargs)
        if is_static(inferred.results):
            self._known[key] = inferred
        return inferred

    def _recurrent(self, op: Any, args: Sequence[Any]) -> Inferred:
        """From a single step, since PyTorch would go through them all."""
        x, batch_first = args[0].geometry, args[-1]
        time_major = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]
        step = args[0]._replace(geometry=Geometry.dense((1, time_major[1], x.shape[2]), x.dtype))
        first = self._run(op, [step, *args[1:-1], False], {}).results[0]
        states = [self._tape.example(Geometry.dense(_placed(state).shape, first.dtype)) for state in leaves(args[1])]
        whole = Geometry.dense((*time_major, first.shape[2]), first.dtype)
        if batch_first:
            shape, strides = ((sizes[1], sizes[0], sizes[2]) for sizes in whole[:2])
            whole = Geometry(shape, strides, 0, whole.dtype)
        return Inferred([self._tape.example(whole), *states], False)

    def _grouped(self, args: Sequence[Any]) -> Inferred:
        """The CPU takes any float type and sizes, but the fake kernel only those of a GPU."""
        left, right, *others = (_placed(x).shape if isinstance(x, View) else x for x in args)
        groups = others[0] if len(left) == len(right) == 2 else left[:1] if len(left) == len(right) else ()
        return Inferred(
            self._tape.example(Geometry.dense((*groups, left[-2], right[-1]), args[0].geometry.dtype)), False
        )

    def _run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *, is_symbolic: bool = False) -> Inferred:
        def example(x: Any) -> Any:
            if isinstance(x, View):
                return self._tape.example(x.geometry) if x.geometry else x.cell.value.meta["val"]
            return x

        args, kwargs = mapped(example, [args, kwargs])
        mode = self._tape.mode
        mode.epoch += 1  # Examples are shared, so what was learnt of one's values holds for no other use of it.
        self._numbers.is_inferring = True
        try:
            with mode, enable_python_dispatcher() if is_symbolic else nullcontext():
                results = _sliced(mode, *args) if op is aten.slice.Tensor and is_symbolic else op(*args, **kwargs)
                if op in _UNIQUE:  # PyTorch 2.9 gives the inverse and the counts the type of the values.
                    results = [results[0], *(x.long() for x in results[1:])]
        finally:
            self._numbers.is_inferring = False
        return Inferred(results, not _storages(results).isdisjoint(_storages([args, kwargs])))


def _sliced(mode: Any, x: Tensor, axis: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    """A part of an axis that varies gets a size of its own. Older PyTorch takes the axis to be long enough."""
    are_plain = all(isinstance(each, int | None) for each in (start, end, step))
    if axis % x.ndim not in varying_axes(x) or not are_plain or (not start and end in (None, sys.maxsize)):
        return aten.slice(x, axis, start, end, step)
    shape: list[Any] = list(x.shape)
    strides = list(x.stride())
    shape[axis], strides[axis] = mode.shape_env.create_unbacked_symint(), strides[axis] * step
    start, end = start or 0, sys.maxsize if end is None else end
    most = end - start if (start < 0) == (end < 0) else -start if start < 0 else sys.maxsize
    _constrain_range_for_size(shape[axis], min=0, max=max(most, 2) if most < 1 << 32 else None)
    return torch.empty_strided(shape, strides, dtype=x.dtype)


def _placed(view: View) -> Geometry:
    assert view.geometry
    return view.geometry


def _storages(value: Any) -> set[int]:
    return {x.untyped_storage()._cdata for x in leaves(value) if isinstance(x, Tensor) and x.layout is torch.strided}
