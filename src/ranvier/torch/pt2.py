"""Eager PyTorch's answer for a `.pt2` file, for `ranvier check`."""

from collections.abc import Sequence

import torch
from torch.utils import _pytree as pytree

from ranvier.base import files
from ranvier.base.dtypes import Array
from ranvier.base.torch_tensors import to_array, to_tensor
from ranvier.errors import InputError
from ranvier.frontends.torch import Program, load_program

__all__ = ["reference"]


def reference(path: files.StrPath, arrays: Sequence[Array] | None) -> tuple[list[Array], list[Array]]:
    """The inputs, which by default are the file's example, and then the outputs and the inputs that are written."""
    exported = load_program(path)
    program = Program(exported)
    if arrays is not None:
        pairs = zip(arrays, program.inputs.values(), strict=True)
        tensors = [to_tensor(array, is_complex=like.is_complex()) for array, like in pairs]
    elif exported.example_inputs is not None:
        tensors = [x.detach() for x in pytree.tree_leaves(exported.example_inputs) if isinstance(x, torch.Tensor)]
    else:
        raise InputError("wrong-inputs", f"{path} holds no example inputs. Give some with --inputs.")
    captured = program.record().graph
    copies = [tensor.clone() for tensor in tensors]
    outputs = program(copies)
    outputs += [tensor for node, tensor in zip(captured.inputs, copies, strict=True) if node in captured.updates]
    return list(map(to_array, tensors)), list(map(to_array, outputs))
