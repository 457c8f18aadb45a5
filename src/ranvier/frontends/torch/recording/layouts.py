"""Finds the arguments whose strides the result depends on.

`as_strided` reads memory as it lies. Less plainly, `reshape` and `contiguous` give a view for some strides and a copy
for others. That shows if one *side*, the operand or the result, is written and the other is then read. A view's `side`
is the time of the last such op in its past. The cells on both sides share `maybe_shared`, which holds the time of each
side's last write.
"""

from collections.abc import Sequence
from itertools import count
from typing import Any

import torch

from ranvier.frontends.torch.recording.cells import Cell, View

aten = torch.ops.aten

_ALWAYS_ROW_MAJOR = (aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.embedding)


class Layouts:
    def __init__(self) -> None:
        self.relied_on: set[Cell] = set()
        self.from_start: set[Cell] = set()
        """Cells that are read at a position counted from the start of the storage."""
        self._clock = count(1)

    def follow(self, op: Any, operands: Sequence[View], result: View) -> None:
        """PyTorch lays most results out as their operands are."""
        if op.overloadpacket not in _ALWAYS_ROW_MAJOR:
            result.cell.laid_out_by = frozenset().union(*(view.cell.laid_out_by for view in operands))

    def forked(self, operand: View, result: View) -> View:
        """`result` is a view of `operand` or a copy of it, as the strides would have it."""
        result.cell.maybe_shared = operand.cell.maybe_shared
        return result._replace(side=next(self._clock))

    def written(self, view: View) -> None:
        view.cell.maybe_shared[view.side] = next(self._clock)

    def read(self, view: View) -> None:
        if any(side != view.side < time for side, time in view.cell.maybe_shared.items()):
            self.rely_on(view)

    def rely_on(self, view: View, *, from_start: bool = False) -> None:
        self.relied_on |= view.cell.laid_out_by
        if from_start:
            self.from_start.add(view.cell)
