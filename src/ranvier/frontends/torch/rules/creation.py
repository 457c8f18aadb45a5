"""Ops that make tensors from nothing, or from random bits."""

from typing import Any

from torch._subclasses.fake_tensor import unset_fake_temporarily

from ranvier.base.dtypes import DType
from ranvier.base.torch_tensors import to_array
from ranvier.errors import UnsupportedError
from ranvier.frontends.torch.registry import Call, as_node, aten, prims, rule, wide
from ranvier.graph import build, library
from ranvier.graph.ir import Node
from ranvier.graph.ops import Fn

Operand = build.Operand

ZEROS = (
    *(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten.empty, aten.empty_like, aten.new_empty),
    *(aten.empty_strided, aten.new_empty_strided, aten.empty_permuted, prims.empty_strided, prims.empty_permuted),
)
_TABLES = (
    *(aten.linspace.default, aten.logspace.default, aten.tril_indices, aten.triu_indices),
    *(aten.hann_window, aten.hamming_window, aten.blackman_window, aten.bartlett_window, aten.kaiser_window),
    *(aten.fft_fftfreq, aten.fft_rfftfreq),
)


@rule(aten.scalar_tensor, computed_numbers=True)
def filled(call: Call, value: Operand, **_: Any) -> Node:
    return build.broadcast_to(as_node(value, call.dtype), call.shape)


@rule(*ZEROS)
def zeros(call: Call, *_: Any, **__: Any) -> Node:
    return filled(call, 0)


@rule(aten.ones, aten.ones_like, aten.new_ones)
def ones(call: Call, *_: Any, **__: Any) -> Node:
    return filled(call, 1)


@rule(aten.full.default, aten.full_like, aten.new_full, aten.fill, computed_numbers=True)
def full(call: Call, *arguments: Any, **_: Any) -> Node:
    return filled(call, arguments[-1])


@rule(*_TABLES)
def table(call: Call, *_: Any, **__: Any) -> Node:
    """These depend on no tensor, so PyTorch's own values serve as a constant."""
    target: Any = call.node.target
    with unset_fake_temporarily():
        return build.constant(to_array(target(*call.node.args, **{**call.node.kwargs, "device": "cpu"})))


@rule(prims.iota)
def iota(call: Call, length: int, *, start: float, step: float, **_: Any) -> Node:
    steps = build.iota(call.shape, 0, wide(call.dtype))
    scaled = steps if step == 1 else build.multiply(steps, step)
    return scaled if start == 0 else build.add(scaled, start)


@rule(aten.arange)
def arange(call: Call, *bounds: float, **_: Any) -> Node:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if start != int(start) or step != int(step):
        return table(call)  # PyTorch steps in float64.
    return iota(call, call.shape[0], start=start, step=step)


@rule(aten.rand, aten.rand_like)
def uniform(call: Call, *_: Any, **__: Any) -> Node:
    dtype = DType.F32 if call.dtype is DType.F64 else call.dtype
    return library.uniform(call.lowering.random.bits(call.shape), dtype)


@rule(aten.randn, aten.randn_like)
def normal(call: Call, *_: Any, **__: Any) -> Node:
    return library.normal(call.lowering.random.bits(call.shape), call.lowering.random.bits(call.shape), DType.F32)


@rule(aten.randint, aten.randint_like)
def random_integers(call: Call, *arguments: Any, **_: Any) -> Node:
    low, high = [0, *(bound for bound in arguments if isinstance(bound, int))][-2:]
    if not 0 < high - low <= 1 << 31:
        raise UnsupportedError("unsupported-op", "the range must be constant and hold at most 2**31 values. Narrow it.")
    # The remainder of 64 random bits, so that no value is measurably likelier than another.
    bits = library.bitcast(call.lowering.random.bits((*call.shape, 2)), DType.U64)
    drawn = build.convert(build.apply(Fn.REMAINDER, bits, high - low), DType.U32)
    return build.add(build.convert(drawn, DType.S64), low)
