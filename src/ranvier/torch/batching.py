"""Runs any batch size as chunks of the traced one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ranvier.errors import Error
from ranvier.frontends.torch import Captured
from ranvier.torch.capture import capture
from ranvier.torch.errors import InputValueError
from ranvier.torch.plan import Plan, check_type

Axes = Sequence[int | None]
"""For each output, the axis that grows with the batch."""


@dataclass(slots=True)
class Batching:
    enabled: bool = False
    axes: Axes = ()
    probe: Callable[[], Axes | None] | None = None
    """Finds the axes for certain, where the traced shapes leave a doubt. It keeps the model alive, and is not saved."""

    def enable(self) -> None:
        self.axes = (self.probe and self.probe()) or self.axes
        self.enabled, self.probe = True, None


def _shapes(captured: Captured) -> list[Sequence[Any]]:
    return [node.meta["val"].shape for node in captured.outputs]


def batching_for(captured: Captured, function: Callable[..., Any], example: Any) -> Batching:
    """An output's batch axis is first unless the shapes show otherwise, as they do for a recurrent layer's state."""
    sizes = [node.meta["val"].shape[0] for node in captured.inputs if node.meta["val"].ndim]
    shapes = _shapes(captured)
    candidates = [[axis for axis, n in enumerate(shape) if isinstance(n, int) and [n] == sizes[:1]] for shape in shapes]

    def probe() -> Axes | None:
        doubled = pytree.tree_map_only(Tensor, lambda x: torch.cat([x, x]) if x.ndim else x, example)
        try:
            larger = _shapes(capture(function, *doubled).graph)
        except Error:
            return None  # The model itself takes only the traced batch.
        pairs = (zip(*both, strict=True) for both in zip(shapes, larger, strict=True))
        return [next((axis for axis, (a, b) in enumerate(pair) if str(a) != str(b)), None) for pair in pairs]

    axes = [found[0] if found else None for found in candidates]
    others = {extent for node in captured.inputs for extent in node.meta["val"].shape[1:] if extent > 1}
    is_plain = all(found == [0] for found in candidates) and others.isdisjoint(sizes)
    return Batching(False, axes, None if is_plain else probe)


def run_in_chunks(plan: Plan, tensors: Mapping[str, Tensor], batching: Batching) -> list[Tensor]:
    batched = [name for name, (shape, _) in plan.inputs.items() if shape and name in tensors]
    sizes = {name: tensors[name].shape[:1] for name in batched}
    if len(set(sizes.values())) > 1 or any(size in ((), (0,)) for size in sizes.values()):
        listed = ", ".join(f"{name} is {list(tensors[name].shape)}" for name in batched)
        raise InputValueError("wrong-inputs", f"{listed}. Every input needs the same batch, of at least 1, on axis 0.")
    if not batched:
        return plan.run(tensors)
    total, traced = len(tensors[batched[0]]), plan.inputs[batched[0]][0][0]
    for name in batched:
        shape, dtype = plan.inputs[name]
        check_type(name, tensors[name], ((total, *shape[1:]), dtype))
    if total == traced:
        return plan.run(tensors)
    if None in batching.axes:
        problem = f"output {batching.axes.index(None)} has no batch axis, so chunks of it cannot be joined"
        raise InputValueError(
            "wrong-inputs", f"{problem}. Call with a batch of {traced}, or return one value for each sample."
        )
    chunks = []
    for start in range(0, total, traced):
        # The last sample fills a short chunk. Zeros could make NaNs, which a device reports as a failure.
        rows = torch.arange(start, start + traced).clamp(max=total - 1)
        chunks.append(plan.run({**tensors, **{name: tensors[name][rows] for name in batched}}))
    joined = []
    for axis, parts in zip(batching.axes, zip(*chunks, strict=True), strict=True):
        assert axis is not None
        joined.append(torch.cat(parts, axis).narrow(axis, 0, parts[0].shape[axis] * total // traced).contiguous())
    return joined
