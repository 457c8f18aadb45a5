"""A kernel as plain data. Two kernels that compare equal share one schedule and one NKI function."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import cached_property
from typing import NamedTuple

from ranvier.base.affine import Affine, Var
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip, Collective, Fn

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

    @cached_property
    def _hash(self) -> int:
        return hash((self.axes, self.operands, self.values, self.stores))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def references(self) -> list[list[Reference]]:
        """For each operand, its loads and stores."""
        found: list[list[Reference]] = [[] for _ in self.operands]
        loads: list[Reference] = [op for op, _, _ in self.values if isinstance(op, Load)]
        for reference in loads + list(self.stores):
            found[reference.operand].append(reference)
        return found

    @cached_property
    def written(self) -> frozenset[int]:
        return frozenset(store.operand for store in self.stores)

    @cached_property
    def updates_in_place(self) -> bool:
        return any(len(self.references[operand]) > 1 for operand in self.written)

    @cached_property
    def axes_of(self) -> list[Axes]:
        """For each value, the axes along which it varies."""
        result: list[Axes] = []
        for op, args, _ in self.values:
            axes = dict.fromkeys(axis for arg in args for axis in result[arg])
            if isinstance(op, Load | Index):
                axes |= dict.fromkeys(op.index.terms)
            elif isinstance(op, Reduction):
                axes = dict.fromkeys(op.kept)
            elif isinstance(op, Halo):
                for inner, position in op.positions:
                    axes.pop(inner, None)
                    axes |= dict.fromkeys(position.terms)
            result.append(tuple(axes))
        return result

    @cached_property
    def use_counts(self) -> Counter[int]:
        used = [arg for value in self.values for arg in dict.fromkeys(value.args)]
        return Counter(used + [store.value for store in self.stores])

    @cached_property
    def reductions(self) -> list[int]:
        return [number for number, value in enumerate(self.values) if isinstance(value.op, Reduction)]

    @cached_property
    def halos(self) -> list[Halo]:
        return [value.op for value in self.values if isinstance(value.op, Halo)]

    @cached_property
    def window_axes(self) -> frozenset[Axis]:
        """The axes that slide a halo. They cannot lie across partitions."""
        return frozenset(axis for halo in self.halos for _, position in halo.positions for axis in position.terms)

    def reach(self, *roots: int, stop: type | tuple[type, ...] = ()) -> list[int]:
        """The values that `roots` need, in order, not looking beneath ops of the kinds in `stop`."""
        if len(roots) == 1 and not self.values[roots[0]].args:
            return list(roots)
        needed = set(roots)
        for number in range(max(roots, default=-1), -1, -1):
            if number in needed and not isinstance(self.values[number].op, stop):
                needed.update(self.values[number].args)
        return sorted(needed)

    def indices(self) -> Iterator[Affine]:
        for op, _, _ in self.values:
            if isinstance(op, Load | Index):
                yield op.index
            elif isinstance(op, Halo):
                yield from (position for _, position in op.positions)
        yield from (store.index for store in self.stores)

    def substitute(self, values: Mapping[Axis, Affine]) -> Kernel:
        """The kernel with axes replaced by expressions of new axes."""

        def index(old: Affine) -> Affine:
            return old.substitute(values)

        return replace(
            self,
            axes=map_axes(self.axes, index),
            values=tuple(Value(map_op(op, index), args, dtype) for op, args, dtype in self.values),
            stores=tuple(store._replace(index=index(store.index)) for store in self.stores),
            along=map_axes(self.along, index),
        )

    def with_operand(self, number: int, operand: Operand, changes: Mapping[Reference, tuple[Affine, int]]) -> Kernel:
        """The kernel with one operand replaced, and with a new index and core step for some references to it."""
        values, stores = list(self.values), list(self.stores)
        for place, (op, args, dtype) in enumerate(values):
            if isinstance(op, Load) and op in changes:
                values[place] = Value(Load(number, changes[op][0], op.pitch, changes[op][1]), args, dtype)
        for place, store in enumerate(stores):
            if store in changes:
                stores[place] = store._replace(index=changes[store][0], core_step=changes[store][1])
        operands = (*self.operands[:number], operand, *self.operands[number + 1 :])
        return replace(self, operands=operands, values=tuple(values), stores=tuple(stores))


def map_axes(axes: Axes, index: Callable[[Affine], Affine]) -> Axes:
    return tuple(new for axis in axes for new in index(Affine.of(axis)).terms)


def map_op(op: Op, index: Callable[[Affine], Affine]) -> Op:
    """`op` with `index` applied to everything in it that names an axis."""
    if isinstance(op, Load):
        return Load(op.operand, index(op.index), op.pitch, op.core_step)
    if isinstance(op, Index):
        return Index(index(op.index), op.core_step)
    if isinstance(op, Halo):
        return Halo(tuple((inner, index(position)) for inner, position in op.positions), op.fill, op.core_steps)
    if isinstance(op, Reduction):
        return replace(op, over=map_axes(op.over, index), kept=map_axes(op.kept, index))
    return op
