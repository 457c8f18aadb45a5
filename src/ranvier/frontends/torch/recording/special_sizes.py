"""The special ops whose positions or sizes may depend on data."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ranvier.frontends.torch.recording import variants
from ranvier.frontends.torch.recording.geometry import Geometry
from ranvier.frontends.torch.recording.refusals import data_dependent
from ranvier.frontends.torch.recording.special import special
from ranvier.frontends.torch.recording.varying import depends_on_data, is_mask

if TYPE_CHECKING:
    from ranvier.frontends.torch.recording.recorder import Recorder

aten = torch.ops.aten


@special(aten.select.int)
def _select(recorder: "Recorder", x: Tensor, axis: int, index: Any) -> Any:
    base = recorder.view_of(x)
    if not isinstance(index, torch.SymInt) or base.geometry is None:
        return NotImplemented
    position = recorder.numbers.node(index)
    if isinstance(position, int):
        return recorder.run(aten.select.int, [x, axis, position], {})
    row = recorder.shapes.infer(aten.select.int, [base, axis, 0], {}).results
    node = recorder.tape.shaped(aten.select.int, recorder.read(base), axis % x.ndim, position, shape=row.shape)
    return recorder.tensors(recorder.cells.derived(base, node, Geometry.of(row)._replace(offset=0)))


@special(aten.narrow.default, aten.narrow.Tensor)
def _narrow(recorder: "Recorder", x: Tensor, axis: int, start: Any, length: Any) -> Any:
    """A window of a fixed length, whose place is computed."""
    base = recorder.view_of(x)
    if isinstance(start, int) or not isinstance(length, int) or base.geometry is None:
        return NotImplemented
    window, extent = recorder.shapes.infer(aten.narrow.default, [base, axis, 0, length], {}).results, x.shape[axis]
    with recorder:
        first = start.long() if isinstance(start, Tensor) else torch.full((), start)
        first = torch.where(first < 0, first + extent, first)
        torch._assert_async((first >= 0) & (first <= extent - length), "the window of narrow is out of range")
        ends = [first.item(), (first + length).item()]
    if isinstance(ends[0], int):
        return recorder.run(aten.slice.Tensor, [x, axis, *ends], {})
    places = map(recorder.numbers.node, ends)
    node = recorder.tape.shaped(aten.slice.Tensor, recorder.read(base), axis, *places, shape=window.shape)
    return recorder.tensors(recorder.cells.derived(base, node, Geometry.of(window)))


@special(aten.unbind.int)
def _unbind(recorder: "Recorder", x: Tensor, axis: int = 0) -> Any:
    """One view at a time, so that each can be written."""
    if not depends_on_data(x):
        return NotImplemented
    return [recorder.run(aten.select.int, [x, axis, index], {}) for index in range(_fixed(recorder, x.shape[axis]))]


@special(aten.split.Tensor)
def _split(recorder: "Recorder", x: Tensor, length: Any, axis: int = 0) -> Any:
    if not depends_on_data(x):
        return NotImplemented
    starts = range(0, max(_fixed(recorder, x.shape[axis]), 1), _fixed(recorder, length) or 1)
    return [recorder.run(aten.slice.Tensor, [x, axis, start, start + length], {}) for start in starts]


def _fixed(recorder: "Recorder", size: Any) -> int:
    """`bincount` is taken to give its `minlength`, which is checked when the model runs."""
    if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
        decider: Any = recorder.numbers.deciders.get(size.node.expr)
        is_count = decider is not None and decider.target is aten.bincount.default
        if not (least := is_count and variants.by_name(decider.target, decider.args, decider.kwargs).get("minlength")):
            raise data_dependent()
        torch._check(size == least, lambda: "bincount has more bins than its minlength, and their number must be fixed")
        return int(least)
    return int(size)


@special(aten.size.default, aten.stride.default, aten.numel.default, aten.storage_offset.default)
def _plain_size(recorder: "Recorder", x: Tensor) -> Any:
    """A kernel of PyTorch's asks for these only if they depend on data, and it cannot take that."""
    raise data_dependent()


@special(aten.take_along_dim.default)
def _take_along(recorder: "Recorder", x: Tensor, index: Tensor, axis: int | None = None) -> Any:
    if axis is None or not depends_on_data([x, index]):
        return NotImplemented

    def spread(own: Tensor, other: Tensor) -> Tensor:
        is_one = [isinstance(size, int) and size == 1 and at != axis % own.ndim for at, size in enumerate(own.shape)]
        return own.expand([size if widens else -1 for size, widens in zip(other.shape, is_one, strict=True)])

    with recorder:
        return spread(x, index).gather(axis, spread(index, x))


@special(aten.pad_sequence.default)
def _pad_sequences(
    recorder: "Recorder", parts: Sequence[Tensor], batch_first: bool = False, value: float = 0, side: str = "right"
) -> Any:
    if side != "right" or not depends_on_data(parts):
        return NotImplemented
    longest = reduce(torch.sym_max, [x.shape[0] for x in parts])
    with recorder:
        padded = [aten.constant_pad_nd(x, [0] * (2 * x.ndim - 1) + [longest - x.shape[0]], value) for x in parts]
        return torch.stack(padded, 0 if batch_first else 1)


@special(aten.unique_consecutive.default)
def _runs(recorder: "Recorder", x: Tensor, inverse: bool = False, counts: bool = False, axis: int | None = None) -> Any:
    """PyTorch infers a wrong shape for an axis that is counted from the end."""
    if axis is None or axis >= 0 or not -axis <= x.ndim:
        return NotImplemented
    return recorder.run(aten.unique_consecutive.default, [x, inverse, counts, axis + x.ndim], {})


@special(aten.nonzero.default)
def _nonzero(recorder: "Recorder", x: Tensor) -> Any:
    return recorder.varying.nonzero(x)


@special(aten.index.Tensor)
def _index(recorder: "Recorder", x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    positions = recorder.varying.without_masks(x, indices)
    return recorder.tensors(recorder.apply(aten.index.Tensor, recorder.views([x, positions]), {}))


@special(aten.index_put.default)
def _index_put(recorder: "Recorder", x: Tensor, indices: Sequence[Tensor | None], values: Tensor, *rest: Any) -> Any:
    """A mask stays a mask where the write is a select."""
    given = [index for index in indices if index is not None]
    if not any(map(is_mask, given)):
        return NotImplemented
    if not depends_on_data([x, given, values]):
        many = [index for index in given if is_mask(index) or index.numel() != 1]
        if len(given) == 1 or values.numel() == len(many) == 1:
            return NotImplemented
    return recorder.run(aten.index_put.default, [x, recorder.varying.without_masks(x, indices), values, *rest], {})


@special(aten.masked_select.default)
def _masked_select(recorder: "Recorder", x: Tensor, mask: Tensor) -> Any:
    if mask.dtype is not torch.bool:
        return NotImplemented
    with recorder:
        x, mask = torch.broadcast_tensors(x, mask)
        return aten.index.Tensor(x, [mask]) if mask.ndim else aten.index.Tensor(x[None], [mask[None]])


@special(aten.scaled_dot_product_attention.default)
def _attention(recorder: "Recorder", *args: Any, **kwargs: Any) -> Any:
    """PyTorch chooses among its kernels by the sizes."""
    if not depends_on_data(args):
        return NotImplemented
    with recorder:
        operands = list(args)
        if len(args) > 3 and args[3] is not None and args[3].dtype is torch.bool:
            operands[3] = torch.where(args[3], 0.0, -math.inf).to(args[0].dtype)
        return aten._scaled_dot_product_attention_math(*operands, **kwargs)[0]
