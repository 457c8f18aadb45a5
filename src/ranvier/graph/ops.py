"""The graph's op set. An op holds attributes only; its operands and result type are on the `Node`."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import TYPE_CHECKING

from ranvier.base.dtypes import DType
from ranvier.graph.handwritten import Handwritten

if TYPE_CHECKING:
    from ranvier.graph.ir import Graph, Node


class Fn(StrEnum):
    """Element-wise functions with HLO's meaning. Comparisons give `pred`; `select` takes one first."""

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    REMAINDER = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    POWER = auto()
    ATAN2 = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT_LOGICAL = auto()
    SHIFT_RIGHT_ARITHMETIC = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    GREATER = auto()
    GREATER_EQUAL = auto()
    SELECT = auto()
    NOT = auto()
    NEGATE = auto()
    ABS = auto()
    SIGN = auto()
    POPCOUNT = auto()
    COUNT_LEADING_ZEROS = auto()
    FLOOR = auto()
    CEIL = auto()
    ROUND_HALF_EVEN = auto()
    ROUND_HALF_AWAY = auto()
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    SQRT = auto()
    RSQRT = auto()
    CBRT = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    TANH = auto()
    ERF = auto()
    SIGMOID = auto()
    SILU = auto()
    MISH = auto()
    GELU = auto()
    GELU_TANH = auto()
    GELU_GRADIENT = auto()
    """The derivative of `GELU`."""


COMPARISONS = frozenset({Fn.EQUAL, Fn.NOT_EQUAL, Fn.LESS, Fn.LESS_EQUAL, Fn.GREATER, Fn.GREATER_EQUAL})
REDUCERS = frozenset({Fn.ADD, Fn.MULTIPLY, Fn.MAXIMUM, Fn.MINIMUM, Fn.AND, Fn.OR, Fn.XOR})


class Chip(StrEnum):
    """Element-wise functions with the chip's meaning. All but the first four are spelled as in `nki.language`.

    Unless a member says otherwise, operands may have any mix of types: each is converted to float32, the function is
    computed in float32, and the result is converted to the node's type. Conversion to an integer rounds to nearest
    even and saturates, and is undefined for NaN. A float result may keep more precision than its type when it feeds
    another function directly, except that of a `ROUND`.
    """

    SELECT = auto()
    """(uint8 predicate, on_true, on_false), the last two of the node's type. Moves bits unchanged."""
    ROUND = auto()
    """A `COPY` that is never elided."""
    EXACT_ADD = auto()
    EXACT_MULTIPLY = auto()
    """GpSimd's 32-bit integer arithmetic. Operands have the node's type, and the result must not overflow."""

    COPY = auto()
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    GREATER = auto()
    GREATER_EQUAL = auto()
    """Comparisons give 1 or 0 in the node's type."""

    BITWISE_AND = auto()
    BITWISE_OR = auto()
    BITWISE_XOR = auto()
    LEFT_SHIFT = auto()
    RIGHT_SHIFT = auto()
    """Bitwise operands have the node's integer type. Shifts are logical, by less than the type's width."""

    RECIPROCAL = auto()
    """The Vector engine's, which has no range limit."""
    ABS = auto()
    SIGN = auto()
    EXP = auto()
    LOG = auto()
    SQRT = auto()
    RSQRT = auto()
    SIN = auto()
    ARCTAN = auto()
    TANH = auto()
    ERF = auto()
    SIGMOID = auto()
    SILU = auto()
    MISH = auto()
    GELU = auto()
    GELU_APPRX_TANH = auto()
    GELU_DX = auto()
    """`ABS` onwards are Scalar-engine activations, some of them valid only within a range."""


CHIP_COMPARISONS = frozenset(map(Chip, COMPARISONS))


@dataclass(frozen=True, slots=True)
class Op:
    pass


@dataclass(frozen=True, slots=True)
class Parameter(Op):
    index: int
    name: str = ""


@dataclass(frozen=True, slots=True)
class Weight(Op):
    """A tensor known at compile time. No pass looks at its values."""

    name: str


@dataclass(frozen=True, slots=True)
class Constant(Op):
    data: bytes
    """Row-major elements. Bytes compare exactly, where floats would confuse NaNs and signed zeros."""


@dataclass(frozen=True, slots=True)
class Prepared(Op):
    """The value of `recipe`, which depends on weights and constants alone and is computed at compile time."""

    recipe: Node
    nibbles: bool = False
    """Whether only the low four bits of each byte can be set, so that two elements may be stored in one."""


@dataclass(frozen=True, slots=True)
class FitsFloat32(Op):
    """Its float64 operand, which is refused unless float32 holds every element. It occurs only in recipes."""


@dataclass(frozen=True, slots=True)
class Iota(Op):
    axis: int


@dataclass(frozen=True, slots=True)
class Elementwise(Op):
    """Operands share one shape and, but for `select`'s predicate, one type."""

    fn: Fn


@dataclass(frozen=True, slots=True)
class Native(Op):
    """Operands share one shape. Legalisation leaves these in place of every `Elementwise` and `Convert`."""

    fn: Chip


@dataclass(frozen=True, slots=True)
class Convert(Op):
    pass


@dataclass(frozen=True, slots=True)
class Bitcast(Op):
    """Between types of one width."""


@dataclass(frozen=True, slots=True)
class Afresh(Op):
    """Its operand. What is computed from it is not merged with equal work, whose result would have to be kept."""


@dataclass(frozen=True, slots=True)
class View(Op):
    """An op that only renumbers its operand's elements."""


@dataclass(frozen=True, slots=True)
class Reshape(View):
    pass


@dataclass(frozen=True, slots=True)
class Transpose(View):
    permutation: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Broadcast(View):
    axes: tuple[int, ...]
    """For each axis of the operand, in rising order, the result axis of the same extent."""


@dataclass(frozen=True, slots=True)
class Slice(View):
    starts: tuple[int, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Reverse(View):
    axes: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Strided(View):
    """Element `i` is element `offset + dot(i, strides)` of the flattened operand. Elements may repeat."""

    offset: int
    strides: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Pad(Op):
    """(operand, scalar fill). No amount is negative; the high ones follow from the result's shape."""

    low: tuple[int, ...]
    interior: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Concatenate(Op):
    axis: int


@dataclass(frozen=True, slots=True)
class Reduce(Op):
    """Once legalised, arithmetic accumulates in float32 from any operand type into any result type."""

    fn: Fn
    axes: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Window:
    """How a window slides along one axis. Padding is not negative."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    low: int = 0
    high: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def positions(self, extent: int) -> int:
        return max(0, (self.low + extent + self.high - self.span) // self.stride + 1)

    def trimmed(self, extent: int) -> Window:
        """The same windows, without the taps at either end that meet only padding."""
        travel = (self.positions(extent) - 1) * self.stride
        first = max(0, -((travel - self.low) // self.dilation))
        last = min(self.size - 1, (extent - 1 + self.low) // self.dilation)
        if travel < 0 or not 0 < last - first + 1 < self.size:
            return self
        low, span = self.low - first * self.dilation, (last - first) * self.dilation + 1
        stride = self.stride if travel else span
        return Window(last - first + 1, stride, self.dilation, low, travel + span - low - extent)


@dataclass(frozen=True, slots=True)
class ReduceWindow(Op):
    """One window for each axis. Padding holds `fn`'s identity."""

    fn: Fn
    windows: tuple[Window, ...]


@dataclass(frozen=True, slots=True)
class Dot(Op):
    """[batch, m, k] by [batch, k, n]. Operands share a type; floats accumulate in at least float32."""

    precise: bool = False
    """Whether the model asked for its operands' full precision, which neither auto-cast nor tf32 may then lower."""


@dataclass(frozen=True, slots=True)
class Conv(Op):
    """[batch, channels, *space] by [features, channels / groups, *taps], giving [batch, features, *space]."""

    windows: tuple[Window, ...]
    groups: int = 1
    precise: bool = False


@dataclass(frozen=True, slots=True)
class Softmax(Op):
    """Over the last axis."""

    zero_masked_rows: bool = False
    """Whether a row that is all -inf gives zeros, as in PyTorch's attention, and not NaNs."""


@dataclass(frozen=True, slots=True)
class Attend(Op):
    """`Dot(Softmax(scores), values)`, with the probabilities rounded to the type of `values`."""

    zero_masked_rows: bool = False
    precise: bool = False
    log_sums: bool = False
    """Instead, the logarithm of each row's sum of exponentials, or 0 for a row of nothing but -inf.

    The values are then a single column, and are not read.
    """


@dataclass(frozen=True, slots=True)
class Gather(Op):
    """(table, int32 index[n]) gives [n, length]: row `i` starts at element `index[i] * pitch` of the flat table.

    `pitch` divides the table's size, and every row lies within the table.
    """

    pitch: int


@dataclass(frozen=True, slots=True)
class Scatter(Op):
    """(table, int32 index[n], rows[n, length]) gives the table with the rows that `Gather` would read overwritten.

    A row whose index is `table.size // pitch` is dropped. The others lie within the table and do not overlap.
    """

    pitch: int


@dataclass(frozen=True, slots=True)
class Pick(Op):
    """(table[rows, n], int32 index[rows, k]) gives `table[row, index[row, j]]`. A row must fit one partition."""


@dataclass(frozen=True, slots=True)
class Largest(Op):
    """Of int32 keys[rows, n], the largest k of each row, in falling order. k is a multiple of 8.

    The keys of a row all differ, and each has the bits of a positive, normal float32, which is how they are compared.
    """


@dataclass(frozen=True, slots=True)
class Scan(Op):
    """The running results of `fn` along each of float32[rows, n], one element after another. A row fits a partition."""

    fn: Fn


@dataclass(frozen=True, slots=True)
class ScaledDot(Op):
    """(left[k, m], right[k, n], and the scales of each) gives [m, n], as the MX formats define a product.

    An operand is uint32, with four 8-bit floats in each word. k is a multiple of 32, and m is even. Its scales are
    uint8 exponents, with a row for each eight rows of words, and then 28 rows of padding.
    """

    left: DType
    right: DType


MOVES = (View, Pad, Concatenate, Gather, Scatter, Pick)
"""Each element of the result is one of an operand's."""


class Exchange(StrEnum):
    """How ranks share a tensor. Parts are equal slices of the first axis, in the order of a group's ranks."""

    ALL_REDUCE = auto()
    ALL_GATHER = auto()
    REDUCE_SCATTER = auto()
    ALL_TO_ALL = auto()
    COLLECTIVE_PERMUTE = auto()
    """Each group is a (source, target) pair, and every rank is a target once."""
    OWN_PART = auto()
    """No traffic: rank `r` keeps part `r`. The one group is all the ranks, in order."""


@dataclass(frozen=True, slots=True)
class Collective(Op):
    """Its value differs between ranks, so it is never computed ahead. `fn` is add, maximum or minimum."""

    exchange: Exchange
    groups: tuple[tuple[int, ...], ...]
    fn: Fn = Fn.ADD


@dataclass(frozen=True, slots=True)
class Repeat(Op):
    """Applies `body`, which maps the operands to values of the same types, `count` times."""

    count: int
    body: Graph


@dataclass(frozen=True, slots=True)
class While(Op):
    """Applies `body` while `condition`, which maps the same values to a scalar predicate, holds."""

    condition: Graph
    body: Graph


@dataclass(frozen=True, slots=True)
class If(Op):
    """(scalar predicate, *operands). Both branches take all the operands."""

    then: Graph
    otherwise: Graph


@dataclass(frozen=True, slots=True)
class Custom(Op):
    """The user's own kernel. Its values are the kernel's outputs, which only the chip or the simulator can compute."""

    kernel: Handwritten


@dataclass(frozen=True, slots=True)
class Result(Op):
    """One of the values of a `Repeat`, `While`, `If` or `Custom`, whose own type means nothing."""

    index: int
