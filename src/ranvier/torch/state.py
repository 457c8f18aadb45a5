"""Makes state of tensors that the model does not itself write, as the vendor's `input_output_aliases` does."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, fx, nn

from ranvier.errors import InputError
from ranvier.frontends.torch import Captured, is_static, memory_of


def with_aliases(
    captured: Captured, aliases: Mapping[Tensor, int], inputs: Sequence[Tensor]
) -> tuple[Captured, dict[int, str]]:
    """Makes state of each key, with the output of that index as its new value. Also gives each such output's state."""
    known = {
        **dict(zip(captured.inputs, inputs, strict=True)),
        **captured.weights,
        **captured.constants,
        **captured.state,
    }
    state, updates, aliased = dict(captured.state), dict(captured.updates), {}
    for tensor, index in aliases.items():
        found = [node for node in known if isinstance(tensor, Tensor) and memory_of(known[node]) == memory_of(tensor)]
        if not found:
            problem = "a key of input_output_aliases is neither an example input nor a parameter or buffer of the model"
            raise InputError("wrong-state", f"{problem}. Use the very tensor that the model holds.")
        old = max(found, key=lambda node: (known[node] is tensor, len(node.users)))
        name = captured.names[old]
        if not isinstance(index, int) or not 0 <= index < len(captured.outputs) or index in aliased:
            problem = f"{name} is aliased to output {index!r}, and the model returns {len(captured.outputs)} tensors"
            raise InputError("wrong-state", f"{problem}. Give each state an output of its own, counting from 0.")
        new = captured.outputs[index].meta["val"]
        if not is_static(new) or (new.shape, new.dtype) != (tensor.shape, tensor.dtype):
            problem = (
                f"{name} is {tensor.dtype}{list(tensor.shape)}, but output {index} is {new.dtype}{list(new.shape)}"
            )
            raise InputError("wrong-state", f"{problem}. State must keep its shape and type.")
        state[old], updates[old], aliased[index] = tensor, captured.outputs[index], name
    outputs = [node for index, node in enumerate(captured.outputs) if index not in aliased]
    return replace(_with_state(captured, state, updates), outputs=outputs), aliased


def held_by(owner: nn.Module | None, path: str) -> object:
    """What a path such as `cache.layers[0].keys` leads to, or `None`."""
    found: Any = owner
    for key in re.findall(r"[^.\[\]'\"]+", path):
        if isinstance(found, list | tuple):
            found = found[int(key)] if key.isdecimal() and int(key) < len(found) else None
        elif isinstance(found, dict):
            found = next((value for name, value in found.items() if str(name) == key), None)
        else:
            found = getattr(found, key, None)
    return found


def with_shared(captured: Captured, names: Collection[str]) -> Captured:
    """Makes state of the tensors that this call only reads, and another call of the model changes."""
    stored = {**captured.weights, **captured.constants}
    shared = {node: tensor for node, tensor in stored.items() if captured.names[node] in names}
    return _with_state(captured, {**captured.state, **shared}, {**captured.updates, **{node: node for node in shared}})


def _with_state(captured: Captured, state: Mapping[fx.Node, Tensor], updates: Mapping[fx.Node, fx.Node]) -> Captured:
    return replace(
        captured,
        inputs=[node for node in captured.inputs if node not in state],
        weights={node: tensor for node, tensor in captured.weights.items() if node not in state},
        constants={node: tensor for node, tensor in captured.constants.items() if node not in state},
        state=state,
        updates=updates,
    )
