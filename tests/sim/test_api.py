"""The stand-in `nki`: its names and signatures, its settings, and the boundary of a launch."""

import inspect
import json
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import dataclass, field
from importlib import import_module

import numpy as np
import pytest

from ranvier import sim
from ranvier.errors import Error
from ranvier.sim.trace import Loop
from tests.support.kernels import nisa, nki, nl, normal, output, tile


def assert_signature(function, params, namespace):
    actual = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    assert all(each.default is not each.empty for each in actual[len(params) :]), "NKI 0.7 adds only optional ones"
    actual = actual[: len(params)]
    assert [(each.name, each.kind.name) for each in actual] == [(each["name"], each["kind"]) for each in params]
    for ours, theirs in zip(actual, params, strict=True):
        if theirs.get("default") != "...":
            assert ours.default == (eval(theirs["default"], dict(namespace)) if "default" in theirs else ours.empty)


def test_every_name_has_the_vendors_signature(shared):
    modules = json.loads((shared / "target/nki_api.json").read_text())["modules"]
    for module_name, entries in modules.items():
        module = import_module(module_name)
        namespace = vars(nl) | vars(module)
        for name, entry in entries.items():
            value = nl.tile_size if name == "_TileSize" else getattr(module, name)
            if entry["kind"] == "function":
                assert_signature(value, entry["params"], namespace)
            if entry["kind"] == "enum":
                assert {member.name: member.value for member in value} == entry["members"]
            for method, description in entry.get("methods", {}).items():
                assert_signature(getattr(value, method), description["params"], namespace)
            assert [each for each in entry.get("attributes", {}) if not hasattr(value, each)] == []


def test_nki_is_importable_only_while_simulating():
    script = """
import sys
from ranvier import sim
theirs = sys.modules["nki"] = object()
with sim.simulating(), sim.simulating():
    import nki.isa.constants, nki.language, nki.typing, nki.collectives
    assert nki is not theirs
assert sys.modules["nki"] is theirs and "nki.isa" not in sys.modules and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@nki.jit
def identity(x):
    return output(nl.load(x))


@pytest.mark.parametrize(("name", "generation"), [("inf2", 2), ("gen2", 2), ("trn2", 3), ("", 3)])
def test_target_comes_from_the_vendors_variable(monkeypatch, name, generation):
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", name)
    assert sim.trace_kernel(identity, sim.Spec((2, 2), "float32")).target.generation == generation
    assert nisa.get_nc_version() == nisa.nc_version(generation)


@pytest.mark.parametrize(
    ("variable", "value", "lnc", "message"),
    [
        ("NEURON_PLATFORM_TARGET_OVERRIDE", "inf1", 1, "cannot simulate the target 'inf1'"),
        ("NEURON_PLATFORM_TARGET_OVERRIDE", "trn1", 2, "no logical core of size 2"),
        ("NEURON_LOGICAL_NC_CONFIG", "2", 1, r"launch it as `kernel\[2\]"),
        ("NEURON_LOGICAL_NC_CONFIG", "many", 1, "set it to 1 or 2"),
    ],
)
def test_a_launch_must_agree_with_the_environment(monkeypatch, variable, value, lnc, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(Error, match=message):
        identity[lnc](normal(2, 2))


def test_python_runs_once_for_each_kind_of_arguments():
    runs, traces = [], []

    @nki.jit
    def scaled(x, factor):
        runs.append(factor)
        return output(nl.multiply(nl.load(x), factor))

    with sim.simulating(on_launch=traces.append):
        for seed, factor in enumerate([2.0, 2.0, 0.0, -0.0, 2.0]):
            x = normal(3, 4, seed=seed)
            assert scaled(x, factor).tobytes() == (x * np.float32(factor)).tobytes()
    assert len(runs) == 3
    assert traces[0] is traces[1] is traces[4]


def test_an_object_argument_is_read_afresh():
    class Config(nl.NKIObject):
        data: object
        factor: float = 2.0

    kernel = nki.jit(lambda config: output(nl.multiply(nl.load(config.data), config.factor)))
    config = Config(np.ones((2, 2), np.float32))
    assert kernel(config)[0, 0] == 2
    config.factor = 3.0
    assert kernel(config)[0, 0] == 3


def test_a_dataclass_takes_attributes_that_have_no_annotation():
    @dataclass
    class Section(nl.NKIObject):
        tiles: list = field(default_factory=list)
        index = None

        def __post_init__(self):
            self.tiles.append(self.index)

    assert (Section(index=3).tiles, Section().tiles) == ([3], [None])


def test_older_spellings_are_accepted_with_a_warning():
    def kernel(x: nki.dtype):
        result = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        nisa.dma_copy(result, x, dge_mode=3, oob_mode=nisa.constants.oob_mode.error)
        return result

    with pytest.warns(DeprecationWarning, match="write dge_mode.none"):
        assert (nki.jit(kernel)(np.ones(4, np.int8)) == 1).all()


@nki.jit
def clear_corner(x: nki.typing.mutable_tensor):
    nisa.dma_copy(x[0:1, 0:1], tile(1, 1))
    return x


@pytest.mark.parametrize("transposed", [False, True])
def test_a_written_argument_changes_in_place(transposed):
    x = np.ones((3, 3), np.float32).T if transposed else np.ones((3, 3), np.float32)
    assert clear_corner(x) is x
    assert (x[0, 0], x.sum()) == (0, 8)


def test_a_read_only_argument_may_only_be_read():
    x = normal(2, 2)
    x.flags.writeable = False
    np.testing.assert_array_equal(identity(x), x)
    with pytest.raises(sim.KernelError, match="writes to `x`, which is read-only"):
        clear_corner(x)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (np.ones((2, 2)), "no type float64"),
        (np.ones((0, 2), np.float32), "cannot be empty"),
        (np.ones((), np.float32), "rank 0"),
        ([1, 2], "pass a tuple"),
        (sim.Spec((2, 2), "float32"), "has no values"),
    ],
)
def test_bad_arguments_are_refused(argument, message):
    with pytest.raises(sim.KernelError, match=message):
        identity(argument)


def test_a_mutable_tensor_must_be_written():
    def kernel(x: nki.typing.mutable_tensor):
        return x

    with pytest.raises(sim.KernelError, match="never written"):
        nki.jit(kernel)(normal(2, 2))


def test_one_buffer_passed_twice_is_undocumented():
    x = normal(2, 2)
    with pytest.raises(sim.KernelError, match="both `a` and `b`"):
        nki.jit(lambda a, b: nisa.dma_copy(a, b))(x, x)


def test_the_trace_counts_loops_and_names_calls():
    def stage(x):
        def body(i):
            nl.load(x[nl.ds(i, 2)])

        nl.fori_loop(0, 8, body, step=2)

    def kernel(x):
        stage(x)
        stage(x)
        return output(tile(2, 3))

    trace = sim.trace_kernel(nki.jit(kernel), sim.Spec((8, 5), "bfloat16"))
    assert trace.counts() == (10, 160, 24)
    body = trace.cores[0].body
    assert [item.call for item in body] == [("stage", 0), ("stage", 1), ("tile", 2), ("output", 3)]
    assert isinstance(body[0], Loop)
    assert body[0].body[0].site.line == stage.__code__.co_firstlineno + 2


def test_a_long_launch_reports_its_progress():
    def kernel(trips):
        nl.fori_loop(0, trips, lambda i: tile(1, 1) and None)

    opened, steps = [], []

    def progress(*description):
        opened.append(description)
        return nullcontext(steps.append)

    with sim.simulating(progress=progress):
        nki.jit(kernel)[2](10)
        nki.jit(kernel)[2](600)
    assert (opened, sum(steps)) == ([("kernel", 1200)], 1200)


def test_instructions_need_a_kernel():
    with pytest.raises(nisa.NkiValidationError, match="only be used in a kernel"):
        tile(1, 1)
