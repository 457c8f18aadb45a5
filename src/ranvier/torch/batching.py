"""Runs any batch size as chunks of the traced one, which is right only if no sample affects another."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ranvier.base.compare import relative_error, tolerance_for
from ranvier.base.torch_tensors import element_type, to_array
from ranvier.frontends.torch import Captured, has_values, is_static, source_of
from ranvier.torch import independence
from ranvier.torch.calling.outputs import describe
from ranvier.torch.capture import owner_of
from ranvier.torch.errors import InputValueError
from ranvier.torch.plan import Plan, check_type

Axes = Sequence[int | None]
"""For each output, the axis that grows with the batch."""
Finding = tuple[Axes, str | None]
"""The axes, and how samples affect each other, if they do."""

_KEPT_ALIVE_BYTES = 2**28
"""A smaller model is kept for the probe. A larger one is probed only while the user still holds it."""


@dataclass(slots=True)
class Batching:
    enabled: bool = False
    axes: Axes = ()
    mixing: str | None = None
    """How samples affect each other, as far as the traced graph shows."""
    probe: Callable[[], Finding | None] | None = None
    """Asks the model itself, by running it on another batch. It is not saved."""

    def enable(self) -> None:
        if self.probe and (found := self.probe()):
            self.axes, self.mixing = found
        self.probe = None
        # An output without a batch axis is reported by the first call that would need one.
        if self.mixing and None not in self.axes:
            problem = f"the samples of a batch affect each other ({self.mixing}), so it cannot be cut into chunks"
            advice = "Call with the traced batch, or trace each batch size with bucket_model_trace."
            raise InputValueError("wrong-inputs", f"{problem}. {advice}")
        self.enabled = True


def common(batchings: Sequence[Batching]) -> Batching:
    """For buckets, which are one model at several shapes."""
    return replace(batchings[0], mixing=next((each.mixing for each in batchings if each.mixing), None))


def batching_for(captured: Captured, function: Callable[..., Any], example: Any) -> Batching:
    batch = next((int(node.meta["val"].shape[0]) for node in captured.inputs if node.meta["val"].ndim), 0)
    if not batch or captured.state or not is_static([node.meta["val"] for node in captured.outputs]):
        return Batching(axes=[None] * len(captured.outputs))
    places, culprit = independence.follow(captured, batch)
    axes: list[int | None] = []
    mixing = None
    for index, (node, place) in enumerate(zip(captured.outputs, places, strict=True)):
        extents = [extent if isinstance(extent, int) else None for extent in node.meta["val"].shape]
        axes.append(place.axis if place else extents.index(batch) if batch in extents else None)
        if place and extents[place.axis] != batch * place.inner:
            mixing = f"output {index} interleaves them"
    if culprit is not None:
        source = source_of(culprit, captured.root)
        mixing = f"in {replace(source, file=PurePath(source.file).name)}"
    weights = captured.weights.values()
    if not all(map(has_values, weights)):
        return Batching(False, axes, mixing)
    is_large = isinstance(function, nn.Module) and sum(x.numel() * x.itemsize for x in weights) > _KEPT_ALIVE_BYTES
    certain = mixing if batch > 1 else None  # A batch of 1 is easily taken for another axis.
    model = weakref.ref(function) if is_large else lambda: function
    return Batching(False, axes, mixing, partial(_probe, model, _modes(function), example, batch, certain))


def _modes(function: Any) -> list[bool]:
    owner = owner_of(function)
    return [] if owner is None else [module.training for module in owner.modules()]


def _probe(
    model: Callable[[], Any], modes: Sequence[bool], example: Any, batch: int, mixing: str | None
) -> Finding | None:
    """Compares the model on one more sample than was traced with the model on chunks of them."""
    function = model()
    if function is None or _modes(function) != modes:
        return None
    leaves, structure = pytree.tree_flatten(example)
    slots = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.ndim]

    def call(tensors: Sequence[Tensor]) -> list[Tensor]:
        filled = dict(enumerate(leaves)) | dict(zip(slots, tensors, strict=True))
        args, kwargs = pytree.tree_unflatten(filled.values(), structure)
        describe(function(*args, **kwargs), results := list[Tensor]())
        return results

    for varies_integers in True, False:  # Other integers may not be valid input.
        # Whatever the model raises, it only means that it cannot be asked.
        with suppress(Exception), torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            samples = [_varied(leaves[slot], batch + 1, varies_integers) for slot in slots]
            before = torch.get_rng_state()
            whole = call(samples)
            is_random = not before.equal(torch.get_rng_state())
            chunks = [call([sample[rows] for sample in samples]) for rows in _chunk_rows(batch + 1, batch)]
            axes, found = _compare(whole, chunks, batch, is_random)
            return axes, mixing or found
    return None


def _varied(tensor: Tensor, count: int, varies_integers: bool) -> Tensor:
    """`count` samples that are like those of `tensor`, and unlike each other."""
    rows = tensor.detach()[torch.arange(count) % len(tensor)]
    if rows.is_floating_point() or rows.is_complex():
        scales = torch.linspace(0.5, 2, count).reshape(-1, *[1] * (rows.ndim - 1))
        return ((rows + torch.rand(rows.shape)) * scales).to(rows.dtype)
    if not varies_integers or not rows.numel():
        return rows
    return torch.randint(min(int(rows.min()), 0), max(int(rows.max()), 1) + 1, rows.shape).to(rows.dtype)


def _compare(whole: Sequence[Tensor], chunks: Sequence[Sequence[Tensor]], batch: int, is_random: bool) -> Finding:
    grown = [
        [axis for axis, (a, b) in enumerate(zip(x.shape, y.shape, strict=True)) if a != b]
        for x, y in zip(whole, chunks[0], strict=True)
    ]
    axes = [found[0] if found else None for found in grown]
    if None in axes:
        return axes, None
    tolerance = tolerance_for(element_type(tensor.dtype) for tensor in whole)
    for index, (expected, joined) in enumerate(zip(whole, _joined(chunks, axes, batch + 1, batch), strict=True)):
        differs = joined.shape != expected.shape
        if differs or (not is_random and relative_error(to_array(joined), to_array(expected)) > tolerance):
            return axes, f"output {index} of a batch of {batch + 1} is not that of its chunks"
    return axes, None


def _chunk_rows(total: int, traced: int) -> list[Tensor]:
    """The last sample fills a short chunk. Zeros could fail a check, or make NaNs."""
    return [torch.arange(start, start + traced).clamp(max=total - 1) for start in range(0, total, traced)]


def _joined(chunks: Iterable[Sequence[Tensor]], axes: Axes, total: int, traced: int) -> list[Tensor]:
    joined = []
    for axis, parts in zip(axes, zip(*chunks, strict=True), strict=True):
        assert axis is not None
        joined.append(torch.cat(parts, axis).narrow(axis, 0, parts[0].shape[axis] * total // traced).contiguous())
    return joined


def run_in_chunks(
    plan: Plan,
    tensors: Mapping[str, Tensor],
    batching: Batching,
    run_all: Callable[[Sequence[Mapping[str, Tensor]]], Iterable[list[Tensor]]] | None = None,
) -> list[Tensor]:
    """`run_all` runs the plan on each chunk. By default they run one after another."""
    run_all = run_all or partial(map, plan.run)
    batched = [name for name, (shape, _) in plan.inputs.items() if shape and name in tensors]
    sizes = {name: tensors[name].shape[:1] for name in batched}
    if len(set(sizes.values())) > 1 or any(size in ((), (0,)) for size in sizes.values()):
        listed = ", ".join(f"{name} is {list(tensors[name].shape)}" for name in batched)
        raise InputValueError("wrong-inputs", f"{listed}. Every input needs the same batch, of at least 1, on axis 0.")
    total, traced = (len(tensors[batched[0]]), plan.inputs[batched[0]][0][0]) if batched else (0, 0)
    for name in batched:
        shape, dtype = plan.inputs[name]
        check_type(name, tensors[name], ((total, *shape[1:]), dtype))
    if total == traced:
        return next(iter(run_all([tensors])))
    if None in batching.axes:
        problem = f"output {batching.axes.index(None)} has no batch axis, so chunks of it cannot be joined"
        raise InputValueError(
            "wrong-inputs", f"{problem}. Call with a batch of {traced}, or return one value for each sample."
        )
    chunks = [{**tensors, **{name: tensors[name][rows] for name in batched}} for rows in _chunk_rows(total, traced)]
    return _joined(run_all(chunks), batching.axes, total, traced)
