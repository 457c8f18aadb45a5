"""Ops that write a tensor's elements, or change its shape, in place."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ranvier.frontends.torch.recording import variants
from ranvier.frontends.torch.recording.cells import View
from ranvier.frontends.torch.recording.geometry import Geometry
from ranvier.frontends.torch.recording.refusals import Refusal, effect
from ranvier.frontends.torch.recording.shapes import leaves
from ranvier.frontends.torch.recording.tensor import Recorded
from ranvier.frontends.torch.sources import op_name

if TYPE_CHECKING:
    from ranvier.frontends.torch.recording.recorder import Recorder

aten = torch.ops.aten

_FILLS = (aten.fill_, aten.zero_)
_IN_STEP = (
    aten.cumsum,
    aten.cumprod,
    aten.where,
    aten._softmax,
    aten._log_softmax,
    aten.masked_fill_,
    aten.floor_divide_,
)
"""Besides the element-wise ops, those that have read an element before they write in its place."""


def run(recorder: "Recorder", op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    given, plain = variants.by_name(op, args, kwargs), variants.without_writes(op)
    if plain is None:
        problem = f"{op_name(op)} writes in place, and has no form that does not"
        raise Refusal("unsupported-op", f"{problem}. Write it with other ops, or move it out of the model.")
    if torch.Tag.inplace_view in op.tags:
        return reshow(recorder, args[0], recorder.view_of(recorder.run(plain, args, kwargs)))
    names = variants.written_names(op)
    outs = [argument.name for argument in op._schema.arguments if argument.is_out]
    options = {"dtype": given[outs[0]].dtype} if len(outs) == 1 and isinstance(given[outs[0]], Tensor) else {}
    takes_type = given.get("dtype") is None
    # The two forms may differ in their defaults, as `bernoulli_` and `bernoulli` do.
    defaults = {x.name: x.default_value for x in op._schema.arguments if not x.kwarg_only}
    results = recorder.run(plain, *variants.for_op(plain, defaults | given | (options if takes_type else {})))
    results = list(results) if len(plain._schema.returns) > 1 else [results]
    own = len(results) - len(names)
    operands = [recorder.view_of(x) for x in _tensors(given, names)]
    for name, new in zip(names, results[own:], strict=True):
        for target, value in zip(leaves(given[name]), leaves(new), strict=True):
            if target is None:
                continue
            if name in outs and not statically_known_true(sym_eq(target.shape, value.shape)):
                if not all(isinstance(extent, int) for extent in (*target.shape, *value.shape)):
                    problem = f"{op_name(op)} would resize its `out` for some values, and not for others"
                    raise Refusal("dynamic-shape", f"{problem}. Use the op's result, without `out`.")
                resize(recorder, target, value.shape)
            if target.shape != value.shape or not torch.can_cast(value.dtype, target.dtype):
                found, wanted = (f"{x.dtype}{list(x.shape)}" for x in (value, target))
                raise RuntimeError(f"{op_name(op)} cannot write its result, {found}, to {wanted}")
            assign(recorder, op, recorder.view_of(target), recorder.view_of(value), operands)
    returned = [*results[:own], *(given[name] for name in names)][: len(op._schema.returns)]
    return tuple(returned) if len(returned) > 1 else next(iter(returned), None)


def _tensors(given: Mapping[str, Any], but: Sequence[str]) -> list[Tensor]:
    return [x for x in leaves([x for name, x in given.items() if name not in but]) if isinstance(x, Tensor)]


def assign(recorder: "Recorder", op: Any, target: View, value: View, operands: Sequence[View]) -> None:
    """Writes `value`, which `op` computed from `operands`, broadcast and converted to fit."""
    if target.geometry and op.overloadpacket not in _FILLS:
        _check_order(op, target.geometry, [x.geometry for x in operands if x.cell is target.cell and x.geometry])
    fits = target.geometry and value.geometry and _type(target.geometry) == _type(value.geometry)
    node: fx.Node = recorder.read(value if fits else recorder.apply(aten.copy.default, [target, value], {}))
    recorder.write(target, node)


def _type(geometry: Geometry) -> Any:
    return geometry.shape, geometry.dtype


def _check_order(op: Any, target: Geometry, operands: Sequence[Geometry]) -> None:
    """Eager PyTorch reads and writes element by element, so where those meet its result depends on its loops."""
    if target.repeats:
        problem = f"{op_name(op)} writes to a view in which several elements are one in memory"
        raise effect(f"{problem}, so its result is not defined", "Write to a .clone() of the view.")
    is_elementwise = op is aten.copy_.default or any(
        torch.Tag.pointwise in each.tags for each in (op, variants.without_writes(op))
    )
    for operand in operands:
        keeps_ahead = (operand.shape, operand.steps) == (target.shape, target.steps) and operand.offset >= target.offset
        is_safe = keeps_ahead and operand.dtype is target.dtype and (is_elementwise or op.overloadpacket in _IN_STEP)
        if not is_safe and operand.overlaps(target):
            problem = f"{op_name(op)} reads elements that it also overwrites, so its result is not defined"
            raise effect(problem, "Give it a .clone() of the operand.")


def reshow(recorder: "Recorder", tensor: Tensor, view: View) -> Tensor:
    if isinstance(tensor, Recorded):
        tensor.show(view)
    elif view[:2] != recorder.view_of(tensor)[:2]:
        problem = f"it changes the shape or the storage of {recorder.held.name_of(tensor)} in place"
        raise effect(problem, "Use the op's form that gives a new tensor.")
    return tensor


def resize(recorder: "Recorder", tensor: Tensor, shape: Sequence[int], memory_format: Any = None) -> Tensor:
    old = recorder.view_of(tensor)
    if tuple(shape) == tuple(tensor.shape) and memory_format is None:
        return tensor
    if old.geometry is None or memory_format not in (None, torch.contiguous_format):
        raise effect("it resizes a tensor whose layout is not plain", "Make a new tensor.")
    geometry = Geometry.dense(shape, tensor.dtype)._replace(offset=old.geometry.offset)
    if old.cell.is_part:
        raise effect("it resizes a view of a larger tensor", "Make a new tensor.")
    recorder.layouts.rely_on(old)
    if geometry.end <= old.cell.storage_bytes:
        return reshow(recorder, tensor, old._replace(geometry=geometry))
    # The storage grows, and so moves. Its other views do not follow it here.
    size, kept = (count // tensor.itemsize for count in (geometry.end, old.cell.storage_bytes))
    memory = old._replace(geometry=Geometry.dense([kept], tensor.dtype))
    grown = recorder.apply(aten.constant_pad_nd.default, [memory, [0, size - kept]], {})
    if kept:
        old.cell.unwritable = grown.cell.unwritable = "has been enlarged with resize_"
    return reshow(recorder, tensor, grown._replace(geometry=geometry))
