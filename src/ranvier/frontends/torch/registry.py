"""The two ways to teach the front end an op.

A *rule* builds graph nodes. A *decomposition* is a PyTorch function that computes the op from simpler ops. Either takes
the op's arguments in the order of its schema, with defaults filled in, and may return `NotImplemented` to decline.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import fx
from torch._ops import OpOverloadPacket

from ranvier.base.dtypes import DType
from ranvier.base.torch_tensors import element_type
from ranvier.graph import build
from ranvier.graph.checks import Checks
from ranvier.graph.ir import Node, Shape
from ranvier.graph.library.common import wide as wide
from ranvier.graph.library.common import widened as widened
from ranvier.graph.library.complex_numbers import Complex as Complex

if TYPE_CHECKING:
    from ranvier.frontends.torch.lower import Lowering

aten, prims = torch.ops.aten, torch.ops.prims

Function = TypeVar("Function", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
COMPLEX_RULES: dict[Any, Callable[..., Any]] = {}
"""For calls with a complex operand or result."""
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
ASSERTIONS: set[Any] = set()
"""Ops that are lowered although nothing uses their result."""
TAKES_COMPUTED_NUMBERS: set[Any] = set()
"""Ops whose rule accepts a scalar node in place of a Python number, as `.item()` makes."""


@dataclass(frozen=True, slots=True)
class Call:
    """One use of an op. A rule's result is converted to `dtype`, and may differ from `shape` by axes of extent 1."""

    node: fx.Node
    lowering: Lowering
    values: Mapping[fx.Node, Any]
    """What the graph's earlier nodes were lowered to."""

    @property
    def example(self) -> torch.Tensor:
        """The first result, as a fake tensor."""
        value = self.node.meta["val"]
        return value if isinstance(value, torch.Tensor) else value[0]

    @property
    def shape(self) -> Shape:
        return tuple(map(int, self.example.shape))

    @property
    def dtype(self) -> DType:
        return element_type(self.example.dtype)

    @property
    def checks(self) -> Checks:
        return self.lowering.checks

    @property
    def operands(self) -> Sequence[Any]:
        """The positional arguments, with fake tensors for tensors."""
        return fx.map_arg(self.node.args, lambda arg: arg.meta["val"])


def _registrar(table: dict[Any, Callable[..., Any]], targets: Sequence[Any]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update(dict.fromkeys(overloads(targets), function))
        return function

    return register


def overloads(targets: Sequence[Any]) -> list[Any]:
    """A packet such as `aten.add` stands for all of its overloads."""
    found = []
    for target in targets:
        is_packet = isinstance(target, OpOverloadPacket)
        found += [getattr(target, name) for name in target.overloads()] if is_packet else [target]
    return found


def rule(*targets: Any, computed_numbers: bool = False) -> Callable[[Function], Function]:
    """Registers `function(call, *arguments)`, whose tensors are nodes."""
    if computed_numbers:
        TAKES_COMPUTED_NUMBERS.update(overloads(targets))
    return _registrar(RULES, targets)


def complex_rule(*targets: Any) -> Callable[[Function], Function]:
    return _registrar(COMPLEX_RULES, targets)


def decomposition(*targets: Any) -> Callable[[Function], Function]:
    """Registers `function(*arguments)`, whose tensors are PyTorch's. An op that may not exist is given by its name."""
    return _registrar(DECOMPOSITIONS, targets)


def require(condition: torch.Tensor, message: str) -> None:
    """For a decomposition: eager PyTorch raises an error unless all of `condition` is true."""
    torch._assert_async(condition.all(), message)


def at_least_float32(x: torch.Tensor) -> torch.Tensor:
    return x if x.dtype is torch.float64 else x.float()


def converted(x: Node, dtype: DType) -> Node:
    """As `Tensor.to`. A float that a short integer cannot hold wraps around, where in HLO it would saturate."""
    if dtype is DType.F8E4M3FN and x.dtype is not dtype:  # PyTorch saturates, where HLO gives NaN.
        x = build.clamp(build.convert(x, DType.F32), -448, 448)
    wraps = x.dtype.is_float and dtype.is_integer and dtype.bits < 32
    return build.convert(build.convert(x, DType.S32) if wraps else x, dtype)


def as_node(x: Node | float, dtype: DType) -> Node:
    return build.convert(x, dtype) if isinstance(x, Node) else build.scalar(x, dtype)


def with_axis(x: Node, dim: int | None) -> tuple[Node, int]:
    """`x` and a non-negative axis of it. PyTorch lets a scalar have one axis, and `None` asks to flatten."""
    if dim is None or x.rank == 0:
        return build.reshape(x, [x.size]), 0
    return x, dim % x.rank


def per_axis(values: int | Sequence[int], count: int) -> list[int]:
    """PyTorch lets one number stand for all the spatial axes."""
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values


def along(vector: Node, like: Node, axis: int) -> Node:
    """`vector` laid along `axis` of the shape of `like`, and in its type."""
    return build.broadcast(build.convert(vector, like.dtype), like.shape, (axis,))
