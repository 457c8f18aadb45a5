"""Where a package's source holds the kernels that the user wrote."""

import re

OWN_KERNELS = "# The model's own kernels. They are checked by a trace, and not proved."
"""What follows this line is the user's."""


def users_line(source: str, message: str) -> str:
    """The line of `source` that the simulator's `message` blames, if it is the user's."""
    lines, place = source.splitlines(), re.search(r"kernels\.py:(\d+)", message)
    number = int(place[1]) if place else 0
    return lines[number - 1].strip() if OWN_KERNELS in lines[:number] else ""
