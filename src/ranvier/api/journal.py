"""What a compilation tells of itself: `--verbose`, `--logfile` and `--dump-ir`."""

import logging
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from ranvier.base import files
from ranvier.errors import Error, printable
from ranvier.graph.ir import Model
from ranvier.options import Settings
from ranvier.runtime.program import Program


class Journal:
    def __init__(self, streams: Sequence[TextIO], dump_ir: Path | None, debug: bool) -> None:
        self._streams = streams
        self._dump_ir = dump_ir
        self._debug = debug
        self._stages = 0

    def note(self, line: str) -> None:
        for stream in self._streams:
            with files.writing(getattr(stream, "name", "the log")):
                print(printable(line), file=stream, flush=True)

    def describe(self, model: Model) -> None:
        self.note(f"model {model.name}: {len(model.graph.parameters)} inputs, {len(model.graph.outputs)} outputs")
        self.note(f"MACs: {model.macs}")
        self.note(f"op histogram ({sum(model.histogram.values())} ops):")
        for op, count in sorted(model.histogram.items(), key=lambda item: (-item[1], item[0])):
            self.note(f"  {op:32}{count:8}")
        self.note("time of each pass:")

    def stage(self, name: str, seconds: float, show: Callable[[], str] | None = None) -> None:
        self._stages += 1
        self.note(f"  {name:32}{seconds:8.3f} s")
        if self._dump_ir and show:
            path = self._dump_ir / f"{self._stages:02}-{re.sub(r'[^a-z0-9]+', '-', name.lower())}.txt"
            with files.replacing(path) as stream:
                stream.write(show().encode(errors="backslashreplace"))

    def summarise(self, program: Program) -> None:
        peak = f"peak HBM {program.hbm_peak_bytes} bytes"
        self.note(f"{program.kernels} kernels in {len(program.launches)} distinct launches; {peak}")
        for launch in program.launches if self._debug else ():
            self.note(f"  {launch.name:32}{launch.instructions:8} instructions")


@contextmanager
def journal_for(settings: Settings) -> Iterator[Journal]:
    with ExitStack() as stack:
        logs: list[TextIO] = []
        if settings.logfile:
            with files.writing(settings.logfile):
                logs.append(settings.logfile.open("w", encoding="utf-8"))
            stack.callback(_close, logs[0])
        if settings.dump_ir:
            with files.writing(settings.dump_ir):
                settings.dump_ir.mkdir(parents=True, exist_ok=True)
        streams = [*logs, sys.stdout] if settings.verbose <= logging.INFO else logs
        try:
            yield Journal(streams, settings.dump_ir, debug=settings.verbose <= logging.DEBUG)
        except Error as error:
            for log in logs:
                with suppress(OSError):
                    print(printable(f"error {error}"), file=log)
            raise


def _close(log: TextIO) -> None:
    with suppress(OSError):  # Each line was flushed, so a failure has been reported already.
        log.close()
