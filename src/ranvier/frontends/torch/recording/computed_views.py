"""Reads and writes a view whose place or shape depends on data, by repeating or undoing the op that made it."""

import operator
from typing import Any

import torch
from torch import fx

from ranvier.frontends.torch.recording import variants
from ranvier.frontends.torch.recording.tape import Tape

aten = torch.ops.aten

_SCATTERS = {aten.select.int: aten.select_scatter.default, aten.slice.Tensor: aten.slice_scatter.default}
_RESHAPES = (aten.view.default, aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
_TRANSPOSES = (aten.t.default, aten.transpose.int, aten.permute.default)


def can_be_written(view: fx.Node) -> bool:
    return view.target in (*_SCATTERS, *_RESHAPES, *_TRANSPOSES)


def _like(tape: Tape, model: fx.Node, op: Any, *args: Any) -> fx.Node:
    node = tape.call(op, args, {}, model.meta["val"])
    if "dynamic" in model.meta:
        node.meta["dynamic"] = True
    return node


def taken_again(tape: Tape, view: fx.Node, parent: fx.Node) -> fx.Node:
    """The same view of another value."""
    source = taken_again(tape, view.all_input_nodes[0], parent) if view.target is operator.getitem else parent
    return _like(tape, view, view.target, source, *view.args[1:])


def written(tape: Tape, view: fx.Node, parent: fx.Node, value: fx.Node) -> fx.Node:
    """`parent`, with `value` in the view's place."""
    op: Any = view.target
    settings = variants.for_op(op, variants.by_name(op, view.args, view.kwargs))[0][1:]
    if op in _SCATTERS:
        return _like(tape, parent, _SCATTERS[op], parent, value, *settings)
    if op in _RESHAPES:
        return _like(tape, parent, aten.reshape_as.default, value, parent)
    if op is aten.permute.default:
        order = [axis % len(settings[0]) for axis in settings[0]]
        settings = [[order.index(axis) for axis in range(len(order))]]
    return _like(tape, parent, op, value, *settings)
