"""The state behind `rng`, which HLO leaves implicit. Here it is a value, and passes through loops and branches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ranvier.base.dtypes import DType
from ranvier.graph import library
from ranvier.graph.ir import Node


class Generator:
    def __init__(self, seed: Node | None) -> None:
        self.state: list[Node] = [] if seed is None else [library.bitcast(seed, DType.U64)]
        """Philox's key and counter as one node, or nothing where no number is drawn."""

    def bits(self, shape: Sequence[int], dtype: DType) -> Node:
        state, bits = library.philox_bits(self.state[0], shape, dtype)
        self.state = [state]
        return bits

    @contextmanager
    def inside(self, state: Sequence[Node]) -> Iterator[None]:
        """For a nested graph, which draws from a parameter of its own."""
        outer, self.state = self.state, list(state)
        try:
            yield
        finally:
            self.state = outer
