"""Constants, weights and iotas in the types that the chip has."""

import numpy as np

from ranvier.base.dtypes import DType
from ranvier.graph import build, ops, ranges
from ranvier.graph.ir import Node
from ranvier.graph.legalize import conversions, integers, storage, values
from ranvier.graph.legalize.integers import STORAGE, Lowered
from ranvier.graph.legalize.values import S32, U32, Value
from ranvier.graph.ops import Fn
from ranvier.graph.ranges import Range


def constant(node: Node) -> Lowered:
    assert isinstance(node.op, ops.Constant)
    dtype = STORAGE[node.dtype]
    if node.size == 1 and dtype.bits == node.dtype.bits:
        return values.from_bytes(node.op.data, dtype)
    data = build.constant_value(node)
    if node.size == 1:
        return values.constant(data.item()) if dtype.is_float else integers.of_number(data.item(), node.dtype)
    with np.errstate(all="ignore"):
        if dtype.is_float:
            floats = data.astype(np.float32)
            numbers = floats[floats == floats]
            known = ranges.ANYTHING
            if numbers.size:
                whole = bool((numbers == np.floor(numbers)).all())
                known = Range(float(numbers.min()), float(numbers.max()), numbers.size < data.size, whole)
        else:
            known = ranges.integers(int(data.min()), int(data.max()))
        words = [data, data >> 32] if integers.is_wide(node.dtype, known) else [data]
        part_type = storage.part_types(node.dtype, known)[0]
        return storage.assembled([build.constant(word.astype(part_type.numpy)) for word in words], node.dtype, known)


def prepared(node: Node, known: Range) -> Lowered:
    """Changes of representation join the recipe, so they cost nothing at run time."""
    if STORAGE[node.dtype] is node.dtype:
        return storage.assembled([node], node.dtype, known)
    recipe = node.op.recipe if isinstance(node.op, ops.Prepared) else node
    recipes = [build.convert(recipe, STORAGE[node.dtype])]
    if integers.is_wide(node.dtype, known):
        recipes = [build.convert(word, U32) for word in (recipe, build.apply(Fn.SHIFT_RIGHT_LOGICAL, recipe, 32))]
    return storage.assembled(
        [Node(ops.Prepared(part), (), node.shape, part.dtype) for part in recipes], node.dtype, known
    )


def iota(node: Node) -> Lowered:
    assert isinstance(node.op, ops.Iota)
    known = ranges.integers(0, node.shape[node.op.axis] - 1)
    return conversions.convert(Value(Node(node.op, (), node.shape, S32), known).within(known), DType.S32, node.dtype)
