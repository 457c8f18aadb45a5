"""Each storage is a cell that holds a graph value. A tensor is only a view of its cell's present value."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import fx

from ranvier.frontends.torch.recording import computed_views, strided
from ranvier.frontends.torch.recording.geometry import Geometry
from ranvier.frontends.torch.recording.refusals import effect
from ranvier.frontends.torch.recording.tape import Tape


class Contents(NamedTuple):
    whole: Geometry | None
    """A view that shows all that the cell holds. It is None for a sparse tensor, and for a shape set by data."""
    views: dict[Geometry | None, fx.Node]
    """The value of `whole`, and of each other view that has been taken since the last write."""
    writes: int = 0
    taken_from: fx.Node | None = None
    """For a derived cell, the value of its parent that it was read from."""


@dataclass(eq=False)
class Cell:
    contents: Contents
    storage_bytes: int
    born: int
    """How many cells were made before it."""
    outlives_calls: bool = False
    """Whether it is a real tensor's storage."""
    is_part: bool = False
    """Whether the true storage has more in it, which the cell knows nothing of."""
    unwritable: str = ""
    """Why a write could not be reproduced."""
    derived: "Derived | None" = None
    laid_out_by: frozenset["Cell"] = frozenset()
    """The arguments and buffers whose strides decide this cell's."""
    maybe_shared: dict[int, int] = field(default_factory=dict)
    """See `layouts`."""

    @property
    def value(self) -> fx.Node:
        return self.contents.views[self.contents.whole]


class View(NamedTuple):
    cell: Cell
    geometry: Geometry | None
    side: int = 0
    """See `layouts`."""


class Derived(NamedTuple):
    """A view whose place or shape depends on data is a cell of its own, kept in step with its parent."""

    parent: View
    node: fx.Node
    """The view op, or one of its results."""


class Cells:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self.alive: weakref.WeakSet[Cell] = weakref.WeakSet()
        self.made = self.call_began = 0
        self.on_leftover: Callable[[Cell, bool], None] = lambda cell, writes: None
        """Told when a cell of an earlier call is used, and whether it is written."""
        self._scopes: list[dict[Cell, Contents]] = []

    def new(self, value: fx.Node, geometry: Geometry | None) -> View:
        cell = Cell(Contents(geometry, {geometry: value}), geometry.end if geometry else 0, self.made)
        self.made += 1
        self.alive.add(cell)
        return View(cell, geometry)

    def derived(self, parent: View, node: fx.Node, geometry: Geometry | None) -> View:
        """The view that `node` takes of the present value of `parent`."""
        repeats = any(each and each.repeats for each in (geometry, parent.geometry))
        view = self.new(node, geometry and (Geometry.dense(geometry.shape, geometry.dtype) if repeats else geometry))
        cell = view.cell
        cell.derived, cell.is_part = Derived(parent, node), True
        cell.contents = cell.contents._replace(taken_from=self.read(parent))
        if repeats or not computed_views.can_be_written(node):
            cell.unwritable = "repeats elements" if repeats else "is a view whose shape depends on data"
        return view

    def read(self, view: View) -> fx.Node:
        cell, geometry, _ = view
        views = self._use(cell).views
        if geometry not in views:
            assert geometry
            if geometry.size == 0:
                return strided.zeros(self._tape, geometry.shape, geometry.dtype)
            views[geometry] = strided.gather(self._tape, self._memory(cell, geometry.dtype), geometry)
        return views[geometry]

    def note(self, view: View, value: fx.Node) -> None:
        """A view op has given this value, which says the same as a read would, in the model's own terms."""
        self._use(view.cell).views.setdefault(view.geometry, value)

    def write(self, view: View, value: fx.Node) -> None:
        cell, geometry, _ = view
        if geometry and geometry.size == 0:
            return
        if cell.unwritable:
            raise effect(f"it writes in place to a tensor that {cell.unwritable}", "Write to a .clone() of it.")
        old = self._use(cell, writes=True)
        whole, views = old.whole, {geometry: value}
        if geometry != whole:
            assert geometry and whole
            if geometry.covers(cell.storage_bytes) and not cell.derived:
                whole = geometry
            else:
                memory = strided.scatter(self._tape, self._memory(cell, geometry.dtype), geometry, value)
                views[whole] = strided.gather(self._tape, strided.retyped(self._tape, memory, whole.dtype), whole)
        cell.contents = Contents(whole, views, old.writes + 1)
        if cell.derived:
            parent, node = cell.derived
            self.write(parent, computed_views.written(self._tape, node, self.read(parent), cell.value))

    @property
    def is_in_scope(self) -> bool:
        return bool(self._scopes)

    @contextmanager
    def scope(self) -> Iterator[dict[Cell, Contents]]:
        """For a branch or a loop. Gives what each cell that is used inside held before, and puts that back."""
        self._scopes.append({})
        try:
            yield self._scopes[-1]
        finally:
            for cell, contents in self._scopes.pop().items():
                cell.contents = contents

    def _use(self, cell: Cell, *, writes: bool = False) -> Contents:
        if cell.born < self.call_began and not cell.outlives_calls:
            self.on_leftover(cell, writes)
        if self._scopes and cell not in self._scopes[-1]:
            self._scopes[-1][cell] = cell.contents
            cell.contents = cell.contents._replace(views=dict(cell.contents.views))
        if cell.derived and (parent := self.read(cell.derived.parent)) is not cell.contents.taken_from:
            whole, value = cell.contents.whole, computed_views.taken_again(self._tape, cell.derived.node, parent)
            cell.contents = Contents(whole, {whole: value}, cell.contents.writes, parent)
        return cell.contents

    def _memory(self, cell: Cell, dtype: torch.dtype) -> fx.Node:
        assert cell.contents.whole
        memory = strided.memory_from(self._tape, cell.value, cell.contents.whole, cell.storage_bytes)
        return strided.retyped(self._tape, memory, dtype)
