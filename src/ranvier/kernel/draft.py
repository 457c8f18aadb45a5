"""A kernel in the making. It starts as a store, and grows towards its inputs as nodes are fused into it."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

from ranvier.base.affine import Affine
from ranvier.base.dtypes import DType
from ranvier.base.location import Source
from ranvier.kernel import ir
from ranvier.kernel.ir import Axes
from ranvier.kernel.space import Space
from ranvier.kernel.steps import Run, Tensor


class Kind(Enum):
    """What a kernel is built around. A kernel has one such centre."""

    ELEMENTWISE = auto()
    ROWS = auto()
    POOL = auto()
    DOT = auto()
    CONV = auto()
    ATTENTION = auto()
    INDIRECT = auto()
    COLLECTIVE = auto()


class Role(Enum):
    """Where in its kernel a value is needed, which limits what may be fused there."""

    BODY = auto()
    OPERAND = auto()
    HALO = auto()
    SCORES = auto()
    ADDRESS = auto()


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
    moved: bool = False
    """Whether its tensor has left row-major order."""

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
    moved: bool = False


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
    reduced: Affine | None = None
    """The index that runs along a row, or over a contraction's channels."""
    features: list[Affine] = field(default_factory=list)
    """A contraction's own output index on each side, or attention's index along the width of each head."""
    joint: tuple[int, int] | None = None
    """For a part of a concatenation, the range of strides that the joined axis takes up."""
    scores: Affine | None = None
    """The index of attention's scores, while a dot may still be fused to compute them."""

    def __post_init__(self) -> None:
        self.root = self.space.fresh(self.size)

    @property
    def axes(self) -> Axes:
        return self.space.axes(self.root)

    def loads(self) -> list[Use]:
        return [use for use in self.answered if use.tensor]

    def finish(self, tensors: dict[Tensor, Tensor]) -> Run:
        """The finished kernel. `tensors` names the tensors that stand in for others."""
        resolve = self.space.resolve
        operands: dict[Tensor, int] = {}
        numbers: dict[Use, int] = {}
        values: dict[ir.Value, int] = {}

        def operand(tensor: Tensor) -> int:
            return operands.setdefault(tensors.get(tensor, tensor), len(operands))

        for use in reversed(self.answered):
            op = ir.Load(operand(use.tensor), use.index, use.pitch) if use.tensor else use.op
            assert op is not None
            value = ir.Value(ir.map_op(op, resolve), tuple(numbers[arg.answer()] for arg in use.args), use.dtype)
            numbers[use] = values.setdefault(value, len(values))
        stores = [
            ir.Store(
                operand(write.tensor),
                resolve(write.index),
                numbers[write.value.answer()],
                numbers[write.row.answer()] if write.row else None,
                write.pitch,
            )
            for write in self.writes
        ]
        gathered = {use.tensor for use in self.answered if use.pitch or self.kind is Kind.COLLECTIVE}
        kernel = ir.Kernel(
            self.axes,
            tuple(ir.Operand(t.size, t.dtype, t.recipe is not None and t not in gathered) for t in operands),
            tuple(values),
            tuple(sorted(stores, key=lambda store: store.value)),
            self.space.axes(self.reduced) if self.reduced and self.kind is Kind.ROWS else (),
        )
        return Run(_merge_axes(kernel), tuple(operands), tuple(dict.fromkeys(reversed(self.sources))))


def _merge_axes(kernel: ir.Kernel) -> ir.Kernel:
    """Joins axes that every index walks as one, and names the rest in order, so that equal kernels compare equal."""
    groups = [kernel.axes, kernel.along]
    for number in kernel.reductions:
        op = kernel.values[number].op
        assert isinstance(op, ir.Reduction)
        groups += [op.over, op.kept]
    indices = [index.terms for index in kernel.indices()]
    axes = list(dict.fromkeys(axis for group in groups for axis in group))
    strides = {axis: [terms.get(axis, 0) for terms in indices] for axis in axes}
    membership = {axis: [axis in group for group in groups] for axis in axes}
    chains = [[axis] for axis in axes]
    for inner in chains:
        while inner and inner[0] not in kernel.window_axes:
            wanted = [stride * inner[0].extent for stride in strides[inner[0]]]
            candidates = (chain for chain in chains if chain and chain is not inner)
            outer = next(
                (c for c in candidates if strides[c[-1]] == wanted and membership[c[-1]] == membership[inner[0]]), None
            )
            if outer is None:
                break
            inner[:0] = outer
            outer.clear()
    renaming = {}
    for number, chain in enumerate(filter(None, chains)):
        extent = 1
        for axis in chain:
            extent *= axis.extent
            renaming[axis] = Affine()
        renaming[chain[-1]] = Affine.of(ir.Axis(f"i{number}", extent))
    return kernel.substitute(renaming)
