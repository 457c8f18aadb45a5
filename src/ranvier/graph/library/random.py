"""The counter-based generators of Salmon et al. (SC 2011), laid out as XLA lays them out, and distributions."""

import math
from collections.abc import Sequence

import ml_dtypes

from ranvier.base.affine import ceil_div
from ranvier.base.dtypes import DType
from ranvier.graph import build as b
from ranvier.graph.ir import Node
from ranvier.graph.library.bits import join_words, shift_left, shift_right, split_words
from ranvier.graph.library.common import element, stack, unsigned, with_extent
from ranvier.graph.ops import Fn

_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_PHILOX_ROUNDS = 10


def threefry_bits(state: Node, shape: Sequence[int], dtype: DType) -> tuple[Node, Node]:
    """The next state and random bits. `state` holds a key and a counter."""
    key, counter, *_ = _unpacked(state)
    if dtype.bits == 64:
        calls = math.prod(shape)
        bits = b.reshape(join_words(_threefry(key, counter, calls), DType.U64), shape)
    else:
        # Each call gives two words, which XLA makes neighbours along the first even axis, or else the longest.
        whole = list(shape) or [1]
        axis = next((axis for axis, extent in enumerate(whole) if extent % 2 == 0), whole.index(max(whole)))
        half = with_extent(whole, axis, ceil_div(whole[axis], 2))
        calls = math.prod(half)
        pairs = stack([b.reshape(word, half) for word in _threefry(key, counter, calls)], axis + 1)
        words = b.reshape(pairs, with_extent(whole, axis, 2 * half[axis]))
        bits = b.reshape(b.slice_axis(words, axis, 0, whole[axis]), shape)
    return stack([key, b.add(counter, calls)], 0), _as_type(bits, dtype)


def philox_bits(state: Node, shape: Sequence[int], dtype: DType) -> tuple[Node, Node]:
    """The next state and random bits. `state` is a key and a 128-bit counter, whose high half defaults to the key."""
    key, low, *rest = _unpacked(state)
    high, size = rest[0] if rest else key, math.prod(shape)
    calls = ceil_div(size, 2 if dtype.bits == 64 else 4)

    def advanced(steps: Node) -> list[Node]:
        moved = b.add(low, steps)
        return [moved, b.select(b.less(moved, low), b.add(high, 1), high)]

    counters = [word for half in advanced(b.iota([calls], 0, DType.U64)) for word in split_words(half, DType.U32)]
    words = _philox(split_words(key, DType.U32), counters)
    if dtype.bits == 64:
        words = [join_words(words[:2], DType.U64), join_words(words[2:], DType.U64)]
    bits = b.slice_axis(b.reshape(stack(words, 1), [calls * len(words)]), 0, 0, size)
    next_state = [key, *advanced(b.scalar(calls, DType.U64))][: state.size]
    return stack(next_state, 0), _as_type(b.reshape(bits, shape), dtype)


def uniform(bits: Node, dtype: DType) -> Node:
    """Floats in [0, 1) from u32 `bits`."""
    kept = min(ml_dtypes.finfo(dtype.numpy).nmant + 1, 24)
    return b.convert(b.multiply(b.convert(shift_right(bits, 32 - kept), DType.F32), 2.0**-kept), dtype)


def normal(bits_a: Node, bits_b: Node, dtype: DType) -> Node:
    """Standard normal floats from two tensors of u32 bits, by the Box-Muller transform."""
    logarithm = b.apply(Fn.LOG, b.subtract(1, uniform(bits_a, DType.F32)))
    radius = b.apply(Fn.SQRT, b.maximum(b.multiply(logarithm, -2), 0))
    angle = b.multiply(b.subtract(uniform(bits_b, DType.F32), 0.5), math.pi)
    return b.convert(b.multiply(radius, b.apply(Fn.SIN, angle)), dtype)


def _unpacked(state: Node) -> list[Node]:
    b.require(state.type in ("u64[2]", "u64[3]"), "a generator's state must be u64[2] or u64[3]", state)
    return [element(state, 0, index) for index in range(state.size)]


def _as_type(bits: Node, dtype: DType) -> Node:
    b.require(dtype.is_integer, f"random bits cannot be of type {dtype}", bits)
    return b.bitcast(b.convert(bits, unsigned(dtype.bits)), dtype)


def _threefry(key: Node, counter: Node, calls: int) -> list[Node]:
    keys = split_words(key, DType.U32)
    keys.append(b.xor(b.xor(*keys), _THREEFRY_PARITY))
    left, right = split_words(b.add(counter, b.iota([calls], 0, DType.U64)), DType.U32)
    left, right = b.add(left, keys[0]), b.add(right, keys[1])
    for group in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            left = b.add(left, right)
            right = b.xor(left, b.or_(shift_left(right, rotation), shift_right(right, 32 - rotation)))
        left, right = b.add(left, keys[group % 3]), b.add(right, b.add(keys[(group + 1) % 3], group))
    return [left, right]


def _philox(keys: Sequence[Node], words: list[Node]) -> list[Node]:
    for done in range(_PHILOX_ROUNDS):
        key_a, key_b = (b.add(key, done * step) for key, step in zip(keys, _PHILOX_KEY_STEPS, strict=True))
        (low_a, high_a), (low_b, high_b) = (
            split_words(b.multiply(b.convert(word, DType.U64), multiplier), DType.U32)
            for word, multiplier in zip(words[::2], _PHILOX_MULTIPLIERS, strict=True)
        )
        words = [b.xor(b.xor(high_b, words[1]), key_a), low_b, b.xor(b.xor(high_a, words[3]), key_b), low_a]
    return words
