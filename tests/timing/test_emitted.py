"""What the compiler emits: it passes lint, the self-test covers its forms, and its profile adds up."""

import pytest

from ranvier import selftest, sim, timing
from ranvier.compiler import compile_model
from ranvier.frontends import hlo
from ranvier.lint import lint
from ranvier.options import Options
from ranvier.sim.trace import walk
from tests.backend import cases
from tests.fuzz.generate import generate

pytestmark = pytest.mark.filterwarnings("ignore::ranvier.errors.Notice")

CHIPS = [("trn2", 2), ("trn2", 1), ("inf2", 1), ("trn3", 2)]
OPERATOR_OPTIONS = ("op", "op0", "op1", "reduce_op")


def forms(traces):
    """Each instruction with its engine, each operator that it applies, and each kind of run-time offset."""
    found = set()
    for instruction, _ in (each for trace in traces for core in trace.cores for each in walk(core.body)):
        found.add((instruction.op, instruction.engine))
        operators = (instruction.options.get(option) for option in OPERATOR_OPTIONS)
        found.update((instruction.engine, operator) for operator in operators if operator)
        shifted = (access for access in instruction.reads + instruction.writes if access.shift)
        found.update((instruction.op, "rows" if access.shift.per_row else "offset") for access in shifted)
    return found


@pytest.fixture(scope="module")
def tested_forms():
    traces = []
    with sim.simulating(on_launch=traces.append):
        selftest.run("sim", "trn2", 2)
    return forms(traces)


@pytest.mark.parametrize("seed", [*range(18), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(18, 300))])
def test_random_model(seed, tested_forms):
    target, lnc = CHIPS[seed % len(CHIPS)]
    compiled = compile_model(hlo.read(generate(seed)), Options(target, lnc))
    if not compiled.program.launches:
        return
    assert lint(compiled.source) == []

    traces = {}
    with sim.simulating(target):
        module = {}
        exec(compiled.source, module)
        for launch in compiled.program.launches:
            arguments = [sim.Spec((size,), dtype.value) for size, dtype in launch.parameters]
            traces[launch.name] = sim.trace_kernel(module[launch.name][lnc], *arguments)
    assert forms(traces.values()) - tested_forms == set()

    profile = timing.profile(compiled)
    for launch, _, _ in profile.runs:
        instructions, read, written = traces[launch.name].counts()
        assert (launch.work.instructions, launch.work.hbm_bytes) == (instructions, read + written)
        assert max(launch.work.engine_busy_ns.values()) <= launch.work.time_ns * (1 + 1e-9)
    assert sum(kernel.work.time_ns for kernel in profile.kernels) == pytest.approx(profile.work.time_ns)


def layers(x, *weights):
    for weight in weights:
        x = cases.matmul(x, weight)
    return x


def test_the_barriers_between_two_cores_are_not_listed_as_a_kernel():
    def read_both_ways(tall, wide):
        large = cases.matmul(tall, wide)
        return cases.matmul(wide, large), cases.matmul(large, tall)

    compiled = cases.compiled(read_both_ways, [4096, 128], [128, 4096], lnc=2)
    profile = timing.profile(compiled)
    assert "core_barrier" in compiled.source and all(kernel.name != "launch_0" for kernel in profile.kernels)
    assert sum(kernel.work.instructions for kernel in profile.kernels) == profile.work.instructions


@pytest.mark.parametrize("lnc", [1, 2])
def test_a_layer_is_one_call_on_any_number_of_cores_and_has_the_loads_of_its_weights(lnc):
    compiled = cases.compiled(layers, [256, 256], *[cases.Known((256, 256))] * 5, lnc=lnc)
    profile = timing.profile(compiled)
    assert "_weights(" in compiled.source
    assert not any(kernel.name.endswith(("_weights", "_halves")) for kernel in profile.kernels)
    assert sum(kernel.calls for kernel in profile.kernels) == 5
    assert all(kernel.work.hbm_bytes >= kernel.calls * 256 * 256 * 2 for kernel in profile.kernels)
