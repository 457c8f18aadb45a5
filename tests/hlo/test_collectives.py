import numpy as np
import pytest

from ranvier.errors import InputError
from ranvier.frontends import hlo
from ranvier.graph import build, ops
from ranvier.graph.interpret import evaluate
from ranvier.graph.ir import Graph, substituted
from tests.support.ranks import torchrun
from tests.support.xla import interpreted, module, numbers, scalar_computation

X = numbers([4])


def all_reduce(attributes, header=""):
    add = scalar_computation("f", ["f32"] * 2, "r = f32[] add(a, b)")
    text = module([X], f"r = f32[4] all-reduce(p0), {attributes}, to_apply=f", add)
    return text.replace("HloModule test", f"HloModule test{header}")


GRID = ", replica_count=2, num_partitions=2"


@pytest.mark.parametrize(
    ("attributes", "header", "groups"),
    [
        ("replica_groups={}", "", ((0, 1, 2),)),
        ("replica_groups={{1,0}}", "", ((1, 0),)),
        ("replica_groups=[2,2]<=[2,2]T(1,0)", "", ((0, 2), (1, 3))),
        ("replica_groups={}", GRID, ((0, 2), (1, 3))),
        ("replica_groups={{0},{1}}, channel_id=1", GRID, ((0, 1), (2, 3))),
        ("replica_groups={{0,3},{1,2}}, channel_id=1, use_global_device_ids=true", GRID, ((0, 3), (1, 2))),
    ],
)
def test_groups_are_counted_in_ranks(monkeypatch, attributes, header, groups):
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert hlo.read(all_reduce(attributes, header)).graph.outputs[0].op == ops.Collective(
        ops.Exchange.ALL_REDUCE, groups
    )


def test_the_number_of_ranks_to_sum_over_is_never_guessed(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    with pytest.raises(InputError, match="Set WORLD_SIZE"):
        hlo.read(all_reduce("replica_groups={}"))
    np.testing.assert_array_equal(interpreted(all_reduce("replica_groups={{0}}"), X)[0], X)


def test_a_scalar_that_only_orders_collectives_passes_through():
    gather = "r = (f32[8], f32[]) all-gather(p0, p1), replica_groups={{0,1}}, dimensions={0}"
    graph = hlo.read(module([np.zeros(4, np.float32), np.zeros((), np.float32)], gather)).graph
    assert graph.outputs[1] is graph.parameters[1]


@pytest.mark.parametrize(("groups", "problem"), [("{{0,1},{1,2}}", "each of 3 ranks once"), ("{{0},{1,2}}", "sizes")])
def test_bad_groups_are_refused(groups, problem):
    with pytest.raises(InputError, match=problem):
        hlo.read(all_reduce(f"replica_groups={groups}"))


def stablehlo(op, groups, rest=""):
    attributes = f"replica_groups = dense<{groups}> : tensor<{len(groups)}x{len(groups[0])}xi64>{rest}"
    return f"""module {{ func.func @main(%x: tensor<1x4xf32>) -> tensor<{op[1]}x4xf32> {{
      %r = "stablehlo.{op[0]}"(%x) <{{{attributes}}}> : (tensor<1x4xf32>) -> tensor<{op[1]}x4xf32>
      return %r : tensor<{op[1]}x4xf32> }} }}"""


def exchanges(text):
    return [node.op for node in hlo.read(text).graph.nodes if isinstance(node.op, ops.Collective)]


@pytest.mark.parametrize("group", [[2, 3], [3, 1], [0, 4, 8]])
def test_a_group_may_leave_ranks_out(monkeypatch, group):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    in_hlo = all_reduce(f"replica_groups={{{{{', '.join(map(str, group))}}}}}")
    in_stablehlo = stablehlo(("all_gather", len(group)), [group], ", all_gather_dim = 0 : i64")
    assert [op.groups for text in (in_hlo, in_stablehlo) for op in exchanges(text)] == [(tuple(group),)] * 2


def test_such_a_group_does_not_say_how_many_ranks_there_are(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    both = "s = f32[4] all-reduce(p0), to_apply=f\nr = f32[4] all-reduce(s), replica_groups={{2,3}}, to_apply=f"
    text = module([X], both, scalar_computation("f", ["f32"] * 2, "r = f32[] add(a, b)"))
    with pytest.raises(InputError, match="unknown-ranks"):
        hlo.read(text)
    monkeypatch.setenv("WORLD_SIZE", "6")
    assert [op.groups for op in exchanges(text)] == [(tuple(range(6)),), ((2, 3),)]


def test_a_broadcast_gives_the_first_ranks_part():
    graph = hlo.read(stablehlo(("collective_broadcast", 1), [[1, 0], [2, 3]])).graph
    (gathered,) = [node for node in graph.nodes if isinstance(node.op, ops.Collective)]
    assert gathered.op == ops.Collective(ops.Exchange.ALL_GATHER, ((1, 0), (2, 3)))
    parts = numbers([2, 1, 4])
    (result,) = evaluate(Graph((), tuple(substituted(graph.outputs, {gathered: build.constant(parts)}))), [])
    np.testing.assert_array_equal(result, parts[0])


@pytest.mark.slow
def test_four_ranks_match_xla():
    pytest.importorskip("torch")
    done = torchrun(4, "tests.hlo.ranks")
    assert done.stdout.count("agreed") == 4, done.stderr
