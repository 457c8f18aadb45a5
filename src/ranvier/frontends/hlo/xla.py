"""XLA's parsers for HLO text and StableHLO. They can abort on bad input, so they run in a process of their own.

It is kept between requests, since starting it takes far longer than most parses. A `multiprocessing` pool would import
the user's main script again.
"""

import atexit
import os
import signal
import subprocess
import sys
import threading
from multiprocessing import Pipe
from pathlib import Path
from typing import Literal

from ranvier.errors import InputError, printable, require_extra
from ranvier.frontends.hlo import limits

Dialect = Literal["hlo", "stablehlo"]

UNNAMED_FILE = "-"
"""The file that MLIR credits an op to when the text gives it no location."""

_NAMES = {"hlo": "HLO text", "stablehlo": "StableHLO"}


class _Parser:
    """One child process, which serves every request until it dies."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("xla_process.py")), str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        atexit.register(self.stop)

    @property
    def is_ready(self) -> bool:
        return self.process.poll() is None

    def stop(self) -> None:
        if self.owner == os.getpid():
            self.process.kill()
            self.process.wait()
            self.connection.close()

    def parse(self, dialect: Dialect, data: bytes) -> bytes | str | ImportError:
        """The serialised module, or why there is none."""
        try:
            self.connection.send((dialect, data))
            if not self.connection.poll(limits.PARSER_SECONDS):
                self.stop()
                return f"XLA's parser did not finish within {limits.PARSER_SECONDS} seconds"
            answer: bytes | str | ImportError = self.connection.recv()
        except (EOFError, OSError):
            status = self.process.wait()
            return f"XLA's parser crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"
        except BaseException:
            self.stop()  # The answer to this request must not reach the next one.
            raise
        return answer


_lock = threading.Lock()
_parser: _Parser | None = None


def _forget_the_parent() -> None:
    """A forked child starts its own parser, and has none of the threads that may hold the lock."""
    global _lock, _parser
    _lock, _parser = threading.Lock(), None


os.register_at_fork(after_in_child=_forget_the_parent)


def to_proto(dialect: Dialect, data: bytes, label: str) -> bytes:
    """The `HloModuleProto` for UTF-8 text or MLIR bytecode."""
    global _parser
    require_extra("jax", f"reading {_NAMES[dialect]}")
    with _lock:
        if _parser is None or not _parser.is_ready:
            _parser = _Parser()
        answer = _parser.parse(dialect, data)
    if isinstance(answer, ImportError):
        problem = f"reading {_NAMES[dialect]} needs XLA's parser, which the installed jaxlib does not give ({answer})"
        raise InputError("missing-extra", f"{problem}. Install jax and jaxlib 0.10, or give the model as an HLO proto.")
    if isinstance(answer, str):
        raise InputError(
            "invalid-model",
            f"cannot read {label} as {_NAMES[dialect]}: {summary(answer)}\nCorrect it, or export the model again.",
        )
    return answer


def summary(complaint: str) -> str:
    """The start of one of XLA's messages, which may quote the whole module."""
    lines = [line for line in complaint.splitlines() if line.strip()]
    return printable("\n".join(line if len(line) <= 240 else f"{line[:240]}..." for line in lines[:4]))
