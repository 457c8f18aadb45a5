"""Books the scheduled tasks of a launch to its calls: their time, each engine's work, and what each waited for."""

from collections import defaultdict
from dataclasses import dataclass, field

from ranvier.sim.trace import Call
from ranvier.target import DMA_ENGINES
from ranvier.timing.engines import COLLECTIVE, ENGINES, ISSUING, TABLES, THROTTLE, Span
from ranvier.timing.scheduler import Schedule
from ranvier.timing.tasks import NO_ACCOUNT, NO_ENGINE, Tasks
from ranvier.timing.work import Work

_ROUNDING_NS = 1e-3


@dataclass(slots=True)
class _Ledger:
    time_ns: float = 0.0
    spans: list[Span] = field(default_factory=list)
    booked: dict[tuple[int, str, str], float] = field(default_factory=lambda: defaultdict(float))
    dma_ns: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    """By the bits of the DMA engines that were used."""
    hbm_ns: float = 0.0
    waits_ns: dict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))

    def work(self, cores: int) -> Work:
        busy = dict.fromkeys(ENGINES, 0.0)
        chores: dict[tuple[str, str], float] = {}
        for engine in ENGINES:
            if engine == "dma":
                continue
            own = [
                {chore: self.booked[core, engine, chore] for chore in ("", ISSUING, TABLES)} for core in range(cores)
            ]
            busiest = max(own, key=lambda times: sum(times.values()))
            busy[engine] = sum(busiest.values())
            chores |= {(engine, chore): ns for chore, ns in busiest.items() if chore and ns}
        each = [sum(ns for bits, ns in self.dma_ns.items() if bits >> bit & 1) for bit in range(cores * DMA_ENGINES)]
        busy["dma"] = max(self.hbm_ns, *each)
        return Work(
            self.time_ns,
            busy,
            chores,
            dict(self.waits_ns),
            max(self.booked[core, "", COLLECTIVE] for core in range(cores)),
            sum(span.times * span.instructions for span in self.spans),
            sum(span.times * span.flops for span in self.spans),
            sum(span.times * span.hbm_bytes for span in self.spans),
            sum(span.times * span.spilled_bytes for span in self.spans),
        )


def account(tasks: Tasks, spans: list[Span], schedule: Schedule, cores: int) -> tuple[Work, dict[Call, Work]]:
    """Calls overlap. Each is charged the time by which it moves the end of the core that ends last.

    Loading ahead moves nothing: any wait for the data is charged to the call that needs it.
    """
    accounts, end = list(tasks.accounts), schedule.end
    bounds = [*(span.first_task for span in spans), len(tasks)]
    members = [range(bounds[number], bounds[number + 1]) for number in range(len(spans))]
    last_core = spans[max(range(len(spans)), key=lambda i: max(end[bounds[i] : bounds[i + 1]], default=0))].core
    whole = _Ledger()
    # The calls of the core that ends last come first, in its order.
    calls = {span.call: _Ledger() for span in sorted(spans, key=lambda span: span.core != last_core)}
    idleness = _Idleness(tasks, schedule)
    last_span = [span for span in spans if span.core == last_core][-1]

    for span, numbers in zip(spans, members, strict=True):
        booked = [0.0] * (len(accounts) + 1)  # NO_ACCOUNT, which is -1, takes the last place.
        for task in numbers:
            booked[tasks.account[task]] += tasks.duration[task]
        flows = [tasks.flows[task] for task in numbers if task in tasks.flows]
        time_ns = 0.0
        waits: dict[tuple[str, str], float] = {}
        if span.core == last_core:
            if span.only_loads and span is not last_span:
                idleness.ahead += numbers
            else:
                time_ns, waits = idleness.follow(numbers, final=span is last_span)
        for ledger in whole, calls[span.call]:
            ledger.spans.append(span)
            ledger.time_ns += time_ns
            for key, ns in zip(accounts, booked, strict=False):
                ledger.booked[key] += span.times * ns
            for flow in flows:
                ledger.dma_ns[flow.engines] += span.times * flow.engine_ns
                ledger.hbm_ns += span.times * flow.hbm_ns
            for wait, ns in waits.items():
                ledger.waits_ns[wait] += span.times * ns
    return whole.work(cores), {call: ledger.work(cores) for call, ledger in calls.items()}


class _Idleness:
    """Follows one core from span to span, and finds the cause of each pause of each engine."""

    def __init__(self, tasks: Tasks, schedule: Schedule) -> None:
        self._tasks, self._schedule = tasks, schedule
        self._accounts = list(tasks.accounts)
        self._engines = [*(each.engine for each in self._accounts), ""]
        self.ahead: list[int] = []
        """Tasks of loads that go on beside later spans."""
        self._reached = 0.0
        self._free_at = dict.fromkeys(ENGINES, 0.0)

    def follow(self, numbers: range, *, final: bool) -> tuple[float, dict[tuple[str, str], float]]:
        """By how much these tasks move the core's end, and the pauses meanwhile."""
        if not numbers:
            return 0.0, {}
        start, end, _ = self._schedule
        last = max([*numbers, *self.ahead] if final else numbers, key=end.__getitem__)
        since, self._reached = self._reached, max(self._reached, end[last])
        waits: dict[tuple[str, str], float] = defaultdict(float)
        if numbers[-1] in self._tasks.repetitions:  # The pauses of these trips were counted with the first.
            return self._reached - since, waits
        free_at = self._free_at = {engine: max(time, since) for engine, time in self._free_at.items()}
        engines, account, duration = self._engines, self._tasks.account, self._tasks.duration
        begun = [task for task in self.ahead if start[task] < self._reached]
        self.ahead = [task for task in self.ahead if start[task] >= self._reached]
        for task in sorted([*begun, *numbers], key=start.__getitem__):
            if engine := engines[account[task]]:
                free = free_at[engine]
                if start[task] > free:
                    waits[engine, self._cause(task)] += start[task] - free
                if engine == "tensor":
                    slowed_ns = end[task] - max(start[task] + duration[task], free)
                    if slowed_ns > _ROUNDING_NS:
                        waits[engine, THROTTLE] += slowed_ns
                if end[task] > free:
                    free_at[engine] = end[task]
        for engine, free in free_at.items():
            if free < self._reached:
                waits[engine, self._doer(last)] += self._reached - free
        return self._reached - since, waits

    def _cause(self, task: int) -> str:
        """A transfer whose issue had to wait for something waited for that too."""
        cause = self._before(task)
        if cause is not None and task in self._tasks.flows:
            earlier = self._before(cause)
            cause = cause if earlier is None else earlier
        return "the launch" if cause is None else self._doer(cause)

    def _before(self, task: int) -> int | None:
        cause = self._schedule.cause[task]
        return cause if cause is None or cause >= 0 else ~cause

    def _doer(self, task: int) -> str:
        tasks = self._tasks
        # Joins, and an engine's standing at a barrier, only pass a wait on.
        while tasks.account[task] == NO_ACCOUNT or (tasks.engine[task] != NO_ENGINE and not tasks.duration[task]):
            cause = self._before(task)
            if cause is None:
                return "the launch"
            task = cause
        _, engine, activity = self._accounts[tasks.account[task]]
        return engine if engine == "dma" else activity or engine
