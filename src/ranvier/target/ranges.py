"""The Scalar engine's functions, by their names in `nki.language`: where each is valid, and which tables hold it."""

import math

VALID_INPUTS = {
    "log": (2.0**-64, 2.0**64),
    "sqrt": (2.0**-116, 2.0**118),
    "rsqrt": (2.0**-87, 2.0**97),
    "reciprocal": (2.0**-42, 2.0**42),
    "sin": (-math.pi, math.pi),
    "arctan": (-math.pi / 2, math.pi / 2),
}
"""Outside these, a result is invalid and not clamped. For `reciprocal` they bound the magnitude."""

IN_EVERY_TABLE_SET = frozenset({"copy", "square", "relu", "abs", "sign"})
TABLE_SETS = (
    frozenset({"exp", "tanh"}),
    frozenset({"exp", "log"}),
    frozenset({"sigmoid", "erf", "arctan", "tanh"}),
    frozenset({"silu", "sin", "tanh"}),
    frozenset({"gelu", "gelu_dx", "tanh"}),
    frozenset({"gelu_apprx_tanh", "tanh"}),
    frozenset({"sqrt"}),
    frozenset({"rsqrt"}),
    frozenset({"reciprocal"}),
)
"""Scalar holds the tables of one set at a time. A function that is named nowhere is taken to have a set of its own."""
TABLE_SETS_MAX = 8
"""The vendor's compiler refuses a unit that needs more sets than this."""


def table_sets(function: str) -> frozenset[frozenset[str]] | None:
    """The sets that hold `function`, or None if all do."""
    if function in IN_EVERY_TABLE_SET:
        return None
    return frozenset(each for each in TABLE_SETS if function in each) or frozenset({frozenset({function})})


class Tables:
    """Follows the functions that Scalar runs, and says when it must load a set.

    The vendor's compiler sees the whole program, so it is taken to load the set that serves for longest.
    """

    def __init__(self) -> None:
        self._candidates: frozenset[frozenset[str]] = frozenset()

    def must_load(self, function: str) -> bool:
        wanted = table_sets(function)
        if wanted is None:
            return False
        serving = self._candidates & wanted
        self._candidates = serving or wanted
        return not serving
