"""`nki.jit`: a launch is traced once for each kind of arguments, and replayed on the data of each call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from ranvier.base.gc import collector_paused
from ranvier.sim.arguments import Arguments, map_tensors
from ranvier.sim.faults import KernelError, here, report
from ranvier.sim.replay.launch import Replay
from ranvier.sim.replay.workspace import Workspace, borrowed_workspace
from ranvier.sim.reported import find_breaches
from ranvier.sim.settings import Advance, Progress, Settings, current_settings
from ranvier.sim.tensor import NkiTensor
from ranvier.sim.trace import Access, CoreTrace, Doubt, Instruction, Loop, Site, Storage, Trace, walk
from ranvier.sim.tracer import Shared, Tracer, is_tracing
from ranvier.target import Target

LONG_LAUNCH_INSTRUCTIONS = 1000


@dataclass
class _Launch:
    trace: Trace
    returned: Any
    replays: dict[Workspace, Replay] = field(default_factory=dict)
    checked: dict[bool, list[Doubt]] = field(default_factory=dict)

    def doubts(self, settings: Settings) -> Sequence[Doubt]:
        if not settings.device_rules:
            return self.trace.doubts
        cautious = settings.resolve_cautious()
        if cautious not in self.checked:
            with collector_paused():
                broken = [breach.doubt() for breach in find_breaches(self.trace, cautious)]
            # What devices are known to do says more than that the vendor is silent about the same line.
            lines = {str(doubt.site) for doubt in broken}
            others = [
                each for each in self.trace.doubts if each.code != "nki-undocumented" or str(each.site) not in lines
            ]
            self.checked[cautious] = broken + others
        return self.checked[cautious]


class Kernel:
    """An entry point. `kernel[n]` is the same entry point, launched on `n` cores whatever the runtime is set to."""

    def __init__(
        self, func: Callable[..., Any], lnc: int | None = None, launches: dict[object, _Launch] | None = None
    ) -> None:
        functools.update_wrapper(self, func, updated=())
        self.func = func
        self.lnc = lnc
        self._launches = {} if launches is None else launches

    def __getitem__(self, lnc: int) -> Kernel:
        if lnc not in (1, 2):
            raise KernelError("nki-launch", here(f"a kernel is launched on 1 or 2 cores, not {lnc!r}"))
        return Kernel(self.func, lnc, self._launches)

    def with_schedule(self, edges: Any) -> Kernel:
        """Order affects time, never values, and the timing model makes its own."""
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return self.func(*args, **kwargs)
        settings = current_settings()
        arguments = Arguments(self.func, args, kwargs)
        launch = self._launch(arguments)
        if settings.on_launch:
            settings.on_launch(launch.trace)
        with borrowed_workspace() as workspace:
            if workspace not in launch.replays:
                with collector_paused():
                    launch.replays[workspace] = Replay(launch.trace, workspace)
            replay = launch.replays[workspace]
            buffers = arguments.buffers(launch.trace, replay.written)
            with _watching(launch.trace, settings.progress) as advance:
                results = replay.run(buffers, settings, advance)
        return arguments.deliver(launch.returned, launch.trace, results)

    def _launch(self, arguments: Arguments) -> _Launch:
        settings = current_settings()
        target = settings.resolve_target()
        lnc = self._cores(target, settings.resolve_lnc())
        key = arguments.key and (target, lnc, arguments.key)
        launch = self._launches.get(key)
        if launch is None:
            with collector_paused():
                launch = _trace(self.func, arguments, Shared(target, lnc))
            if key:
                launch = self._launches.setdefault(key, launch)
        for doubt in launch.doubts(settings):
            report(doubt, settings.strict)
        return launch

    def _cores(self, target: Target, configured: int | None) -> int:
        lnc = self.lnc or configured or 1
        if lnc not in target.logical_core_sizes:
            raise KernelError("nki-launch", here(f"{target.name} has no logical core of size {lnc}"))
        if configured not in (None, lnc):
            raise KernelError(
                "nki-launch",
                here(
                    f"the kernel is launched on {lnc} of the runtime's {configured} cores; "
                    f"launch it as `kernel[{configured}](...)` or set NEURON_LOGICAL_NC_CONFIG={lnc}"
                ),
            )
        return lnc


def trace_kernel(kernel: Kernel, *args: Any, **kwargs: Any) -> Trace:
    """The trace of a launch, without running it. A `Spec` may stand for any array."""
    return kernel._launch(Arguments(kernel.func, args, kwargs)).trace


def _watching(trace: Trace, progress: Progress | None) -> AbstractContextManager[Advance | None]:
    if progress is None or trace.counts().instructions < LONG_LAUNCH_INSTRUCTIONS:
        return nullcontext()
    return progress(trace.name, trace.counts().instructions)


def _trace(func: Callable[..., Any], arguments: Arguments, shared: Shared) -> _Launch:
    code = inspect.unwrap(func).__code__
    site = Site(code, 0)
    storages = arguments.storages()
    cores, returns = [], []
    for core in range(shared.lnc):
        tracer = Tracer(shared, core, code)
        args, kwargs = arguments.as_tensors(storages)
        returns.append(tracer.run(functools.partial(func, *args, **kwargs)))
        cores.append(tracer.finish())
    results = [_results(returned, site) for returned in returns]
    if [result.storage for result in results[0]] != [result.storage for result in results[-1]]:
        raise KernelError("nki-launch", f"{site}: the two cores return different tensors")
    _check_mutable(func, storages, cores, site)
    _check_control_flow(cores[0].body, cores[-1].body)
    doubts = tuple(shared.doubts.values())
    trace = Trace(code.co_name, shared.target, tuple(cores), storages, results[0], shared.constants, doubts)
    return _Launch(trace, returns[0])


def _results(returned: Any, site: Site) -> tuple[Access, ...]:
    results: list[Access] = []
    map_tensors(returned, lambda value: isinstance(value, NkiTensor), results.append)
    for result in results:
        storage: Storage = result.storage
        if storage.memory != "shared_hbm" or result.shift:
            message = f"{result} is returned, so it needs `buffer=nl.shared_hbm` and no run-time offset"
            raise KernelError("nki-launch", f"{storage.site or site}: {message}")
    return tuple(results)


def _check_mutable(
    func: Callable[..., Any], arguments: tuple[Storage, ...], cores: list[CoreTrace], site: Site
) -> None:
    for argument in arguments:
        if "mutable_tensor" in str(func.__annotations__.get(argument.name)):
            writes = (access for core in cores for instruction, _ in walk(core.body) for access in instruction.writes)
            if not any(access.storage is argument for access in writes):
                raise KernelError(
                    "nki-launch", f"{site}: `{argument.name}` is a `mutable_tensor`, but is never written"
                )


def _check_control_flow(body: list[Instruction | Loop], other: list[Instruction | Loop]) -> None:
    if body is other:
        return
    loops, others = ([item for item in each if isinstance(item, Loop)] for each in (body, other))
    rule = "R15: both cores must follow the same control flow"
    for loop, twin in zip(loops, others, strict=False):
        if loop.trips != twin.trips:
            raise KernelError(
                "nki-loop", f"{loop.site}: {rule}, but core 0 loops {loop.trips} times and core 1 {twin.trips} times"
            )
        _check_control_flow(loop.body, twin.body)
    if len(loops) != len(others):
        extra = max(loops, others, key=len)[min(len(loops), len(others))]
        raise KernelError("nki-loop", f"{extra.site}: {rule}, but only one of them has this device loop")
