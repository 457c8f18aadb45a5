"""Sparing Python's cycle collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many objects that stay alive, where collecting would only walk them again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def dismantle(*finished: object) -> None:
    """Empties objects that cache their own methods. Those are cycles, which only the collector would free, slowly."""
    for each in finished:
        vars(each).clear()
