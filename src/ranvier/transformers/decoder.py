"""Gives the logits of any rows of tokens, by the fewest calls of the compiled steps.

The cache on the device only saves work. Each request names all its tokens, and those that the cache lacks are run
again, so no order of calls can give one request another's keys.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ranvier.errors import notify
from ranvier.torch.errors import InputValueError
from ranvier.transformers import ranks
from ranvier.transformers.common import lengthened
from ranvier.transformers.steps import STATE

Calls = dict[str, tuple[str, tuple[Any, ...]]]
"""For each entry point, the method of the steps and its example inputs."""


@dataclass(frozen=True, slots=True)
class Sizes:
    max_length: int
    batch_size: int
    buckets: list[int]
    """The widths of the entry points that take a prompt, from the narrowest."""
    spans: list[int]
    """The keys that each decode entry point reads, from the fewest. With no attention, the only one is 0."""
    source_length: int | None
    masks_source: bool
    counts_padding: bool
    """Whether padding takes up positions, when the model is given none."""
    ranks: int

    @property
    def can_extend(self) -> bool:
        return self.max_length > self.buckets[0]

    def masks_prefill(self, width: int) -> bool:
        """Attention is quicker with no mask but the causal one, and a prompt by itself is rarely padded."""
        return self.batch_size > 1 or width == self.buckets[0]

    def span_for(self, length: int) -> int:
        return next(span for span in self.spans if span >= length or not span)


@dataclass(frozen=True, slots=True)
class Rows:
    """All that the logits depend on."""

    tokens: Tensor
    positions: Tensor
    mask: Tensor
    source: Tensor | None = None
    source_mask: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Rows":
        parts: list[Any] = [getattr(self, field.name) for field in fields(self)]
        parts = [part if part is None else function(part) for part in parts]
        return Rows(*parts)

    def first(self, count: int) -> "Rows":
        return replace(
            self, tokens=self.tokens[:, :count], positions=self.positions[:, :count], mask=self.mask[:, :count]
        )

    def start_of(self, row: int, count: int) -> list[Tensor]:
        sources = [part[row] for part in (self.source_mask, self.source) if part is not None]
        return [part[row, :count] for part in (self.tokens, self.positions, self.mask)] + sources

    def prefill_inputs(self, end: int, width: int, masked: bool = True) -> tuple[Any, ...]:
        columns = (lengthened(part[:, :end], width) for part in (self.tokens, self.positions))
        mask = lengthened(self.mask[:, :end], width, 1) if masked else None
        return *columns, mask, torch.tensor([end - 1]), self.source, self.source_mask

    def extend_inputs(self, start: int, end: int, width: int, span: int) -> tuple[Any, ...]:
        columns = (lengthened(part[:, start:end], width) for part in (self.tokens, self.positions))
        last = torch.tensor([end - start - 1]) if width > 1 else None
        return *columns, lengthened(self.mask[:, :end], span, 1), torch.tensor(start), last, self.source_mask


def default_positions(mask: Tensor, counts_padding: bool) -> Tensor:
    return ((torch.ones_like(mask) if counts_padding else mask).cumsum(1) - 1).clamp(min=0)


class Decoder:
    kind = "keys"
    """What it caches, as a saved folder names it."""

    def __init__(self, steps: Any, sizes: Sizes) -> None:
        """`steps` has a method for each of `calls`."""
        self.steps, self.sizes = steps, sizes
        self._cached: Rows | None = None
        self._written = 0
        """From this slot on, the cache holds zeros."""
        self._lock = threading.Lock()

    @staticmethod
    def calls(sizes: Sizes, rows: Rows) -> Calls:
        calls = {
            f"prefill_{width}": ("prefill", rows.prefill_inputs(1, width, sizes.masks_prefill(width)))
            for width in sizes.buckets
        }
        calls |= {f"decode_{span}": ("extend", rows.extend_inputs(1, 2, 1, span)) for span in sizes.spans}
        if sizes.can_extend:
            calls["extend"] = "extend", rows.extend_inputs(0, 2, sizes.buckets[0], sizes.max_length)
            calls["forget"] = "forget", (torch.tensor(0), sizes.buckets[0])
        return calls

    def logits(self, rows: Rows, seen: int, keep: int) -> Tensor:
        """Of the last `keep` columns. The first `seen` columns were in an earlier request."""
        (count, length), size = rows.tokens.shape, self.sizes.batch_size
        if length > self.sizes.max_length:
            what = "the prompt and the new tokens have reached" if seen else "the prompt has"
            problem = f"{what} {length} tokens, and the model was loaded with max_length={self.sizes.max_length}"
            advice = "Lower max_new_tokens" if seen else "Shorten the prompt"
            raise InputValueError("too-long", f"{problem}. {advice}, or load the model with a larger max_length.")
        if seen and count > size:
            notify(
                f"the cache holds {size} of these {count} sequences, so each new token runs its whole sequence again. "
                f"Load the model with batch_size={count}, which counts beams too."
            )
        results = []
        with self._lock:
            if self.sizes.ranks > 1:
                ranks.check_alike(rows.tokens, rows.positions, rows.mask, torch.tensor([seen, keep]))
            for first in range(0, count, size):
                chosen = torch.arange(first, first + size).clamp(max=count - 1)
                results.append(self._run(rows.map(lambda part: part[chosen]), seen, keep))  # noqa: B023
        return torch.cat(results)[:count]

    def _run(self, rows: Rows, seen: int, keep: int) -> Tensor:
        cached, self._cached = self._cached, None  # It stays unknown if a step fails.
        order = _find(rows, cached, seen) if cached and self._can_resume(cached, seen) else None
        if order is not None and order != sorted(set(order)):
            self.steps.reorder(torch.tensor(order))
        done, length = 0 if order is None else seen, rows.tokens.shape[1]
        results = []
        for end in range(length - keep + 1, length + 1):  # A step gives one column's logits.
            while done < end:
                done, logits = self._step(rows, done, end)
            results.append(logits)
        self._cached = rows
        return torch.cat(results, 1)

    def _can_resume(self, cached: Rows, seen: int) -> bool:
        return seen > 0

    def _step(self, rows: Rows, done: int, end: int) -> tuple[int, Tensor]:
        """Gives how many columns are in the cache afterwards, and the logits of the last of them."""
        sizes, chunk = self.sizes, self.sizes.buckets[0]
        if not done or (end - done > 1 and not sizes.can_extend):
            is_padded = not rows.mask[:, :end].all()
            usable = [width for width in sizes.buckets if sizes.masks_prefill(width) or not is_padded]
            # A bucket that is a quarter empty costs about what the chunks after a narrower one would.
            width = max([chunk, *(width for width in usable if 3 * width <= 4 * end)])
            end = min(end, width)
            inputs = rows.prefill_inputs(end, width, sizes.masks_prefill(width))
            self._forget_from(width)
            return end, getattr(self.steps, f"prefill_{width}")(*inputs)
        if end - done == 1:
            span, self._written = sizes.span_for(end), max(self._written, end)
            return end, getattr(self.steps, f"decode_{span}")(*rows.extend_inputs(done, end, 1, span))
        start = min(done, sizes.max_length - chunk)  # The last chunk steps back, to stay inside the cache.
        end, self._written = min(end, start + chunk), max(self._written, start + chunk)
        return end, self.steps.extend(*rows.extend_inputs(start, end, chunk, sizes.max_length))

    def _forget_from(self, slot: int) -> None:
        """A mask would not hide a NaN that an earlier prompt left there. A prefill writes the slots before it."""
        chunk = self.sizes.buckets[0]
        for start in range(slot, self._written, chunk):
            self.steps.forget(torch.tensor(min(start, self.sizes.max_length - chunk)), chunk)
        self._written = slot

    def save(self, path: Path) -> None:
        """Empties the cache first, since a prompt could be recovered from it."""
        with self._lock:
            self._cached, package = None, self.steps.package
            for port in package.state:
                if port.name.startswith(f"{STATE}."):
                    package.write_state({port.name: np.zeros(port.shape, port.dtype.numpy)})
            self.steps.save(path)


def _find(rows: Rows, cached: Rows, count: int) -> list[int] | None:
    """For each row, one in the cache that starts with the same `count` columns: if possible, its own."""
    order, size = [], len(rows.tokens)
    for row in range(size):
        wanted = rows.start_of(row, count)
        matches = (x for x in (row, *range(size)) if all(map(torch.equal, cached.start_of(x, count), wanted)))
        if (match := next(matches, None)) is None:
            return None
        order.append(match)
    return order
