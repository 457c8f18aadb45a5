import pytest
from jaxlib import xla_client

from ranvier.cli.reduce import _Command
from ranvier.debug.shrink import reduce, size_of
from ranvier.frontends.hlo import loading, schema
from ranvier.frontends.hlo.oracle import Oracle
from tests.fuzz.generate import generate
from tests.support.command import ranvier

LOOP = """HloModule m
condition {
  state = (s32[], f32[6,4]) parameter(0)
  step = s32[] get-tuple-element(state), index=0
  limit = s32[] constant(3)
  ROOT more = pred[] compare(step, limit), direction=LT
}
body {
  state = (s32[], f32[6,4]) parameter(0)
  step = s32[] get-tuple-element(state), index=0
  x = f32[6,4] get-tuple-element(state), index=1
  one = s32[] constant(1)
  next = s32[] add(step, one)
  hidden = f32[4] constant({271.5, 272.5, 273.5, 274.5})
  spread = f32[6,4] broadcast(hidden), dimensions={1}
  y = f32[6,4] atan2(x, spread)
  ROOT result = (s32[], f32[6,4]) tuple(next, y)
}
ENTRY main {
  x = f32[6,2] parameter(0)
  secret = f32[2,4] constant({{281.5, 2, 3, 4}, {5, 6, 7, 8}})
  product = f32[6,4] dot(x, secret), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  zero = s32[] constant(0)
  state = (s32[], f32[6,4]) tuple(zero, product)
  loop = (s32[], f32[6,4]) while(state), condition=condition, body=body
  last = f32[6,4] get-tuple-element(loop), index=1
  ROOT y = f32[6,4] tanh(last)
}
"""


def text_of(module):
    return xla_client.XlaComputation(module.SerializeToString()).as_hlo_text()


def opcodes(module):
    return [instruction.opcode for computation in module.computations for instruction in computation.instructions]


def patches_feed_a_dot(module):
    fed = set()
    for instruction in (i for computation in module.computations for i in computation.instructions):
        is_fed = not fed.isdisjoint(instruction.operand_ids)
        if instruction.opcode == "dot" and is_fed:
            return True
        if is_fed or (
            instruction.opcode == "convolution" and [w.size for w in instruction.window.dimensions] == [16, 16]
        ):
            fed.add(instruction.id)
    return False


def test_a_real_model_shrinks_to_two_layers(shared):
    runs = []
    small = reduce(
        loading.load(shared / "hlo/vitpose_large.pb").proto, lambda m: runs.append(0) or patches_feed_a_dot(m)
    )
    assert patches_feed_a_dot(small)
    assert size_of(small).instructions <= 12
    assert size_of(small).elements < 2000
    assert len(runs) <= 150
    Oracle(small.SerializeToString())


@pytest.mark.parametrize("seed", range(8))
def test_every_candidate_is_valid_for_xla(seed):
    module = loading.load(generate(seed)).proto
    wanted = {opcodes(module)[len(opcodes(module)) // 2], opcodes(module)[-2]}

    def fails(candidate):
        xla_client._xla.mlir.hlo_to_stablehlo(candidate.SerializeToString())
        return wanted <= set(opcodes(candidate))

    small = reduce(module, fails)
    assert size_of(small) < size_of(module)
    Oracle(text_of(small))


@pytest.mark.parametrize(("wanted", "left"), [({"atan2"}, 3), ({"dot"}, 3), ({"while", "atan2"}, 19)])
def test_no_weight_is_left(wanted, left):
    small = reduce(loading.load(LOOP).proto, lambda module: wanted <= set(opcodes(module)))
    assert size_of(small).instructions <= left
    assert not any(value in text_of(small) for value in ("271.5", "281.5", "{...}"))
    Oracle(text_of(small))


@pytest.fixture
def run(tmp_path):
    (tmp_path / "model.hlo").write_text(LOOP)

    def reduce_with(script, *flags):
        words = "reduce", tmp_path / "model.hlo", "--output", tmp_path / "small.pb", *flags
        status, out, err = ranvier(*words, "--", "sh", "-c", script, "sh", "{}")
        saved = (tmp_path / "small.pb").exists() and schema.Module.FromString((tmp_path / "small.pb").read_bytes())
        return status, out + err, saved and set(opcodes(saved))

    return reduce_with


def test_the_failure_must_stay_the_same(run):
    script = 'grep -q tanh "$1" && { echo "bad tanh"; exit 3; }; grep -q atan2 "$1" && exit 4; echo "other"; exit 3'
    assert run(script, "--match", "bad t.nh")[::2] == (0, {"parameter", "tanh"})
    assert run(script.replace('echo "other"; exit 3', "exit 5"))[::2] == (0, {"parameter", "tanh"})


def test_a_hang_is_a_failure_too(run):
    assert run('if grep -q tanh "$1"; then sleep 60; fi', "--timeout", "0.3")[::2] == (0, {"parameter", "tanh"})


@pytest.mark.parametrize(
    ("script", "flags", "status", "words"),
    [
        ("true", [], 1, "succeeds"),
        ("echo oops; false", ["--match", "boom"], 1, "oops"),
        ("false", ["--match", "("], 2, "regular expression"),
        ("false", ["--timeout", "0"], 2, "positive"),
    ],
)
def test_bad_requests_write_nothing(run, script, flags, status, words):
    found, printed, saved = run(script, *flags)
    assert (found, saved) == (status, False)
    assert words in printed


def test_the_command_must_exist_and_take_the_model(tmp_path):
    (tmp_path / "model.hlo").write_text(LOOP)
    words = "reduce", tmp_path / "model.hlo", "--output", tmp_path / "small.pb", "--"
    assert "{}" in ranvier(*words, "false")[2]
    assert "cannot run" in ranvier(*words, tmp_path / "absent", "{}")[2]


def test_the_best_so_far_survives_an_interruption(run, tmp_path, monkeypatch):
    real = _Command.__call__

    def interrupted(command, module):
        if command.runs == 4:
            raise KeyboardInterrupt
        return real(command, module)

    monkeypatch.setattr(_Command, "__call__", interrupted)
    status, _, saved = run('! grep -q atan2 "$1"')
    assert status == 130
    assert "atan2" in saved
