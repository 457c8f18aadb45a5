"""Steps that spell out the layers which the compiler recognises and fuses, and near misses of them."""

import math
from dataclasses import replace

from tests.fuzz.arithmetic import add, multiply
from tests.fuzz.hlo import FLOATS, blended
from tests.fuzz.movement import factored, has_elements
from tests.fuzz.sums import convolution, dot, product, reduced


def _spread(c, x, axis, reducer):
    others = [index for index in range(x.rank) if index != axis]
    return c.broadcast(reduced(c, x, [axis], reducer), x.shape, others)


def _softmax(c, x, axis):
    wide = c.convert(x, "f32")
    weights = c.compute("exponential", [add(c, wide, _spread(c, wide, axis, ("maximum", -math.inf)), "subtract")], 1)
    total_axis = axis if c.chance(0.95) or x.scale > 2 or not x.finite else c.random.randrange(x.rank)
    return c.convert(c.compute("divide", [weights, _spread(c, weights, total_axis, ("add", 0))], 1), x.dtype)


def softmax(c):
    x = c.tamed(c.pick(has_elements, dtypes=FLOATS), 4)
    return _softmax(c, x, x.rank - 1 if c.chance(0.7) else c.random.randrange(x.rank))


def _per_channel(c, x, axis):
    return c.broadcast(c.fresh(x.shape[axis : axis + 1], x.dtype), x.shape, [axis])


def _normalised(c, x, axis):
    def mean(y):
        return c.compute(
            "divide", [_spread(c, y, axis, ("add", 0)), c.constant(x.shape[axis], "f32", x.shape)], y.scale
        )

    centred = add(c, x, mean(x), "subtract") if c.chance(0.7) else x
    variance = add(c, mean(c.compute("multiply", [centred, centred], 1)), c.constant(0.125, "f32", x.shape))
    return c.compute("multiply", [centred, c.compute("rsqrt", [variance], 1)], 1)


def layer_norm(c):
    x = c.tamed(c.pick(has_elements, dtypes=FLOATS))
    axis = x.rank - 1 if c.chance(0.7) else c.random.randrange(x.rank)
    normal = c.convert(_normalised(c, c.convert(x, "f32"), axis), x.dtype)
    return add(c, multiply(c, normal, _per_channel(c, x, axis)), _per_channel(c, x, axis))


def group_norm(c):
    x = c.tamed(c.pick(lambda value: value.size > 1, dtypes=("f32",)))
    batch, groups, channels, *space = factored(c, x.size, 5)
    rows = c.reshape(x, (batch, groups, x.size // (batch * groups)))
    normal = c.reshape(_normalised(c, rows, 2), (batch, groups * channels, *space))
    return add(c, multiply(c, normal, _per_channel(c, normal, 1)), _per_channel(c, normal, 1))


def batch_norm(c):
    x = c.tamed(c.pick(has_elements, dtypes=("f32",)))
    axis = c.random.randrange(x.rank)
    scale, offset, mean = (c.fresh(x.shape[axis : axis + 1], "f32") for _ in range(3))
    attributes = f"epsilon=0.125, feature_index={axis}"
    if c.chance(0.5):
        operands = [x, scale, offset, mean, c.positive(c.fresh(mean.shape, "f32"))]
        return c.compute("batch-norm-inference", operands, 2 * x.scale, attributes=attributes)
    if c.chance(0.3):
        variance, gradient = c.positive(offset), c.tamed(c.operand(x.shape, "f32"))
        opcode, operands = "batch-norm-grad", [x, scale, mean, variance, gradient]
    else:
        opcode, operands = "batch-norm-training", [x, scale, offset]
    likes = [replace(like, exact=False, whole=None, scale=x.scale**2 + x.size**0.5) for like in (x, mean, mean)]
    types = f"({x.type}, {mean.type}, {mean.type})"
    name = c.line("rounded_batch-norm", types, opcode, operands, attributes)
    results, chosen = c.unpack(name, likes), c.random.choice((0, 0, 0, 1, 2))
    if (opcode, chosen) != ("batch-norm-training", 2):
        return results[chosen]
    # XLA's variance is the mean square less the squared mean, so it is only as accurate as the mean square.
    square = c.compute("multiply", [results[1], results[1]], results[2].scale)
    return c.compute("add", [results[2], square], results[2].scale)


def _activated(c, x):
    def times(y, number):
        return c.compute("multiply", [y, c.constant(number, x.dtype, x.shape)], y.scale)

    kind, x = c.random.choice(("relu", "silu", "erf", "tanh")), c.tamed(x, 4)
    if kind == "relu":
        return c.emit(x, "maximum", [x, c.constant(0, x.dtype, x.shape)])
    if kind == "silu":
        return c.compute("multiply", [x, c.compute("logistic", [x], 1)], x.scale)
    near_miss = 1.25 if c.chance(0.2) else 1
    if kind == "erf":
        inner = times(x, math.sqrt(0.5) * near_miss)
    else:
        cube = c.compute("power", [x, c.constant(3, x.dtype, x.shape)], 4)
        inner = times(add(c, x, times(cube, 0.044715 * near_miss)), math.sqrt(2 / math.pi))
    gate = add(c, c.compute(kind, [inner], 1), c.constant(1, x.dtype, x.shape))
    return c.compute("multiply", [times(x, 0.5), gate] if c.chance(0.5) else [x, times(gate, 0.5)], x.scale)


def activation(c):
    return _activated(c, c.pick(dtypes=FLOATS))


def layer(c):
    """A product with a bias, perhaps a batch norm's scale and shift, and an activation."""
    x = c.random.choice((dot, convolution))(c)
    if not x.is_float or not x.rank:
        return x
    axis = c.random.choice((x.rank - 1, min(1, x.rank - 1)))
    for _ in range(c.random.choice((1, 1, 2, 3))):
        vector = _per_channel(c, x, axis)
        x = c.compute(c.random.choice(("add", "add", "subtract", "multiply")), [x, vector], 1.5 * x.scale)
    return _activated(c, x) if c.chance(0.7) else x


def projections(c):
    """Several layers on one input, which may become one."""
    x = c.tamed(c.pick(has_elements, dtypes=FLOATS, rank=2), 4)
    biased, parts = c.chance(0.6), []
    for _ in range(c.random.randint(2, 3)):
        weights = c.fresh((x.shape[1], max(1, c.extent(c.budget // max(x.shape)))), x.dtype, "normal", role="weight_")
        y = c.convert(product(c, x, weights, ([1], [0])), x.dtype)
        bias = c.broadcast(c.fresh(y.shape[1:], x.dtype, "normal", role="weight_"), y.shape, [1])
        parts.append(c.transpose(add(c, y, bias) if biased else y, (1, 0)))
    shape = (sum(part.shape[0] for part in parts), x.shape[0])
    return c.emit(blended(parts, shape), "concatenate", parts, "dimensions={0}")


def attention(c):
    queries = c.tamed(c.pick(lambda value: value.size > 1, dtypes=FLOATS), 2)
    queries = queries if queries.rank == 3 else c.reshape(queries, factored(c, queries.size, 3))
    heads, rows, width = queries.shape
    length = max(1, c.extent(2 * c.budget // (heads * max(rows, width))))
    keys = c.operand((heads, length, width), queries.dtype)
    scores = c.tamed(product(c, queries, keys, ([2], [2]), ([0], [0])), 3)
    if c.chance(0.4):
        scores = add(c, scores, c.tamed(c.operand(scores.shape, scores.dtype), 3))
    if c.chance(0.4):  # Whole blocks may be masked, but each row keeps its first or its last column.
        row, column = (c.iota(scores.shape, axis, "s32") for axis in (1, 2))
        if c.chance(0.5):
            column = c.emit(column, "reverse", [column], "dimensions={2}")
        masked = c.constant(-math.inf, scores.dtype, scores.shape)
        scores = c.emit(replace(scores, finite=False), "select", [c.compare(row, column, "GE"), scores, masked])
    weights = c.convert(_softmax(c, scores, 2), queries.dtype)
    values = c.operand((heads, length, c.extent(c.budget // (heads * max(rows, length)))), queries.dtype)
    if c.chance(0.8):
        return product(c, weights, values, ([2], [1]), ([0], [0]))
    return product(c, values, weights, ([1], [2]), ([0], [0]))


STEPS = {
    softmax: 2,
    layer_norm: 2,
    group_norm: 0.7,
    projections: 0.5,
    batch_norm: 0.7,
    activation: 1.5,
    layer: 4,
    attention: 2.5,
}
