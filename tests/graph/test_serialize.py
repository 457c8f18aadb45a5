import json

import numpy as np
import pytest

from ranvier.base.dtypes import DType
from ranvier.base.location import Source
from ranvier.errors import InputError
from ranvier.graph import build, ops
from ranvier.graph.interpret import evaluate
from ranvier.graph.ir import Graph, Node, located
from ranvier.graph.ops import Fn, Window
from ranvier.graph.serialize import from_data, to_data
from ranvier.graph.text import dump


def sample(file="net.py"):
    x = build.parameter(0, (4,), DType.F32, "x")
    scale = Node(ops.Prepared(build.add(build.weight("w", (4,), DType.F32), 1)), (), (4,), DType.F32)
    with located(Source("pool.1", "head\nreturn", file, 7)):
        pooled = build.reduce_window(Fn.MAXIMUM, build.multiply(x, scale), [Window(2, high=1)])
    body = build.function([x], lambda x: [build.add(x, x)])
    return Graph((x,), tuple(build.repeat(3, body, [pooled])))


def test_a_graph_survives_json():
    loaded = from_data(json.loads(json.dumps(to_data(sample()))))
    assert dump(loaded) == dump(sample())
    assert evaluate(loaded, [np.float32([1, 3, 2, 0])], {"w": np.ones(4, np.float32)})[0].tolist() == [48, 48, 32, 0]


def test_sources_can_be_left_out():
    assert to_data(sample("a.py")) != to_data(sample("b.py"))
    assert to_data(sample("a.py"), sources=False) == to_data(sample("b.py"), sources=False)


def test_a_long_chain_does_not_recurse():
    node = start = build.parameter(0, (), DType.S32)
    for _ in range(5000):
        node = build.add(node, start)
    assert from_data(to_data(Graph((start,), (node,)))).outputs[0].depth == 5001


@pytest.mark.parametrize("damage", [["Exec", {}, [], [], "bool", 0], ["Reshape", {}, [99], [], "bool", 0], 5])
def test_damaged_data_is_refused(damage):
    data = to_data(sample())
    data["nodes"][1] = damage
    with pytest.raises(InputError, match="damaged-graph"):
        from_data(data)


def test_text():
    assert dump(sample()).splitlines() == [
        "graph(%0: f32[4]) {",
        "  %1: f32[4] = prepared()",
        "    recipe() {",
        "      %2: f32[] = constant(1.0)",
        "      %3: f32[4] = broadcast(%2, axes=[])",
        "      %4: f32[4] = weight(name='w')",
        "      %5: f32[4] = add(%4, %3)",
        "      return %5",
        "    }",
        "  %6: f32[4] = multiply(%0, %1)  # pool.1 (head return, net.py:7)",
        "  %7: f32[4] = reducewindow(%6, fn=maximum, windows=[{size=2 high=1}])  # pool.1 (head return, net.py:7)",
        "  %8 = repeat(%7, count=3)",
        "    body(%9: f32[4]) {",
        "      %10: f32[4] = add(%9, %9)",
        "      return %10",
        "    }",
        "  %11: f32[4] = result(%8, index=0)",
        "  return %11",
        "}",
    ]
