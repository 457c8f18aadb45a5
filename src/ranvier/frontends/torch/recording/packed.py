"""Packed sequences, as a selection from the padded batch. PyTorch's own kernels read the lengths on the host."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from ranvier.frontends.torch.recording import control
from ranvier.frontends.torch.recording.recorder import Recorder
from ranvier.frontends.torch.recording.refusals import data_dependent
from ranvier.frontends.torch.registry import require

Cell = Callable[..., list[Tensor]]
"""From the projected input, the projected hidden state and the states, to the next states. The hidden one is first."""


def _lstm(x: Tensor, recurrent: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
    admit, forget, candidate, emit = (x + recurrent).chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return [emit.sigmoid() * cell.tanh(), cell]


def _gru(x: Tensor, recurrent: Tensor, hidden: Tensor) -> list[Tensor]:
    ours, theirs = x.chunk(3, 1), recurrent.chunk(3, 1)
    reset, keep = ((ours[gate] + theirs[gate]).sigmoid() for gate in (0, 1))
    candidate = (ours[2] + reset * theirs[2]).tanh()
    return [candidate + keep * (hidden - candidate)]


_CELLS: dict[Any, Cell] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: lambda x, recurrent, _: [(x + recurrent).tanh()],
    torch.rnn_relu: lambda x, recurrent, _: [(x + recurrent).relu()],
}
RECURRENT = tuple(_CELLS)


class Packing:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._masks = WeakIdKeyDictionary()
        """For each `batch_sizes`, which elements of [time, batch] are in a sequence."""

    def batch_of(self, sizes: Tensor) -> int | None:
        """If `sizes` is a `batch_sizes`, its first element. No sequence is empty, so that is known."""
        return self._masks[sizes].shape[1] if sizes in self._masks else None

    def pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        if lengths.shape != x.shape[1:2]:
            raise RuntimeError(f"{list(lengths.shape)} lengths are given for a batch of {x.shape[1]}")
        require((lengths > 0) & (lengths <= len(x)), f"each length must be from 1 to {len(x)}")
        require(lengths[:-1] >= lengths[1:], "the lengths must be in decreasing order, unless enforce_sorted is False")
        mask = torch.arange(len(x))[:, None] < lengths
        sizes = mask.sum(1)[mask[:, 0]]
        self._masks[sizes] = mask
        return x[mask], sizes

    def pad(self, data: Tensor, sizes: Tensor, batch_first: bool, value: float, length: Any) -> tuple[Tensor, Tensor]:
        mask = self._mask(sizes)
        padded = self._padded(data, mask, value)
        if isinstance(length, int) and length > len(mask):
            padded = torch.cat([padded, padded.new_full((length - len(mask), *padded.shape[1:]), value)])
        padded = padded[:length]
        return padded.transpose(0, 1) if batch_first else padded, mask.sum(0)

    def recur(self, function: Any, data: Tensor, sizes: Tensor, initial: Any, *settings: Any) -> tuple[Tensor, ...]:
        """Steps through the whole padded batch. A sequence that has ended, or not begun, keeps its state."""
        weights, has_biases, layers, dropout, train, bidirectional = settings
        initial, mask = [initial] if isinstance(initial, Tensor) else initial, self._mask(sizes)
        directions, finals = 1 + bidirectional, []
        each, x = len(weights) // (layers * directions), self._padded(data, mask, 0)
        for layer in range(layers):
            x, halves = functional.dropout(x, dropout, train and layer > 0), []
            for index in range(layer * directions, (layer + 1) * directions):
                own, backwards = list(weights[index * each : (index + 1) * each]), [0] * (index % directions)
                own[2:2] = [] if has_biases else [None, None]
                rows = [functional.linear(x, own[0], own[2]).flip(backwards), mask[..., None].flip(backwards)]
                advance = partial(_advance, _CELLS[function], own[1], own[3], own[4:])
                *last, history = control.scan(self._recorder, advance, [state[index] for state in initial], rows)
                halves.append(history.flip(backwards))
                finals.append(last)
            x = torch.cat(halves, 2)
        return x[mask], *map(torch.stack, zip(*finals, strict=True))

    def _mask(self, sizes: Tensor) -> Tensor:
        if sizes not in self._masks:
            if self._recorder.value(sizes) is None:
                raise data_dependent()
            self._masks[sizes] = torch.arange(int(sizes[0])) < sizes[:, None]
        mask: Tensor = self._masks[sizes]
        return mask

    @staticmethod
    def _padded(data: Tensor, mask: Tensor, value: float) -> Tensor:
        """A gather, which costs less than a scatter would."""
        ranks = (mask.flatten().cumsum(0) - 1).clamp(min=0).view(mask.shape)
        return data[ranks].masked_fill(~mask.view(*mask.shape, *[1] * (data.ndim - 1)), value)


def _advance(cell: Cell, weight: Tensor, bias: Any, projections: Sequence[Tensor], *operands: Tensor) -> list[Tensor]:
    *states, x, is_inside = operands
    hidden, *others = cell(x, functional.linear(states[0], weight, bias), *states)
    for projection in projections:
        hidden = functional.linear(hidden, projection)
    following = [torch.where(is_inside, new, old) for new, old in zip((hidden, *others), states, strict=True)]
    return [*following, following[0]]
