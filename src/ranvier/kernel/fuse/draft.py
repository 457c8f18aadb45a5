"""A kernel in the making. It starts as a store, and grows towards its inputs as nodes are fused into it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from ranvier.base.affine import Affine
from ranvier.base.dtypes import DType
from ranvier.base.location import Source
from ranvier.kernel import ir
from ranvier.kernel.ir import Axes, Axis, Kind
from ranvier.kernel.space import Space
from ranvier.kernel.steps import Run, Tensor


class Role(Enum):
    """Where in its kernel a value is needed, which limits what may be fused there."""

    BODY = auto()
    OPERAND = auto()
    HALO = auto()
    POOLED = auto()
    SCORES = auto()
    ADDRESS = auto()

    __hash__ = object.__hash__  # As for `DType`.


@dataclass(eq=False, slots=True)
class Use:
    """A demand for element `index` of a node. Fusion answers it with an op, with a load, or with another demand."""

    draft: Draft
    index: Affine
    role: Role
    dtype: DType
    op: ir.Op | None = None
    args: tuple[Use, ...] = ()
    tensor: Tensor | None = None
    pitch: int = 0
    same_as: Use | None = None

    def answer(self) -> Use:
        use = self
        while use.same_as:
            use = use.same_as
        return use


@dataclass(eq=False, slots=True)
class Write:
    tensor: Tensor
    index: Affine
    value: Use
    row: Use | None = None
    pitch: int = 0


@dataclass(eq=False)
class Draft:
    position: tuple[int, int]
    """Kernels run in this order."""
    size: int
    kind: Kind = Kind.ELEMENTWISE
    space: Space = field(default_factory=Space)
    writes: list[Write] = field(default_factory=list)
    answered: list[Use] = field(default_factory=list)
    """Users before their operands."""
    sources: list[Source] = field(default_factory=list)
    precise: bool = False
    along: Affine | None = None
    """In a kernel of rows, the index that runs along one."""
    scores: Affine | None = None
    """The index of attention's scores, while a dot may still be fused to compute them."""
    pooled: dict[Axis, Affine] = field(default_factory=dict)
    """For a pooling that takes in the convolution before it, where its windows lie on the axes of that result."""

    def __post_init__(self) -> None:
        self.root = self.space.fresh(self.size)

    @property
    def axes(self) -> Axes:
        return self.space.axes(self.root)

    def loads(self) -> list[Use]:
        return [use for use in self.answered if use.tensor]

    def finish(self, tensors: dict[Tensor, Tensor], canonical: Callable[[ir.Kernel], ir.Kernel]) -> Run:
        """The finished kernel. `tensors` names the tensors that stand in for others."""
        resolve = self.space.resolve
        numbering = _Numbering(self.space, tensors)
        number, operand, operands = numbering.number, numbering.operand, numbering.operands
        rows = {write: number(write.row) for write in self.writes if write.row}
        stored = {write: number(write.value) for write in self.writes}
        stores = [
            ir.Store(operand(write.tensor), resolve(write.index), stored[write], rows.get(write), write.pitch)
            for write in sorted(self.writes, key=stored.__getitem__)
        ]
        gathered = {use.tensor for use in self.answered if use.pitch or self.kind is Kind.COLLECTIVE}
        packable = {tensor for tensor in operands if tensor.recipe and tensor not in gathered}
        kernel = ir.Kernel(
            self.kind,
            self.axes,
            tuple(ir.Operand(t.size, t.dtype, t in packable, nibbles=t.nibbles) for t in operands),
            tuple(numbering.values),
            tuple(stores),
            self.space.axes(self.along) if self.along else (),
            self.precise,
        )
        self.answered, self.writes = [], []  # Their uses refer to the draft, and only the collector would free them.
        return Run(canonical(kernel), tuple(operands), tuple(dict.fromkeys(reversed(self.sources))))


class _Numbering:
    """Numbers values and operands in the order in which the stores need them, whatever order fusion met them in."""

    def __init__(self, space: Space, stand_ins: dict[Tensor, Tensor]) -> None:
        self._splits, self._stand_ins = space.splits, stand_ins
        self._numbers: dict[Use, int] = {}
        self.operands: dict[Tensor, int] = {}
        self.values: dict[ir.Value, int] = {}

    def operand(self, tensor: Tensor) -> int:
        return self.operands.setdefault(self._stand_ins.get(tensor, tensor), len(self.operands))

    def number(self, demand: Use) -> int:
        use = demand.answer()
        if use not in self._numbers:
            args = tuple(map(self.number, use.args))
            op = ir.Load(self.operand(use.tensor), use.index, use.pitch) if use.tensor else use.op
            assert op is not None
            value = ir.Value(op if isinstance(op, ir.Apply) else ir.map_op(op, self._splits), args, use.dtype)
            self._numbers[use] = self.values.setdefault(value, len(self.values))
        return self._numbers[use]
