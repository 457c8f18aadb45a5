"""Reads the `.pt2` files that `torch.export.save` writes."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ranvier.base import files
from ranvier.base.dtypes import Array
from ranvier.base.torch_tensors import to_array, to_tensor
from ranvier.errors import InputError
from ranvier.frontends.torch import Captured, to_model
from ranvier.graph.ir import Model
from ranvier.torch.capture import functional, quietly, warn_of_training_mode

__all__ = ["read", "reference"]


def _load(path: files.StrPath) -> ExportedProgram:
    with files.reading(path) as stream, quietly():
        try:
            return torch.export.load(stream)
        except Exception as error:  # PyTorch lets every error of its zip, JSON and pickle readers through.
            cause = str(error).strip().partition("\n")[0]
            advice = "Write it with torch.export.save, in a PyTorch no newer than this one."
            raise InputError("unknown-format", f"cannot read {path} as a .pt2 file: {cause}. {advice}") from error


def _captured(program: ExportedProgram) -> Captured:
    return Captured.of(functional(program), "model")


def read(path: files.StrPath) -> Model:
    """Buffers that the program changes become state. The new values of inputs that it writes follow its outputs."""
    program = _load(path)
    warn_of_training_mode(program)
    captured = _captured(program)
    model = to_model(captured)
    state = {captured.names[node]: to_array(tensor) for node, tensor in captured.state.items()}
    return replace(model, weights={**model.weights, **state})


def reference(path: files.StrPath, arrays: Sequence[Array] | None) -> tuple[list[Array], list[Array]]:
    """The inputs, which by default are the file's example, and eager PyTorch's outputs for them."""
    program = _load(path)
    captured = _captured(program)
    if arrays is not None:
        pairs = zip(arrays, captured.inputs, strict=True)
        tensors = [to_tensor(array, is_complex=node.meta["val"].is_complex()) for array, node in pairs]
    elif program.example_inputs is not None:
        tensors = [x.detach() for x in pytree.tree_leaves(program.example_inputs) if isinstance(x, torch.Tensor)]
    else:
        raise InputError("wrong-inputs", f"{path} holds no example inputs. Give some with --inputs.")
    given = {
        **dict(zip(captured.inputs, tensors, strict=True)),
        **captured.weights,
        **captured.constants,
        **captured.state,
    }
    interpreter = torch.fx.Interpreter(captured.module, garbage_collect_values=False)
    with torch.no_grad():
        interpreter.run(*(given.get(node) for node in captured.module.graph.find_nodes(op="placeholder")))
    written = [captured.updates[node] for node in captured.inputs if node in captured.updates]
    outputs = [interpreter.env[node] for node in (*captured.outputs, *written)]
    return list(map(to_array, tensors)), list(map(to_array, outputs))
