"""Runs jobs in a child process, so that one that crashes or hangs does not stop the rest."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection

SECONDS_MAX = 300


def isolated(jobs: Sequence[Callable[[], str]]) -> Iterator[str]:
    """What went wrong in each job, or an empty string.

    Starting the Neuron runtime takes seconds, so one child runs job after job. A failure may leave the device in a bad
    state, so a new child follows it.
    """
    context, done = multiprocessing.get_context("fork"), 0
    while done < len(jobs):
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(jobs[done:], writer))
        child.start()
        writer.close()
        try:
            problem = ""
            while done < len(jobs) and not problem:
                problem = _hear(reader, child)
                done += 1
                yield problem
        finally:
            child.kill()
            child.join()
            reader.close()


def _work(jobs: Sequence[Callable[[], str]], writer: Connection) -> None:
    for job in jobs:
        problem = job()
        writer.send(problem)
        if problem:
            return


def _hear(reader: Connection, child: multiprocessing.process.BaseProcess) -> str:
    if not reader.poll(SECONDS_MAX):
        return f"no result within {SECONDS_MAX} s"
    try:
        return str(reader.recv())
    except EOFError:
        child.join()
        status = child.exitcode or 0
        return f"the process died: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}"
