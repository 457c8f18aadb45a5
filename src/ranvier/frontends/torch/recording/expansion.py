"""Records a decomposition: a function of tensors that has no effects to audit."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ranvier.frontends.torch.recording.answers import answering, settings
from ranvier.frontends.torch.recording.calls import Calls
from ranvier.frontends.torch.recording.geometry import Geometry
from ranvier.frontends.torch.recording.held import Catalogue
from ranvier.frontends.torch.recording.recorder import Recorder
from ranvier.frontends.torch.recording.tensor import Recorded
from ranvier.frontends.torch.recording.values import for_real


def record_function(function: Callable[..., Sequence[Any]], examples: Sequence[Tensor]) -> fx.GraphModule:
    """The graph takes tensors of the examples' shapes and types. Results that are not tensors stay as they are."""
    geometries = [Geometry.dense(tuple(map(int, x.shape)), x.dtype) for x in examples]
    with settings(), torch.no_grad(), torch._C._DisableAutocast():
        recorder = Recorder(Catalogue({}, (), ()), None)
        tape = recorder.tape
        parameters = [tape.placeholder(tape.example(geometry)) for geometry in geometries]
        tensors = [Recorded(recorder, recorder.cells.new(*pair)) for pair in zip(parameters, geometries, strict=True)]
        recorder.begin_call()
        try:
            with recorder.active(), answering(True, []), Calls(recorder):
                results = function(*tensors)
        finally:
            recorder.draws.restore()
        with for_real():
            outputs = [recorder.read(recorder.view_of(x)) if isinstance(x, Tensor) else x for x in results]
            return tape.cut(parameters, outputs, tape.assertions, recorder.placeholders())[0]
