"""Progress bars, which appear only on a terminal and only for work that lasts."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_DELAY_SECONDS = 0.5


@contextmanager
def bar(description: str, total: float | None) -> Iterator[Callable[..., None]]:
    """Gives `advance(amount=1)`. A `total` of `None` means that the amount of work is unknown."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda amount=1: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    progress = Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=4, redirect_stdout=False
    )
    task = progress.add_task(description, total=total)
    timer = threading.Timer(_DELAY_SECONDS, progress.start)
    timer.start()
    try:
        yield lambda amount=1: progress.advance(task, amount)
    finally:
        timer.cancel()
        timer.join()
        if progress.live.is_started:
            progress.stop()
