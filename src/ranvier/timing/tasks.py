"""The work of a launch as tasks: what each occupies, for how long, and what it waits for."""

from collections.abc import Iterable
from typing import NamedTuple

NO_ENGINE = -1
"""The engine of a task that only waits for others, and of a transfer's movement of data."""
NO_ACCOUNT = -1


class Account(NamedTuple):
    """What a task's time is booked to."""

    core: int
    engine: str
    activity: str = ""
    """Empty for an engine's own kind of work."""


class Flow(NamedTuple):
    """The data of a transfer. Its task's duration is what it takes when nothing else moves."""

    queue: int
    engines: int
    """A bit for each DMA engine that it uses. Each core has bits of its own."""
    engine_ns: float
    hbm_ns: float


class Repetition(NamedTuple):
    """Makes a task last as long as `more` further runs of all that happened since the task `begin`."""

    begin: int
    more: int


class Tasks:
    """Tasks are numbered in program order, and each list has an entry for each.

    In `after`, a task's number means its result, which is ready `latency` after its end. `~number` means its end alone.
    """

    def __init__(self, *, reorder: bool) -> None:
        self.reorder = reorder
        self.engine: list[int] = []
        self.account: list[int] = []
        self.duration: list[float] = []
        self.latency: list[float] = []
        self.label: list[str] = []
        self.after: list[list[int]] = []
        self.flows: dict[int, Flow] = {}
        self.repetitions: dict[int, Repetition] = {}
        self.accounts: dict[Account, int] = {}
        self.last: list[int | None] = []
        """For each engine, the task that its next one must follow."""
        self.tensor_engines: set[int] = set()

    def __len__(self) -> int:
        return len(self.engine)

    def new_engine(self) -> int:
        self.last.append(None)
        return len(self.last) - 1

    def account_number(self, account: Account) -> int:
        return self.accounts.setdefault(account, len(self.accounts))

    def add(self, engine: int, account: int, duration: float, latency: float, label: str, after: list[int]) -> int:
        """Takes over the list `after`."""
        task = len(self.engine)
        if engine != NO_ENGINE:
            previous = self.last[engine]
            if previous is not None:
                after.append(~previous)
            if not self.reorder:
                self.last[engine] = task
        self.engine.append(engine)
        self.account.append(account)
        self.duration.append(duration)
        self.latency.append(latency)
        self.label.append(label)
        self.after.append(after)
        return task

    def join(self, after: Iterable[int]) -> int:
        return self.add(NO_ENGINE, NO_ACCOUNT, 0.0, 0.0, "", list(after))
