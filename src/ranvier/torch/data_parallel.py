"""Splits a batch among cores."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ranvier.torch.batching import run_in_chunks
from ranvier.torch.calling.outputs import rebuild
from ranvier.torch.errors import InputValueError
from ranvier.torch.module import runtime_of

_DEFAULT_CORES = 2
"""Of the smallest instance."""


def _visible_cores() -> int:
    if listed := os.environ.get("NEURON_RT_VISIBLE_CORES"):
        spans = re.findall(r"(\d+)(?:-(\d+))?", listed)
        return len({core for first, last in spans for core in range(int(first), int(last or first) + 1)})
    return int(os.environ.get("NEURON_RT_NUM_CORES") or _DEFAULT_CORES)


def _core(device: Any) -> int:
    if found := re.fullmatch(r"(?:nc:)?(\d+)", str(device)):
        return int(found[1])
    raise InputValueError("bad-option", f"{device!r} does not name a core. Give numbers, or names such as 'nc:0'.")


class DataParallel(nn.Module):
    """Gives each core a share of the batch, and joins the results. The shares run one after another."""

    def __init__(
        self, model: Any, device_ids: Sequence[int | str] | None = None, dim: int = 0, set_dynamic_batching: bool = True
    ) -> None:
        super().__init__()
        self._runtime = runtime_of(model)
        self.module, self.dim = model, dim
        self.device_ids = list(range(_visible_cores()) if device_ids is None else map(_core, device_ids))
        if not self.device_ids or self._runtime.is_stateful or self._runtime.buckets:
            problem = "DataParallel needs at least one core, and a model with neither state nor buckets"
            raise InputValueError("bad-option", f"{problem}. Load one copy of such a model for each core.")
        self.num_workers = 2 * len(self.device_ids)
        self.split_size = 1
        self._batching = replace(self._runtime.batching)
        self._dynamic = set_dynamic_batching and dim == 0
        if dim == 0:
            self._batching.enable()

    def disable_dynamic_batching(self) -> None:
        self._dynamic = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        runtime, cores = self._runtime, len(self.device_ids)
        plan, tensors = runtime.plans[0], runtime.arguments.bind(runtime.arguments.by_name(args, kwargs))
        split = {name: tensor for name, tensor in tensors.items() if tensor.ndim}
        sizes = {name: tensor.shape[self.dim] for name, tensor in split.items()}
        self.split_size = max(1, max(sizes.values(), default=1) // cores)
        for name, size in sizes.items():
            traced = plan.inputs[name][0][self.dim]
            if not self._dynamic and size != cores * traced:
                problem = f"{name} has {size} on axis {self.dim}, and {cores} cores take {traced} each"
                raise InputValueError(
                    "wrong-inputs", f"{problem}. Pass {cores * traced}, or batch dynamically on axis 0."
                )
        if self.dim == 0:
            return rebuild(runtime.layout, run_in_chunks(plan, tensors, self._batching))
        shares = [
            plan.run(tensors | {name: x.chunk(cores, self.dim)[core] for name, x in split.items()})
            for core in range(cores)
        ]
        return rebuild(runtime.layout, [torch.cat(parts, self.dim) for parts in zip(*shares, strict=True)])
