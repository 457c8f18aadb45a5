"""Finds the order of numbers with the Vector engine's search for the eight largest of a row.

Numbers are cut into 16-bit digits. A digit and its position make one key, so no two keys tie and the order is stable.
"""

import math
from functools import cache
from typing import NamedTuple

from ranvier.base.affine import ceil_div
from ranvier.base.dtypes import DType
from ranvier.graph import build as b
from ranvier.graph import ops
from ranvier.graph.ir import Node, beneath_reshapes
from ranvier.graph.library.bits import total_order_key
from ranvier.graph.library.common import is_nan, pad_axis, ramp
from ranvier.graph.library.gathers import take_along
from ranvier.graph.library.rows import write_rows
from ranvier.graph.ops import Fn
from ranvier.target import PARTITIONS

_DIGIT_BITS = 16
_DIGIT_MAX = (1 << _DIGIT_BITS) - 1
_POSITION_BITS = 13
_ROW_MAX = 1 << _POSITION_BITS
_NORMAL = 1 << (23 - _POSITION_BITS)
"""Added to a digit, so that its key has an exponent as a float32."""
_BLOCK_LENGTHS = (256, 512, 1024, 2048, 4096)
KERNELS_NS = 10_000
"""What each stage loses by waiting for the one before."""
SCATTERED_NS = 13


class _Way(NamedTuple):
    """How to find the first k of each row."""

    ns: float
    blocks: int = 1
    """If there are several, the first k of each are found, and then the first k of those."""
    by_pairs: bool = False
    """Whether each key is compared with every other, which spreads a few long rows over the partitions."""


def digits_of(rows: Node, *, largest: bool, within: tuple[int, int] | None = None) -> list[Node]:
    """The most significant first. Larger digits come earlier. NaN is the largest value, and the two zeros are equal."""
    x = _before_widening(rows)
    if x.dtype.is_float:
        x = b.convert(x, DType.BF16) if x.dtype.bits == 8 else x
        x = total_order_key(b.select(is_nan(x), math.nan, b.select(b.equal(x, 0), 0, x)))
    x = b.convert(x, DType.U8) if x.dtype is DType.PRED else x
    low, high = int(b.identity(Fn.MAXIMUM, x.dtype)), int(b.identity(Fn.MINIMUM, x.dtype))
    if within:
        low, high = max(low, within[0]), min(high, within[1])
    count = max(1, ceil_div((high - low).bit_length(), _DIGIT_BITS))
    if count == 1 and max(-low, high) < 2**30:
        x = b.clamp(b.convert(x, DType.S32), low, high)
        return [b.subtract(x, low) if largest else b.subtract(high, x)]
    bits = b.bitcast(x, DType(f"uint{x.dtype.bits}"))
    top = x.dtype.bits - _DIGIT_BITS
    digits = []
    for shift in range(top, -1, -_DIGIT_BITS):
        digit = b.convert(b.and_(b.apply(Fn.SHIFT_RIGHT_LOGICAL, bits, shift), _DIGIT_MAX), DType.S32)
        sign = 1 << (_DIGIT_BITS - 1) if x.dtype.is_signed and shift == top else 0
        digits.append(b.xor(digit, sign if largest else sign ^ _DIGIT_MAX))
    return digits


def _before_widening(rows: Node) -> Node:
    wide = beneath_reshapes(rows)
    if isinstance(wide.op, ops.Convert) and wide.dtype is DType.F32 and wide.args[0].dtype in (DType.BF16, DType.F16):
        return b.reshape(wide.args[0], rows.shape)
    return rows


def ranking_ns(digits: list[Node], k: int) -> float:
    """Roughly. It is infinite if the rows are too long for so many of their elements to be ranked."""
    count, extent = digits[0].shape
    return len(digits) * _way(count, extent, extent if len(digits) > 1 and 2 * k > extent else k).ns


def leading_positions(digits: list[Node], k: int) -> Node:
    """Of the first `k` of each row, in order."""
    if len(digits) == 1:
        return _first(digits[0], k)[1]
    if 2 * k > digits[0].shape[1]:
        return b.slice_axis(_order(digits), 1, 0, k)
    chosen = _members(digits, k)
    return take_along(chosen, _order([take_along(digit, chosen, 1) for digit in digits]), 1)


def _order(digits: list[Node]) -> Node:
    """One stable sort for each digit, from the least significant."""
    extent = digits[0].shape[1]
    order = _first(digits[-1], extent)[1]
    for digit in reversed(digits[:-1]):
        order = take_along(order, _first(take_along(digit, order, 1), extent)[1], 1)
    return order


def _members(digits: list[Node], k: int) -> Node:
    """The positions of the first `k`, with equal numbers in their order. Each digit settles some that still tie."""
    standing = digits[0]
    for digit in digits[1:]:
        last = b.slice_axis(_first(standing, k)[0], 1, k - 1, k)
        behind = b.select(b.equal(standing, last), b.add(digit, 1), 0)
        standing = b.select(b.greater(standing, last), _DIGIT_MAX + 2, behind)
    return _first(standing, k)[1]


@cache
def _way(count: int, extent: int, k: int) -> _Way:
    ways = [_Way(math.inf)]
    if extent <= _ROW_MAX:
        ways.append(_Way(_searching_ns(count, extent, k)))
        pairing_ns = 2 * KERNELS_NS + count * extent * (extent / PARTITIONS + SCATTERED_NS)
        ways.append(_Way(pairing_ns, by_pairs=True))
    for fewest in (PARTITIONS // count, *(ceil_div(extent, length) for length in _BLOCK_LENGTHS)):
        blocks = next((n for n in range(max(fewest, 1), fewest + fewest // 4 + 1) if extent % n == 0), fewest)
        if blocks > 1 and 2 * k <= (length := ceil_div(extent, blocks)) <= _ROW_MAX:
            ways.append(_Way(_searching_ns(count * blocks, length, k) + _way(count, blocks * k, k).ns, blocks))
    return min(ways)


def _searching_ns(count: int, extent: int, k: int) -> float:
    """Each round reads a row twice, and making its keys reads it a few times more."""
    return KERNELS_NS + ceil_div(count, PARTITIONS) * (2 * ceil_div(k, 8) + 4) * (extent + 150)


def _first(digit: Node, k: int) -> tuple[Node, Node]:
    """The largest `k` digits of each row, and their positions."""
    count, extent = digit.shape
    _, blocks, by_pairs = _way(count, extent, k)
    if blocks > 1:
        length = ceil_div(extent, blocks)
        padded = pad_axis(digit, 1, blocks * length, 0)  # It comes last, and so loses its ties.
        leaders, within = _decoded(_searched(b.reshape(padded, [count * blocks, length]), k), length)
        positions = b.add(b.reshape(within, [count, blocks, k]), b.multiply(ramp(3, 1, blocks), length))
        leaders, winners = _first(b.reshape(leaders, [count, blocks * k]), k)
        return leaders, take_along(b.reshape(positions, [count, blocks * k]), winners, 1)
    return _decoded(_paired(digit, k) if by_pairs else _searched(digit, k), extent)


def _keys(digit: Node) -> Node:
    earliness = b.subtract(_ROW_MAX - 1, ramp(2, 1, digit.shape[1]))
    return b.or_(b.apply(Fn.SHIFT_LEFT, b.add(digit, _NORMAL), _POSITION_BITS), earliness)


def _decoded(keys: Node, extent: int) -> tuple[Node, Node]:
    digit = b.subtract(b.apply(Fn.SHIFT_RIGHT_LOGICAL, keys, _POSITION_BITS), _NORMAL)
    return digit, b.minimum(b.subtract(_ROW_MAX - 1, b.and_(keys, _ROW_MAX - 1)), extent - 1)


def _searched(digit: Node, k: int) -> Node:
    found = k + -k % 8
    keys = _keys(pad_axis(digit, 1, max(found, digit.shape[1]), 0))
    return b.slice_axis(b.largest(keys, found), 1, 0, k)


def _paired(digit: Node, k: int) -> Node:
    (count, extent), keys = digit.shape, _keys(digit)
    others, selves = (b.broadcast(b.bitcast(keys, DType.F32), (count, extent, extent), (0, axis)) for axis in (2, 1))
    ranks = b.convert(b.reduce(Fn.ADD, b.convert(b.greater(others, selves), DType.F32), [2]), DType.S32)
    places = b.add(b.clamp(ranks, 0, extent - 1), b.multiply(ramp(2, 0, count), extent))
    blank = b.full(keys.shape, _NORMAL << _POSITION_BITS, DType.S32)
    return b.slice_axis(write_rows(blank, places, b.reshape(keys, [count, extent, 1]), 1), 1, 0, k)
