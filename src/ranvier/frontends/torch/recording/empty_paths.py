"""Shows that a model's tests for empty selections only skip work on nothing.

The recording in which no selection is empty must be the same graph as each in which some are, once all that is done to
those is left out of both.
"""

import operator
from collections.abc import Collection, Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, fx

from ranvier.frontends.torch.recording.emptiness import Answers, mask_of, type_of
from ranvier.frontends.torch.recording.refusals import Refusal
from ranvier.frontends.torch.recording.take import Call, Take
from ranvier.frontends.torch.recording.tape import Digests, cone
from ranvier.frontends.torch.recording.tensor import Recorded

aten = torch.ops.aten

_MOST_COMBINED = 3
_WRITES: dict[Any, int] = {
    **dict.fromkeys((aten.index_add, aten.index_copy, aten.index_fill, aten.index_reduce), 2),
    **dict.fromkeys((aten.scatter, aten.scatter_add, aten.scatter_reduce), 2),
    **dict.fromkeys((aten.index_put, aten.masked_fill, aten.masked_scatter, aten.slice_scatter), 1),
}
"""Each gives its first operand as it is, if the argument at this position selects nothing."""
_NOTHING_FROM_NOTHING = ("aten::nonzero", "aten::_unique2", "torchvision::nms")
_NEED_AN_ELEMENT = (aten.max, aten.min, aten.amax, aten.amin, aten.argmax, aten.argmin, aten.median, aten.select)


def check_empty_paths(take: Take, call: Call) -> None:
    for answers in _other_answers(len(call.tests)) if call.tests else ():
        other = Take(take.subject, take.recorder.held.catalogue.shared, is_compiled=take.is_compiled)
        tests = other.recorder.numbers.tests
        tests.answers = answers
        with other.leaving_no_trace():
            try:
                other_call = other.call([other.before])
            except Exception:  # Then it is certainly not the same.
                other_call = None
        with torch._C.DisableTorchFunction():
            if other_call is None or not _is_same(take, call, other, other_call):
                error = Refusal(
                    "data-dependent",
                    "it tests whether a selection is empty, and then does more than skip work on nothing. Ops take "
                    "empty tensors, so leave the test out, and choose between results with torch.where.",
                )
                error.place = next(map(tests.made.get, tests.called_empty), None)
                raise error


def _is_same(take: Take, call: Call, other: Take, other_call: Call) -> bool:
    """Also marks each op that would raise for an empty operand, if the model's test keeps it from running then."""
    empty: set[str] = set()
    ours, theirs = (_WithoutEmpty(each.recorder.numbers.deciders, empty) for each in (take, other))
    for selection in sorted(other.recorder.numbers.tests.called_empty):
        empty.add(theirs.key(selection))
    needed = set(map(theirs.of, cone([*other_call.results, *other_call.assertions])))
    for node in cone([*call.results, *call.assertions]):
        text = ours.of(node)
        if getattr(node.target, "overloadpacket", None) in _NEED_AN_ELEMENT and ours.is_empty(node.args[0]):
            is_unused = text not in needed and not ours.is_empty(node)
            node.meta["unused_if_empty"] = node.meta.get("unused_if_empty", True) and is_unused
    is_as_strict = set(map(theirs.of, other_call.assertions)) <= set(map(ours.of, call.assertions))
    return is_as_strict and _outcome(call, ours) == _outcome(other_call, theirs)


def _outcome(call: Call, digests: Digests) -> Any:
    written = call.written_inputs | {held.node: new for held, new in call.effects.updates.items()}
    changed = {digests.of(old): digests.of(new) for old, new in written.items() if digests.of(old) != digests.of(new)}
    python = [
        (change.name, digests.of(change.new.seen.cell.value) if isinstance(change.new, Recorded) else repr(change.new))
        for change in call.effects.python
    ]
    return repr(call.description), list(map(digests.of, call.outputs)), changed, python


def _other_answers(count: int) -> Iterator[Answers]:
    """All are empty; and then every combination, or for many tests enough that any two meet in every way."""
    yield lambda _: True
    if count <= _MOST_COMBINED:
        for combination in product((False, True), repeat=count):
            if any(combination) and not all(combination):
                yield lambda number, chosen=combination: number < count and chosen[number]  # type: ignore[misc]
        return
    for bit, value in product(range((count - 1).bit_length()), (0, 1)):
        yield lambda number, bit=bit, value=value: number >> bit & 1 == value  # type: ignore[misc]


class _WithoutEmpty(Digests):
    """Gives equal texts to nodes that are equal whenever the selections with the texts `empty` are empty."""

    def __init__(self, deciders: dict[Any, fx.Node], empty: Collection[str]) -> None:
        """`deciders` has the node that decides each symbol."""
        super().__init__()
        self._deciders, self._empty = deciders, empty

    def is_empty(self, node: Any) -> bool:
        example = node.meta["val"] if isinstance(node, fx.Node) else None
        return isinstance(example, Tensor) and 0 in self._shape(example)

    def _text(self, node: fx.Node) -> str:
        if self.is_empty(node):
            return f"nothing of {type_of(node)}{self._shape(node.meta['val'])}"
        position = _WRITES.get(getattr(node.target, "overloadpacket", None))
        if position and any(map(self._selects_nothing, _listed(node.args[position]))):
            return self.of(node.all_input_nodes[0])
        if node.target is aten.cat.default:
            parts = [x for x in _listed(node.args[0]) if not self.is_empty(x)]
            texts = [self.of(x) for x in parts]
            is_copy = len(parts) == 1 and type_of(parts[0]) is type_of(node)
            return texts[0] if is_copy else self._hashed(f"cat{texts}{node.args[1:]}{type_of(node)}")
        return super()._text(node)

    def _selects_nothing(self, index: Any) -> bool:
        is_mask = isinstance(index, fx.Node) and type_of(index) is torch.bool and index.meta["val"].ndim
        return self.is_empty(index) or bool(is_mask and self.of(index) in self._empty)

    def _shape(self, example: Tensor) -> list[Any]:
        shape = []
        for extent in example.shape:
            expression = extent.node.expr if isinstance(extent, torch.SymInt) else None
            zeros = {symbol: 0 for symbol in getattr(expression, "free_symbols", ()) if self._is_zero(symbol)}
            size = extent if expression is None else expression.xreplace(zeros)
            shape.append(None if getattr(size, "free_symbols", None) else int(size))
        return shape

    def _is_zero(self, symbol: Any) -> bool:
        if (decider := self._deciders.get(symbol)) is None:
            return False
        op = decider.all_input_nodes[0] if decider.target is operator.getitem else decider
        if not op.all_input_nodes:
            return False
        source = op.all_input_nodes[0]
        if op.target is aten.slice.Tensor and self._shape(source.meta["val"])[op.args[1]] == 0:  # type: ignore[index]
            return True
        is_selection = getattr(op.target, "name", str)() in _NOTHING_FROM_NOTHING
        return (is_selection and self.is_empty(source)) or self.key(decider) in self._empty

    def key(self, selection: fx.Node) -> str:
        """The text by which `empty` knows a selection."""
        if mask := mask_of(selection):
            return self.of(mask)
        if selection not in self._deciders.values():
            return self.of(selection)
        op = selection.all_input_nodes[0] if selection.target is operator.getitem else selection
        return self._hashed(f"{op.target}{fx.map_arg((op.args, op.kwargs), self.of)}")


def _listed(argument: Any) -> Sequence[Any]:
    return argument if isinstance(argument, list | tuple) else [argument]
