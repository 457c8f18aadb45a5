"""Writes HLO text, and remembers what each value may safely be used for.

A module says in its names all that is needed to replay it. A parameter's name says how to draw it, and an instruction
whose name starts with `rounded` is one on which two correct compilers may differ in the last bits.
"""

import math
from dataclasses import dataclass, replace

FLOATS = ("f32", "bf16", "f16", "f64")
INTEGERS = ("s32", "u32", "s8", "u8", "s16", "u16", "s64", "u64")
WHOLE_LIMITS = {"f32": 2**24, "f64": 2**24, "bf16": 2**8, "f16": 2**11}
LARGEST_WHOLE = 4

_DTYPE_ODDS = {"f32": 52, "bf16": 10, "f16": 4, "f64": 1, "s32": 12, "u32": 4, "pred": 3, "s64": 3, "u64": 1}
_DTYPE_ODDS |= dict.fromkeys(("s8", "u8", "s16", "u16"), 2)
_ROLES = ("",) * 5 + ("weight_", "weight_", "donated_")
_SMALL_EXTENTS = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 11, 12, 13, 16, 17, 24, 31, 32)
_LARGE_EXTENTS = (63, 64, 65, 96, 127, 128, 129, 130, 251, 256, 257, 384, 511, 512, 513, 640, 1031, 2049, 4099, 9001)


@dataclass(frozen=True)
class Value:
    name: str
    dtype: str
    shape: tuple
    exact: bool = True
    """Whether every correct compiler gives the same value, so that it may be compared, floored or sorted."""
    scale: float = 1.0
    """Roughly how large a float is."""
    whole: int | None = None
    """If a float is a whole number, a bound on its magnitude. Sums and products of these can be exact."""
    finite: bool = True

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def rank(self):
        return len(self.shape)

    @property
    def is_float(self):
        return self.dtype in FLOATS

    @property
    def type(self):
        return f"{self.dtype}[{joined(self.shape)}]"


def joined(items, separator=","):
    return separator.join(map(str, items))


def braced(items):
    return f"{{{joined(items)}}}"


def tuple_type(values):
    return f"({joined((value.type for value in values), ', ')})"


def blended(values, shape):
    """What is known of a tensor whose elements all come from `values`."""
    wholes = [value.whole for value in values]
    return Value(
        "",
        values[0].dtype,
        tuple(shape),
        exact=all(value.exact for value in values),
        scale=max(value.scale for value in values),
        whole=None if None in wholes else max(wholes),
        finite=all(value.finite for value in values),
    )


class Module:
    def __init__(self, random, budget):
        self.random, self.budget = random, budget
        self.computations = []
        self.count = 0

    def name(self, stem):
        self.count += 1
        return f"%{stem}.{self.count}"


class Computation:
    def __init__(self, module, depth=0):
        self.module, self.random, self.budget, self.depth = module, module.random, module.budget, depth
        self.lines = []
        self.parameters = 0
        self.pool = []

    def chance(self, probability):
        return self.random.random() < probability

    def line(self, stem, type_text, opcode, operands, attributes=""):
        name = self.module.name(stem)
        listed = joined((getattr(operand, "name", operand) for operand in operands), ", ")
        self.lines.append(f"{name} = {type_text} {opcode}({listed}){', ' * bool(attributes)}{attributes}")
        return name

    def emit(self, like, opcode, operands, attributes="", stem=None):
        """An instruction that rounds nothing, and of whose result `like` tells."""
        layout = braced(self.random.sample(range(like.rank), like.rank)) if like.rank > 1 and self.chance(0.15) else ""
        return replace(like, name=self.line(stem or opcode, like.type + layout, opcode, operands, attributes))

    def compute(self, opcode, operands, scale, *, whole=None, shape=None, dtype=None, attributes=""):
        """Arithmetic, which for floats rounds unless the result is a whole number within `whole`."""
        like = Value("", dtype or operands[0].dtype, operands[0].shape if shape is None else tuple(shape), scale=scale)
        if not like.is_float:
            return self.emit(like, opcode, operands, attributes)
        if whole is not None and whole <= WHOLE_LIMITS[like.dtype]:
            return self.emit(replace(like, whole=whole), opcode, operands, attributes)
        return self.emit(replace(like, exact=False), opcode, operands, attributes, f"rounded_{opcode}")

    def unpack(self, name, likes):
        return [self.emit(like, "get-tuple-element", [name], f"index={i}") for i, like in enumerate(likes)]

    def parameter(self, like, stem="argument"):
        self.parameters += 1
        return self.emit(like, "parameter", [self.parameters - 1], stem=stem)

    def child(self):
        return Computation(self.module, self.depth + 1)

    def pack(self, values):
        return self.line("tuple", tuple_type(values), "tuple", values)

    def finish(self):
        """Adds the computation to the module, with its last instruction as its root."""
        name = self.module.name("computation")
        body = joined([*self.lines[:-1], f"ROOT {self.lines[-1]}"], "\n  ")
        self.module.computations.append(f"{'ENTRY ' * (self.depth == 0)}{name} {{\n  {body}\n}}\n")
        return name

    def constant(self, number, dtype, shape=()):
        text = str(bool(number)).lower() if dtype == "pred" else str(number)
        finite = math.isfinite(number)
        whole = int(abs(number)) if finite and number == int(number) and abs(number) <= 256 else None
        like = Value("", dtype, (), dtype != "f64" or whole is not None, abs(number) if finite else 1, whole, finite)
        return self.broadcast(self.emit(like, "constant", [text]), shape, ())

    def broadcast(self, x, shape, axes):
        if x.shape == tuple(shape):
            return x
        return self.emit(blended([x], shape), "broadcast", [x], f"dimensions={braced(axes)}")

    def reshape(self, x, shape):
        return x if x.shape == tuple(shape) else self.emit(blended([x], shape), "reshape", [x])

    def transpose(self, x, order):
        return self.emit(
            blended([x], [x.shape[axis] for axis in order]), "transpose", [x], f"dimensions={braced(order)}"
        )

    def iota(self, shape, axis, dtype):
        like = Value("", dtype, tuple(shape), scale=max(shape[axis], 1), whole=shape[axis])
        return self.emit(like, "iota", [], f"iota_dimension={axis}")

    def convert(self, x, dtype):
        if x.dtype == dtype:
            return x
        if dtype not in FLOATS:
            return self.emit(Value("", dtype, x.shape), "convert", [x])
        if not x.is_float:
            bound = 1 if x.dtype == "pred" else 2 ** int(x.dtype[1:])
            return self.compute("convert", [x], bound, whole=bound, dtype=dtype)
        if dtype in ("f32", "f64") and x.dtype != "f64":
            return self.emit(replace(x, dtype=dtype), "convert", [x])
        return replace(self.compute("convert", [x], x.scale, whole=x.whole, dtype=dtype), finite=x.finite)

    def extent(self, room):
        """At most `room`, and now and then 0."""
        if self.chance(0.004):
            return 0
        large = [extent for extent in _LARGE_EXTENTS if extent <= room]
        small = [extent for extent in _SMALL_EXTENTS if extent <= max(room, 1)]
        return self.random.choice(large if large and self.chance(0.75 if self.budget > 5000 else 0.15) else small)

    def shape(self, rank=None, room=None):
        extents, room = [], self.budget if room is None else room
        for _ in range(self.random.choice((0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 5)) if rank is None else rank):
            extents.append(self.extent(room))
            room //= max(extents[-1], 1)
        return tuple(self.random.sample(extents, len(extents)))

    def dtype(self, among=tuple(_DTYPE_ODDS)):
        return self.random.choices(among, [_DTYPE_ODDS[dtype] for dtype in among])[0]

    def fresh(self, shape, dtype, kind=None, role=None):
        """A new input. A nested computation cannot have one, and makes do with a pattern."""
        shape = tuple(shape)
        if self.depth or (kind is None and self.chance(0.05)):
            return self._pattern(shape, dtype)
        kinds = ("normal",) * 6 + ("whole",) if dtype in FLOATS else ("whole", "any", "any")
        kind = kind or self.random.choice(kinds)
        whole = LARGEST_WHOLE if kind == "whole" else None
        like = Value("", dtype, shape, scale=2 if whole else 1, whole=whole, finite=kind != "special")
        return self.parameter(like, (role or self.random.choice(_ROLES)) + kind)

    def _pattern(self, shape, dtype):
        if not shape:
            return self.constant(self.random.randint(0, 3), dtype)
        counted = self.iota(shape, self.random.randrange(len(shape)), "s32")
        small = self.compute("and", [counted, self.constant(3, "s32", shape)], 3)
        like = Value("", dtype, shape, scale=2, whole=3)
        return small if dtype == "s32" else self.emit(like, "convert", [small])

    def pick(self, fits=lambda value: True, *, dtypes=tuple(_DTYPE_ODDS), rank=None, special=False):
        """A value to work on: a recent one if any fits, so that graphs grow deep."""
        choices = [
            value
            for value in self.pool
            if value.dtype in dtypes and fits(value) and (special or value.finite) and rank in (None, value.rank)
        ]
        if choices and self.chance(0.95):
            return choices[-1] if self.chance(0.7) else self.random.choice(choices)
        while not fits(Value("", dtype := self.dtype(dtypes), shape := self.shape(rank))):
            pass
        odd = special and dtype in FLOATS and self.chance(0.15)
        self.pool.append(self.fresh(shape, dtype, "special" if odd else None))
        return self.pool[-1]

    def operand(self, shape, dtype, *, exact=False):
        """A finite value of that type: an earlier one reshaped, something smaller broadcast, or a new input."""
        shape = tuple(shape)
        usable = [x for x in self.pool if x.dtype == dtype and x.finite and (x.exact or not exact)]
        same = [x for x in usable if x.size == math.prod(shape)]
        if same and self.chance(0.5):
            return self.reshape(self.random.choice(same), shape)
        if shape and self.chance(0.35):
            axes = [axis for axis in range(len(shape)) if self.chance(0.4)]
            return self.broadcast(self.operand([shape[axis] for axis in axes], dtype, exact=exact), shape, axes)
        return self.fresh(shape, dtype)

    def tamed(self, x, limit=16):
        """`x`, scaled down if need be, so that what follows does not overflow."""
        if not x.is_float or x.scale <= limit:
            return x
        factor = 2.0 ** -math.ceil(math.log2(x.scale))
        return self.compute("multiply", [x, self.constant(factor, x.dtype, x.shape)], 1)

    def positive(self, x):
        x = self.tamed(x)
        magnitude = self.emit(x, "abs", [x])
        return self.compute("add", [magnitude, self.constant(0.5, x.dtype, x.shape)], x.scale + 0.5)

    def combiner(self, opcode, dtype):
        """With no opcode, it gives its second argument."""
        inner, scalar = self.child(), Value("", dtype, ())
        arguments = [inner.parameter(scalar), inner.parameter(scalar)]
        if opcode:
            inner.emit(scalar, opcode, arguments)
        return inner.finish()

    def compare(self, x, y, direction):
        return self.emit(Value("", "pred", x.shape), "compare", [x, y], f"direction={direction}")
