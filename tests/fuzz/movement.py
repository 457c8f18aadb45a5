"""Steps that move elements: views, padding, indexing and sorting."""

import math
from dataclasses import replace

from tests.fuzz.hlo import FLOATS, INTEGERS, Value, blended, braced, joined, tuple_type


def has_axes(value):
    return value.rank > 0


def has_elements(value):
    return value.rank > 0 and value.size > 0


def factored(c, size, rank):
    """A random shape of that size and rank."""
    shape, prime = [1] * rank, 2
    if size == 0:
        return (*c.shape(rank - 1, 64), 0)
    while size > 1:
        while size % prime:
            prime = prime + 1 if prime * prime < size else size
        shape[c.random.randrange(rank)] *= prime
        size //= prime
    return tuple(shape)


def reshape(c):
    x = c.pick(special=True)
    if x.rank > 1 and c.chance(0.4):
        axis = c.random.randrange(x.rank - 1)
        return c.reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))
    if 0 < x.rank < 5 and x.size and c.chance(0.5):
        axis = c.random.randrange(x.rank)
        return c.reshape(x, (*x.shape[:axis], *factored(c, x.shape[axis], 2), *x.shape[axis + 1 :]))
    return c.reshape(x, factored(c, x.size, c.random.randint(1, 4)))


def transpose(c):
    x = c.pick(lambda value: value.rank > 1, special=True)
    return c.transpose(x, c.random.sample(range(x.rank), x.rank))


def broadcast(c):
    x = c.pick(lambda value: value.rank < 5 and value.size * 2 <= c.budget, special=True)
    axis = c.random.randint(0, x.rank)
    shape = (*x.shape[:axis], c.extent(c.budget // max(x.size, 1)), *x.shape[axis:])
    return c.broadcast(x, shape, [index for index in range(x.rank + 1) if index != axis])


def sliced(c, x, ranges):
    bounds = braced(f"[{span.start}:{span.stop}:{span.step}]" for span in ranges)
    return c.emit(blended([x], map(len, ranges)), "slice", [x], f"slice={bounds}")


def slice_(c):
    x, ranges = c.pick(has_axes, special=True), []
    for extent in x.shape:
        start = c.random.randint(0, extent // 2)
        part = range(start, c.random.randint(min(start + 1, extent), extent), c.random.choice((1, 1, 1, 2, 3)))
        ranges.append(part if c.chance(0.5) else range(extent))
    return sliced(c, x, ranges)


def reverse(c):
    x = c.pick(has_axes, special=True)
    return c.emit(x, "reverse", [x], f"dimensions={braced(axis for axis in range(x.rank) if c.chance(0.6))}")


def pad(c):
    x, amounts, shape = c.pick(has_axes, special=True), [], []
    for extent in x.shape:
        low, high, gap = (c.random.choice(n) for n in ((0, 1, 2, 5, -1), (0, 1, 3, -1, -2), (0, 0, 0, 0, 1, 2)))
        padded = low + high + extent + max(extent - 1, 0) * gap
        if (
            c.chance(0.4)
            or padded < 0
            or math.prod(shape) * padded * math.prod(x.shape[len(shape) + 1 :]) > 3 * c.budget
        ):
            low, high, gap, padded = 0, 0, 0, extent
        amounts.append(f"{low}_{high}_{gap}")
        shape.append(padded)
    fill = c.constant(0, x.dtype) if c.chance(0.6) else c.operand((), x.dtype)
    return c.emit(blended([x, fill], shape), "pad", [x, fill], f"padding={joined(amounts, 'x')}")


def concatenate(c):
    x = c.pick(lambda value: value.rank and value.size <= c.budget, special=True)
    axis, parts = c.random.randrange(x.rank), []
    extent, cut = x.shape[axis], c.random.randint(0, x.shape[axis])
    if c.chance(0.3):
        spans = c.random.sample((range(cut), range(cut, extent)), 2)
        parts = [sliced(c, x, [span if i == axis else range(n) for i, n in enumerate(x.shape)]) for span in spans]
    else:
        for _ in range(c.random.randint(1, 3)):
            shape = (*x.shape[:axis], c.extent(max(extent, 3)), *x.shape[axis + 1 :])
            parts.append(x if c.chance(0.3) else c.operand(shape, x.dtype))
        parts.insert(c.random.randint(0, len(parts)), x)
    shape = (*x.shape[:axis], sum(part.shape[axis] for part in parts), *x.shape[axis + 1 :])
    return c.emit(blended(parts, shape), "concatenate", parts, f"dimensions={{{axis}}}")


def iota(c):
    shape = c.pick(has_axes).shape
    axis = c.random.randrange(len(shape))
    return c.iota(shape, axis, c.dtype(("f32", "s32", "u32", "s64") if shape[axis] > 127 else FLOATS + INTEGERS))


def indices(c, shape, extent):
    """Mostly within `extent`, with repeats; a few lie outside at either end."""
    dtype = c.random.choice(("s32", "s32", "s32", "s64", "u32"))
    if shape and c.chance(0.2):
        counted = c.iota(shape, c.random.randrange(len(shape)), dtype)
        opcode = c.random.choice(("divide", "multiply", "add"))
        return c.compute(opcode, [counted, c.constant(c.random.randint(1, 3), dtype, shape)], 1)
    return c.fresh(shape, dtype, f"below_{extent}")


def _starts(c, x):
    starts = [indices(c, (), extent) for extent in x.shape]
    return [c.convert(start, starts[0].dtype) for start in starts]


def _window(c, x):
    return [extent if c.chance(0.5) else c.random.randint(1, extent) for extent in x.shape]


def dynamic_slice(c):
    x = c.pick(has_elements, special=True)
    sizes = _window(c, x)
    return c.emit(blended([x], sizes), "dynamic-slice", [x, *_starts(c, x)], f"dynamic_slice_sizes={braced(sizes)}")


def dynamic_update_slice(c):
    x = c.pick(has_elements, special=True)
    update = c.operand(_window(c, x), x.dtype)
    return c.emit(blended([x, update], x.shape), "dynamic-update-slice", [x, update, *_starts(c, x)])


def _indexing(c, x, most):
    """The layout that gather and scatter share: indices, the shape of what they pick, and the attributes' values."""
    indexed = c.random.sample(range(x.rank), c.random.randint(1, min(x.rank, 2)))
    others = [axis for axis in range(x.rank) if axis not in indexed]
    paired = others[:1] if c.chance(0.2) else []
    sizes = [c.random.randint(1, n) if c.chance(0.15) else 1 if i in indexed else n for i, n in enumerate(x.shape)]
    sizes = [1 if axis in paired else size for axis, size in enumerate(sizes)]
    collapsed = [axis for axis in sorted(indexed) if sizes[axis] == 1 and c.chance(0.8)]
    window = [size for axis, size in enumerate(sizes) if axis not in collapsed + paired]
    room = min(most, c.budget // math.prod(sizes)) // math.prod(x.shape[axis] for axis in paired)
    batch = [*(x.shape[axis] for axis in paired), *c.shape(c.random.choice((0, 1, 1, 1, 2)), max(room, 2))]
    vector_axis = c.random.randint(len(paired), len(batch))
    index = indices(c, (*batch[:vector_axis], len(indexed), *batch[vector_axis:]), x.shape[indexed[0]])
    rank = len(window) + len(batch)
    window_axes = sorted(c.random.sample(range(rank), len(window))) if c.chance(0.4) else range(len(batch), rank)
    shape = [(window if axis in window_axes else batch).pop(0) for axis in range(rank)]
    lists = (window_axes, collapsed, indexed, paired, range(len(paired)))
    return index, shape, sizes, [*map(braced, lists), vector_axis]


def gather(c):
    x = c.pick(has_elements, special=True)
    index, shape, sizes, values = _indexing(c, x, c.budget)
    names = ("offset_dims", "collapsed_slice_dims", "start_index_map", "operand_batching_dims")
    names += ("start_indices_batching_dims", "index_vector_dim", "slice_sizes")
    attributes = joined((f"{name}={value}" for name, value in zip(names, [*values, braced(sizes)], strict=True)), ", ")
    return c.emit(blended([x], shape), "gather", [x, index], attributes)


def scatter(c):
    x = c.pick(has_elements, dtypes=FLOATS + INTEGERS)
    index, shape, _, values = _indexing(c, x, 300)
    updates = c.operand(shape, x.dtype)
    opcode = c.random.choice(("maximum", "minimum") if x.dtype in ("bf16", "f16") else ("add", "add", "maximum"))
    # HLO leaves open which of several writes to one place wins, so what overwrites is all one value.
    if c.chance(0.25):
        opcode, updates = None, c.broadcast(c.operand((), x.dtype), shape, ())
    names = ("update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims", "input_batching_dims")
    names += ("scatter_indices_batching_dims", "index_vector_dim", "to_apply")
    values.append(c.combiner(opcode, x.dtype))
    attributes = joined((f"{name}={value}" for name, value in zip(names, values, strict=True)), ", ")
    if opcode == "add":
        return c.compute("scatter", [x, index, updates], x.scale + 4 * updates.scale, attributes=attributes)
    return c.emit(blended([x, updates], x.shape), "scatter", [x, index, updates], attributes)


def _sortable(value):
    return value.exact and 0 < value.size <= 4000 and value.rank > 0


def sort(c):
    keys = c.pick(_sortable, dtypes=FLOATS + INTEGERS)
    axis = c.random.randrange(keys.rank)
    operands = [keys, *([c.iota(keys.shape, axis, "s32")] if c.chance(0.5) else [])]
    operands += [c.operand(keys.shape, c.dtype())] if c.chance(0.3) else []
    order = c.child()
    pairs = [order.parameter(replace(x, shape=())) for x in operands for _ in range(2)]
    order.compare(pairs[0], pairs[1], c.random.choice(("LT", "GT")))
    attributes = f"dimensions={{{axis}}}, is_stable=true, to_apply={order.finish()}"
    if len(operands) == 1:
        return c.emit(keys, "sort", operands, attributes)
    return c.random.choice(c.unpack(c.line("sort", tuple_type(operands), "sort", operands, attributes), operands))


def top_k(c):
    """Only values: which of two zeros of opposite sign comes first is not settled."""
    x = c.pick(_sortable, dtypes=("f32", "bf16", "s32"))
    shape = (*x.shape[:-1], c.random.randint(1, min(x.shape[-1], 10)))
    likes = [blended([x], shape), Value("", "s32", shape)]
    best = c.line("topk", tuple_type(likes), "topk", [x], f"k={shape[-1]}, largest=true")
    return c.unpack(best, likes)[not x.is_float and c.chance(0.5)]


STEPS = {
    reshape: 6,
    transpose: 7,
    broadcast: 3,
    slice_: 4,
    reverse: 1.5,
    pad: 2.5,
    concatenate: 2.5,
    iota: 0.5,
    dynamic_slice: 1,
    dynamic_update_slice: 1,
    gather: 2,
    scatter: 0.8,
    sort: 0.3,
    top_k: 0.2,
}
