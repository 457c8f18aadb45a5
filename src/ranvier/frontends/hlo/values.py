"""HLO's types and values. A tuple is a list, and a token, which carries nothing, is an empty one."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ranvier.base.dtypes import DType
from ranvier.frontends.hlo import limits
from ranvier.frontends.hlo.schema import Proto
from ranvier.graph import build as b
from ranvier.graph import ops
from ranvier.graph.ir import Node, Shape


class ArrayType(NamedTuple):
    shape: Shape
    dtype: DType


Type: TypeAlias = "ArrayType | list[Type]"
Value: TypeAlias = "Node | list[Value]"


class ComplexType(list[Type]):
    """The types of the real and the imaginary part."""


_NAMES = (
    "invalid pred s8 s16 s32 s64 u8 u16 u32 u64 f16 f32 f64 tuple opaque c64 bf16 token c128 f8e5m2 f8e4m3fn s4 u4 "
    "f8e4m3b11fnuz f8e5m2fnuz f8e4m3fnuz s2 u2 f8e4m3 f8e3m4 s1 u1 f4e2m1fn f8e8m0fnu"
)
_TYPE_NAMES = dict(enumerate(_NAMES.split()))
"""XLA's `PrimitiveType`."""
DTYPES = {code: DType[name.upper()] for code, name in _TYPE_NAMES.items() if name.upper() in DType.__members__}
PART_TYPES = {code: DType[f"F{int(name[1:]) // 2}"] for code, name in _TYPE_NAMES.items() if name in ("c64", "c128")}
"""For each complex type, that of its parts."""


class Refusal(Exception):
    """Valid HLO that we cannot compile: an error code, what it is, and what to do."""


def type_of(shape: Proto) -> Type:
    dtype = DTYPES.get(shape.element_type) or PART_TYPES.get(shape.element_type)
    if dtype is None:
        name = _TYPE_NAMES.get(shape.element_type, f"number {shape.element_type}")
        if name in ("tuple", "token"):
            return [type_of(element) for element in shape.tuple_shapes]
        b.require(name != "invalid", "it has no type")
        raise Refusal("unsupported-type", f"element type {name}", "Convert it to a wider type, such as bf16 or s8.")
    extents = tuple(shape.dimensions)
    if True in shape.is_dynamic_dimension and min(extents, default=0) < 0:
        raise Refusal("dynamic-shape", "dynamic shape with no bound", "Export with fixed or bounded shapes.")
    if len(extents) > limits.AXES:
        raise Refusal("limit-exceeded", f"tensor with more than {limits.AXES} axes", "Merge some of its axes.")
    if extents and min(extents) < 0:
        raise b.TypeMismatch(f"it has a negative extent: {list(extents)}")
    if math.prod(filter(None, extents)) > limits.ELEMENTS:
        raise Refusal("limit-exceeded", f"tensor with more than {limits.ELEMENTS:,} elements", "Make it smaller.")
    array = ArrayType(extents, dtype)
    return ComplexType([array, array]) if shape.element_type in PART_TYPES else array


def is_dynamic(shape: Proto) -> bool:
    return True in shape.is_dynamic_dimension or any(map(is_dynamic, shape.tuple_shapes))


def describe(value: "Type | Value") -> str:
    if isinstance(value, list):
        return f"({', '.join(map(describe, value[:8]))}{', ...' if len(value) > 8 else ''})"
    return f"{value.dtype}[{','.join(map(str, value.shape))}]"


def has_type(value: Value, declared: Type) -> bool:
    if isinstance(value, Node):
        return (value.shape, value.dtype) == declared
    return isinstance(declared, list) and len(value) == len(declared) and all(map(has_type, value, declared))


def leaves(value: Value) -> list[Node]:
    return [value] if isinstance(value, Node) else [leaf for element in value for leaf in leaves(element)]


def array_types(declared: Type) -> list[ArrayType]:
    return [leaf for element in declared for leaf in array_types(element)] if isinstance(declared, list) else [declared]


def nested(like: "Type | Value", flat: Iterator[Node]) -> Value:
    """The next nodes of `flat`, in the tuples that `like` has."""
    return [nested(element, flat) for element in like] if isinstance(like, list) else next(flat)


def memory_order(shape: Proto) -> list[int]:
    """The axes from the slowest to the fastest."""
    order = list(reversed(shape.layout.minor_to_major)) or list(range(len(shape.dimensions)))
    b.require(sorted(order) == list(range(len(shape.dimensions))), f"the layout {order[::-1]} does not fit the shape")
    return order


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def literal_value(literal: Proto) -> Value:
    """A literal's elements are stored in the order of its layout."""
    declared = type_of(literal.shape)
    is_complex = isinstance(declared, ComplexType)
    if isinstance(declared, list) and not is_complex:
        return [literal_value(element) for element in literal.tuple_literals]
    shape, dtype = array_types(declared)[0]
    stored = getattr(literal, f"c{2 * dtype.bits}s" if is_complex else f"{dtype}s")
    # The schema reads floats as their bits, which keeps NaN payloads.
    data = stored if isinstance(stored, bytes) else np.fromiter(stored, _storage(dtype), len(stored)).tobytes()
    parts = 2 if is_complex else 1
    fills = len(data) == math.prod(shape) * parts * dtype.bytes
    b.require(fills, f"its {len(data)} bytes do not fill a {describe(declared)}")
    if not shape and not is_complex:
        return Node(ops.Constant(data), (), (), dtype)
    order = memory_order(literal.shape)
    elements = np.frombuffer(data, dtype.numpy).reshape([*(shape[axis] for axis in order), parts])
    nodes = [b.constant(elements[..., part].transpose(inverse(order))) for part in range(parts)]
    return list(nodes) if is_complex else nodes[0]


def _storage(dtype: DType) -> str:
    return f"uint{dtype.bits}" if dtype.is_float else str(dtype.value)
