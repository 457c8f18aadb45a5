"""What an instruction's arithmetic notices as it runs. The core looks at them after each step."""

import threading
from typing import NamedTuple

from ranvier.sim.dtypes import Array


class Taint(NamedTuple):
    """Elements of the result that cannot be trusted. It matters only if they reach HBM."""

    where: Array
    cause: str
    invalid: bool
    """The vendor says that they are wrong, as opposed to saying nothing."""


class Fault(Exception):
    """The data breaks a rule. The core adds the kernel's file and line."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = code, message


class _Thread(threading.local):
    def __init__(self) -> None:
        self.alerts: list[Taint | None] = []
        """None stands for the processor's flag that an operation made a NaN."""


THREAD = _Thread()


def note_invalid_operation(kind: str, flag: int) -> None:
    THREAD.alerts.append(None)


def taint(where: Array, cause: str, invalid: bool = False) -> None:
    if where.any():
        THREAD.alerts.append(Taint(where, cause, invalid))
