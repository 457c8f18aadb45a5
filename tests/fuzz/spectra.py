"""Steps through complex numbers, which start and end with real ones, and masks that several users share."""

import math

from tests.fuzz.hlo import Value, braced
from tests.fuzz.movement import has_elements
from tests.fuzz.sums import reduced


def _paired(c, real):
    parts = [real, c.tamed(c.operand(real.shape, "f32"))]
    return c.emit(Value("", "c64", real.shape), "complex", parts), max(part.scale for part in parts)


def _rounded(c, opcode, operands, shape=None, attributes=""):
    return c.emit(Value("", "c64", shape or operands[0].shape), opcode, operands, attributes, f"rounded_{opcode}")


def _part(c, z, scale):
    return c.compute(c.random.choice(("real", "imag", "abs")), [z], scale, dtype="f32")


def complex_arithmetic(c):
    x = c.tamed(c.pick(has_elements, dtypes=("f32",)), 4)
    (z, scale), (w, other) = _paired(c, x), _paired(c, c.tamed(c.operand(x.shape, "f32"), 4))
    z = _rounded(c, c.random.choice(("add", "subtract", "multiply")), [z, w])
    if c.chance(0.5):
        z = c.transpose(z, c.random.sample(range(z.rank), z.rank))
    return _part(c, z, scale * other + scale + other)


def fft(c):
    x = c.tamed(c.pick(lambda value: value.size and value.rank and max(value.shape) <= 2049, dtypes=("f32",)), 4)
    lengths = x.shape[-c.random.randint(1, min(x.rank, 2)) :]
    kind, attributes = c.random.choice(("FFT", "IFFT", "RFFT")), f"fft_length={braced(lengths)}, fft_type="
    if kind != "RFFT":
        z, scale = _paired(c, x)
        return _part(c, _rounded(c, "fft", [z], attributes=attributes + kind), scale * math.sqrt(math.prod(lengths)))
    z = _rounded(c, "fft", [x], (*x.shape[:-1], x.shape[-1] // 2 + 1), attributes + kind)
    if c.chance(0.5):
        return c.compute("fft", [z], x.scale, shape=x.shape, dtype="f32", attributes=attributes + "IRFFT")
    return _part(c, z, x.scale * math.sqrt(math.prod(lengths)))


def shared_mask(c):
    """A function of one vector of rows and one of columns, which two kernels read."""
    x = c.tamed(c.pick(has_elements, dtypes=("f32",), rank=2), 4)
    rows, columns = (c.broadcast(c.fresh(x.shape[a : a + 1], "s32", "below_3"), x.shape, [a]) for a in (0, 1))
    mask, zero = c.compare(rows, columns, c.random.choice(("EQ", "GE"))), c.constant(0, "f32", x.shape)
    kept = c.emit(x, "select", [mask, x, zero])
    largest = c.broadcast(reduced(c, kept, [0], ("maximum", -math.inf)), x.shape, [1])
    return c.emit(x, "select", [mask, largest, x])


STEPS = {complex_arithmetic: 0.8, fft: 0.8, shared_mask: 0.6}
