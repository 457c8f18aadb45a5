"""What an op's schema says about writes, and the op that does the same without them."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

aten = torch.ops.aten

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_UNSAFE_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
_TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory")
_IRREGULAR = {aten._index_put_impl_.default: aten.index_put.default, aten.bernoulli_.float: aten.bernoulli.p}


def _is_foreach(op: Any) -> bool:
    """On the CPU, such an op calls the plain one for each tensor of its lists."""
    return bool(op.name().startswith("aten::_foreach_"))


@cache
def is_composite(op: Any) -> bool:
    """Whether PyTorch runs it as other ops."""
    if _is_foreach(op):
        return True
    return op._can_decompose() and not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CPU")


def decompose(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Prefers the kernel that eager PyTorch runs. Those in Python may copy where it gives a view."""
    if _is_foreach(op):
        return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
        return op._op_dk(_COMPOSITE, *args, **kwargs)
    return op.decompose(*args, **kwargs)


@cache
def is_view(op: Any) -> bool:
    return bool(op.is_view) or op.overloadpacket in _UNSAFE_VIEWS


@cache
def may_stay_whole(op: Any) -> bool:
    """Whether a composite op promises to give new tensors and nothing else. Its rule may then beat its parts'."""
    schema = op._schema
    gives_tensors = bool(schema.returns) and all("Tensor" in str(result.type) for result in schema.returns)
    hides_effects = torch.Tag.maybe_aliasing_or_mutating in op.tags or op.overloadpacket is aten._batch_norm_impl_index
    return gives_tensors and not (hides_effects or schema.is_mutable or op.is_view or _is_foreach(op))


def by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that were given."""
    return {argument.name: x for argument, x in zip(op._schema.arguments, args, strict=False)} | dict(kwargs)


def for_op(op: Any, given: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `by_name`. Names that `op` lacks are left out."""
    arguments = op._schema.arguments
    args = [given.get(argument.name, argument.default_value) for argument in arguments if not argument.kwarg_only]
    return args, {a.name: given[a.name] for a in arguments if a.kwarg_only and a.name in given}


@cache
def written_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.alias_info and argument.alias_info.is_write]


@cache
def without_writes(op: Any) -> Any:
    """The op that returns what `op` returns, and then the new value of each other argument that it writes."""
    if op in _IRREGULAR:
        return _IRREGULAR[op]
    namespace, name = op._schema.name.split("::")
    stem = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    wanted = _signature(op)
    for candidate in f"{stem}_functional", stem:
        packet = getattr(getattr(torch.ops, namespace), candidate, None)
        for overload in [getattr(packet, each) for each in packet.overloads()] if packet else []:
            returns_tensors = any("Tensor" in str(result.type) for result in overload._schema.returns)
            if returns_tensors and not overload._schema.is_mutable and _signature(overload) == wanted:
                return overload
    return None


def _signature(op: Any) -> list[tuple[str, str]]:
    """A factory takes its type and device from `out`, or else from these options."""
    arguments = [x for x in op._schema.arguments if not x.is_out and not (x.kwarg_only and x.name in _TENSOR_OPTIONS)]
    return [(argument.name, str(argument.type)) for argument in arguments]
