"""Takes the place of torch_xla's own execution: lowers what is pending to HLO, runs that, and stores the results."""

import atexit
import gc
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
import torch_xla
from torch import Tensor
from torch_xla._internal import pjrt
from torch_xla.debug import metrics

from ranvier import api, flags
from ranvier.base.torch_tensors import to_array, to_tensor
from ranvier.errors import notify
from ranvier.frontends import hlo
from ranvier.runtime.package import Package

_native = torch_xla._XLAC
_sync: Callable[[Tensor], None] = torch._utils._functionalize_sync
_SEED_FACTOR, _SEED_INCREMENT = 7012063, 1012031
"""How torch_xla's own step advances the seed."""
_READS_A_VALUE = "aten::_local_scalar_dense"


def _live_tensors() -> list[Tensor]:
    """torch_xla does not list them. Gradients and the bases of views may have no Python object until asked for."""
    held = [x for x in gc.get_objects() if issubclass(type(x), Tensor) and x.device.type == "xla"]
    held += [x.grad for x in held if x.is_leaf and x.grad is not None]
    return held + [x._base for x in held if x._base is not None]


def _store(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    # A tensor's later views are made from its storage, which would otherwise keep the graphs of all the steps so far.
    for x, value in zip(tensors, values, strict=True):
        if x._base is None and torch._is_functional_tensor(x):
            _native._replace_xla_tensor(x, value)
            torch._functionalize_commit_update(x)
    # That leaves each tensor a pending view of its storage.
    for x, value in zip(tensors, values, strict=True):
        _sync(x)
        _native._replace_xla_tensor(x, value)


class Steps:
    def __init__(self) -> None:
        # The seed and its arithmetic need all 64 bits.
        self._settings = flags.parse("--native-int64 enabled")
        self._packages: dict[bytes, Package] = {}
        self._announced: set[str] = set()

    def mark(self, device: str, *_: Any, **__: Any) -> None:
        self.materialise(_live_tensors())
        seed = int(_native._get_base_seed_as_tensor(device).cpu())
        _native._xla_set_rng_seed((seed * _SEED_FACTOR + _SEED_INCREMENT) % (1 << 64), device)

    def materialise(self, tensors: Sequence[Tensor], *_: Any, **__: Any) -> None:
        self.announce_host_work()
        tensors = list({id(x): x for x in tensors}.values())
        for x in tensors:
            _sync(x)
        is_pending = _native._check_tensor_need_materialization(tensors)
        # In the order in which they were made, so that equal steps give equal graphs.
        pending = sorted(compress(tensors, is_pending), key=_native._xla_get_tensor_id)
        if not pending:
            return
        context = _native.lowering.LoweringContext()
        context.build(pending)
        key = _native._get_graph_hash(pending)
        if key not in self._packages:
            self._packages[key] = api.build(hlo.read(context.hlo()), self._settings)
        given = context.parameter_id_tensor_mapping()
        results = self._packages[key].run(*(to_array(given[index]) for index in range(len(given))))
        values = [to_tensor(array).to(x.dtype) for array, x in zip(results, pending, strict=True)]
        _store(pending, _native._xla_tensors_from_aten(values, [str(x.device) for x in pending]))

    def announce_host_work(self) -> None:
        messages = [
            f"torch_xla cannot lower {op}, and ran it on the host."
            for op in metrics.executed_fallback_ops()
            if op != _READS_A_VALUE
        ]
        if metrics.metric_data("ExecuteTime"):
            messages.append(
                "torch_xla computed some values itself, on the host, because the script read them before the step "
                "(with .item(), .cpu() or print). Read them after mark_step(), and Ranvier's kernels compute them."
            )
        for message in messages:
            if message not in self._announced:
                self._announced.add(message)
                notify(message)


def take_over() -> None:
    steps, spawn = Steps(), pjrt.spawn

    def spawn_here(function: Callable[..., None], nprocs: int | None = None, *args: Any, **kwargs: Any) -> None:
        """There is one device, and a new process would run its steps without Ranvier."""
        spawn(function, nprocs or 1, *args, **kwargs)

    _native._xla_step_marker, _native._xla_sync_multi, pjrt.spawn = steps.mark, steps.materialise, spawn_here
    atexit.register(steps.announce_host_work)
    # Each step searches the collector's objects, and those of the imports so far are most of them.
    gc.freeze()
