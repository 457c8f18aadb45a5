"""Instructions with a complex operand or result. A complex array is held like a tuple of its two parts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ranvier.base.dtypes import DType
from ranvier.frontends.hlo.rules import arithmetic, elementwise, movement  # noqa: F401  (their rules are reused)
from ranvier.frontends.hlo.rules.registry import COMPLEX_RULES, RULES, Instruction, Lower, rule
from ranvier.frontends.hlo.values import ArrayType, ComplexType, Refusal, Type, Value, describe, leaves
from ranvier.graph import build as b
from ranvier.graph.ir import Node, ordered
from ranvier.graph.library import complex_numbers, fourier
from ranvier.graph.library.complex_numbers import Complex
from ranvier.graph.ops import Fn

_FORWARD, _INVERSE, _REAL, _INVERSE_REAL = range(4)
_WHOLE = (
    "parameter constant tuple get-tuple-element copy domain add-dependency opt-barrier call fusion while conditional"
)
_EACH_PART = (
    "add subtract negate select reshape transpose broadcast reverse slice pad concatenate dynamic-slice "
    "dynamic-update-slice gather scatter reduce reduce-window"
)
_FUNCTIONS: dict[str, Callable[..., Complex | Node]] = {
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "abs": complex_numbers.magnitude,
    "sign": complex_numbers.sign,
    "exponential": complex_numbers.exp,
    "log": complex_numbers.log,
    "sqrt": complex_numbers.sqrt,
    "sine": complex_numbers.sin,
    "cosine": complex_numbers.cos,
    "multiply": complex_numbers.multiply,
    "divide": complex_numbers.divide,
    "power": complex_numbers.power,
}
_ARITIES = {"multiply": 2, "divide": 2, "power": 2}


def _complex(value: Value) -> Complex:
    parts = leaves(value)
    if isinstance(value, Node) or len(parts) != 2 or parts[0].type != parts[1].type or not parts[0].dtype.is_float:
        raise b.TypeMismatch(f"it takes a complex array, not {describe(value)}")
    return Complex(*parts)


def _value(result: Complex | Node) -> Value:
    return result if isinstance(result, Node) else [result.real, result.imag]


def _part_type(declared: Type) -> Type:
    if isinstance(declared, list) and not isinstance(declared, ComplexType):
        raise Refusal("unsupported-op", "combining several complex operands at once", "Take them one at a time.")
    return declared[0] if isinstance(declared, list) else declared


@dataclass(slots=True)
class _OnOnePart(Instruction):
    def call(self, which: int, *arguments: Value) -> Value:
        """A combiner serves for one part only if it never mixes the two, as adding does not."""
        others = [b.parameter(0, (), part.dtype) for part in leaves(list(arguments))]
        pairs = [[part, other] for part, other in zip(arguments, others, strict=True)]
        real = _complex(Instruction.call(self, which, *pairs)).real
        if not set(ordered([real])).isdisjoint(others):
            raise Refusal("unsupported-op", "combining complex numbers other than by adding", "Use a loop.")
        return real


def _real_rule(instruction: Instruction, *operands: Value) -> Node:
    whole = instruction
    on_part = _OnOnePart(whole.proto, list(operands), whole.operand_protos, _part_type(whole.type), whole.context)
    return leaves(RULES[whole.proto.opcode].lower(on_part))[0]


def _on_each_part(instruction: Instruction) -> Value:
    """Indices and predicates go to both."""
    operands = [[x, x] if isinstance(x, Node) else leaves(_value(_complex(x))) for x in instruction.operands]
    return [_real_rule(instruction, *(parts[side] for parts in operands)) for side in range(2)]


def _function(function: Callable[..., Complex | Node], arity: int, instruction: Instruction) -> Value:
    b.require(len(instruction.operands) == arity, f"it takes {arity} operands")
    return _value(function(*map(_complex, instruction.operands)))


def _product(instruction: Instruction) -> Value:
    left, right = map(_complex, instruction.operands)
    return _value(complex_numbers.bilinear(partial(_real_rule, instruction), left, right))


def _compare(instruction: Instruction) -> Value:
    left, right = map(_complex, instruction.operands)
    same = complex_numbers.equal(left, right)
    return {"EQ": same, "NE": b.apply(Fn.NOT, same)}[instruction.proto.comparison_direction]


def _convert(instruction: Instruction) -> Value:
    (x,), declared = instruction.operands, _part_type(instruction.type)
    assert isinstance(declared, ArrayType)
    z = Complex(x, b.full(x.shape, 0, x.dtype)) if isinstance(x, Node) else _complex(x)
    z = z.each(lambda part: b.convert(part, declared.dtype))
    if isinstance(instruction.type, ComplexType):
        return _value(z)
    return b.or_(z.real, z.imag) if declared.dtype is DType.PRED else z.real


def _iota(instruction: Instruction) -> Value:
    counting = _real_rule(instruction)
    return [counting, b.full(counting.shape, 0, counting.dtype)]


@rule("complex", "Complex")
def _join(instruction: Instruction) -> Value:
    return list(instruction.arrays(2))


@rule("fft", "Fft", f"As matmuls. No prime factor of a length may exceed {fourier.LONGEST_PRIME:,}")
def _fft(instruction: Instruction) -> Value:
    (x,), kind, lengths = instruction.operands, instruction.proto.fft_type, list(instruction.proto.fft_length)
    first = leaves(x)[0]
    b.require(0 < len(lengths) <= first.rank and min(lengths) >= 0, "its lengths do not fit its operand", first)
    axes: Sequence[int] = range(first.rank - len(lengths), first.rank)
    share = 1 / max(math.prod(lengths), 1)
    if kind == _REAL:
        return _value(fourier.real_transform(instruction.operand, axes, lengths[-1] // 2 + 1 if lengths[-1] else 0))
    if kind == _INVERSE_REAL:
        return fourier.inverse_real_transform(_complex(x), axes, lengths[-1], share)
    inverse = {_FORWARD: False, _INVERSE: True}[kind]
    return _value(fourier.transform(_complex(x), axes, inverse=inverse, scale=share if inverse else 1))


def _as_for_tuples(instruction: Instruction) -> Value:
    return RULES[instruction.proto.opcode].lower(instruction)


_LOWERINGS: dict[str, Lower] = {
    **dict.fromkeys([*_WHOLE.split(), "complex", "fft"], _as_for_tuples),
    **dict.fromkeys(_EACH_PART.split(), _on_each_part),
    **{name: partial(_function, function, _ARITIES.get(name, 1)) for name, function in _FUNCTIONS.items()},
    **{"dot": _product, "convolution": _product, "compare": _compare, "convert": _convert, "iota": _iota},
}
COMPLEX_RULES.update({opcode: replace(RULES["complex"], lower=lower) for opcode, lower in _LOWERINGS.items()})
