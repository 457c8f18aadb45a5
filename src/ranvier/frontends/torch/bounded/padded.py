"""What a handler works with."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ranvier.errors import UnsupportedError
from ranvier.frontends.torch.registry import overloads, require

Handler = Callable[..., Any]
"""Takes a `Use` and the op's arguments: a tensor as `Padded`, a computed integer as `Size`, another computed number
as a tensor. Gives tensors, or `Padded` where the op decides a size. It may decline with `NotImplemented`."""

Function = TypeVar("Function", bound=Handler)

ELEMENTWISE = "element-wise"
SIZES_DIFFER = "sizes that depend on data do not fit each other. One that is 1 only by chance does not broadcast"
STATE_A_BOUND = (
    "State the most that it can be, where it first appears: after y = x[mask], write torch._check(y.shape[0] <= 100)"
)

_HANDLERS: dict[Any, Handler] = {}


def handles(*targets: Any) -> Callable[[Function], Function]:
    """An op that may not exist is given by its name."""

    def register(function: Function) -> Function:
        _HANDLERS.update(dict.fromkeys(overloads(targets), function))
        return function

    return register


def handler_of(op: Any) -> Handler | None:
    if not isinstance(op, torch._ops.OpOverload):
        return None
    general = _HANDLERS[ELEMENTWISE] if torch.Tag.pointwise in op.tags else None
    return _HANDLERS.get(op) or _HANDLERS.get(op.name()) or general


@dataclass(frozen=True, eq=False)
class Size:
    value: Any
    """An int, or a tensor of one int64."""
    bound: int
    key: Hashable = None
    """Equal for sizes that are known to be equal."""

    @staticmethod
    def of(size: "int | Size") -> "Size":
        return size if isinstance(size, Size) else Size(size, size, size)

    @property
    def varies(self) -> bool:
        return isinstance(self.value, Tensor)

    def is_same(self, other: "Size") -> bool:
        return self is other or (self.key is not None and self.key == other.key)


ONE = Size.of(1)
Sizes = Sequence[Size]


def bounds(sizes: Sizes) -> list[int]:
    return [size.bound for size in sizes]


def product(sizes: Sizes) -> Size:
    factors = [size for size in sizes if not size.is_same(ONE)]
    if len(factors) <= 1:
        return next(iter(factors), ONE)
    first, rest = factors[0], product(factors[1:])
    value = first.value * rest.value
    return Size(value, first.bound * rest.bound) if isinstance(value, Tensor) else Size.of(value)


def check(condition: Any, message: str) -> None:
    if condition is not True:
        require(torch.as_tensor(condition), message)


def fitted(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x` cut or padded at the end of each axis."""
    if list(x.shape) == list(shape):
        return x
    x = x[tuple(slice(extent) for extent in shape)]
    widths = [width for axis in reversed(range(x.ndim)) for width in (0, shape[axis] - x.shape[axis])]
    return torch.constant_pad_nd(x, widths) if any(widths) else x


def positions(extent: int, axis: int, rank: int) -> Tensor:
    """0, 1, 2 and so on, along `axis`."""
    return torch.arange(extent).view([extent if each == axis else 1 for each in range(rank)])


def valid(sizes: Sizes, axes: Iterable[int] | None = None) -> Tensor:
    """Where a tensor of these sizes has no padding along `axes`. It broadcasts to that tensor."""
    mask = torch.ones([1] * len(sizes), dtype=torch.bool)
    for axis in range(len(sizes)) if axes is None else axes:
        if sizes[axis].varies:
            mask = mask & (positions(sizes[axis].bound, axis, len(sizes)) < sizes[axis].value)
    return mask


@dataclass(frozen=True, eq=False)
class Padded:
    values: Tensor
    sizes: Sizes
    highest: Callable[[], int | None] = lambda: None
    """What none of an operand's integers can exceed."""

    @staticmethod
    def whole(x: Tensor) -> "Padded":
        return Padded(x, list(map(Size.of, x.shape)))

    @property
    def rank(self) -> int:
        return len(self.sizes)

    def axes(self, dims: int | Sequence[int] | None) -> list[int]:
        """As PyTorch reads a `dim`: naming none means all."""
        listed = [dims] if isinstance(dims, int) else dims or range(self.rank)
        return [dim % self.rank for dim in listed] if self.rank else []

    def varies(self, axes: Iterable[int] | None = None) -> bool:
        return any(self.sizes[axis].varies for axis in (range(self.rank) if axes is None else axes))

    def filled(self, value: Any, axes: Sequence[int] | None = None) -> Tensor:
        if not self.varies(axes):
            return self.values
        filler = torch.full((), value, dtype=self.values.dtype.to_real()).to(self.values.dtype)
        return torch.where(valid(self.sizes, axes), self.values, filler)

    def never_empty(self) -> "Padded":
        """Where it is empty, an element of the padding takes part."""
        sizes = [replace(size, value=size.value.clamp(min=1)) if size.varies else size for size in self.sizes]
        return replace(self, sizes=sizes)

    def aligned(self, sizes: Sizes) -> Tensor:
        """The values, padded so that they broadcast to a tensor of `sizes`."""
        shape, extra = [], max(self.rank - len(sizes), 0)
        for own, size in zip(self.sizes, [*[ONE] * extra, *sizes][len(sizes) + extra - self.rank :], strict=True):
            if not (own.is_same(ONE) or own.is_same(size)):
                check(own.value == size.value, SIZES_DIFFER)
            shape.append(1 if own.is_same(ONE) else size.bound)
        return fitted(self.values, shape).reshape(shape[extra:])

    def spread(self, sizes: Sizes) -> "Padded":
        return Padded(self.aligned(sizes).expand(bounds(sizes)), sizes)


def common(operands: Sequence[Padded]) -> list[Size]:
    """The sizes that they broadcast to."""
    sizes = []
    for axis in range(-max(x.rank for x in operands), 0):
        given = [x.sizes[axis] for x in operands if x.rank >= -axis and not x.sizes[axis].is_same(ONE)]
        sizes.append(min(given, key=lambda size: (size.varies, size.bound), default=ONE))
    return sizes


def with_size(sizes: Sizes, axis: int, *new: Size) -> list[Size]:
    return [*sizes[:axis], *new, *sizes[axis + 1 :]]


def plain(value: Any) -> Any:
    """An argument as the op itself takes it."""
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, Size):
        value = value.value
    return value.values if isinstance(value, Padded) else value.item() if isinstance(value, Tensor) else value


@dataclass(frozen=True, slots=True)
class Use:
    """One use of an op."""

    op: Any
    sizes: Sizes
    """Of the first result, unless it is the op that decides one of them."""
    dtype: torch.dtype
    stated: int | None
    """The most that the model has said the size which the op decides can be."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.op(*plain(args), **{name: plain(value) for name, value in kwargs.items()})

    def limit(self, natural: int | None) -> int:
        """The bound for the size that the op decides."""
        known = [bound for bound in (natural, self.stated) if bound is not None]
        if not known:
            raise UnsupportedError("dynamic-shape", f"nothing limits the size of its result. {STATE_A_BOUND}.")
        return max(min(known), 1)
