import numpy as np
import pytest

from ranvier.base.compare import relative_error
from ranvier.base.dtypes import DType
from ranvier.base.location import Source
from ranvier.errors import Notice
from ranvier.graph import build as b
from ranvier.graph import ops
from ranvier.graph.interpret import evaluate
from ranvier.graph.ir import located
from ranvier.graph.ops import Fn
from ranvier.graph.optimize import optimize
from ranvier.options import Options
from tests.support.legal import graph_of
from tests.support.run import simulate

RANDOM = np.random.default_rng(0)
TOKENS, FIRST, SECOND = (RANDOM.standard_normal((1, 32, 32), np.float32) / scale for scale in (1, 6, 6))
MASK = np.float32([1] * 20 + [0] * 12)
ARRAYS = TOKENS, FIRST, SECOND, MASK


def block(x, first, second, mask):
    """Attention under the usual mask of the lowest float, then an RMS norm of values that overflow fp16 if squared."""
    with located(Source("dot.1", "block.attention.query")):
        queries = b.dot(x, first)
    with located(Source("dot.2", "block.attention")):
        bias = b.multiply(b.subtract(1, mask), float(np.finfo(np.float32).min))
        scores = b.add(b.multiply(b.dot(queries, b.transpose(x, (0, 2, 1))), 0.2), bias)
        mixed = b.multiply(b.add(b.dot(b.softmax(scores, 2), x), x), 300)
    with located(Source("dot.3", "block.attention_out")):
        normal = b.multiply(mixed, b.apply(Fn.RSQRT, b.reduce(Fn.ADD, b.multiply(mixed, mixed), [2], keep_axes=True)))
        return b.dot(normal, second)


GRAPH = graph_of(block, *ARRAYS)


def products(**options):
    nodes = optimize(GRAPH, Options(**options)).nodes
    return [node for node in nodes if isinstance(node.op, ops.Dot | ops.Attend)]


@pytest.mark.parametrize("mode", ["matmult", "all"])
@pytest.mark.parametrize(("name", "low", "high"), [("bf16", 1e-3, 3e-2), ("fp16", 5e-5, 4e-3), ("fp8_e4m3", 1e-2, 0.3)])
def test_the_error_is_that_of_the_type(mode, name, low, high):
    (result,) = simulate(GRAPH, *ARRAYS, auto_cast=mode, auto_cast_type=name)
    assert result.dtype == np.float32
    assert low < relative_error(result, evaluate(GRAPH, ARRAYS)[0]) < high


def test_matmult_narrows_operands_and_all_narrows_results_too():
    assert {(x.args[1].dtype, x.dtype) for x in products(auto_cast="matmult")} == {(DType.BF16, DType.F32)}
    # Scores and the model's output stay whole.
    assert [x.dtype for x in products(auto_cast="all")] == [DType.BF16, DType.F32, DType.BF16, DType.F32]


@pytest.mark.parametrize("options", [{}, {"auto_cast": "all", "auto_cast_type": "tf32"}])
def test_nothing_is_cast_unasked(options):
    assert {node.dtype for node in optimize(GRAPH, Options(**options)).nodes} == {DType.F32}


@pytest.mark.parametrize(("layer", "kept"), [("block.attention", [1, 1, 1, 0]), ("dot.3", [0, 0, 0, 1])])
def test_a_kept_layer_keeps_its_sublayers(layer, kept):
    assert [x.args[1].dtype is DType.F32 for x in products(auto_cast="all", keep_fp32=(layer,))] == kept


def test_a_misspelt_layer_is_announced():
    with pytest.warns(Notice, match=r"'block.atention'.*'block.attention'"):
        products(auto_cast="all", keep_fp32=("block.atention",))


def test_positions_stay_exact():
    def function(steps, x):
        angles = b.multiply(steps, 0.731)
        return b.dot(b.add(b.apply(Fn.SIN, angles), b.apply(Fn.FLOOR, b.divide(steps, 1001))), x)

    arrays = np.arange(1024, dtype=np.float32).reshape(1, 32, 32), FIRST
    graph = graph_of(function, *arrays)
    assert (
        relative_error(evaluate(optimize(graph, Options(auto_cast="all")), arrays)[0], evaluate(graph, arrays)[0])
        < 0.01
    )


def test_a_product_that_biases_attention_is_narrow_and_a_mask_is_not():
    def attend(x, table, mask):
        relative = b.broadcast(b.dot(x, table), (1, 32, 8, 4), (0, 1, 2))
        scores = b.add(b.dot(x, b.transpose(x, (0, 2, 1))), b.reshape(relative, (1, 32, 32)))
        lowest = b.multiply(b.subtract(1, mask), float(np.finfo(np.float32).min))
        return b.dot(b.softmax(b.add(scores, lowest), 2), x)

    arrays = TOKENS / 4, FIRST[:, :, :8], np.zeros(32, np.float32)
    graph = graph_of(attend, *arrays)
    narrow = optimize(graph, Options(auto_cast="all"))
    assert [node.dtype for node in narrow.nodes if isinstance(node.op, ops.Dot) and node.shape[-1] == 8] == [DType.BF16]
    (actual,), expected = simulate(graph, *arrays, auto_cast="all"), arrays[0].mean(1, keepdims=True)
    np.testing.assert_allclose(actual, np.broadcast_to(expected, actual.shape), atol=2e-3)
