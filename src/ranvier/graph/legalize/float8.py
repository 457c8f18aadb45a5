"""The 8-bit floats that the chip lacks: `float8_e4m3fn`, which reaches 448 where its own type stops at 240, and the
scales of the MX formats, `float8_e8m0fnu`.

Their values are stored and moved as their bits, so they take one byte each, and are decoded only for arithmetic.
"""

import math
from collections.abc import Mapping

from ranvier.base.dtypes import DType
from ranvier.errors import UnsupportedError
from ranvier.graph import build, ops
from ranvier.graph.ir import CONTROL, Graph, Node, beneath_views, map_nested, rebuilt, replaced
from ranvier.graph.ops import Fn

E4M3FN, U8, U32, F32 = DType.F8E4M3FN, DType.U8, DType.U32, DType.F32

_AS_BITS = (E4M3FN, DType.F8E8M0FNU)
_NAN_CODE = 0x7F
_SMALLEST_NORMAL = 2.0**-6
_LARGEST_ROUNDED = 464
_DROPPED_BITS = 20
_BIAS_GAP = 127 - 7
_CARRYING = (*ops.MOVES, ops.Constant, ops.Repeat, ops.While, ops.If, ops.Result)


def as_bits(graph: Graph) -> Graph:
    """`graph` with uint8 in the place of those types, in its parameters and outputs too."""
    if not any(node.dtype in _AS_BITS or isinstance(node.op, CONTROL) for node in (*graph.parameters, *graph.nodes)):
        return graph
    parameters = {x: Node(x.op, (), x.shape, U8) if x.dtype in _AS_BITS else x for x in graph.parameters}

    def choose(node: Node, new: Mapping[Node, Node]) -> Node:
        if node in parameters:
            return parameters[node]
        op = map_nested(node.op, as_bits)
        if all(x.dtype not in _AS_BITS for x in (node, *node.args)):
            return rebuilt(node, op, new)
        if (
            isinstance(op, ops.Convert)
            and node.dtype not in _AS_BITS
            and _is_rounding(source := beneath_views(node.args[0]))
        ):
            return build.convert(_viewed(node.args[0], _rounded(new[source.args[0]])), node.dtype)
        return _on_bits(node, op, [new[arg] for arg in node.args])

    outputs = tuple(replaced(graph.outputs, choose))
    is_same = outputs == graph.outputs and all(old is new for old, new in parameters.items())
    return graph if is_same else Graph(tuple(parameters.values()), outputs)


def _on_bits(node: Node, op: ops.Op, args: list[Node]) -> Node:
    is_narrow = node.dtype in _AS_BITS
    stored = U8 if is_narrow else node.dtype
    if isinstance(op, ops.Custom) or (isinstance(op, ops.Result) and isinstance(node.args[0].op, ops.Custom)):
        problem = "a hand-written kernel cannot take or return float8_e4m3fn or float8_e8m0fnu"
        raise UnsupportedError("unsupported-type", f"{problem}. View the tensor as uint8, or convert it.")
    if isinstance(op, ops.Prepared):
        return Node(ops.Prepared(build.bitcast(op.recipe, U8)), (), node.shape, U8)
    if isinstance(op, ops.Weight):
        return Node(ops.Prepared(build.bitcast(node, U8)), (), node.shape, U8)
    if isinstance(op, ops.Bitcast):
        return build.bitcast(args[0], stored)
    if isinstance(op, _CARRYING) or op == ops.Elementwise(Fn.SELECT):
        return Node(op, args, node.shape, stored)
    if node.dtype is DType.F8E8M0FNU:
        problem = "nothing may be rounded to float8_e8m0fnu, on whose edges the frameworks differ"
        raise UnsupportedError("unsupported-type", f"{problem}. Compute its exponent as uint8, and view that.")

    wide = DType.BF16 if isinstance(op, ops.Dot | ops.Conv) else F32
    if isinstance(op, ops.Convert) and not is_narrow:
        return build.convert(_decoded(args[0], node.args[0].dtype), node.dtype)
    args = [
        build.convert(_decoded(x, old.dtype), wide) if old.dtype in _AS_BITS else x
        for old, x in zip(node.args, args, strict=True)
    ]
    if isinstance(op, ops.Convert):
        return _encoded(build.convert(args[0], F32))
    result = Node(op, args, node.shape, F32 if is_narrow else node.dtype)
    return _encoded(result) if is_narrow else result


def _is_rounding(node: Node) -> bool:
    return (
        isinstance(node.op, ops.Convert) and node.dtype is E4M3FN and node.args[0].dtype in (F32, DType.BF16, DType.F16)
    )


def _viewed(views: Node, x: Node) -> Node:
    """`x` in the place of what lies beneath `views`."""
    return Node(views.op, (_viewed(views.args[0], x),), views.shape, x.dtype) if isinstance(views.op, ops.View) else x


def _rounded(x: Node) -> Node:
    """Encodes and decodes at once. The chip's own type rounds alike, over a range that is half as large."""
    x = build.convert(x, F32)
    size = build.apply(Fn.ABS, x)
    is_large = build.convert(build.greater(size, 1), F32)
    halved = build.multiply(x, build.add(build.multiply(is_large, -0.5), 1))
    value = build.multiply(build.convert(build.convert(halved, DType.F8E4M3), F32), build.add(is_large, 1))
    return build.select(build.greater(size, _LARGEST_ROUNDED), math.nan, value)


def _decoded(bits: Node, dtype: DType) -> Node:
    return _decoded_e4m3fn(bits) if dtype is E4M3FN else _decoded_e8m0(bits)


def _decoded_e8m0(bits: Node) -> Node:
    """A float32's exponent, but that the first code is a subnormal and the last is NaN. Both set the next bit."""
    word = build.apply(Fn.SHIFT_LEFT, build.convert(bits, U32), 23)
    is_edge = build.or_(build.equal(bits, 0), build.equal(bits, 255))
    return build.bitcast(build.select(is_edge, build.or_(word, 1 << 22), word), F32)


def _decoded_e4m3fn(bits: Node) -> Node:
    """The same exponent and fraction, in a float16, are 256 times too small. That holds for subnormals too."""
    signed = build.convert(build.bitcast(bits, DType.S8), DType.S16)
    # The shift leaves a copy of the sign in the exponent's top bit.
    fields = build.and_(build.apply(Fn.SHIFT_LEFT, signed, 7), ~(1 << 14))
    value = build.multiply(build.convert(build.bitcast(fields, DType.F16), F32), 256)
    is_nan = build.equal(build.and_(bits, _NAN_CODE), _NAN_CODE)
    return build.select(is_nan, math.nan, value)


def _encoded(x: Node) -> Node:
    """Rounds float32 to the nearest, ties to even. The type has no infinity, so what overflows is NaN, as in XLA."""

    def shifted(word: Node, places: int) -> Node:
        return build.apply(Fn.SHIFT_RIGHT_LOGICAL, word, places)

    word = build.bitcast(x, U32)
    magnitude = build.and_(word, 2**31 - 1)
    half = build.add(build.and_(shifted(magnitude, _DROPPED_BITS), 1), (1 << _DROPPED_BITS - 1) - 1)
    rounded = build.convert(shifted(build.add(magnitude, half), _DROPPED_BITS), DType.S32)
    normal = build.clamp(build.subtract(rounded, _BIAS_GAP << 3), 0, _NAN_CODE)
    # The last bit of 2^14 in float32 is worth the smallest subnormal, so the addition rounds to a count of those.
    size = build.bitcast(magnitude, F32)
    subnormal = build.and_(build.bitcast(build.add(size, 2.0**14), U32), 0xF)
    code = build.select(build.less(size, _SMALLEST_NORMAL), build.convert(subnormal, U8), build.convert(normal, U8))
    return build.or_(code, build.convert(build.and_(shifted(word, 24), 0x80), U8))
