"""Running the `ranvier` command."""

import io
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from ranvier.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def ranvier(*words):
    """Runs the command in this process, which is much quicker than starting another."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        try:
            status = main([str(word) for word in words])
        except SystemExit as request:
            status = request.code
    return Outcome(status, out.getvalue(), err.getvalue())


def python(*words, timeout=120, **more):
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, timeout=timeout, **more)
    return Outcome(done.returncode, done.stdout, done.stderr)


def ranvier_process(*words, **more):
    return python("-m", "ranvier", *words, **more)
