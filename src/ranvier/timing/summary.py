"""The modelled time of a whole run: a compiled model, or the launches that a script makes."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ranvier import sim
from ranvier.base.gc import collector_paused
from ranvier.base.location import Source
from ranvier.base.ports import Port
from ranvier.base.units import share
from ranvier.options import Options
from ranvier.runtime import program
from ranvier.sim.trace import Call, Trace
from ranvier.target import TARGETS, Target
from ranvier.timing.engines import TABLES
from ranvier.timing.host import HostTraffic, host_traffic
from ranvier.timing.launch import LaunchTime, time_launch
from ranvier.timing.work import Work

_LOADER_SUFFIXES = ("_weights", "_halves")
"""The functions that load a kernel's weights ahead, and swap them between cores, have its name and one of these."""
_PART_SUFFIX = re.compile(r"_part\d+$")
"""A kernel that is cut into several functions has one loader for them all."""
_NAMES_SHOWN = 3
_ADVICE_SHOWN = 4
_ADVICE_SHARE = 0.05


class Model(Protocol):
    """A package, or the compiler's result."""

    @property
    def options(self) -> Options: ...
    @property
    def source(self) -> str: ...
    @property
    def program(self) -> program.Program: ...
    @property
    def inputs(self) -> Sequence[Port]: ...
    @property
    def outputs(self) -> Sequence[Port]: ...


class Run(NamedTuple):
    """A launch that is made `times` times."""

    launch: LaunchTime
    times: int
    kernels: tuple[program.KernelCall, ...] = ()


@dataclass(frozen=True, slots=True)
class KernelTime:
    """All the calls of one kernel. Identical layers share a kernel, so it stands for the source ops of them all."""

    name: str
    sources: tuple[Source, ...]
    calls: int
    work: Work

    @property
    def source_ops(self) -> list[str]:
        return list(dict.fromkeys(source.name for source in self.sources if source.name))

    @property
    def caption(self) -> str:
        """The first few source ops."""
        return _first_few(self.source_ops)


@dataclass(frozen=True, slots=True)
class Profile:
    """Modelled times. Nothing here was measured on a device."""

    target: Target
    lnc: int
    runs: tuple[Run, ...]
    """In the order of their first launches."""
    work: Work
    """The total over all launches, without the constant of each."""
    kernels: tuple[KernelTime, ...]
    """The slowest first. Their times add up to `work.time_ns`."""
    layer_ns: Mapping[str, float]
    """The slowest first. A call's time is divided equally among the layers of its ops; "" stands for none."""
    host: HostTraffic | None
    """Unknown for a script's launches."""
    notes: tuple[str, ...]
    """What was left out or estimated in this run."""

    @property
    def chip(self) -> str:
        return f"{self.target.name}, {'1 core' if self.lnc == 1 else f'{self.lnc} cores'}"

    @property
    def launch_count(self) -> int:
        return sum(run.times for run in self.runs)

    @property
    def launch_overhead_ns(self) -> float:
        return sum(run.times * run.launch.overhead_ns for run in self.runs)

    @property
    def latency_ns(self) -> float:
        """On the device, without the copies of `host`."""
        return self.work.time_ns + self.launch_overhead_ns

    @property
    def engine_busy_ns(self) -> dict[str, float]:
        return dict(self.work.engine_busy_ns)

    @property
    def hbm_bytes(self) -> int:
        return self.work.hbm_bytes

    @property
    def advice(self) -> list[str]:
        """What would help, for each of the few causes that take the most time."""
        alike: dict[tuple[str, str], list[KernelTime]] = defaultdict(list)
        for kernel in self.kernels:
            alike[kernel.work.diagnosis, kernel.work.advice].append(kernel)
        lines = {}
        for (diagnosis, remedy), kernels in alike.items():
            names = _first_few([kernel.name for kernel in kernels])
            lines[f"{diagnosis} ({names}): {remedy}"] = sum(kernel.work.time_ns for kernel in kernels)
        lines["starting launches: use a larger batch, or compile more of the program as one"] = self.launch_overhead_ns
        longest = sorted(lines.items(), key=lambda line: -line[1])[:_ADVICE_SHOWN]
        least_ns = _ADVICE_SHARE * self.latency_ns
        return [f"{share(ns, self.latency_ns)} is {text}." for text, ns in longest if ns > least_ns]

    def to_json(self) -> dict[str, Any]:
        kernels = [
            {
                "name": kernel.name,
                "source_ops": kernel.source_ops,
                "calls": kernel.calls,
                "time_ns": kernel.work.time_ns,
                **_work_json(kernel.work),
            }
            for kernel in self.kernels
        ]
        return {
            "modelled": True,
            "target": self.target.name,
            "lnc": self.lnc,
            "latency_ns": self.latency_ns,
            "launch_count": self.launch_count,
            "launch_overhead_ns": self.launch_overhead_ns,
            "host": self.host and self.host._asdict(),
            **_work_json(self.work),
            "kernels": kernels,
            "layer_ns": dict(self.layer_ns),
            "notes": list(self.notes),
        }


def _first_few(names: list[str]) -> str:
    shown, rest = names[:_NAMES_SHOWN], names[_NAMES_SHOWN:]
    return ", ".join(shown) + (f" and {len(rest)} more" if rest else "")


def _work_json(work: Work) -> dict[str, Any]:
    return {
        "limiting_engine": work.limiting_engine,
        "bound": work.bound,
        "waited_for_ns": work.waited_for_ns,
        "advice": work.advice,
        "table_load_ns": work.chores_ns.get(("scalar", TABLES), 0.0),
        "collective_ns": work.collective_ns,
        "engine_busy_ns": dict(work.engine_busy_ns),
        "instructions": work.instructions,
        "flops": work.flops,
        "hbm_bytes": work.hbm_bytes,
        "spilled_bytes": work.spilled_bytes,
    }


def profile(
    model: Model, *, timeline: bool = False, reorder: bool | None = None, advance: Callable[[], object] = lambda: None
) -> Profile:
    """Models one run of a package from its NKI text. `advance` is called as each distinct launch is done."""
    target, lnc = TARGETS[model.options.target], model.options.lnc
    launches = {}
    module = vars(sim.load_module(model.source, "kernels.py"))
    with sim.configured(target, lnc=lnc, device_rules=False):
        for launch in model.program.launches:
            arguments = [sim.Spec((size,), dtype.value) for size, dtype in launch.parameters]
            # A kernel holds on to its trace, so it is dropped from the module.
            with collector_paused():
                trace = sim.trace_kernel(module.pop(launch.name)[lnc], *arguments)
                launches[launch.name] = time_launch(trace, timeline=timeline, reorder=reorder)
                del trace
            advance()

    notes: dict[str, None] = {}

    def cost(runs: list[Run]) -> float:
        return sum(run.times * run.launch.time_ns for run in runs)

    def flatten(steps: Sequence[program.Step], times: int) -> Iterator[Run]:
        for step in steps:
            match step:
                case program.Call():
                    yield Run(launches[step.launch], times, step.kernels)
                case program.Repeat() if step.count:
                    yield from flatten(step.body, times * step.count)
                case program.While():
                    notes["A while loop is counted as one trip: its body once and its condition twice."] = None
                    yield from flatten(step.condition, 2 * times)
                    yield from flatten(step.body, times)
                case program.If():
                    notes["A conditional is counted as its slower branch."] = None
                    yield from max(list(flatten(step.then, times)), list(flatten(step.otherwise, times)), key=cost)

    runs = list(flatten(model.program.steps, 1))
    return _summarise(target, lnc, runs, host_traffic(model.inputs, model.outputs, model.program, target), list(notes))


def profile_traces(traces: Sequence[Trace], *, timeline: bool = False, reorder: bool | None = None) -> Profile:
    """Models a sequence of launches, such as `on_launch` collects from a script. There must be at least one."""
    runs = [
        Run(time_launch(trace, timeline=timeline, reorder=reorder), times) for trace, times in Counter(traces).items()
    ]
    return _summarise(traces[0].target, max(len(trace.cores) for trace in traces), runs, None, [])


def _summarise(target: Target, lnc: int, runs: list[Run], host: HostTraffic | None, notes: list[str]) -> Profile:
    if not target.calibrated:
        notes.insert(0, f"The times of {target.name} are uncalibrated: none has been published to compare them with.")
    total = Work()
    works: dict[str, Work] = {}
    calls: Counter[str] = Counter()
    sources: dict[str, dict[Source, None]] = defaultdict(dict)
    layers: dict[str, float] = defaultdict(float)
    for run in runs:
        total = total.plus(run.launch.work, run.times)
        notes += run.launch.notes
        for name, ops, work in _kernels_of(run):
            works[name] = works.get(name, Work()).plus(work, run.times)
            calls[name] += run.times
            sources[name].update(dict.fromkeys(ops))
            modules = dict.fromkeys(source.module for source in ops if source.module) or {"": None}
            for module in modules:
                layers[module] += run.times * work.time_ns / len(modules)
    kernels = [KernelTime(name, tuple(sources[name]), calls[name], work) for name, work in works.items()]
    kernels.sort(key=lambda kernel: -kernel.work.time_ns)
    layer_ns = dict(sorted(layers.items(), key=lambda item: -item[1]))
    return Profile(target, lnc, tuple(runs), total, tuple(kernels), layer_ns, host, tuple(dict.fromkeys(notes)))


def _kernels_of(run: Run) -> Iterator[tuple[str, tuple[Source, ...], Work]]:
    """A package's launch is made of kernels. A script's launch is one kernel, whatever helpers it calls."""
    if not run.kernels:
        yield run.launch.name, (), run.launch.work
        return
    works = dict(run.launch.calls)
    made: Counter[str] = Counter()
    sources: dict[Call, tuple[Source, ...]] = {}
    loaders: dict[str, deque[Call]] = defaultdict(deque)
    for kernel in run.kernels:
        call = Call(kernel.function, made[kernel.function])
        made[kernel.function] += 1
        sources[call] = kernel.sources
        if call not in works:
            continue
        if kernel.function.endswith(_LOADER_SUFFIXES):
            loaders[kernel.function].append(call)
            continue
        for name, suffix in itertools.product(re.split("_with_|_and_", kernel.function), _LOADER_SUFFIXES):
            if waiting := loaders[_PART_SUFFIX.sub("", name) + suffix]:
                works[call] = works[call].plus(works.pop(waiting.popleft()))
    for call, work in works.items():
        yield call.function, sources.get(call, ()), work
