"""What the verifier reports."""

from typing import NamedTuple

from ranvier.machine.ir import Instruction


class Fault(NamedTuple):
    rule: str
    problem: str
    instruction: Instruction | None = None
