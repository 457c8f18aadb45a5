"""What the exports of models and of pipelines share."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from ranvier.errors import InputError, UsageError


def refuse_options(args: argparse.Namespace, what: str, *names: str) -> None:
    for name in names:
        if vars(args)[name]:
            raise UsageError("bad-option", f"--{name} does not apply to {what}. Leave it out.")


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError("unreadable-file", f"cannot load {name}: {error}") from error
