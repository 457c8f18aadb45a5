"""A model's tests for an empty selection, such as `if len(rows) == 0: continue` or `if mask.any():`.

Such a test mostly saves work and changes nothing. So the model is told that the selection is not empty, and is then
recorded again with other answers, which `empty_paths` compares.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ranvier.frontends.torch.sources import Place, user_place

aten = torch.ops.aten

Answers = Callable[[int], bool]
"""Whether the selection that is tested first, second and so on is to be called empty."""

_COMPARISONS = {getattr(aten, x).Scalar: getattr(operator, x) for x in ("eq", "ne", "lt", "le", "gt", "ge")}


class Tests:
    """Those that one call makes. A selection is known by its mask, or else by the op that decides its size."""

    def __init__(self) -> None:
        self.answers: Answers = lambda _: False
        self.made: dict[fx.Node, Place] = {}

    def is_empty(self, selection: fx.Node) -> bool:
        selection = mask_of(selection) or selection
        self.made.setdefault(selection, user_place())
        return self.answers(list(self.made).index(selection))

    @property
    def called_empty(self) -> list[fx.Node]:
        return [node for number, node in enumerate(self.made) if self.answers(number)]

    def truth(self, condition: fx.Node) -> bool | None:
        """The answer, if `condition` says only whether a mask has a true element."""
        if condition.target is aten.logical_not.default or condition.target is aten.bitwise_not.default:
            answer = self.truth(condition.all_input_nodes[0])
            return None if answer is None or type_of(condition) is not torch.bool else not answer
        if condition.target in _COMPARISONS and condition.args[1] in (0, 1):
            empty, *others = (_COMPARISONS[condition.target](count, condition.args[1]) for count in range(3))
            mask = _counted(condition.args[0])
            return empty == self.is_empty(mask) if mask and empty not in others else None
        mask = summarised(condition)
        return None if mask is None else not self.is_empty(mask)


def type_of(node: fx.Node) -> torch.dtype | None:
    return getattr(node.meta["val"], "dtype", None)


def _counted(count: Any) -> fx.Node | None:
    is_sum = count.target in (aten.sum.default, aten.count_nonzero.default) and len(count.args) == 1
    return count.all_input_nodes[0] if is_sum and type_of(count.all_input_nodes[0]) is torch.bool else None


def summarised(number: fx.Node) -> fx.Node | None:
    """The mask, if `number` is 0 where that has no true element, and otherwise positive."""
    return number.all_input_nodes[0] if number.target is aten.any.default else _counted(number)


def mask_of(selection: fx.Node) -> fx.Node | None:
    return selection.all_input_nodes[0] if selection.target is aten.nonzero.default else None
