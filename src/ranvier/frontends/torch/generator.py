"""The random numbers of one model, all made from one seed."""

from collections.abc import Callable, Sequence

import numpy as np

from ranvier.base.dtypes import DType
from ranvier.errors import UnsupportedError
from ranvier.frontends.torch.recording.draws import Draw
from ranvier.graph import build, library
from ranvier.graph.ir import Node
from ranvier.graph.library.common import element
from ranvier.graph.ops import Fn

SALT_BYTES = 64
_COUNTER_BITS = 23
"""The sum of two such counters is exact in float32."""


class Generator:
    """`seed` makes the model's input for random ops, and is called at most once."""

    def __init__(self, seed: Callable[[], Node] | None) -> None:
        self._seed = seed
        self._state: Node | None = None
        self._draw: Draw | None = None
        self._starts: dict[Draw, Node] = {}
        self._stand_in: Node | None = None
        """The state for an op that repeats an earlier draw, or has a seed of its own."""
        self._counters: tuple[Node, Node] | None = None
        """What the last salt was made from, and the step to the next."""
        self._salts: dict[tuple[Draw | None, int], Node] = {}
        self._salts_taken = 0

    def begin(self, draw: Draw | None) -> None:
        """Before each op of the model."""
        self._draw, self._salts_taken = draw, 0
        if draw and draw.is_seeded:
            words = np.array([[draw.number & 0xFFFFFFFF, draw.number >> 32], [0, 0]], np.uint32)
            self._stand_in = library.bitcast(build.constant(words), DType.U64)
        else:
            self._stand_in = self._starts.get(draw) if draw else None

    def bits(self, shape: Sequence[int]) -> Node:
        """Fresh uint32 bits."""
        if self._stand_in is not None:
            self._stand_in, bits = library.threefry_bits(self._stand_in, shape, DType.U32)
            return bits
        if self._draw:
            self._starts.setdefault(self._draw, self._current())
        return self._next_bits(shape)

    def salt(self) -> Node:
        """`SALT_BYTES` bytes as int32, at a small part of the cost of `bits`. Any two salts are independent.

        Each byte is the top of a counter with a random start and a random step.
        """
        if self._draw and self._draw.is_seeded:
            return _low_bits(self.bits([SALT_BYTES]), 8)
        key = self._draw, self._salts_taken
        self._salts_taken += 1
        if self._draw is None or key not in self._salts:
            if self._counters is None:
                both = _low_bits(self._next_bits([2, SALT_BYTES]), _COUNTER_BITS)
                self._counters = element(both, 0, 0), element(both, 0, 1)
            counters, steps = self._counters
            self._counters = _low_bits(build.add(counters, steps), _COUNTER_BITS), steps
            self._salts[key] = build.apply(Fn.SHIFT_RIGHT_LOGICAL, self._counters[0], _COUNTER_BITS - 8)
        return self._salts[key]

    def _current(self) -> Node:
        if self._seed is None:
            raise UnsupportedError("unsupported-op", "a random op has no seed here. Draw outside the branch or loop.")
        self._state = self._state or library.bitcast(self._seed(), DType.U64)
        return self._state

    def _next_bits(self, shape: Sequence[int]) -> Node:
        self._state, bits = library.threefry_bits(self._current(), shape, DType.U32)
        return bits


def _low_bits(x: Node, count: int) -> Node:
    return build.convert(build.and_(x, (1 << count) - 1), DType.S32)
