"""Larger operations, written in the graph's core ops. Every front end calls these."""

from ranvier.graph.library.bits import bitcast, reduce_precision, total_order_key
from ranvier.graph.library.combiners import Combiner
from ranvier.graph.library.convolutions import conv_transpose, convolution
from ranvier.graph.library.gathers import GatherAxes, dynamic_slice, gather, take, take_along, take_points
from ranvier.graph.library.linear_algebra import cholesky, triangular_solve
from ranvier.graph.library.loops import switch, while_loop
from ranvier.graph.library.norms import batch_norm_gradient, batch_norm_inference, batch_norm_training, rms_norm
from ranvier.graph.library.pooling import pool, reduce_window, select_and_scatter, window_argmax
from ranvier.graph.library.random import normal, philox_bits, threefry_bits, uniform
from ranvier.graph.library.reductions import arg_extreme, cumulative, reduce, scan
from ranvier.graph.library.resize import (
    resample,
    resize_linear,
    resize_linear_gradient,
    resize_nearest,
    resize_nearest_gradient,
)
from ranvier.graph.library.scatters import ScatterAxes, dynamic_update_slice, put_along, put_points, put_window, scatter
from ranvier.graph.library.sorting import sort, sort_with_indices, top_k

__all__ = [
    "Combiner",
    "GatherAxes",
    "ScatterAxes",
    "arg_extreme",
    "batch_norm_gradient",
    "batch_norm_inference",
    "batch_norm_training",
    "bitcast",
    "cholesky",
    "conv_transpose",
    "convolution",
    "cumulative",
    "dynamic_slice",
    "dynamic_update_slice",
    "gather",
    "normal",
    "philox_bits",
    "pool",
    "put_along",
    "put_points",
    "put_window",
    "reduce",
    "reduce_precision",
    "reduce_window",
    "resample",
    "resize_linear",
    "resize_linear_gradient",
    "resize_nearest",
    "resize_nearest_gradient",
    "rms_norm",
    "scan",
    "scatter",
    "select_and_scatter",
    "sort",
    "sort_with_indices",
    "switch",
    "take",
    "take_along",
    "take_points",
    "threefry_bits",
    "top_k",
    "total_order_key",
    "triangular_solve",
    "uniform",
    "while_loop",
    "window_argmax",
]
