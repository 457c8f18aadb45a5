"""The forms that a model comes in, and what the reader makes of its structure."""

import re
from pathlib import Path

import numpy as np
import pytest

import ranvier
from ranvier.base.location import Source
from ranvier.errors import InputError
from ranvier.frontends import hlo
from ranvier.frontends.hlo import schema
from ranvier.frontends.hlo.loading import load
from ranvier.frontends.hlo.rules import CUSTOM_CALLS, RULES
from ranvier.graph import ops
from tests.support.xla import assert_matches_xla, interpreted, module, numbers, scalar_computation

X = numbers([2, 3])
NEGATE = module([X], "r = f32[2,3] negate(p0)")
STABLEHLO = """module {
  func.func @main(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
    %r = stablehlo.negate %x : tensor<2x3xf32>
    return %r : tensor<2x3xf32>
  }
}"""


def proto():
    return load(NEGATE).proto.SerializeToString()


def wrapped(data):
    return schema.Outline(first=data).SerializeToString()


def saved_on_windows(text):
    return b"\xef\xbb\xbf\r\n\r\n// saved by hand\r\n" + text.replace("\n", "\r\n\r\n").encode()


def bytecode():
    from jax.extend.mlir.dialects import stablehlo

    return stablehlo.serialize_portable_artifact_str(STABLEHLO, stablehlo.get_current_version())


FORMS = {
    "proto": proto,
    "HloProto": lambda: wrapped(proto()),
    "HloSnapshot": lambda: wrapped(wrapped(proto())),
    "text": NEGATE.encode,
    "text from Windows": lambda: saved_on_windows(NEGATE),
    "StableHLO": STABLEHLO.encode,
    "StableHLO from Windows": lambda: saved_on_windows(STABLEHLO),
    "StableHLO bytecode": bytecode,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_from_bytes_a_file_and_a_directory(form, tmp_path):
    data = FORMS[form]()
    (tmp_path / "graph.hlo").write_bytes(data)
    (tmp_path / "metaneff.pb").write_bytes(b"not a model")
    for source in (data, tmp_path / "graph.hlo", str(tmp_path)):
        np.testing.assert_array_equal(interpreted(source, X)[0], -X)


def test_a_directory_must_hold_exactly_one_model(tmp_path):
    with pytest.raises(InputError, match="holds no model"):
        hlo.read(tmp_path)
    for name in ("a.pb", "b.pb"):
        (tmp_path / name).write_bytes(proto())
    with pytest.raises(InputError, match=r"a\.pb, b\.pb"):
        hlo.read(tmp_path)


def test_tuples_flatten_and_tokens_vanish():
    text = """HloModule m
    ENTRY e {
      p = (f32[2,3]{0,1}, (s64[], token[])) parameter(0)
      barrier = (f32[2,3]{0,1}, (s64[], token[])) opt-barrier(p)
      x = f32[2,3]{0,1} get-tuple-element(barrier), index=0
      rest = (s64[], token[]) get-tuple-element(barrier), index=1
      ROOT r = ((s64[], token[]), f32[2,3]{0,1}) tuple(rest, x)
    }"""
    count, x = interpreted(text, X, np.array(2**40))
    assert count == 2**40
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize("dtype", ["s8", "u16", "s32", "u64", "bf16", "f16", "f32", "f64", "f8e5m2"])
def test_a_constant_is_logical_whatever_its_layout(dtype):
    (value,) = interpreted(module([], f"r = {dtype}[2,1,3]{{0,2,1}} constant({{{{{{1,2,3}}}},{{{{4,5,6}}}}}})"))
    assert value.astype(int).tolist() == [[[1, 2, 3]], [[4, 5, 6]]]


def test_bitcast_follows_the_layouts():
    (value,) = interpreted(module([X], "c = f32[2,3]{0,1} copy(p0)\nr = f32[6]{0} bitcast(c)"), X)
    np.testing.assert_array_equal(value, X.ravel("F"))


def test_calls_fusions_and_maps_are_inlined():
    double = "double { x = f32[2,3] parameter(0)\n r = f32[2,3] add(x, x) }"
    fused = "fused { x = f32[2,3] parameter(0)\n r = f32[2,3] call(x), to_apply=double }"
    scalar = "scalar { x = f32[] parameter(0)\n k = f32[] constant(0.5)\n r = pred[] compare(x, k), direction=GT }"
    body = "f = f32[2,3] fusion(p0), kind=kLoop, calls=fused\nr = pred[2,3] map(f), dimensions={0,1}, to_apply=scalar"
    np.testing.assert_array_equal(interpreted(module([X], body, double, fused, scalar), X)[0], 2 * X > 0.5)


def test_aliases_and_donors_name_flat_positions():
    header = "HloModule test, input_output_alias={ {2}: (1, {}, may-alias) }, buffer_donor={ (0, {}) }"
    body = "a = f32[2,3] negate(p0)\nb = f32[2,3] abs(p1)\nr = (f32[2,3], f32[2,3], f32[2,3]) tuple(a, b, b)"
    assert hlo.read(module([X, X], body).replace("HloModule test", header)).aliases == {0: 0, 2: 1}


def test_ports_take_the_names_that_the_vendors_frameworks_give():
    text = """HloModule m
    ENTRY main {
      x = f32[3] parameter(0), frontend_attributes={neff_input_names="pixels"}
      y = f32[3] negate(x)
      ROOT t = (f32[3], f32[3]) tuple(y, x), frontend_attributes={neff_output_names="NAMES"}
    }"""
    for stated, expected in ("scores,copy", ["scores", "copy"]), ("scores", ["output0", "output1"]):
        package = ranvier.compile(text.replace("NAMES", stated))
        assert [port.name for port in (*package.inputs, *package.outputs)] == ["pixels", *expected]


def test_nodes_know_their_source():
    metadata = 'metadata={op_name="encoder/mlp" source_file="model.py" source_line=12}'
    (output,) = hlo.read(module([X], f"act = f32[2,3] tanh(p0), {metadata}")).graph.outputs
    assert output.source == Source("act", "encoder/mlp", "model.py", 12)


def test_nodes_know_the_python_line_that_jax_traced():
    import jax

    text = jax.jit(lambda x: jax.lax.tanh(x)).lower(X).as_text(debug_info=True)
    source = hlo.read(text).graph.outputs[0].source
    assert source.file == __file__
    assert "jax.lax.tanh" in Path(__file__).read_text().splitlines()[source.line - 1]


def loop(start, direction, stop, step):
    state = "(s8[], f32[2,3])"
    unpack = f"s = {state} parameter(0)\ni = s8[] get-tuple-element(s), index=0\n"
    test = f"test {{ {unpack} n = s8[] constant({stop})\n r = pred[] compare(i, n), direction={direction} }}"
    step = f"""step {{ {unpack} d = s8[] constant({step})\n j = s8[] add(d, i)
        x = f32[2,3] get-tuple-element(s), index=1\n y = f32[2,3] add(x, x)\n r = {state} tuple(j, y) }}"""
    body = f"i = s8[] constant({start})\ns = {state} tuple(i, p0)\nr = {state} while(s), condition=test, body=step"
    return module([X], body, test, step)


@pytest.mark.parametrize(
    ("header", "counts"),
    [
        ((0, "LT", 10, 3), [4]),
        ((2, "LE", 8, 2), [4]),
        ((5, "GT", -1, -2), [3]),
        ((0, "NE", 6, 3), [2]),
        ((9, "LT", 3, 1), []),
        ((100, "GE", 0, 10), [None]),
        ((0, "NE", 4, 52), [None]),
    ],
)
def test_a_loop_is_counted_unless_its_counter_wraps(header, counts):
    text = loop(*header)
    assert_matches_xla(text, X)
    loops = [node.op for node in hlo.read(text).graph.nodes if isinstance(node.op, ops.Repeat | ops.While)]
    assert [getattr(op, "count", None) for op in loops] == counts


@pytest.mark.parametrize("choice", [np.int32(-1), np.int32(0), np.int32(1), np.int32(9), np.True_, np.False_])
def test_a_conditional_takes_the_branch_that_xla_does(choice):
    names = ["negate", "abs"] if choice.dtype == bool else ["negate", "abs", "tanh"]
    arms = [f"{name} {{ x = f32[2,3] parameter(0)\n r = f32[2,3] {name}(x) }}" for name in names]
    arrays = np.asarray(choice), X, numbers([2, 3], seed=1)
    operands = ", ".join(["p0", "p1", "p2", "p1"][: 1 + len(names)])
    which = "true_computation=negate, false_computation=abs"
    which = which if choice.dtype == bool else "branch_computations={negate, abs, tanh}"
    assert_matches_xla(module(arrays, f"r = f32[2,3] conditional({operands}), {which}", *arms), *arrays)


def test_a_chain_of_many_ops_reads_without_recursion():
    chain = "\n".join(f"p{i + 1} = f32[2,3] tanh(p{i})" for i in range(20_000))
    assert len(hlo.read(module([X], chain)).graph.nodes) == 20_001


def test_operators_are_spelled_as_in_xla_builder():
    assert {"Add", "BroadcastInDim", "ConvGeneralDilated", "DotGeneral", "While"} <= set(hlo.operators())


def operator_table():
    rows = [f"| `{opcode}` | {', '.join(rule.builder_names)} | {rule.note} |" for opcode, rule in sorted(RULES.items())]
    return "\n".join(["| HLO | XlaBuilder | Notes |", "|---|---|---|", *rows])


def custom_call_table():
    rows = [f"| `{target}` | {rule.note} |" for target, rule in sorted(CUSTOM_CALLS.items())]
    return "\n".join(["| Target | Meaning |", "|---|---|", *rows])


@pytest.mark.parametrize("table", [operator_table, custom_call_table])
def test_the_docs_hold_the_generated_tables(table):
    page = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
    heading = re.escape(table().splitlines()[0])
    written = re.search(rf"{heading}\n(\|.*\n)+", page)[0]
    assert written == table() + "\n", f"put this table in docs/operators.md:\n{table()}"


def test_all_is_a_plain_reduction_however_it_is_spelled():
    both = "no = pred[] constant(false)\nx = pred[] compare(a, no), direction=NE\nr = pred[] select(x, b, no)"
    x = numbers([30, 2], "pred")
    body = "yes = pred[] constant(true)\nr = pred[30] reduce(p0, yes), dimensions={1}, to_apply=f"
    text = module([x], body, scalar_computation("f", ["pred"] * 2, both))
    assert hlo.read(text).graph.outputs[0].op == ops.Reduce(ops.Fn.AND, (1,))
    assert_matches_xla(text, x)


def test_a_dot_may_sum_into_a_wider_type():
    arrays = numbers([2, 3, 5], "bf16"), numbers([2, 4, 5], "bf16")
    axes = "lhs_batch_dims={0}, rhs_batch_dims={0}, lhs_contracting_dims={2}, rhs_contracting_dims={2}"
    assert_matches_xla(module(arrays, f"r = f32[2,3,4] dot(p0, p1), {axes}"), *arrays)


def test_ops_that_only_order_or_place_work_pass_their_operand_on():
    body = """start = token[] after-all()
      later = f32[2,3] add-dependency(p0, start)
      placed = f32[2,3] domain(later), domain={kind="sharding", entry={replicated}, exit={replicated}}
      r = f32[2,3] negate(placed)"""
    np.testing.assert_array_equal(interpreted(module([X], body), X)[0], -X)
