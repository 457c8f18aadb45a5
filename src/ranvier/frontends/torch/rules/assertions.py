"""What a model asserts about its values, with `torch._assert_async` or `torch._check`."""

from typing import Any

from ranvier.base.dtypes import DType
from ranvier.frontends.torch.registry import ASSERTIONS, Call, as_node, aten, overloads, rule
from ranvier.graph import build
from ranvier.graph.ir import Node

_OPS = (aten._assert_async, aten._functional_assert_async, aten._assert_scalar, aten._functional_assert_scalar)
ASSERTIONS.update(overloads([*_OPS, aten._linalg_check_errors]))


@rule(*_OPS, computed_numbers=True)
def assertion(call: Call, condition: Node | bool, message: str = "", *_: Any) -> None:
    call.checks.holds(as_node(condition, DType.PRED), f"the model's assertion failed: {message}".removesuffix(": "))


@rule(aten._linalg_check_errors)
def factorisation_succeeded(call: Call, info: Node, name: str, **_: Any) -> None:
    call.checks.holds(build.equal(info, 0), f"{name}: the matrix is singular or not positive definite")
