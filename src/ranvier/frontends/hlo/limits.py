"""How large a module may be. All lie well above real models."""

from ranvier.errors import UnsupportedError

FILE_BYTES = 2**31 - 1
INSTRUCTIONS = 1_000_000
"""In the file, and again once every call is inlined."""
NESTING = 64
"""Computations within computations."""
AXES = 20
ELEMENTS = 2**48
RANKS = 2**16
PARSER_SECONDS = 120


def exceeded(what: str, limit: int, advice: str) -> UnsupportedError:
    return UnsupportedError("limit-exceeded", f"{what}; the limit is {limit:,}. {advice}")
