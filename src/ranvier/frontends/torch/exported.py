"""Reads the `.pt2` files that `torch.export.save` writes, by running each through the recorder."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ranvier.base import files
from ranvier.base.torch_tensors import to_array
from ranvier.errors import InputError, UnsupportedError
from ranvier.frontends.torch.captured import has_values, is_static
from ranvier.frontends.torch.recording.answers import unlogged
from ranvier.frontends.torch.recording.session import Recording, record
from ranvier.frontends.torch.recording.take import Subject
from ranvier.frontends.torch.stage import to_model
from ranvier.graph.ir import Model


def load_program(path: files.StrPath) -> ExportedProgram:
    with files.reading(path) as stream, unlogged("torch.export"):
        try:
            return torch.export.load(stream)
        except Exception as error:  # PyTorch lets every error of its zip, JSON and pickle readers through.
            cause = str(error).strip().partition("\n")[0]
            advice = "Write it with torch.export.save, in a PyTorch no newer than this one."
            raise InputError("unknown-format", f"cannot read {path} as a .pt2 file: {cause}. {advice}") from error


class Program:
    """An exported program as a function of its flat tensors, which writes in place whatever the model does."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        self.inputs: dict[str, Tensor] = {}
        """Tensors without values."""
        self.stored: dict[str, Any] = {}
        self._numbers: dict[str, Any] = {}
        placeholders = program.graph.find_nodes(op="placeholder")
        self._names = [spec.target or spec.arg.name for spec in program.graph_signature.input_specs]
        for name, node, spec in zip(self._names, placeholders, program.graph_signature.input_specs, strict=True):
            example = node.meta.get("val")
            if not isinstance(example, Tensor):
                if node.users and not hasattr(spec.arg, "value"):
                    problem = f"the input {name} is not a tensor. Export again with it fixed."
                    raise UnsupportedError("unsupported-type", problem)
                self._numbers[name] = getattr(spec.arg, "value", None)
            elif spec.kind is not InputKind.USER_INPUT:
                self.stored[name] = program.state_dict[name] if name in program.state_dict else program.constants[name]
            elif is_static(example):
                self.inputs[name] = torch.empty(tuple(map(int, example.shape)), dtype=example.dtype, device="meta")
            else:
                problem = f"the input {name} has the dynamic shape {list(example.shape)}"
                raise UnsupportedError("dynamic-shape", f"{problem}. Export without dynamic_shapes.")

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        given = self._numbers | self.stored | dict(zip(self.inputs, tensors, strict=True))
        interpreter = fx.Interpreter(self._program.graph_module)
        interpreter.extra_traceback = False
        with torch.no_grad():
            results = interpreter.run(*(given[name] for name in self._names))
            pairs = [
                x
                for x in zip(results, self._program.graph_signature.output_specs, strict=True)
                if isinstance(x[0], Tensor)
            ]
            outputs = [value.clone() for value, spec in pairs if spec.kind is OutputKind.USER_OUTPUT]
            for name, value in [(spec.target, value.clone()) for value, spec in pairs if spec.target in given]:
                given[name].copy_(value)
        return outputs

    def record(self) -> Recording:
        saved = {name: tensor for name, tensor in self.stored.items() if name in self._program.state_dict}
        return record(
            Subject(
                name="model",
                call=lambda tensors: (self(tensors), None),
                inputs=self.inputs,
                function=None,
                named=saved,
                others={name: tensor for name, tensor in self.stored.items() if name not in saved},
            )
        )


def read_exported(path: files.StrPath) -> Model:
    """Buffers that the program changes become state. The new values of inputs that it writes follow its outputs."""
    recording = Program(load_program(path)).record()
    recording.notify_of_training_mode()
    captured = recording.graph
    model = to_model(captured)
    state = {captured.names[node]: to_array(tensor) for node, tensor in captured.state.items() if has_values(tensor)}
    return replace(model, weights={**model.weights, **state})
