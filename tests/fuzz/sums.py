"""Steps that combine many elements: reductions, windows, products and linear algebra."""

import math
from dataclasses import replace

from tests.fuzz.hlo import FLOATS, INTEGERS, Value, blended, braced, joined, tuple_type
from tests.fuzz.movement import factored, has_axes, has_elements


def _reducer(c, x, terms):
    """An opcode that suits `x`, and its identity. XLA CPU rounds a narrow sum at each term, so those stay short."""
    if x.dtype == "pred":
        return c.random.choice((("and", 1), ("or", 0)))
    if x.is_float:
        choices = [("maximum", -math.inf), ("minimum", math.inf)]
        choices += [("add", 0)] * 4 if x.dtype in ("f32", "f64") or terms <= 4 else []
        choices += [("multiply", 1)] if x.dtype == "f32" and terms <= 4 and x.scale <= 4 else []
        return c.random.choice(choices)
    bits = int(x.dtype[1:])
    lowest, highest = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if x.dtype[0] == "s" else (0, 2**bits - 1)
    choices = [("add", 0), ("add", 0), ("maximum", lowest), ("minimum", highest), ("or", 0), ("xor", 0)]
    return c.random.choice([*choices, ("multiply", 1)] if terms < 40 else choices)


def _combined(c, instruction, x, reducer, terms, shape, attributes):
    opcode, identity = reducer
    operands = [x, c.constant(identity, x.dtype)]
    attributes += f", to_apply={c.combiner(opcode, x.dtype)}"
    if opcode not in ("add", "multiply"):
        return c.emit(replace(blended([x], shape), finite=terms > 0), instruction, operands, attributes)
    whole = x.whole * terms if opcode == "add" and x.whole is not None else None
    scale = x.scale * max(terms, 1) ** 0.75 if opcode == "add" or not x.is_float else x.scale**terms
    return c.compute(instruction, operands, scale, whole=whole, shape=shape, attributes=attributes)


def reduced(c, x, axes, reducer=None):
    terms = math.prod(x.shape[axis] for axis in axes)
    shape = [extent for axis, extent in enumerate(x.shape) if axis not in axes]
    return _combined(c, "reduce", x, reducer or _reducer(c, x, terms), terms, shape, f"dimensions={braced(axes)}")


def reduce(c):
    x = c.pick(has_axes)
    axes = c.random.sample(range(x.rank), min(x.rank, c.random.choice((1, 1, 1, 2, 2, 3, 5))))
    if x.dtype in ("bf16", "f16") and c.chance(0.6):
        total = reduced(c, c.convert(x, "f32"), axes, ("add", 0))
        return c.convert(c.tamed(total, 256), x.dtype)
    return reduced(c, x, axes)


def arg_max(c):
    x = c.pick(lambda value: value.exact and has_elements(value), dtypes=("f32", "bf16", "s32"))
    axis = c.random.randrange(x.rank)
    operands = [x, c.iota(x.shape, axis, "s32")]
    best = c.child()
    a, i, b, j = (best.parameter(replace(like, shape=())) for like in operands * 2)
    earlier = best.compute("and", [best.compare(a, b, "EQ"), best.compare(i, j, "LT")], 1)
    wins = best.compute("or", [best.compare(a, b, "GT"), earlier], 1)
    best.pack([best.emit(a, "select", [wins, a, b]), best.emit(i, "select", [wins, i, j])])
    initial = [c.constant(-math.inf if x.is_float else -(2**31), x.dtype), c.constant(2**31 - 1, "s32")]
    likes = [blended([like], x.shape[:axis] + x.shape[axis + 1 :]) for like in operands]
    attributes = f"dimensions={{{axis}}}, to_apply={best.finish()}"
    return c.unpack(c.line("reduce", tuple_type(likes), "reduce", operands + initial, attributes), likes)[c.chance(0.8)]


def _window(c, extent, *, dilate=True, cut=False):
    """The fields of one axis of a window that fits at least once, and how many positions it has."""
    size, stride = c.random.choice((1, 2, 2, 3, 3, 3, 4, 5)), c.random.choice((1, 1, 1, 2, 2, 3))
    spread, gap = (c.random.choice((1,) * 6 + (2, 3)) if dilate else 1 for _ in range(2))
    low, high = (c.random.choice((0, 0, size // 2, size - 1, *((-1, size + 1) if cut else ()))) for _ in range(2))
    if size == extent:  # With negative padding here, XLA CPU reads outside the image.
        low, high = max(low, 0), max(high, 0)
    room = low + high + (extent - 1) * spread + 1 - ((size - 1) * gap + 1)
    if room < 0:
        return _UNIT, extent
    return {
        "size": size,
        "stride": stride,
        "pad": f"{low}_{high}",
        "lhs_dilate": spread,
        "rhs_dilate": gap,
    }, room // stride + 1


_UNIT = {"size": 1, "stride": 1, "pad": "0_0", "lhs_dilate": 1, "rhs_dilate": 1}


def _window_text(windows):
    return f"window={{{joined((f'{key}=' + joined((w[key] for w in windows), 'x') for key in _UNIT), ' ')}}}"


def _pooling(c, x, dilate):
    moving = c.random.sample(range(x.rank), min(x.rank, c.random.randint(1, 2)))
    axes = [_window(c, n, dilate=dilate) if axis in moving else (_UNIT, n) for axis, n in enumerate(x.shape)]
    return zip(*axes, strict=True)


def reduce_window(c):
    x = c.pick(has_elements)
    windows, shape = _pooling(c, x, dilate=True)
    terms = math.prod(window["size"] for window in windows)
    pooled = _combined(c, "reduce-window", x, _reducer(c, x, terms), terms, shape, _window_text(windows))
    sees_only_padding = any(window["lhs_dilate"] * window["rhs_dilate"] > 1 for window in windows)
    return replace(pooled, finite=not (sees_only_padding and x.is_float))


def cumulative(c):
    x = c.pick(lambda value: has_elements(value) and value.size <= 20_000, dtypes=("f32", "s32"))
    axis = c.random.randrange(x.rank)
    extent = x.shape[axis]
    running = _UNIT | {"size": extent, "pad": f"{extent - 1}_0" if c.chance(0.7) else f"0_{extent - 1}"}
    windows = [running if index == axis else _UNIT for index in range(x.rank)]
    return _combined(c, "reduce-window", x, _reducer(c, x, extent), extent, x.shape, _window_text(windows))


def select_and_scatter(c):
    x = c.pick(lambda value: value.exact and has_elements(value), dtypes=("f32",))
    windows, shape = _pooling(c, x, dilate=False)
    source, chooser = c.operand(shape, "f32"), c.child()
    chooser.compare(*(chooser.parameter(Value("", "f32", ())) for _ in range(2)), "GE")
    attributes = f"{_window_text(windows)}, select={chooser.finish()}, scatter={c.combiner('add', 'f32')}"
    return c.compute("select-and-scatter", [x, source, c.constant(0, "f32")], 2 * source.scale, attributes=attributes)


def _product(c, opcode, x, y, terms, shape, attributes):
    x, y = c.tamed(x, 4), c.tamed(y, 4)
    wider = {"bf16": "f32", "f16": "f32", "s8": "s32", "s16": "s32"}.get(x.dtype, x.dtype)
    dtype = wider if c.chance(0.4) or (x.dtype == "f16" and terms > 500) else x.dtype
    whole = x.whole and y.whole and x.whole * y.whole * terms
    scale = x.scale * y.scale * max(terms, 1) ** 0.6
    return c.compute(opcode, [x, y], scale, whole=whole, shape=shape, dtype=dtype, attributes=attributes)


def product(c, x, y, contracting, batch=((), ())):
    free = [
        [extent for axis, extent in enumerate(side.shape) if axis not in (*summed, *shared)]
        for side, summed, shared in zip((x, y), contracting, batch, strict=True)
    ]
    shape = [*(x.shape[axis] for axis in batch[0]), *free[0], *free[1]]
    lists = {"lhs_batch": batch[0], "rhs_batch": batch[1], "lhs_contracting": contracting[0]}
    lists["rhs_contracting"] = contracting[1]
    attributes = joined((f"{name}_dims={braced(axes)}" for name, axes in lists.items()), ", ")
    return _product(c, "dot", x, y, math.prod(x.shape[axis] for axis in contracting[0]), shape, attributes)


def dot(c):
    x = c.pick(has_axes, dtypes=FLOATS if c.chance(0.93) else INTEGERS)
    axes = c.random.sample(range(x.rank), x.rank)
    summed = axes[: c.random.choice((0, 1, 1, 1, 1, 1, 1, 1, 2, 2))]
    shared = axes[len(summed) :][: c.random.choice((0, 0, 0, 1, 1, 2))]
    terms, batches = (max(math.prod(x.shape[axis] for axis in group), 1) for group in (summed, shared))
    room = 2 * c.budget // max(x.size // terms, terms * batches, 1)
    extents = [*(x.shape[axis] for axis in summed + shared), *c.shape(c.random.choice((0, 1, 1, 1, 1, 2)), room)]
    order = c.random.sample(range(len(extents)), len(extents))
    y = c.operand([extents[index] for index in order], x.dtype)
    places = [order.index(index) for index in range(len(summed + shared))]
    sides = c.random.sample([(x, summed, shared), (y, places[: len(summed)], places[len(summed) :])], 2)
    operands, contracting, batch = zip(*sides, strict=True)
    return product(c, *operands, contracting, batch)


def convolution(c):
    x = c.pick(lambda value: value.size > 1, dtypes=FLOATS if c.chance(0.96) else ("s32", "s8"))
    if not 3 <= x.rank <= 5:
        x = c.reshape(x, factored(c, x.size, c.random.choice((3, 4, 4, 4, 5))))
    space = "012"[: x.rank - 2]
    labels = [
        c.random.choice((a + space, b[0] + space + b[1], None)) for a, b in (("bf", "bf"), ("oi", "oi"), ("bf", "bf"))
    ]
    labels = [
        given or "".join(c.random.sample(roles + space, x.rank))
        for given, roles in zip(labels, ("bf", "oi", "bf"), strict=True)
    ]
    image = dict(zip(labels[0], x.shape, strict=True))
    grouped = c.random.choice("------ffb")
    windows, positions = zip(*(_window(c, image[axis], cut=True) for axis in space), strict=True)
    groups = c.random.choice([n for n in range(1, 200) if image.get(grouped, 1) % n == 0])
    batch, channels = (image[role] // (groups if role == grouped else 1) for role in "bf")
    taps = math.prod(window["size"] for window in windows)
    features = groups * max(1, c.extent(2 * c.budget // (groups * max(batch * math.prod(positions), channels * taps))))
    filters = {"o": features, "i": channels} | {axis: w["size"] for axis, w in zip(space, windows, strict=True)}
    result = {"b": batch, "f": features} | dict(zip(space, positions, strict=True))
    attributes = f"{_window_text(windows)}, dim_labels={labels[0]}_{labels[1]}->{labels[2]}"
    attributes += f", {'batch' if grouped == 'b' else 'feature'}_group_count={groups}"
    y = c.operand([filters[role] for role in labels[1]], x.dtype)
    return _product(c, "convolution", x, y, channels * taps, [result[role] for role in labels[2]], attributes)


def _well_conditioned(c, extent):
    """A symmetric matrix whose diagonal outweighs the rest."""
    shape = (extent, extent)
    noise = c.compute("tanh", [c.operand(shape, "f32")], 1)
    symmetric = c.compute("add", [noise, c.transpose(noise, (1, 0))], 2)
    diagonal = c.compare(c.iota(shape, 0, "s32"), c.iota(shape, 1, "s32"), "EQ")
    return c.emit(symmetric, "select", [diagonal, c.constant(2 * extent + 1, "f32", shape), symmetric])


def triangular_solve(c):
    b = c.pick(lambda value: 0 < max(value.shape, default=0) <= 24 and value.size, dtypes=("f32",), rank=2)
    left, lower = c.chance(0.5), c.chance(0.5)
    attributes = f"left_side={left}, lower={lower}".lower() + f", transpose_a={c.random.choice(('NO_', ''))}TRANSPOSE"
    a = _well_conditioned(c, b.shape[0 if left else 1])
    return c.compute("triangular-solve", [a, b], b.scale, shape=b.shape, attributes=attributes)


def cholesky(c):
    """Only the lower triangle is defined."""
    a = _well_conditioned(c, c.random.randint(1, 12))
    factor = c.compute("cholesky", [a], 4, attributes="lower=true")
    lower = c.compare(c.iota(a.shape, 0, "s32"), c.iota(a.shape, 1, "s32"), "GE")
    return c.emit(factor, "select", [lower, factor, c.constant(0, "f32", a.shape)])


STEPS = {
    reduce: 7,
    arg_max: 0.6,
    reduce_window: 2.5,
    cumulative: 0.6,
    select_and_scatter: 0.4,
    dot: 9,
    convolution: 5,
    triangular_solve: 0.1,
    cholesky: 0.07,
}
