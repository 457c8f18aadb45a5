"""Splits a batch among cores."""

import contextvars
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ranvier.torch import gradients, placing
from ranvier.torch.batching import run_in_chunks
from ranvier.torch.calling.outputs import rebuild
from ranvier.torch.errors import InputValueError
from ranvier.torch.module import enable_batching, runtime_of
from ranvier.torch.plan import Plan


def _core(device: Any, count: int) -> int:
    found = re.fullmatch(r"(?:nc:)?(\d+)", str(device))
    if not found:
        raise InputValueError("bad-option", f"{device!r} does not name a core. Give numbers, or names such as 'nc:0'.")
    if int(found[1]) >= count:
        problem = f"there is no core {found[1]}: this process has {count}, counted from 0"
        raise InputValueError("no-such-core", f"{problem}. NEURON_RT_VISIBLE_CORES says which it may use.")
    return int(found[1])


class DataParallel(nn.Module):
    """Gives each core a share of the batch, runs them all at once, and joins the results."""

    def __init__(
        self, model: Any, device_ids: Sequence[int | str] | None = None, dim: int = 0, set_dynamic_batching: bool = True
    ) -> None:
        super().__init__()
        runtime = runtime_of(model)
        count = placing.core_count(runtime.packages[0])
        self.module, self.dim = model, dim
        self.device_ids = list(range(count)) if device_ids is None else [_core(each, count) for each in device_ids]
        if not self.device_ids or runtime.is_stateful or any(plan.changed_inputs for plan in runtime.plans):
            problem = "DataParallel needs at least one core, and a model that keeps no state and writes no input"
            raise InputValueError("bad-option", f"{problem}. Load one copy of such a model for each core.")
        self.num_workers = 2 * len(self.device_ids)
        self.split_size = 1
        self._batching = replace(runtime.batching)
        self._dynamic = set_dynamic_batching and dim == 0
        if dim == 0:
            enable_batching(runtime, self._batching)

    def disable_dynamic_batching(self) -> None:
        self._dynamic = False

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        runtime, cores = runtime_of(self.module), len(self.device_ids)
        chosen, tensors = runtime.choose(runtime.arguments.bind(runtime.arguments.by_name(args, kwargs)))
        gradients.check(tensors, ())
        plan = runtime.plans[chosen]
        split = {name: tensor for name, tensor in tensors.items() if tensor.ndim}
        sizes = {name: tensor.shape[self.dim] for name, tensor in split.items()}
        self.split_size = max(1, max(sizes.values(), default=1) // cores)
        for name, size in sizes.items():
            traced = plan.inputs[name][0][self.dim]
            # The vendor's samples also leave cores idle, as when a pipeline runs without guidance.
            if not self._dynamic and size not in (count * traced for count in range(1, cores + 1)):
                problem = f"{name} has {size} on axis {self.dim}, and {cores} cores take {traced} each"
                raise InputValueError(
                    "wrong-inputs", f"{problem}. Pass {cores * traced}, or batch dynamically on axis 0."
                )
        if self.dim == 0:
            outputs = run_in_chunks(plan, tensors, self._batching, partial(self._run_all, plan))
        else:
            pieces = {name: x.split(plan.inputs[name][0][self.dim], self.dim) for name, x in split.items()}
            if len(counts := set(map(len, pieces.values()))) != 1:
                problem = f"the inputs have {sizes} on axis {self.dim}, which fill different numbers of cores"
                raise InputValueError("wrong-inputs", f"{problem}. Give each the same multiple of its traced size.")
            shares = [{**tensors, **{name: x[n] for name, x in pieces.items()}} for n in range(counts.pop())]
            outputs = [torch.cat(parts, self.dim) for parts in zip(*self._run_all(plan, shares), strict=True)]
        return rebuild(runtime.layout, gradients.guarded(outputs, list(tensors.values())))

    def _run_all(self, plan: Plan, shares: Sequence[Mapping[str, Tensor]]) -> list[list[Tensor]]:
        """Threads last only for the call, so none is missing after a fork."""
        cores = self.device_ids
        with ThreadPoolExecutor(max(self.num_workers, 1)) as pool:
            futures = [
                pool.submit(contextvars.copy_context().run, plan.run, share, cores[index % len(cores)])
                for index, share in enumerate(shares)
            ]
        return [future.result() for future in futures]
