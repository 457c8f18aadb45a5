"""What the recorder does about shapes that depend on data, so that `bounded` can pad them."""

import builtins
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._decomp import decomposition_table

from ranvier.frontends.torch.bounded import handler_of
from ranvier.frontends.torch.recording import variants
from ranvier.frontends.torch.recording.refusals import NEEDS_VALUES, Refusal
from ranvier.frontends.torch.recording.shapes import geometry_of, leaves
from ranvier.frontends.torch.recording.tensor import Recorded
from ranvier.frontends.torch.recording.values import for_real
from ranvier.frontends.torch.sources import Place, place_of, user_place

if TYPE_CHECKING:
    from ranvier.frontends.torch.recording.recorder import Recorder

aten = torch.ops.aten


def is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def _varies(x: Any) -> bool:
    return type(x) is Recorded and x.seen.geometry is None and x.layout is torch.strided


def depends_on_data(arguments: Any) -> bool:
    """Whether the shape of a tensor among them does."""
    return any(map(_varies, leaves(arguments)))


class Varying:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self._found: dict[fx.Node, fx.Node] = {}
        """The true positions of each mask. All that one mask selects then has one size."""
        self._taking_apart: set[Any] = set()
        self._patches = ExitStack()
        self._is_seen = False
        self._squeezed_at: Place | None = None
        """Where `squeeze()` kept an axis that eager PyTorch drops whenever it is 1 long."""

    def begin_call(self) -> None:
        self._found.clear()

    @contextmanager
    def active(self) -> Iterator[None]:
        self._is_seen, self._squeezed_at = False, None
        with self._patches:
            try:
                yield
            except (RuntimeError, IndexError) as error:
                if self._squeezed_at is None or isinstance(error, NEEDS_VALUES):
                    raise
                raise _after_squeeze(error, self._squeezed_at) from error

    def seen(self) -> None:
        """From the first such shape on, Python's `len`, `min` and `max` take sizes that are not known."""
        if self._recorder.is_recording and not self._is_seen:
            self._is_seen = True
            smaller, larger = partial(_extreme, min, torch.sym_min), partial(_extreme, max, torch.sym_max)
            self._patches.enter_context(patch.multiple(builtins, len=partial(_length, len), min=smaller, max=larger))

    def nonzero(self, mask: Tensor) -> Any:
        recorder = self._recorder
        view = recorder.view_of(mask)
        node = recorder.read(view)
        found_before = {} if recorder.cells.is_in_scope else self._found  # No such size enters or leaves a branch.
        if found := found_before.get(node):
            return recorder.tensors(recorder.cells.new(found, geometry_of(found.meta["val"])))
        positions = recorder.apply(aten.nonzero.default, [view], {})
        if positions.geometry is None:
            found_before[node] = positions.cell.value
        return recorder.tensors(positions)

    def without_masks(self, x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Each mask becomes positions. If it is known, so is their number."""
        recorder, positions = self._recorder, list[Tensor | None]()
        for index in indices:
            if index is None or not is_mask(index):
                positions.append(index)
                continue
            problem = f"a mask of shape {list(index.shape)} cannot index a tensor of shape {list(x.shape)}"
            for own, extent in zip(index.shape, x.shape[len(positions) :], strict=False):
                if (is_equal := own == extent) is not True:
                    torch._check_index(is_equal, lambda problem=problem: problem)
            if (mask := recorder.value(index)) is None:
                found = self.nonzero(index)
                positions += [recorder.run(aten.select.int, [found, 1, axis], {}) for axis in range(index.ndim)]
                continue
            with for_real():
                parts = [part.contiguous() for part in mask.nonzero(as_tuple=True)]
            positions += [recorder.tensors(recorder.constant(part)) for part in parts]
        return positions

    def taken_apart(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Records PyTorch's decomposition of an op that `bounded` could not pad whole, or else declines."""
        if op is aten.squeeze.default and depends_on_data(args):
            self._squeezed_at = user_place()
        if not self._is_seen or handler_of(op) or op in self._taking_apart or variants.is_view(op):
            return NotImplemented
        function = decomposition_table.get(op) or getattr(op, "impl_aten", None)
        if function is None or not depends_on_data([args, kwargs]):
            return NotImplemented
        self._taking_apart.add(op)
        try:
            with self._recorder:
                return function(*args, **kwargs)
        except NEEDS_VALUES:
            return NotImplemented
        finally:
            self._taking_apart.remove(op)


def _after_squeeze(error: Exception, place: Place) -> Refusal:
    file, line = place
    cause = str(error).strip().partition("\n")[0]
    refusal = Refusal(
        "dynamic-shape",
        f"{cause}\nBefore that, squeeze() at {file}:{line} kept an axis whose size depends on data. "
        "If that axis is always 1 long, take its element by index.",
    )
    refusal.place = place_of(error)
    return refusal


def _length(original: Callable[[Any], int], x: Any, /) -> Any:
    return x.shape[0] if _varies(x) else original(x)


def _extreme(original: Callable[..., Any], symbolic: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    match args:
        case (torch.SymInt(), int() | torch.SymInt()) | (int(), torch.SymInt()) if not kwargs:
            return symbolic(*args)
    return original(*args, **kwargs)
