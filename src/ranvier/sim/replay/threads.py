"""Simulated ranks that are threads of one process, for when nothing else needs them to be processes."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple, TypeVar

from ranvier.sim.replay.alerts import Fault

T = TypeVar("T")


class Rank(NamedTuple):
    number: int
    messages: list[Any]
    meeting: threading.Barrier

    def exchange(self, message: T) -> list[T]:
        """Every rank's message."""
        self.messages[self.number] = message
        try:
            self.meeting.wait()
        except threading.BrokenBarrierError:
            raise Fault("nki-collective", "another rank has ended before this collective") from None
        everyones = list(self.messages)
        with suppress(threading.BrokenBarrierError):  # The first rank to leave may have ended already.
            self.meeting.wait()
        return everyones


own_rank: ContextVar[Rank | None] = ContextVar("own_rank", default=None)


def on_each_rank(count: int, function: Callable[[int], T]) -> list[T]:
    """Calls `function` with each rank's number, all at once. The error that comes first is raised."""
    messages, meeting, errors = [None] * count, threading.Barrier(count), []

    def run(number: int) -> T:
        own_rank.set(Rank(number, messages, meeting))
        try:
            return function(number)
        except Exception as error:
            errors.append(error)
            raise
        finally:
            meeting.abort()

    with ThreadPoolExecutor(count) as pool:
        runs = [pool.submit(copy_context().run, run, number) for number in range(count)]
    if errors:
        raise errors[0]
    return [each.result() for each in runs]
