"""A kernel as plain data. Two kernels that compare equal share one schedule and one NKI function."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ranvier.base.affine import Affine, Var
from ranvier.base.dtypes import DType
from ranvier.graph.ops import Chip, Collective, Fn

Axis = Var
Axes = tuple[Axis, ...]


@dataclass(frozen=True, slots=True)
class Load:
    """Element `index` of an operand. With an argument, that value times `pitch` is added to the index."""

    operand: int
    index: Affine
    pitch: int = 0


@dataclass(frozen=True, slots=True)
class Index:
    index: Affine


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


@dataclass(frozen=True, slots=True)
class Reinterpret:
    pass


@dataclass(frozen=True, slots=True)
class Halo:
    """The argument with each inner axis set to its position, or `fill` where a position leaves that axis."""

    positions: tuple[tuple[Axis, Affine], ...]
    fill: float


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


Reduction = Fold | Contract | Attend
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


class Operand(NamedTuple):
    size: int
    dtype: DType
    packable: bool
    """Known at compile time, so its elements can be stored in whatever order the schedule reads them."""


@dataclass(frozen=True)
class Kernel:
    axes: Axes
    """The axes that the stores cover, outermost first."""
    operands: tuple[Operand, ...]
    values: tuple[Value, ...]
    """Each value's arguments are the numbers of earlier values."""
    stores: tuple[Store, ...]
    along: Axes = ()
    """The axes that run along a row, in a kernel of rows. A store covers all of them or none."""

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

        return Kernel(
            map_axes(self.axes, index),
            self.operands,
            tuple(Value(map_op(op, index), args, dtype) for op, args, dtype in self.values),
            tuple(store._replace(index=index(store.index)) for store in self.stores),
            map_axes(self.along, index),
        )

    def __str__(self) -> str:
        lines = [f"for {_axes_text(self.axes)}:"]
        for number, (op, args, dtype) in enumerate(self.values):
            lines.append(f"  v{number}: {dtype} = {_op_text(op)}{''.join(f' v{arg}' for arg in args)}")
        for store in self.stores:
            row = "" if store.row is None else f" + {store.pitch} * v{store.row}"
            lines.append(f"  t{store.operand}[{store.index}{row}] = v{store.value}")
        return "\n".join(lines)


def map_axes(axes: Axes, index: Callable[[Affine], Affine]) -> Axes:
    return tuple(new for axis in axes for new in index(Affine.of(axis)).terms)


def map_op(op: Op, index: Callable[[Affine], Affine]) -> Op:
    """`op` with `index` applied to everything in it that names an axis."""
    if isinstance(op, Load):
        return Load(op.operand, index(op.index), op.pitch)
    if isinstance(op, Index):
        return Index(index(op.index))
    if isinstance(op, Halo):
        return Halo(tuple((inner, index(position)) for inner, position in op.positions), op.fill)
    if isinstance(op, Reduction):
        return replace(op, over=map_axes(op.over, index), kept=map_axes(op.kept, index))
    return op


def _axes_text(axes: Axes) -> str:
    return ", ".join(f"{axis.name} < {axis.extent}" for axis in axes) or "once"


def _op_text(op: Op) -> str:
    match op:
        case Load():
            return f"t{op.operand}[{op.index}]" + (f" + {op.pitch} *" if op.pitch else "")
        case Index():
            return f"index({op.index})"
        case Literal():
            return op.text
        case Apply():
            return op.fn
        case Halo():
            positions = ", ".join(f"{_axes_text((inner,))} = {position}" for inner, position in op.positions)
            return f"halo({positions}, else {op.fill})"
        case Fold():
            return f"fold({op.fn} over {_axes_text(op.over)})"
        case Contract() | Attend():
            return f"{type(op).__name__.lower()}(over {_axes_text(op.over)})"
        case Collective():
            return f"{op.exchange}({op.fn}, {op.groups})"
    return "reinterpret"
