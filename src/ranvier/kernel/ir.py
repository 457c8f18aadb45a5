"""A kernel as plain data. Two kernels that compare equal share one schedule and one NKI function."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from operator import attrgetter
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, cast

from ranvier.base.affine import Affine, Var
from ranvier.base.dtypes import DType
from ranvier.base.lazy import lazy, remembered
from ranvier.graph.ops import Chip, Collective, Fn

P = ParamSpec("P")
T = TypeVar("T")

Axis = Var
Axes = tuple[Axis, ...]


class Kind(StrEnum):
    """What a kernel is built around. It has one such centre."""

    ELEMENTWISE = auto()
    ROWS = auto()
    POOL = auto()
    MATMUL = auto()
    CONVOLUTION = auto()
    ATTENTION = auto()
    GATHER = auto()
    SCATTER = auto()
    SELECTION = auto()
    MICROSCALED = auto()
    COLLECTIVE = auto()


@dataclass(frozen=True, slots=True)
class Load:
    """Element `index` of an operand. With an argument, that value times `pitch` is added to the index."""

    operand: int
    index: Affine
    pitch: int = 0
    core_step: int = 0
    """What the second core adds to the index. Every op with an index has one."""


@dataclass(frozen=True, slots=True)
class Index:
    index: Affine
    core_step: int = 0


@dataclass(frozen=True, slots=True)
class Literal:
    text: str
    """The number's `repr`, which tells apart what `==` would not."""

    @property
    def number(self) -> float:
        return int(self.text) if self.text.lstrip("-").isdigit() else float(self.text)


@dataclass(frozen=True, slots=True)
class Apply:
    fn: Chip
    any_zero: bool = False
    """For a copy that only products read: a zero may lose its sign, so that more engines can make it."""


@dataclass(frozen=True, slots=True)
class Reinterpret:
    pass


@dataclass(frozen=True, slots=True)
class Halo:
    """The argument with each inner axis set to its position, or `fill` where a position leaves that axis."""

    positions: tuple[tuple[Axis, Affine], ...]
    fill: float
    core_steps: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Fold:
    """Reduces its argument over `over`. The result counts as varying along all of `kept`."""

    fn: Fn
    over: Axes
    kept: Axes


@dataclass(frozen=True, slots=True)
class Contract:
    """The sum over `over` of the product of two arguments."""

    over: Axes
    kept: Axes


@dataclass(frozen=True, slots=True)
class Attend:
    """The sum over `over` of the second argument, weighted by the softmax of the first."""

    over: Axes
    kept: Axes
    zero_masked_rows: bool
    log_sums: bool
    """As for `ops.Attend`."""


@dataclass(frozen=True, slots=True)
class Largest:
    """The largest of its argument over `over`, in falling order along the kernel's `along`."""

    over: Axes
    kept: Axes


@dataclass(frozen=True, slots=True)
class Pick:
    """The first argument, at the place along `over` that the second gives."""

    over: Axes
    kept: Axes


@dataclass(frozen=True, slots=True)
class Scan:
    """The running results of `fn` over its argument along `over`, which lie along the kernel's `along`."""

    fn: Fn
    over: Axes
    kept: Axes


@dataclass(frozen=True, slots=True)
class ScaledContract:
    """As `ops.ScaledDot`, whose rows are `over`: groups of 32, and the place in a group."""

    over: Axes
    kept: Axes
    formats: tuple[DType, DType]


Reduction = Fold | Contract | ScaledContract | Attend | Largest | Pick | Scan
Op = Load | Index | Literal | Apply | Reinterpret | Halo | Reduction | Collective
"""A collective is a kernel by itself, from the whole of its first operand to the whole of its second."""
_INDEXED = Load | Index | Halo | Reduction


class Value(NamedTuple):
    op: Op
    args: tuple[int, ...]
    dtype: DType


class Store(NamedTuple):
    """Writes `value` to element `index` of an operand, plus `pitch` times the value `row` if there is one."""

    operand: int
    index: Affine  # type: ignore[assignment]
    value: int
    row: int | None = None
    pitch: int = 0
    core_step: int = 0
    border: int = 0
    """If not 0, the other core reads only this many elements of this one's half, from where the two halves meet."""


Reference = Load | Store


class Operand(NamedTuple):
    size: int
    dtype: DType
    packable: bool
    """Known at compile time, so its elements can be stored in whatever order the schedule reads them."""
    home: int = 0
    """For a tensor in SBUF, the length of its rows, of which row `r` lies on partition `r % 128`. In HBM it is 0."""
    nibbles: bool = False
    """Whether only the low four bits of each byte can be set."""
    instance_step: int = 0
    """What each further instance of the kernel adds to its indices."""


class Skeleton:
    """A kernel but for its axes, indices and operands. Placement tries many of those, and all share one of these."""

    def __init__(self, values: tuple[Value, ...], stores: tuple[Store, ...]) -> None:
        self.indexed = [number for number, value in enumerate(values) if isinstance(value.op, _INDEXED)]
        """The values whose ops name axes."""
        self.loads = [number for number in self.indexed if isinstance(values[number].op, Load)]
        self.reductions = [number for number in self.indexed if isinstance(values[number].op, Reduction)]
        self.hash = hash(tuple([value for value in values if not isinstance(value.op, _INDEXED)]))
        self.answers: dict[Hashable, Any] = {}
        self._values, self._stores = values, stores

    def recall(self, key: Hashable, make: Callable[[], T]) -> T:
        """`key` holds all that bears on the answer besides the skeleton. Nobody may change the answer."""
        if (answer := self.answers.get(key)) is None:
            answer = self.answers[key] = make()
        return cast(T, answer)

    @lazy
    def use_counts(self) -> Counter[int]:
        used = [arg for value in self._values for arg in dict.fromkeys(value.args)]
        return Counter(used + [store.value for store in self._stores])


def by_skeleton(question: Callable[Concatenate[Kernel, P], T]) -> Callable[Concatenate[Kernel, P], T]:
    """Remembers the answers to a question on which only the skeleton bears."""
    return remembered(question, attrgetter("skeleton.answers"))


def by_kernel(question: Callable[Concatenate[Kernel, P], T]) -> Callable[Concatenate[Kernel, P], T]:
    """Remembers the answers to a question for as long as the kernel lives."""
    return remembered(question, attrgetter("_answers"))


@dataclass(frozen=True)
class Kernel:
    kind: Kind
    axes: Axes
    """The axes that the stores cover, outermost first."""
    operands: tuple[Operand, ...]
    values: tuple[Value, ...]
    """Each value's arguments are the numbers of earlier values."""
    stores: tuple[Store, ...]
    along: Axes = ()
    """The axes that run along a row, in a kernel of rows or a selection. A store covers all of them or none."""
    precise: bool = False
    """Whether the model asked for its products in full float32."""
    replicated: bool = False
    """Whether two cores both compute all of it. Otherwise the kernel is one core's share."""
    overlapped: bool = False
    """Whether the cores split an odd axis, and both compute its middle place. All its stores are then to SBUF."""
    sbuf_bytes: int = 0
    """What its own tiles may take of each partition, once the tensors in SBUF have their room."""
    instances: int = 1

    @lazy
    def skeleton(self) -> Skeleton:
        return Skeleton(self.values, self.stores)

    @lazy
    def _answers(self) -> dict[Hashable, Any]:
        return {}

    @lazy
    def _hash(self) -> int:
        return hash((self.skeleton.hash, self.axes, self.operands, self.stores, *self.indices()))

    def __hash__(self) -> int:
        return self._hash

    @lazy
    def references(self) -> list[list[Reference]]:
        """For each operand, its loads and stores."""
        found: list[list[Reference]] = [[] for _ in self.operands]
        for reference in (*[self.values[number].op for number in self.skeleton.loads], *self.stores):
            assert isinstance(reference, (Load, Store))
            found[reference.operand].append(reference)
        return found

    @lazy
    def written(self) -> frozenset[int]:
        return frozenset(store.operand for store in self.stores)

    @lazy
    def updates_in_place(self) -> bool:
        return any(len(self.references[operand]) > 1 for operand in self.written)

    @lazy
    def axes_of(self) -> list[Axes]:
        """For each value, the axes along which it varies."""
        result: list[Axes] = []
        indexed = set(self.skeleton.indexed)
        for number, (op, args, _) in enumerate(self.values):
            axes = result[args[0]] if args else ()
            for arg in args[1:]:
                if result[arg] and result[arg] != axes:
                    axes = tuple(dict.fromkeys(axes + result[arg]))
            result.append(_varying(op, axes) if number in indexed else axes)
        return result

    @lazy
    def geometry(self) -> Hashable:
        """Its axes, and those of each value, as a key. A layout that splits no axis often leaves this as it is."""
        over = [op.over for number in self.reductions if isinstance(op := self.values[number].op, Reduction)]
        return self.axes, self.along, *over, *map(self.axes_of.__getitem__, self.skeleton.indexed)

    @property
    def use_counts(self) -> Counter[int]:
        return self.skeleton.use_counts

    @lazy
    def reductions(self) -> list[int]:
        return self.skeleton.reductions

    @lazy
    def halos(self) -> list[Halo]:
        return [op for number in self.skeleton.indexed if isinstance(op := self.values[number].op, Halo)]

    @lazy
    def window_axes(self) -> frozenset[Axis]:
        """The axes that slide a halo. They cannot lie across partitions."""
        return frozenset(axis for halo in self.halos for _, position in halo.positions for axis in position.terms)

    @by_skeleton
    def reach(self, *roots: int, stop: type | tuple[type, ...] = ()) -> list[int]:
        """The values that `roots` need, in order, not looking beneath ops of the kinds in `stop`."""
        needed = set(roots)
        for number in range(max(roots, default=-1), -1, -1):
            if number in needed and not isinstance(self.values[number].op, stop):
                needed.update(self.values[number].args)
        return sorted(needed)

    def indices(self) -> list[Affine]:
        found = []
        for number in self.skeleton.indexed:
            if isinstance(op := self.values[number].op, (Load, Index)):
                found.append(op.index)
            elif isinstance(op, Halo):
                found += [position for _, position in op.positions]
        return found + [store.index for store in self.stores]

    def substitute(self, values: Mapping[Axis, Affine]) -> Kernel:
        """The kernel with axes replaced by expressions of new axes."""
        changed = list(self.values)
        for number in self.skeleton.indexed:
            op, args, dtype = changed[number]
            changed[number] = Value(map_op(op, values), args, dtype)
        stores = tuple(Store(store.operand, store.index.substitute(values), *store[2:]) for store in self.stores)
        return self.changed(
            axes=map_axes(self.axes, values), values=tuple(changed), stores=stores, along=map_axes(self.along, values)
        )

    def with_operand(self, number: int, operand: Operand, changes: Mapping[Reference, tuple[Affine, int]]) -> Kernel:
        """The kernel with one operand replaced, and with a new index and core step for some references to it."""
        values, stores = list(self.values), list(self.stores)
        for place in self.skeleton.loads if changes else ():
            op, args, dtype = values[place]
            if isinstance(op, Load) and op.operand == number and op in changes:
                values[place] = Value(Load(number, changes[op][0], op.pitch, changes[op][1]), args, dtype)
        for place, store in enumerate(stores):
            if store.operand == number and store in changes:
                stores[place] = store._replace(index=changes[store][0], core_step=changes[store][1])
        operands = (*self.operands[:number], operand, *self.operands[number + 1 :])
        return self.changed(operands=operands, values=tuple(values), stores=tuple(stores))

    def with_operands(self, operands: Iterable[Operand]) -> Kernel:
        """What its axes and indices decide is not worked out again."""
        return self.changed(
            operands=tuple(operands), axes_of=self.axes_of, references=self.references, halos=self.halos
        )

    def changed(self, **changes: Any) -> Kernel:
        """For changes that keep the skeleton. This is far quicker than `replace`."""
        kernel = object.__new__(Kernel)
        vars(kernel).update(zip(_FIELDS, _FIELDS_OF(self), strict=True), skeleton=self.skeleton, **changes)
        return kernel


_FIELDS = Kernel.__match_args__
_FIELDS_OF = attrgetter(*_FIELDS)


def _varying(op: Op, of_arguments: Axes) -> Axes:
    """The axes along which an op with axes of its own varies."""
    if isinstance(op, (Load, Index)):
        return tuple(dict.fromkeys((*of_arguments, *op.index.terms)))
    if isinstance(op, Reduction):
        return tuple(dict.fromkeys(op.kept))
    assert isinstance(op, Halo)
    axes = dict.fromkeys(of_arguments)
    for inner, position in op.positions:
        axes.pop(inner, None)
        axes |= dict.fromkeys(position.terms)
    return tuple(axes)


def map_axes(axes: Axes, values: Mapping[Axis, Affine]) -> Axes:
    mapped: list[Axis] = []
    for axis in axes:
        if axis.extent > 1:
            mapped += values[axis].terms if axis in values else (axis,)
    return tuple(mapped)


def map_op(op: Op, values: Mapping[Axis, Affine]) -> Op:
    """`op` with axes replaced by expressions of new axes."""
    if isinstance(op, Load):
        index = op.index.substitute(values)
        return op if index is op.index else Load(op.operand, index, op.pitch, op.core_step)
    if isinstance(op, Index):
        return Index(op.index.substitute(values), op.core_step)
    if isinstance(op, Halo):
        positions = tuple((inner, position.substitute(values)) for inner, position in op.positions)
        return Halo(positions, op.fill, op.core_steps)
    if isinstance(op, Reduction):
        over, kept = map_axes(op.over, values), map_axes(op.kept, values)
        return op if (over, kept) == (op.over, op.kept) else replace(op, over=over, kept=kept)
    return op
