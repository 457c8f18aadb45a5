"""Small graphs, each with eager PyTorch's version of itself."""

import math

import numpy as np
import torch
from torch.nn import functional as F

from ranvier import timing
from ranvier.base.dtypes import DType
from ranvier.compiler import compile_model
from ranvier.graph import build
from ranvier.graph.ir import Graph, Model
from ranvier.graph.ops import Fn, Window
from ranvier.options import Options
from tests.support.run import assert_close, compile_graph


class Known(tuple):
    """The shape of an operand that is a weight."""


def graph_of(function, shapes, dtype=DType.F32):
    parameters, operands = [], []
    for number, shape in enumerate(shapes):
        if isinstance(shape, Known):
            operands.append(build.weight(f"w{number}", shape, dtype))
        else:
            parameters.append(build.parameter(len(parameters), shape, dtype))
            operands.append(parameters[-1])
    results = function(*operands)
    return Graph(tuple(parameters), results if isinstance(results, tuple) else (results,))


def check(function, reference, *shapes, dtype=DType.F32, **options):
    """Compiles `function`, compares it with `reference` on seeded operands, and returns the package."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(tuple(shape), np.float32).astype(dtype.numpy) for shape in shapes]
    weights = {f"w{number}": array for number, array in enumerate(arrays) if isinstance(shapes[number], Known)}
    inputs = [array for array, shape in zip(arrays, shapes, strict=True) if not isinstance(shape, Known)]
    package = compile_graph(Model(graph_of(function, shapes, dtype), weights=weights), **options)
    expected = reference(*(torch.from_numpy(array.astype(np.float64)) for array in arrays))
    expected = expected if isinstance(expected, tuple) else (expected,)
    for actual, wanted in zip(package.run(*inputs, device="sim", strict=True), expected, strict=True):
        assert_close(actual.astype(np.float64), wanted.numpy(), 1e-4 if dtype is DType.F32 else 3e-2)
    return package


def compiled(function, *shapes, dtype=DType.BF16, **options):
    return compile_model(Model(graph_of(function, shapes, dtype)), Options(**options))


def profiled(function, *shapes, **options):
    return timing.profile(compiled(function, *shapes, **options))


def matmul(x, y):
    return build.dot_general(x, y, ([x.rank - 1], [0]))


def linear_silu(x, weight, bias):
    return build.apply(Fn.SILU, build.add(matmul(x, weight), bias))


def softmax(x):
    return build.softmax(x, x.rank - 1)


def layer_norm(x, scale, offset):
    def mean(value):
        return build.multiply(build.reduce(Fn.ADD, value, [x.rank - 1], keep_axes=True), 1 / max(1, x.shape[-1]))

    wide = build.convert(x, DType.F32)
    centred = build.subtract(wide, mean(wide))
    normal = build.multiply(centred, build.apply(Fn.RSQRT, build.add(mean(build.multiply(centred, centred)), 1e-5)))
    return build.add(build.multiply(build.convert(normal, x.dtype), scale), offset)


def torch_layer_norm(x, scale, offset):
    return F.layer_norm(x, x.shape[-1:], scale, offset)


def attention(queries, keys, values, mask=None):
    scores = build.dot(queries, build.transpose(keys, (0, 2, 1)), DType.F32)
    scores = build.multiply(scores, 1 / math.sqrt(queries.shape[-1]))
    scores = scores if mask is None else build.select(mask(scores.shape), scores, -math.inf)
    return build.dot(build.convert(softmax(scores), values.dtype), values)


def conv(image, filters, stride=1, padding=0, dilation=1, groups=1):
    windows = [Window(size, stride, dilation, padding, padding) for size in filters.shape[2:]]
    return build.conv(image, filters, windows, groups)
