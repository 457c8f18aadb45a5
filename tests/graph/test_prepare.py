import numpy as np

from ranvier.base.dtypes import DType
from ranvier.graph import build as b
from ranvier.graph import ops
from ranvier.graph.interpret import evaluate
from ranvier.graph.ir import Graph
from ranvier.graph.ops import Fn
from ranvier.graph.optimize.cast import every_node
from ranvier.graph.prepare import fold_weights
from ranvier.graph.text import op_name

F32 = DType.F32


def folded(*outputs):
    return [op_name(node.op) for node in fold_weights(Graph((), outputs)).nodes]


def test_work_on_weights_becomes_one_leaf_with_its_views_outside():
    x, w = b.parameter(0, (3, 2), F32), b.weight("w", (2, 3), F32)
    graph = Graph((x,), (b.add(x, b.transpose(b.apply(Fn.EXP, b.multiply(w, 2)), (1, 0))),))
    result = fold_weights(graph)
    assert [op_name(node.op) for node in result.nodes] == ["prepared", "transpose", "parameter", "add"]
    given = [np.ones((3, 2), np.float32)], {"w": np.arange(6, dtype=np.float32).reshape(2, 3)}
    np.testing.assert_array_equal(evaluate(result, *given), evaluate(graph, *given))


def test_what_would_grow_stays_on_the_device():
    column, row = b.weight("column", (4096, 1), F32), b.weight("row", (4096,), F32)
    assert folded(b.add(column, row)).count("prepared") == 2
    assert folded(b.convert(b.weight("quantised", (1024, 1024), DType.S8), F32)) == ["prepared", "convert"]
    assert folded(b.convert(b.weight("wide", (1024, 1024), F32), DType.BF16)) == ["prepared"]


def test_only_a_small_mask_is_stored():
    def mask(size):
        return b.less(b.iota((size, size), 0), b.iota((size, size), 1))

    assert folded(mask(128)) == ["prepared"]
    assert "prepared" not in folded(mask(4096))


def test_a_huge_declared_tensor_is_not_computed():
    assert "prepared" not in folded(b.reduce(Fn.ADD, b.iota((1 << 20, 1 << 20), 0, F32), [0, 1]))


def test_no_weight_is_left_in_a_loop():
    x = b.parameter(0, (3,), F32)
    body = b.function([x], lambda x: [b.add(x, b.weight("w", (3,), F32))])
    kinds = {type(node.op) for node in every_node(fold_weights(Graph((x,), tuple(b.repeat(2, body, [x])))))}
    assert ops.Prepared in kinds
    assert ops.Weight not in kinds
