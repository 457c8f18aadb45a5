"""The real tensors that a recording meets. Each becomes a cell when it is first used, and is never written."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx, nn

from ranvier.errors import UnsupportedError
from ranvier.frontends.torch.captured import has_values
from ranvier.frontends.torch.recording.cells import Cell, Cells, Contents, View
from ranvier.frontends.torch.recording.geometry import Geometry
from ranvier.frontends.torch.recording.refusals import effect
from ranvier.frontends.torch.recording.tape import Tape


def storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_plain(tensor: Tensor) -> bool:
    """Whether its elements are simply what its strides find in its storage."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    is_special = tensor.is_nested or tensor.is_quantized or nn.parameter.is_lazy(tensor)
    return tensor.layout is torch.strided and not (is_wrapper or is_special or tensor.is_conj() or tensor.is_neg())


def memory_of(tensor: Tensor) -> Hashable:
    """Equal for two living tensors that are the same elements."""
    return (storage_of(tensor), Geometry.of(tensor)) if is_plain(tensor) else id(tensor)


def overlap(first: Tensor, second: Tensor) -> bool:
    if not (is_plain(first) and is_plain(second)):
        return False
    if storage_of(first) == storage_of(second):
        return Geometry.of(first).overlaps(Geometry.of(second))
    if not (has_values(first) and has_values(second)):
        return False
    addresses = (tensor.untyped_storage().data_ptr() for tensor in (first, second))
    return Geometry.of(first).overlaps(Geometry.of(second), *addresses)


@dataclass(frozen=True, slots=True)
class Catalogue:
    """What is known beforehand of the tensors that the function can reach."""

    named: Mapping[str, Tensor]
    """Where several names have the same memory, the first is used."""
    saved: Collection[str]
    """The names in the state dict."""
    changing: Collection[Hashable]
    """The memory of tensors that will change between calls, although the function may not write them."""
    shared: set[int] = field(default_factory=set)
    """Storages that are written through one tensor and used through another, and so must be one cell."""


@dataclass(eq=False)
class Held:
    tensor: Tensor
    name: str
    node: fx.Node
    view: View
    first: Contents
    is_weight: bool
    is_named: bool
    is_state: bool = False


class Holdings:
    def __init__(self, tape: Tape, cells: Cells, catalogue: Catalogue, *, knows_all: bool) -> None:
        self._tape, self._cells, self.catalogue, self._knows_all = tape, cells, catalogue, knows_all
        self.by_cell: dict[Cell, Held] = {}
        self._by_memory: dict[Hashable, Held] = {}
        self.assigned: dict[int, tuple[Tensor, View]] = {}
        """What each real tensor shows since its `.data` was assigned, by its id."""
        self._views: dict[int, tuple[Tensor, View]] = {}
        self._used: set[int] = set()
        """The ids of those that the function itself has used. The audit looks at others too."""
        self.names: defaultdict[Hashable, list[str]] = defaultdict(list)
        self._covers: dict[int, Tensor] = {}
        for name, tensor in catalogue.named.items():
            self.names[memory_of(tensor)].append(name)
            if is_plain(tensor) and Geometry.of(tensor).covers(tensor.untyped_storage().nbytes()):
                self._covers.setdefault(storage_of(tensor), tensor)

    def view(self, tensor: Tensor) -> View:
        self._used.add(id(tensor))
        return self.assigned[id(tensor)][1] if id(tensor) in self.assigned else self.original(tensor)

    def original(self, tensor: Tensor) -> View:
        """As the tensor was when the call began."""
        if id(tensor) not in self._views:
            self._views[id(tensor)] = tensor, self._find(tensor)
        return self._views[id(tensor)][1]

    def name_of(self, tensor: Tensor) -> str:
        return next(iter(self.names.get(memory_of(tensor), ())), "a tensor that it holds")

    def used(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._views.values()]

    def is_used(self, tensor: Tensor) -> bool:
        return id(tensor) in self._used

    def begin_call(self) -> None:
        self.assigned.clear()
        for cell, held in self.by_cell.items():
            cell.contents = held.first._replace(views=dict(held.first.views))
            cell.maybe_shared.clear()

    def entangled(self) -> set[int]:
        """The storages that should have been in `shared`."""
        storages = set()
        for first, second in _neighbours([held for held in self.by_cell.values() if is_plain(held.tensor)]):
            is_written = first.view.cell.contents.writes or second.view.cell.contents.writes
            if is_written and overlap(first.tensor, second.tensor):
                storage = storage_of(first.tensor)
                if storage != storage_of(second.tensor) or storage in self.catalogue.shared:
                    problem = f"it writes to memory that both {first.name} and {second.name} have"
                    raise effect(problem, "Make one a view of the other, or a copy.")
                storages.add(storage)
        return storages

    def _find(self, tensor: Tensor) -> View:
        if tensor.is_quantized or tensor.is_nested:
            problem = f"the chip has no {'quantized' if tensor.is_quantized else 'nested'} tensors"
            raise UnsupportedError("unsupported-type", f"{problem}. Convert it to a plain one.")
        if is_plain(tensor) and tensor.numel():
            storage, geometry = storage_of(tensor), Geometry.of(tensor)
            is_saved = any(name in self.catalogue.saved for name in self.names.get(memory_of(tensor), ()))
            must_share = storage in self.catalogue.shared
            if must_share and storage not in self._covers:
                size = tensor.untyped_storage().nbytes() // tensor.itemsize
                self._covers[storage] = cover = tensor.detach().as_strided([size], [1], 0)
                self.names[memory_of(cover)] = [f"{name}:storage" for name in self.names.get(memory_of(tensor), ())]
            # A weight stays itself if it can, so that it can be replaced by name.
            if storage in self._covers and (must_share or not is_saved):
                return View(self._held(self._covers[storage]).view.cell, geometry)
        return self._held(tensor).view

    def _held(self, tensor: Tensor) -> Held:
        memory = memory_of(tensor)
        if memory in self._by_memory:
            return self._by_memory[memory]
        names = self.names.get(memory, [])
        is_saved = any(name in self.catalogue.saved for name in names)
        is_weight = is_saved or isinstance(tensor, nn.Parameter) or not has_values(tensor)
        is_fixed = not is_weight and memory not in self.catalogue.changing
        known = is_fixed or (self._knows_all and has_values(tensor))
        if tensor.layout is torch.strided:
            view, node = new_cell(self._tape, self._cells, tensor, known=known)
            view.cell.is_part |= not Geometry.of(tensor).covers(tensor.untyped_storage().nbytes())
        else:
            node = self._tape.placeholder(self._tape.mode.from_tensor(tensor, static_shapes=True), known=known)
            view = self._cells.new(node, None)
        if not is_plain(tensor):
            view.cell.unwritable = "is sparse or conjugated"
        if isinstance(tensor, nn.Parameter):
            view.cell.laid_out_by = frozenset()
        view.cell.outlives_calls = True
        name = names[0] if names else f"tensor {len(self.by_cell)}"
        node.meta["digest"] = f"held {name}"
        first = view.cell.contents._replace(views=dict(view.cell.contents.views))
        held = self._by_memory[memory] = Held(tensor, name, node, view, first, is_weight, bool(names))
        held.is_state = memory in self.catalogue.changing
        self.by_cell[view.cell] = held
        return held


def _neighbours(tensors: Sequence[Held]) -> Iterator[tuple[Held, Held]]:
    """The pairs whose storages meet."""

    def extent(held: Held) -> range:
        storage = held.tensor.untyped_storage()
        # A storage without values has no address, so it is given a place of its own.
        start = storage.data_ptr() if has_values(held.tensor) else storage._cdata << 64
        return range(start, start + storage.nbytes())

    reaching: list[Held] = []
    for held in sorted(tensors, key=lambda each: extent(each).start):
        reaching = [other for other in reaching if extent(other).stop > extent(held).start]
        yield from ((other, held) for other in reaching)
        reaching.append(held)


def new_cell(
    tape: Tape, cells: Cells, tensor: Tensor, *, known: bool, node: fx.Node | None = None
) -> tuple[View, fx.Node]:
    """A cell that holds a placeholder, with the strides of `tensor` unless those repeat elements."""
    geometry = Geometry.of(tensor)._replace(offset=0)
    repeats = geometry.repeats
    if repeats:
        geometry = Geometry.dense(geometry.shape, geometry.dtype)
    node = node or tape.placeholder(tape.example(Geometry.dense(geometry.shape, geometry.dtype)), known=known)
    view = cells.new(node, geometry)
    view.cell.is_part = repeats or not geometry.covers(geometry.end)
    view.cell.unwritable = "repeats elements, as expand makes it" if repeats else ""
    view.cell.laid_out_by = frozenset({view.cell})
    return view, node
