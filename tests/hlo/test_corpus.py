"""Real models, and StableHLO's own test cases, compiled and run on the strict simulator."""

import re

import numpy as np
import pytest

from ranvier.errors import UnsupportedError
from ranvier.frontends import hlo
from ranvier.frontends.hlo.oracle import Oracle
from ranvier.graph.interpret import evaluate
from tests.support.run import assert_close, compile_graph
from tests.support.xla import numbers, shared_module

CHIPS = {
    "trn2": {"target": "trn2"},
    "trn1": {"target": "trn1"},
    "trn2-lnc2": {"target": "trn2", "lnc": 2},
    "trn3": {"target": "trn3", "lnc": 2},
}
on_every_chip = pytest.mark.parametrize("options", CHIPS.values(), ids=CHIPS)


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def arguments_for(path, model):
    inputs = shared_module(path.with_name("inputs.py"))
    return inputs.inputs_for(path, [parameter.dtype.numpy for parameter in model.graph.parameters])


def assert_matches(path, options, arguments=None):
    """XLA's CPU back end cannot run a `_neuron` model, so its twin is the reference."""
    model = hlo.read(path)
    arguments = arguments or arguments_for(path, model)
    expected = Oracle(path.with_name(path.name.replace("_neuron", "")))(*arguments)
    for actual, wanted in zip(compile_graph(model, **options).run(*arguments, strict=True), expected, strict=True):
        assert_close(actual, wanted)


def test_instructions_and_macs_are_counted_as_published(shared):
    rows = re.findall(r"^\| (\w+\.pb) \|.*\| ([\d,]+) \| ([\d,]+) \|", (shared / "hlo/README.md").read_text(), re.M)
    assert rows
    for name, instructions, macs in rows:
        model = hlo.read(shared / "hlo" / name)
        assert (f"{sum(model.histogram.values()):,}", f"{model.macs:,}") == (instructions, macs)


@on_every_chip
@pytest.mark.parametrize(
    "name",
    [
        "tril.hlo",
        "tril.pb",
        "mnist_mlp_train.pb",
        *slow("patch_embed_attention.pb", "small_cnn_b1.pb", "mnist_cnn_train.pb"),
        *slow("bert_base.pb", "gpt2.pb", "resnet50.pb", "vitpose_large.pb"),
    ],
)
def test_a_model_matches_xla(shared, name, options):
    assert_matches(shared / "hlo" / name, options)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["trn2", "trn1"])
@pytest.mark.parametrize("name", ["small_cnn_b256", "sam_vit_huge_encoder", "sdxl_vae_decoder_104x152_neuron"])
def test_a_large_model_matches_xla(shared, name, target):
    assert_matches(shared / "hlo" / f"{name}.pb", {"target": target})


@pytest.mark.slow
@on_every_chip
def test_every_model_compiles_within_the_instruction_limit(shared, options):
    for path in sorted(shared.glob("hlo/*.pb")):
        launches = compile_graph(hlo.read(path), **options).describe()["launches"]
        assert max(launch["instructions"] for launch in launches) <= 100_000, path.name


@pytest.mark.slow
def test_a_tight_instruction_limit_changes_no_value(shared):
    path = shared / "hlo/patch_embed_attention.pb"
    launches = compile_graph(hlo.read(path), max_instructions=2000).describe()["launches"]
    assert max(launch["instructions"] for launch in launches) <= 2000
    assert_matches(path, {"max_instructions": 2000})


@pytest.mark.slow
def test_a_larger_batch_adds_almost_no_code(shared):
    small, large = (compile_graph(hlo.read(shared / f"hlo/small_cnn_b{n}.pb")).source for n in (256, 1024))
    assert len(large) <= 1.5 * len(small)


@pytest.mark.slow
def test_a_training_step_with_donation_and_dropout_matches_xla(shared):
    """Every float scalar is a half, the keep probabilities among them, so the masks too must be XLA's."""

    def argument(index, parameter):
        if parameter.dtype.is_integer:
            return numbers(parameter.shape, "s64", index, spread=10)
        return numbers(parameter.shape, seed=index) / np.float32(20) if parameter.shape else np.array(0.5, np.float32)

    path = shared / "hlo/mnist_cnn_train_mark_step.pb"
    model = hlo.read(path)
    assert len(model.aliases) == 8
    assert_matches(path, {}, [argument(*each) for each in enumerate(model.graph.parameters)])


DROPOUT = """HloModule dropout
ENTRY main {
  seed = s64[1] parameter(0)
  key = u64[1] convert(seed)
  zero = u64[1] constant({0})
  state = u64[2] concatenate(key, zero), dimensions={0}
  drawn = (u64[2], u32[64,128]) rng-bit-generator(state), algorithm=rng_default
  bits = u32[64,128] get-tuple-element(drawn), index=1
  three_quarters = u32[] constant(3221225472)
  threshold = u32[64,128] broadcast(three_quarters), dimensions={}
  ROOT kept = pred[64,128] compare(bits, threshold), direction=LT
}"""


def test_dropout_keeps_its_share_and_follows_every_bit_of_the_seed():
    package, oracle = compile_graph(hlo.read(DROPOUT)), Oracle(DROPOUT)
    masks = []
    for seed in np.array([[1], [2], [1 + 2**40]]):
        masks += package.run(seed)
        assert_close(masks[-1], oracle(seed)[0])
        assert masks[-1].mean() == pytest.approx(0.75, abs=0.02)
    assert all((mask != masks[0]).mean() > 0.3 for mask in masks[1:])


@pytest.fixture(scope="module")
def cases(shared):
    return list(shared_module(shared / "stablehlo/cases.py").load())


def test_every_stablehlo_case_reads_as_a_graph_with_the_right_values(cases):
    assert [case.name for case in cases if not case.accepts(evaluate(hlo.read(case.hlo).graph, case.inputs))] == []


@on_every_chip
@pytest.mark.parametrize("every", [61, *slow(1)])
def test_stablehlo_cases_pass_on_the_simulator(cases, options, every):
    wrong, refused = [], []
    for case in cases[::every]:
        is_finite = all(np.isfinite(array.astype(np.float64)).all() for array in case.expected)
        try:
            outputs = compile_graph(hlo.read(case.stablehlo), **options).run(*case.inputs, strict=is_finite)
            wrong += [] if case.accepts(list(outputs)) else [case.name]
        except UnsupportedError:
            refused.append(case.name)
    assert wrong == []
    assert len(refused) <= 0.01 * len(cases[::every]), refused
