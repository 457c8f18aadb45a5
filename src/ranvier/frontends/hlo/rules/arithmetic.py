"""Opcodes that combine many elements: contractions, reductions, windows, sorts, linear algebra and random numbers."""

from dataclasses import replace

from ranvier.base.dtypes import DType
from ranvier.frontends.hlo.rules.computations import (
    arg_extreme_kind,
    combiner,
    combining_graph,
    on_tensors,
    predicate,
    scalar_graph,
)
from ranvier.frontends.hlo.rules.registry import Instruction, rule
from ranvier.frontends.hlo.values import Refusal, Value
from ranvier.graph import build as b
from ranvier.graph import library, ops
from ranvier.graph.ir import Node, ordered, substituted
from ranvier.graph.library.common import element, unsigned, untranspose
from ranvier.graph.ops import Fn, Window

_NO_TRANSPOSE, _TRANSPOSE, _ADJOINT = 1, 2, 3
_DEFAULT, _THREE_FRY, _PHILOX = 0, 1, 2
_UNIFORM, _NORMAL = 1, 2
_STATED_TYPES = {3: DType.F16, 4: DType.F16, 5: DType.BF16, 6: DType.BF16, 12: DType.F64}
"""The operands' type in those of XLA's dot algorithms that name one other than float32, and make a single pass."""


def _factors(instruction: Instruction) -> tuple[Node, Node, DType]:
    """The two operands of a contraction in one type, and the type to sum their products into."""
    left, right = instruction.arrays(2)
    result = instruction.result.dtype
    floats = {x.dtype for x in (left, right) if x.dtype.is_float}
    if result.is_integer and not floats:
        return b.convert(left, result), b.convert(right, result), result
    common = left.dtype if left.dtype is right.dtype and floats else DType.F64 if DType.F64 in floats else DType.F32
    if floats:
        common = _STATED_TYPES.get(instruction.proto.precision_config.algorithm, common)
    sums = DType.F64 if common is DType.F64 else result if result.is_float else common
    return b.convert(left, common), b.convert(right, common), sums


def _as_precise_as_stated(instruction: Instruction, result: Node) -> Node:
    """Marks the products that `result` is put together from, if the instruction asks for more than the default."""
    stated = instruction.proto.precision_config
    if not stated.algorithm and not any(stated.operand_precision):
        return result
    made = ordered([result], lambda node: () if isinstance(node.op, ops.Dot | ops.Conv) else node.args)
    products = {
        node: Node(replace(node.op, precise=True), node.args, node.shape, node.dtype)
        for node in made
        if isinstance(node.op, ops.Dot | ops.Conv)
    }
    return substituted([result], products)[0]


@rule("dot", "Dot DotGeneral", "Integers are exact. A stated precision or algorithm outranks auto-cast")
def _dot(instruction: Instruction) -> Value:
    left, right, dtype = _factors(instruction)
    axes = instruction.proto.dot_dimension_numbers
    contracting = list(axes.lhs_contracting_dimensions), list(axes.rhs_contracting_dimensions)
    batch = list(axes.lhs_batch_dimensions), list(axes.rhs_batch_dimensions)
    product = b.dot_general(left, right, contracting, batch, dtype)
    return b.convert(_as_precise_as_stated(instruction, product), instruction.result.dtype)


def _windows(instruction: Instruction) -> tuple[list[Window], list[int]]:
    """The windows, and the dilation of the operand along each axis."""
    axes = instruction.proto.window.dimensions
    b.require(all(a.base_dilation > 0 for a in axes), "a dilation must be positive")
    windows = [Window(a.size, a.stride, a.window_dilation, a.padding_low, a.padding_high) for a in axes]
    return windows, [a.base_dilation for a in axes]


@rule(
    "convolution",
    "Conv ConvGeneral ConvGeneralDilated ConvWithGeneralDimensions ConvWithGeneralPadding",
    "Any number of axes; feature and batch groups, both dilations with strides, negative padding, reversal",
)
def _convolution(instruction: Instruction) -> Value:
    image, filters, dtype = _factors(instruction)
    proto, axes = instruction.proto, instruction.proto.convolution_dimension_numbers
    image = b.transpose(
        image, [axes.input_batch_dimension, axes.input_feature_dimension, *axes.input_spatial_dimensions]
    )
    features = [axes.kernel_output_feature_dimension, axes.kernel_input_feature_dimension]
    filters = b.transpose(filters, [*features, *axes.kernel_spatial_dimensions])
    filters = b.reverse(filters, [2 + i for i, axis in enumerate(proto.window.dimensions) if axis.window_reversal])
    windows, dilations = _windows(instruction)
    groups, batch_groups = proto.feature_group_count or 1, proto.batch_group_count or 1
    result = library.convolution(
        image, filters, windows, input_dilations=dilations, groups=groups, batch_groups=batch_groups, dtype=dtype
    )
    order = [axes.output_batch_dimension, axes.output_feature_dimension, *axes.output_spatial_dimensions]
    return b.convert(untranspose(_as_precise_as_stated(instruction, result), order), instruction.result.dtype)


def _reduced(instruction: Instruction) -> tuple[list[Node], list[Node]]:
    """The operands and initial values of a reduction. The initial values set the types that it works in."""
    arrays = instruction.arrays()
    operands, initials = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    pairs = list(zip(operands, initials, strict=True))
    fits = all(x.shape == operands[0].shape and first.shape == () for x, first in pairs)
    fits = fits and all(x.dtype is first.dtype or (x.dtype.is_float and first.dtype.is_float) for x, first in pairs)
    b.require(fits, "it needs operands of one shape, each with a scalar initial value of its type", *arrays)
    return [b.convert(x, first.dtype) for x, first in pairs], initials


def _one_or_tuple(results: list[Node]) -> Value:
    return results[0] if len(results) == 1 else list(results)


def _counts_along(x: Node, axis: int) -> bool:
    """Whether `x` is 0, 1, 2... along `axis`, without wrapping."""
    if not x.dtype.is_integer or not 0 < x.shape[axis] <= b.identity(Fn.MINIMUM, x.dtype):
        return False
    if x.op == ops.Broadcast((axis,)) or (isinstance(x.op, ops.Reshape) and x.size == x.shape[axis]):
        x = x.args[0]
    return isinstance((x.args[0] if isinstance(x.op, ops.Convert) else x).op, ops.Iota)


@rule("reduce", "Reduce ReduceAll", "Any number of operands and any associative computation")
def _reduce(instruction: Instruction) -> Value:
    operands, initials = _reduced(instruction)
    axes, graph = list(instruction.proto.dimensions), combining_graph(instruction, 0, initials)
    if len(axes) == 1 and (fn := arg_extreme_kind(graph)) and _counts_along(operands[1], axes[0]):
        best, position = library.arg_extreme(fn, operands[0], axes[0])
        start = [b.broadcast_to(initial, best.shape) for initial in initials]
        return list(on_tensors(graph, *start, best, b.convert(position, operands[1].dtype)))
    return _one_or_tuple(library.reduce(operands, initials, axes, combiner(graph)))


@rule(
    "reduce-window",
    "ReduceWindow ReduceWindowWithGeneralPadding",
    "Any number of operands and any associative computation; both dilations. Cumulative windows run as scans",
)
def _reduce_window(instruction: Instruction) -> Value:
    operands, initials = _reduced(instruction)
    windows, dilations = _windows(instruction)
    combine = combiner(combining_graph(instruction, 0, initials))
    return _one_or_tuple(library.reduce_window(operands, initials, windows, combine, dilations))


@rule("select-and-scatter", "SelectAndScatter SelectAndScatterWithGeneralPadding", "Any computations; both dilations")
def _select_and_scatter(instruction: Instruction) -> Value:
    x, source, initial = instruction.arrays(3)
    b.require(initial.shape == () and initial.dtype is source.dtype, "the initial value does not fit", source, initial)
    windows, dilations = _windows(instruction)
    select, combine = predicate(instruction, 0, [x]), combiner(combining_graph(instruction, 1, [initial]))
    return library.select_and_scatter(x, source, initial, windows, select, combine, dilations)


@rule("map", "Map")
def _map(instruction: Instruction) -> Value:
    operands = instruction.arrays()
    graph = scalar_graph(instruction, 0, [x.dtype for x in operands], [instruction.result.dtype])
    return on_tensors(graph, *operands)[0]


@rule("sort", "Sort", "Always stable; any comparator and payloads")
def _sort(instruction: Instruction) -> Value:
    operands, (axis,) = instruction.arrays(), instruction.proto.dimensions
    return _one_or_tuple(library.sort(operands, axis, predicate(instruction, 0, operands)))


@rule("topk", "TopK", "In total order; the lower index wins a tie")
def _top_k(instruction: Instruction) -> Value:
    x, proto = instruction.operand, instruction.proto
    _, positions = library.top_k(library.total_order_key(x), proto.k, x.rank - 1, largest=proto.largest)
    return [library.take_along(x, positions, x.rank - 1), positions]


@rule("batch-norm-inference", "BatchNormInference")
def _batch_norm_inference(instruction: Instruction) -> Value:
    (x, scale, offset, mean, variance), proto = instruction.arrays(5), instruction.proto
    return library.batch_norm_inference(x, scale, offset, mean, variance, proto.epsilon, proto.feature_index)


@rule("batch-norm-training", "BatchNormTraining")
def _batch_norm_training(instruction: Instruction) -> Value:
    (x, scale, offset), proto = instruction.arrays(3), instruction.proto
    return list(library.batch_norm_training(x, scale, offset, proto.epsilon, proto.feature_index))


@rule("batch-norm-grad", "BatchNormGrad")
def _batch_norm_grad(instruction: Instruction) -> Value:
    (x, scale, mean, variance, gradient), proto = instruction.arrays(5), instruction.proto
    return list(library.batch_norm_gradient(x, scale, mean, variance, gradient, proto.epsilon, proto.feature_index))


@rule("triangular-solve", "TriangularSolve")
def _triangular_solve(instruction: Instruction) -> Value:
    (a, rhs), options = instruction.arrays(2), instruction.proto.triangular_solve_options
    transpose = {_NO_TRANSPOSE: False, _TRANSPOSE: True, _ADJOINT: True}[options.transpose_a]
    return library.triangular_solve(
        a, rhs, left=options.left_side, lower=options.lower, transpose=transpose, unit_diagonal=options.unit_diagonal
    )


@rule("cholesky", "Cholesky", "One loop step for each row")
def _cholesky(instruction: Instruction) -> Value:
    return library.cholesky(instruction.operand, lower=instruction.proto.cholesky_options.lower)


@rule("rng-bit-generator", "RngBitGenerator", "ThreeFry and Philox, bit for bit as on XLA's CPU. The default is Philox")
def _rng_bit_generator(instruction: Instruction) -> Value:
    generators = {_DEFAULT: library.philox_bits, _THREE_FRY: library.threefry_bits, _PHILOX: library.philox_bits}
    return list(generators[instruction.proto.rng_algorithm](instruction.operand, *instruction.element(1)))


@rule("rng", "RngNormal RngUniform", "Fresh numbers in every run and loop step, from a seed that the host draws")
def _rng(instruction: Instruction) -> Value:
    (first, second), (shape, dtype) = instruction.arrays(2), instruction.result
    b.require(first.type == second.type == f"{dtype}[]", f"its two parameters must be {dtype} scalars", first, second)
    if dtype is DType.PRED:
        raise Refusal("unsupported-op", "drawing predicates", "Draw integers, and compare them with zero.")
    generator = instruction.context.generator
    if {_UNIFORM: False, _NORMAL: True}[instruction.proto.distribution]:
        b.require(dtype.is_float, "a normal distribution needs floats", first)
        bits = generator.bits([2, *shape], DType.U32)
        return b.add(first, b.multiply(second, library.normal(element(bits, 0, 0), element(bits, 0, 1), dtype)))
    width = b.subtract(second, first)
    if dtype.is_float:
        unit = library.uniform(generator.bits(shape, DType.U32), dtype)
        drawn = b.add(first, b.multiply(width, unit))
        return b.select(b.less(drawn, second), drawn, first)
    # With 64 bits, no value is measurably likelier than another.
    bits = generator.bits(shape, DType.U64)
    span = b.convert(b.bitcast(width, unsigned(dtype.bits)), bits.dtype)
    return b.add(first, b.convert(b.apply(Fn.REMAINDER, bits, span), dtype))
