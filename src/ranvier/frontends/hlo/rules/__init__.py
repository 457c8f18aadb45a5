"""One rule for each HLO opcode and custom call. Importing the modules registers their rules."""

from ranvier.frontends.hlo.rules import (
    arithmetic,
    collectives,
    complex_numbers,
    control,
    custom_calls,
    elementwise,
    movement,
)
from ranvier.frontends.hlo.rules.registry import CUSTOM_CALLS, RULES, Instruction, Rule, rule_for

__all__ = [
    "CUSTOM_CALLS",
    "RULES",
    "Instruction",
    "Rule",
    "arithmetic",
    "collectives",
    "complex_numbers",
    "control",
    "custom_calls",
    "elementwise",
    "movement",
    "rule_for",
]
