"""Tells fresh random numbers from those that the model has fixed with a seed, or draws a second time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

aten = torch.ops.aten

IGNORES_VALUES = frozenset(
    {
        *(aten.rand, aten.randn, aten.randint, aten.randperm, aten.rand_like, aten.randn_like, aten.randint_like),
        *(aten.uniform, aten.normal_functional, aten.random, aten.exponential, aten.cauchy, aten.log_normal),
        *(aten.geometric, aten.bernoulli.p, aten.native_dropout),
    }
)
"""Random ops, and overloads, whose draws depend on their operand's shape alone."""


class Draw(NamedTuple):
    """Two ops with the same `Draw` start from the same bits."""

    number: int
    is_seeded: bool = False
    """If so, the bits are the same in every call."""


def is_random(op: Any, given: Mapping[str, Any]) -> bool:
    """`given` has the op's arguments by name."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    switches = (given.get(name) for name in ("dropout_p", "dropout", "train", "training"))
    return all(switch is None or bool(switch) for switch in switches)


def is_default_generator(generator: Any) -> bool:
    """Dispatch hands over a new Python object for it."""
    return bool(generator._cdata == torch.default_generator._cdata)  # type: ignore[attr-defined]


def _state() -> bytes:
    return torch.default_generator.get_state().numpy().tobytes()


class Draws:
    """Moves PyTorch's own generator on at each random op, and so sees whether the model has moved it elsewhere."""

    def __init__(self) -> None:
        self._before, self._seed = torch.default_generator.get_state(), torch.default_generator.initial_seed()
        self._numbers: dict[bytes, int] = {}
        self.has_seeded = False

    def begin_call(self) -> None:
        self._numbers = {}
        self._advance(0)

    def fresh(self, generator: torch.Generator | None) -> Draw | None:
        """None if the model has seeded the generator."""
        is_default = generator is None or is_default_generator(generator)
        number = self._numbers.get(_state()) if is_default else None
        if number is None:
            self.has_seeded = True
            return None
        self._advance(number + 1)
        return Draw(number)

    def restore(self) -> None:
        """Leaves the generator alone if another thread has drawn from it."""
        generator = torch.default_generator
        is_reseeded = _state() == torch.Generator().manual_seed(generator.initial_seed()).get_state().numpy().tobytes()
        if self.has_seeded or is_reseeded or _state() in self._numbers or generator.initial_seed() != self._seed:
            generator.set_state(self._before)

    def _advance(self, number: int) -> None:
        torch.rand((), dtype=torch.float32, device="cpu")
        self._numbers[_state()] = number
