"""Makes a graph cheaper without changing what it computes, beyond rounding."""

from ranvier.graph import ops
from ranvier.graph.ir import Graph, rewrite
from ranvier.graph.optimize import (
    activations,
    algebra,
    attention,
    channels,
    constants,
    crops,
    microscaled,
    one_hot,
    pooling,
    quantised,
    relative,
    rotations,
    updates,
    views,
)
from ranvier.graph.optimize.biases import keep_biases_narrow
from ranvier.graph.optimize.cast import auto_cast, check_kept_layers, every_node, is_kept
from ranvier.graph.optimize.control import has_control_flow, prune_control_flow
from ranvier.graph.optimize.cosines import merge_temperatures
from ranvier.graph.optimize.gains import fold_gains
from ranvier.graph.optimize.groups import join_groups
from ranvier.graph.optimize.long_rows import take_in_blocks
from ranvier.graph.optimize.rewriter import apply_rules
from ranvier.options import Options
from ranvier.target import TARGETS

__all__ = ["optimize", "simplify"]

SIMPLIFICATIONS = (
    constants.drop_empty_work,
    constants.shrink_uniform_constant,
    views.compute_before_broadcast,
    views.reduce_before_broadcast,
    constants.fold_small_constant,
    constants.compare_with_positions,
    views.merge_views,
    views.view_regular_gather,
    views.join_adjacent_slices,
    views.view_regular_concatenation,
    views.slice_the_part,
    updates.write_only_the_change,
    views.merge_pads,
    views.pad_within_the_window,
    algebra.put_constant_last,
    algebra.drop_identity,
    algebra.scale_by_powers_of_two,
    algebra.expand_small_power,
    algebra.cancel_double_negation,
    algebra.compare_predicate,
    algebra.simplify_select,
    algebra.guard_masked_division,
    algebra.skip_lossless_step,
    algebra.multiply_instead_of_summing_one_term,
    algebra.multiply_before_widening,
    algebra.stack_batches_that_share_an_operand,
    one_hot.convert_the_choices,
    one_hot.sum_one_hot_rows,
    activations.recognise_gelu,
    activations.recognise_sigmoid,
    activations.recognise_silu,
    attention.recognise_softmax,
    attention.recognise_masked_rows,
    attention.add_the_known_mask_last,
)

# These ask who uses a value, which is known only once equal nodes are merged and dead ones are gone.
FUSIONS = (
    attention.recognise_attention,
    algebra.multiply_by_reciprocal,
    views.gather_once,
    pooling.pool_axis_by_axis,
    relative.shift_instead_of_picking,
    crops.multiply_only_the_rows_kept,
    rotations.rotate_each_half,
    channels.merge_scales_and_shifts,
    channels.scale_the_weights,
    channels.merge_group_and_channel_scales,
    crops.crop_last,
)


def optimize(graph: Graph, options: Options) -> Graph:
    """Afterwards only parameters and outputs are empty."""
    check_kept_layers(graph, options)
    graph = auto_cast(_with_scales_merged(simplify(graph), options), options, lambda source: is_kept(source, options))
    graph = keep_biases_narrow(take_in_blocks(join_groups(_with_narrow_weights(graph, options))))
    if any(isinstance(node.op, ops.Afresh) for node in every_node(graph)):  # No later pass merges equal work.
        graph = rewrite(graph, lambda node: node.args[0] if isinstance(node.op, ops.Afresh) else None)
    return graph


def _with_scales_merged(graph: Graph, options: Options) -> Graph:
    """A scaled operand could leave the range of a type with a short exponent."""
    if options.auto_cast != "none" and options.auto_cast_type in ("fp16", "fp8_e4m3"):
        return graph
    return fold_gains(merge_temperatures(graph), lambda source: is_kept(source, options))


def _with_narrow_weights(graph: Graph, options: Options) -> Graph:
    if not any(map(quantised.may_be_codes, every_node(graph))):
        return graph
    graph = apply_rules(graph, [quantised.gather_the_codes], tidying=SIMPLIFICATIONS)
    if TARGETS[options.target].microscaling:
        graph = apply_rules(graph, [microscaled.multiply_as_mx], tidying=SIMPLIFICATIONS)
    return apply_rules(graph, [quantised.multiply_by_the_codes], tidying=SIMPLIFICATIONS, once=True)


def simplify(graph: Graph) -> Graph:
    """The part of `optimize` that no option bears on."""
    graph = apply_rules(graph, SIMPLIFICATIONS)
    if has_control_flow(graph):
        graph = apply_rules(prune_control_flow(graph), SIMPLIFICATIONS)
    return apply_rules(graph, FUSIONS, tidying=SIMPLIFICATIONS)
