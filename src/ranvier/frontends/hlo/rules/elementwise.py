"""Element-wise opcodes."""

import math
from collections.abc import Callable
from functools import partial

from ranvier.base.dtypes import DType
from ranvier.frontends.hlo.rules.registry import Instruction, rule
from ranvier.frontends.hlo.values import Value
from ranvier.graph import build as b
from ranvier.graph import library
from ranvier.graph.ir import Node
from ranvier.graph.library import bits, functions
from ranvier.graph.library.combiners import ON_PREDICATES
from ranvier.graph.ops import Fn

_FLOATS = frozenset(dtype for dtype in DType if dtype.is_float)
_INTEGERS = frozenset(dtype for dtype in DType if dtype.is_integer)
_NUMBERS, _BITS, _ALL = _FLOATS | _INTEGERS, _INTEGERS | {DType.PRED}, frozenset(DType)

_UNARY: list[tuple[str, str, Fn | Callable[..., Node], frozenset[DType]]] = [
    ("abs", "Abs", Fn.ABS, _NUMBERS),
    ("negate", "Neg", Fn.NEGATE, _NUMBERS),
    ("sign", "Sign", Fn.SIGN, _NUMBERS),
    ("not", "Not LogicalNot", Fn.NOT, _BITS),
    ("popcnt", "PopulationCount", Fn.POPCOUNT, _INTEGERS),
    ("count-leading-zeros", "Clz", Fn.COUNT_LEADING_ZEROS, _INTEGERS),
    ("floor", "Floor", Fn.FLOOR, _FLOATS),
    ("ceil", "Ceil", Fn.CEIL, _FLOATS),
    ("round-nearest-even", "RoundNearestEven", Fn.ROUND_HALF_EVEN, _FLOATS),
    ("round-nearest-afz", "Round", Fn.ROUND_HALF_AWAY, _FLOATS),
    ("exponential", "Exp", Fn.EXP, _FLOATS),
    ("exponential-minus-one", "Expm1", Fn.EXPM1, _FLOATS),
    ("log", "Log", Fn.LOG, _FLOATS),
    ("log-plus-one", "Log1p", Fn.LOG1P, _FLOATS),
    ("logistic", "Logistic", Fn.SIGMOID, _FLOATS),
    ("sqrt", "Sqrt", Fn.SQRT, _FLOATS),
    ("rsqrt", "Rsqrt", Fn.RSQRT, _FLOATS),
    ("cbrt", "Cbrt", Fn.CBRT, _FLOATS),
    ("sine", "Sin", Fn.SIN, _FLOATS),
    ("cosine", "Cos", Fn.COS, _FLOATS),
    ("tan", "Tan", Fn.TAN, _FLOATS),
    ("tanh", "Tanh", Fn.TANH, _FLOATS),
    ("erf", "Erf", Fn.ERF, _FLOATS),
    ("asin", "Asin", functions.asin, _FLOATS),
    ("acos", "Acos", functions.acos, _FLOATS),
    ("sinh", "Sinh", functions.sinh, _FLOATS),
    ("cosh", "Cosh", functions.cosh, _FLOATS),
    ("asinh", "Asinh", functions.asinh, _FLOATS),
    ("acosh", "Acosh", functions.acosh, _FLOATS),
    ("atanh", "Atanh", functions.atanh, _FLOATS),
    ("is-finite", "IsFinite", lambda x: b.less(b.apply(Fn.ABS, x), math.inf), _FLOATS),
    ("real", "Real", lambda x: x, _FLOATS),
    ("imag", "Imag", lambda x: b.full(x.shape, 0, x.dtype), _FLOATS),
]
_BINARY: list[tuple[str, str, Fn | Callable[..., Node], frozenset[DType]]] = [
    ("add", "Add", Fn.ADD, _ALL),
    ("subtract", "Sub", Fn.SUBTRACT, _NUMBERS),
    ("multiply", "Mul", Fn.MULTIPLY, _ALL),
    ("mulhi", "", bits.multiply_high, _INTEGERS),
    ("divide", "Div", Fn.DIVIDE, _NUMBERS),
    ("remainder", "Rem", Fn.REMAINDER, _NUMBERS),
    ("maximum", "Max", Fn.MAXIMUM, _ALL),
    ("minimum", "Min", Fn.MINIMUM, _ALL),
    ("power", "Pow", Fn.POWER, _NUMBERS),
    ("atan2", "Atan2", Fn.ATAN2, _FLOATS),
    ("and", "And LogicalAnd", Fn.AND, _BITS),
    ("or", "Or", Fn.OR, _BITS),
    ("xor", "Xor", Fn.XOR, _BITS),
    ("shift-left", "ShiftLeft", Fn.SHIFT_LEFT, _INTEGERS),
    ("shift-right-logical", "ShiftRightLogical", Fn.SHIFT_RIGHT_LOGICAL, _INTEGERS),
    ("shift-right-arithmetic", "ShiftRightArithmetic", Fn.SHIFT_RIGHT_ARITHMETIC, _INTEGERS),
]
_DIRECTIONS = {
    "EQ": Fn.EQUAL,
    "NE": Fn.NOT_EQUAL,
    "LT": Fn.LESS,
    "LE": Fn.LESS_EQUAL,
    "GT": Fn.GREATER,
    "GE": Fn.GREATER_EQUAL,
}


def _alike(*operands: Node) -> None:
    first = operands[0]
    same = all(x.shape == first.shape and x.dtype is first.dtype for x in operands)
    b.require(same, "its operands must have one type and shape", *operands)


def _apply(fn: Fn, *operands: Node) -> Node:
    return b.apply(ON_PREDICATES.get(fn, fn) if operands[0].dtype is DType.PRED else fn, *operands)


def _function(fn: Fn | Callable[..., Node], arity: int, dtypes: frozenset[DType], instruction: Instruction) -> Value:
    operands = instruction.arrays(arity)
    _alike(*operands)
    b.require(operands[0].dtype in dtypes, "it is not defined for this element type", *operands)
    return _apply(fn, *operands) if isinstance(fn, Fn) else fn(*operands)


for _arity, _table in ((1, _UNARY), (2, _BINARY)):
    for _opcode, _names, _fn, _dtypes in _table:
        rule(_opcode, _names)(partial(_function, _fn, _arity, _dtypes))


OPCODES = {row[0] for row in (*_UNARY, *_BINARY)} | {"compare", "select", "clamp", "convert", "reduce-precision"}


@rule("compare", "Compare Eq Ne Lt Le Gt Ge", "Total order too")
def _compare(instruction: Instruction) -> Value:
    operands = instruction.arrays(2)
    _alike(*operands)
    if instruction.proto.comparison_type == "TOTALORDER":
        operands = [library.total_order_key(x) for x in operands]
    return b.apply(_DIRECTIONS[instruction.proto.comparison_direction], *operands)


@rule("select", "Select")
def _select(instruction: Instruction) -> Value:
    predicate, on_true, on_false = instruction.arrays(3)
    _alike(on_true, on_false)
    b.require(predicate.shape in ((), on_true.shape), "the predicate has another shape", predicate, on_true)
    return b.select(predicate, on_true, on_false)


@rule("clamp", "Clamp")
def _clamp(instruction: Instruction) -> Value:
    low, x, high = instruction.arrays(3)
    b.require({low.shape, high.shape} <= {(), x.shape}, "the bounds have another shape", low, x, high)
    return _apply(Fn.MINIMUM, _apply(Fn.MAXIMUM, x, low), high)


@rule("convert", "ConvertElementType")
def _convert(instruction: Instruction) -> Value:
    return b.convert(instruction.operand, instruction.result.dtype)


@rule("bitcast-convert", "BitcastConvertType", "Between widths too")
def _bitcast_convert(instruction: Instruction) -> Value:
    x, dtype = instruction.operand, instruction.result.dtype
    b.require((x.dtype is DType.PRED) == (dtype is DType.PRED), "a predicate has no bits to reinterpret", x)
    return library.bitcast(x, dtype)


@rule("reduce-precision", "ReducePrecision")
def _reduce_precision(instruction: Instruction) -> Value:
    proto = instruction.proto
    return library.reduce_precision(instruction.operand, proto.exponent_bits, proto.mantissa_bits)
