"""Element-wise steps. Each takes a `Computation`, adds to it, and returns the value that it made."""

from dataclasses import replace

from tests.fuzz.hlo import FLOATS, INTEGERS, Value, blended, braced

_DIRECTIONS = ("EQ", "NE", "LT", "LE", "GT", "GE")


def is_exact(value):
    return value.exact


def smooth(c):
    x = c.pick(dtypes=FLOATS)
    opcode = c.random.choice(
        ("tanh", "erf", "logistic", "sine", "cosine", "exponential", "exponential-minus-one", "tan")
    )
    if opcode.startswith("exp") or opcode == "tan":
        bound = 1 if opcode == "tan" else 4
        x = clamped(c, c.tamed(x, 2), -bound, bound)
    return c.compute(opcode, [c.tamed(x, 64)], 8 if opcode.startswith("exp") else 1)


def size_of_axis(c):
    x = c.pick(lambda value: value.rank)
    return c.compute("get-dimension-size", [x], 1, shape=(), dtype="s32", attributes="dimensions={0}")


def through_fp8(c):
    """Within the range of both types, and of exact values, since a step of fp8 would hide any other error."""
    x = clamped(c, c.pick(is_exact, dtypes=("f32", "bf16")), -128, 128)
    narrow = c.emit(replace(x, dtype=c.random.choice(("f8e4m3", "f8e5m2"))), "convert", [x])
    moved = c.transpose(narrow, c.random.sample(range(x.rank), x.rank)) if x.rank else narrow
    return c.compute("convert", [moved], 4, dtype="f32")


def mapped(c):
    x, inner = c.pick(lambda value: value.rank, dtypes=("f32", "s32")), c.child()
    y, scalars = c.operand(x.shape, x.dtype), [inner.parameter(replace(x, shape=())) for _ in range(2)]
    inner.emit(scalars[0], "maximum", [inner.emit(scalars[0], "negate", scalars[:1]), scalars[1]])
    attributes = f"dimensions={braced(range(x.rank))}, to_apply={inner.finish()}"
    return c.emit(blended([x, y], x.shape), "map", [x, y], attributes)


def unchanged(c):
    x = c.pick(special=True)
    return c.emit(x, c.random.choice(("copy", "opt-barrier", *["real"] * (x.dtype == "f32"))), [x])


def of_positive(c):
    x = c.positive(c.pick(dtypes=FLOATS))
    return c.compute(c.random.choice(("log", "log-plus-one", "sqrt", "rsqrt", "cbrt")), [x], 2)


def clamped(c, x, low, high):
    shape = x.shape if c.chance(0.5) else ()
    bounds = [c.constant(bound, x.dtype, shape) for bound in (low, high)]
    return c.emit(replace(blended([x, *bounds], x.shape), scale=high), "clamp", [bounds[0], x, bounds[1]])


def clamp(c):
    return clamped(c, c.pick(dtypes=FLOATS + INTEGERS), 0, c.random.choice((1, 2, 6)))


def flip_sign(c):
    x = c.pick(dtypes=(*FLOATS, "s8", "s16", "s32", "s64"), special=True)
    return c.emit(x, c.random.choice(("negate", "abs")), [x])


def rounding(c):
    x = c.pick(is_exact, dtypes=FLOATS, special=True)
    opcode = c.random.choice(("floor", "ceil", "round-nearest-even", "round-nearest-afz", "sign", "is-finite", "cut"))
    if opcode == "cut":
        return c.emit(replace(x, whole=None), "reduce-precision", [x], "exponent_bits=8, mantissa_bits=5")
    return c.emit(Value("", "pred", x.shape) if opcode == "is-finite" else x, opcode, [x])


def add(c, x, y, opcode="add"):
    whole = None if None in (x.whole, y.whole) else x.whole + y.whole
    return c.compute(opcode, [x, y], max(x.scale, y.scale) * 1.5, whole=whole)


def multiply(c, x, y):
    x, y = c.tamed(x), c.tamed(y)
    return c.compute("multiply", [x, y], x.scale * y.scale * 1.5, whole=x.whole and y.whole and x.whole * y.whole)


def binary(c):
    x = c.pick(dtypes=FLOATS + INTEGERS)
    if c.chance(0.25):
        y = c.constant(
            c.random.choice((0, 1, 2, 3, 0.5, -1, 0.375) if x.is_float else (0, 1, 3, 100)), x.dtype, x.shape
        )
    else:
        y = c.operand(x.shape, x.dtype)
    x, y = c.random.sample((x, y), 2)
    opcode = c.random.choice(("add", "add", "subtract", "multiply", "multiply", "maximum", "minimum"))
    if opcode in ("maximum", "minimum"):
        return c.emit(blended([x, y], x.shape), opcode, [x, y])
    return multiply(c, x, y) if opcode == "multiply" else add(c, x, y, opcode)


def quotient(c):
    x = c.tamed(c.pick(dtypes=FLOATS))
    if c.chance(0.3):
        return c.compute("divide", [x, c.constant(c.random.choice((2, 3, -7, 0.625)), x.dtype, x.shape)], x.scale)
    axes = [axis for axis in range(x.rank) if c.chance(0.6)]
    divisor = c.positive(c.operand([x.shape[axis] for axis in axes], x.dtype))
    return c.compute("divide", [x, c.broadcast(divisor, x.shape, axes)], 2 * x.scale)


def power(c):
    x = c.tamed(c.pick(dtypes=FLOATS), 2)
    if c.chance(0.5):
        return c.compute("power", [x, c.constant(c.random.choice((0, 1, 2, 3, 4)), x.dtype, x.shape)], 32)
    return c.compute("power", [c.positive(x), clamped(c, c.operand(x.shape, x.dtype), -2, 2)], 8)


def discontinuous(c):
    """These jump, so their operands must be exact."""
    x = c.pick(lambda value: value.exact and value.scale < 1000, dtypes=FLOATS)
    if c.chance(0.5):
        return c.compute("remainder", [x, c.constant(c.random.choice((1, 3, -2, 0.75)), x.dtype, x.shape)], 2)
    return c.compute("atan2", [c.fresh(x.shape, x.dtype, "normal"), c.fresh(x.shape, x.dtype, "normal")], 2)


def integer(c):
    x = c.pick(dtypes=INTEGERS)
    shifts = "shift-left", "shift-right-logical", "shift-right-arithmetic"
    unary = "popcnt", "count-leading-zeros", "sign" if x.dtype[0] == "s" else "not"
    opcode = c.random.choice(("divide", "remainder", *shifts, "power", *unary))
    if opcode in unary:
        return c.compute(opcode, [x], 1)
    y = (
        c.constant(c.random.choice((1, 2, 3, 7, 8, 31)), x.dtype, x.shape)
        if c.chance(0.4)
        else c.operand(x.shape, x.dtype)
    )
    if opcode == "power":  # XLA CPU looks at only the low bits of an exponent.
        y = c.compute("and", [y, c.constant(15, x.dtype, x.shape)], 1)
    return c.compute(opcode, [x, y], 1)


def bitwise(c):
    x = c.pick(dtypes=(*INTEGERS, "pred"))
    opcode = c.random.choice(("and", "or", "xor", "not"))
    return c.compute(opcode, [x] if opcode == "not" else [x, c.operand(x.shape, x.dtype)], 1)


def compare(c):
    x = c.pick(is_exact, special=True)
    return c.compare(x, c.operand(x.shape, x.dtype, exact=True), c.random.choice(_DIRECTIONS))


def select(c):
    x = c.pick(special=True)
    if x.rank > 1 and c.chance(0.3):
        rows, columns = (c.iota(x.shape, axis, "s32") for axis in c.random.sample(range(x.rank), 2))
        predicate = c.compare(rows, columns, c.random.choice(_DIRECTIONS))
    else:
        predicate = c.operand(x.shape, "pred")
    branches = c.random.sample((x, c.operand(x.shape, x.dtype)), 2)
    return c.emit(blended(branches, x.shape), "select", [predicate, *branches])


def convert(c):
    x = c.pick(special=True)
    dtype = c.dtype() if x.exact else c.dtype(FLOATS)
    if dtype == "f16" and x.dtype not in (*FLOATS, "pred", "s8", "u8"):
        dtype = "f32"
    return c.convert(c.tamed(x, 256) if dtype == "f16" and x.finite else x, dtype)


def bitcast(c):
    """Never to a float, whose bits would be any NaN or subnormal."""
    x = c.pick(is_exact, dtypes=INTEGERS)
    if c.chance(0.3):
        x = c.fresh(x.shape, c.dtype(("f32", "bf16", "f16")), "normal")
    bits, dtype = int(x.dtype.lstrip("subf")), c.dtype(INTEGERS)
    wanted = int(dtype[1:])
    if wanted < bits and x.size * 8 <= c.budget:
        return c.emit(Value("", dtype, (*x.shape, bits // wanted)), "bitcast-convert", [x])
    if wanted > bits and x.shape[-1:] == (wanted // bits,):
        return c.emit(Value("", dtype, x.shape[:-1]), "bitcast-convert", [x])
    return c.emit(Value("", f"{c.random.choice('su')}{bits}", x.shape), "bitcast-convert", [x])


def random_bits(c):
    state, bits = c.fresh((2,), "u64"), Value("", c.random.choice(("u32", "u32", "u64")), c.shape(room=200))
    algorithm = c.random.choice(("rng_three_fry", "rng_philox"))
    drawn = c.line("rng", f"({state.type}, {bits.type})", "rng-bit-generator", [state], f"algorithm={algorithm}")
    return c.unpack(drawn, [state, bits])[c.chance(0.9)]


STEPS = {
    smooth: 7,
    size_of_axis: 0.1,
    through_fp8: 0.4,
    mapped: 0.2,
    unchanged: 0.3,
    of_positive: 3,
    clamp: 1,
    flip_sign: 1,
    rounding: 2,
    binary: 14,
    quotient: 2,
    power: 1,
    discontinuous: 0.7,
    integer: 2.5,
    bitwise: 1.5,
    compare: 2,
    select: 3,
    convert: 5,
    bitcast: 0.7,
    random_bits: 0.15,
}
