"""One check for each thing that Ranvier assumes where the vendor's documents are silent."""

from collections.abc import Iterator

import numpy as np

from ranvier.selftest.check import SHAPE, Check, uniform


def assumptions() -> Iterator[Check]:
    x = uniform(0)
    yield Check("row-broadcast", "load_pattern", (x.ravel(), 0, 0, 1, *SHAPE), np.broadcast_to(x[0], SHAPE))
