"""Runs legalised graphs, checking on the way all that legalisation promises."""

import warnings

import numpy as np

from ranvier.base.dtypes import DType
from ranvier.errors import Notice
from ranvier.graph import build, ops
from ranvier.graph.interpret import evaluate
from ranvier.graph.ir import Graph, rewrite
from ranvier.graph.legalize import legalize
from ranvier.graph.legalize.integers import STORAGE
from ranvier.options import Options
from ranvier.runtime.program import Encoding

INTEGERS = [dtype for dtype in DType if dtype.is_integer]


def graph_of(function, *arrays):
    parameters = [build.parameter(i, x.shape, DType(x.dtype.name)) for i, x in enumerate(arrays)]
    outputs = function(*parameters)
    return Graph(tuple(parameters), tuple(outputs) if isinstance(outputs, list | tuple) else (outputs,))


def _assert_legal(node):
    assert not isinstance(node.op, ops.Elementwise | ops.Convert | ops.Softmax), node
    assert node.dtype.bits <= 32, node
    assert node.dtype is not DType.PRED or isinstance(node.op, ops.Repeat | ops.While | ops.If), node
    if isinstance(node.op, ops.Native):
        assert build.native(node.op.fn, node.dtype, *node.args).args == node.args


def _encoded(x, port):
    if port.encoding is Encoding.PAIR:
        return np.ascontiguousarray(x).reshape(*x.shape, 1).view(np.uint32)
    if port.dtype is DType.F8E4M3FN:
        return x.view(np.uint8)
    narrowed = x.astype(STORAGE[port.dtype].numpy)
    assert port.dtype.is_float or np.array_equal(narrowed, x)
    return narrowed


def _decoded(x, port):
    if port.encoding is Encoding.PAIR:
        return np.ascontiguousarray(x).view(port.dtype.numpy).reshape(port.shape)
    if port.dtype is DType.F8E4M3FN:
        assert x.dtype == np.uint8
        return x.view(port.dtype.numpy)
    assert x.dtype == STORAGE[port.dtype].numpy
    assert port.dtype is not DType.PRED or x.max(initial=0) <= 1
    return x.astype(port.dtype.numpy)


def interpreted(graph, *arrays, watch=None, weights=None, **options):
    """The interpreter raises on whatever the chip leaves undefined."""
    with warnings.catch_warnings(action="ignore", category=Notice), np.errstate(all="ignore"):
        legal, inputs, outputs = legalize(graph, Options(**options))
        rewrite(legal, _assert_legal)
        encoded = [_encoded(x, port) for x, port in zip(arrays, inputs, strict=True)]
        results = evaluate(legal, encoded, weights or {}, legalized=True, watch=watch)
        return [_decoded(x, port) for x, port in zip(results, outputs, strict=True)]


def instructions(graph, size, **options):
    """The chip's functions that the legalised graph applies to tensors of `size` elements or more."""
    nodes = legalize(graph, Options(**options))[0].nodes
    return [node.op.fn.value for node in nodes if isinstance(node.op, ops.Native) and node.size >= size]


def edge_integers(dtype, count=40, seed=0):
    """Both ends of the type, the neighbours of powers of two, and random values of every length."""
    random = np.random.default_rng(seed)
    edges = {
        sign * (1 << place) + nudge
        for place in (0, 1, 3, 5, 6, 7, 8, 15, 16, 24, 31, 32, 53, 63)
        for sign in (1, -1)
        for nudge in (-1, 0, 1)
        if place < dtype.bits
    }
    lengths = random.integers(0, dtype.bits, count).tolist()
    drawn = [(int.from_bytes(random.bytes(8)) >> 64 - dtype.bits + n) * (-1) ** (n % 3) for n in lengths]
    return np.unique(np.array([x % (1 << 64) for x in (*edges, *drawn)], np.uint64).astype(dtype.numpy))


def edge_floats(count=200, seed=0):
    """Special values, the limits of the activations, halves, and random values of every size."""
    random = np.random.default_rng(seed)
    places = [-149, -140, -127, -126, -116, -100, -87, -64, -24, -1, 0, 1, 13, 22, 23, 24, 31, 32, 63, 64, 97, 118, 127]
    powers = np.ldexp(np.float32(1), places)
    plain = np.float32([0, np.inf, np.nan, np.finfo(np.float32).max, 1.5, 2.5, 3, 6, 49, 0.1, np.pi, np.pi / 2])
    drawn = np.concatenate([np.exp2(random.uniform(-149, 127.9, count)), random.uniform(0, 12, count)])
    near = [np.nextafter(powers, np.float32(limit)) for limit in (0, np.inf)]
    positive = np.concatenate([powers, *near, plain, drawn.astype(np.float32)])
    return np.concatenate([positive, -positive])


def every_pair(first, second):
    return [np.ascontiguousarray(x).ravel() for x in np.meshgrid(first, second)]
