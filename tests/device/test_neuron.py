"""The default route onto a device: NEFFs from the vendor's toolchain, run through its runtime."""

import os
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ranvier
from ranvier import InputError, device, flags
from ranvier.runtime.adapters import DeviceError, machine
from ranvier.runtime.program import Rename, Repeat, While
from tests.support import command
from tests.support.handmade import call, counter, package, port, ramp

DIGITS = Path(__file__).parents[2] / "examples" / "digits"
_built = {}


def built(model):
    """Each launch goes through the toolchain once in the whole test run, since that takes a process."""
    launches = model.launches()
    keys = {name: (x.source, x.name, x.target, x.lnc) for name, x in launches.items()}
    for name, launch in launches.items():
        if keys[name] not in _built:
            _built[keys[name]] = ranvier.runtime.adapters.toolchain.build(launch)
    model.set_neffs({name: _built[key] for name, key in keys.items()})
    return model


def repeated(count):
    """Adds `y` to `x`, making a new tensor each time."""
    body = (call("add", "x y", "z"), Rename(("x",), ("z",)))
    return built(package([Repeat(count, body)], [port("x"), port("y")], [port("x")]))


def test_a_built_package_runs_with_no_toolchain_and_no_framework(toolchain, tmp_path):
    path = tmp_path / "digits.rvr"
    assert command.ranvier("compile", DIGITS / "model.pb", "-o", path).status == 0
    status, out, _ = command.ranvier("build", path)
    assert status == 0 and "built by nki 0.6.0+1234.abc and neuronx-cc 2.27.5334.0" in out
    assert ranvier.load(path).toolchain == {"nki": "0.6.0+1234.abc", "neuronx-cc": "2.27.5334.0"}
    zipfile.ZipFile(path).extractall(tmp_path)
    script = f"""
import ctypes, sys
import numpy as np
sys.path.append({str(DIGITS.parents[1])!r})
from tests.device.runtime import Runtime
runtime, load = Runtime(), ctypes.CDLL
ctypes.CDLL = lambda name, *more, **rest: runtime.library if name == "libnrt.so.1" else load(name, *more, **rest)
import model
images = np.load({str(DIGITS / "inputs.npz")!r})["images"]
print(model.load(model.Neuron, core=3).run(images)[0].argmax(1).tolist(), list(runtime.launches), runtime.crashes)
print([name for name in ("jax", "torch", "nki") if name in sys.modules])
"""
    assert command.python("-c", script, cwd=tmp_path) == (0, f"{list(range(10))} [3] []\n[]\n", "")


def test_the_first_run_builds_what_is_missing_and_the_cache_keeps_it(toolchain, nrt):
    os.environ["NEURON_CC_FLAGS"] = "--narrow-float64"
    for _ in range(2):
        model = package([call("add", "x y", "z")], [port("x"), port("y")], [port("z")])
        assert_array_equal(model.run(ramp(), ramp(1))[0], ramp() + ramp(1))
    assert toolchain.runs == 1


def test_the_documented_call_serves_once_the_vendors_internals_have_moved(toolchain, nrt):
    pytest.importorskip("jax")
    os.environ["INTERNALS_MOVED"] = "1"
    lines = [
        f"c{n} = f32[] constant({n})  b{n} = f32[8] broadcast(c{n})  y{n} = f32[8] add(x, b{n})" for n in range(12)
    ]
    result = f"({', '.join(['f32[8]'] * 12)}) tuple({', '.join(f'y{n}' for n in range(12))})"
    model = ranvier.compile(
        f"HloModule m\nENTRY e {{ x = f32[8] parameter(0)  {'  '.join(lines)}  ROOT t = {result} }}"
    )
    x = np.linspace(1, 8, 8, dtype=np.float32)
    assert_array_equal(model.run(x), [x + n for n in range(12)])


def test_a_neff_that_does_not_fit_its_launch_is_not_run(toolchain, nrt):
    model = built(counter())
    neffs = {name: launch.neff for name, launch in model.launches().items()}
    model.set_neffs(dict(zip(neffs, reversed(neffs.values()), strict=True)))
    with pytest.raises(InputError, match=r"wrong-toolchain.*does not fit"):
        model.run(ramp())
    assert not nrt.launches


def test_weights_and_state_are_uploaded_once_and_tensors_are_reused(toolchain, nrt):
    model = built(counter())
    model.run(ramp())
    allocated = nrt.calls["nrt_tensor_allocate"]
    for _ in range(2):
        (y,) = model.run(ramp())
    assert_array_equal(y, 4 * ramp() + 6 * ramp(10))
    assert (nrt.calls["nrt_tensor_write"], nrt.calls["nrt_tensor_read"], nrt.calls["nrt_load"]) == (2 + 3, 3, 2)
    assert nrt.calls["nrt_tensor_allocate"] == allocated and nrt.deepest_queue == 3
    assert_array_equal(ranvier.Package.from_bytes(model.to_bytes()).run(ramp())[0], 5 * ramp() + 8 * ramp(10))


def test_a_loop_reads_its_condition_and_leaves_the_weight_alone(toolchain, nrt):
    loop = While((call("less", "total x", "more"),), "more", (call("accumulate", "total w", "total"),))
    ports = [port("x", (6,))], [port("total", (6,))]
    model = built(package([Rename(("total",), ("w",)), loop], *ports, weights={"w": np.ones(6, np.float32)}))
    assert [model.run([limit] * 6)[0][0] for limit in (7, 3)] == [8, 4]


@pytest.mark.parametrize("limit", [{"queue_limit": 5}, {"memory": 24 * 8}], ids=["queue", "memory"])
def test_a_long_run_waits_for_room(toolchain, nrt, limit):
    vars(nrt).update(limit)
    assert_array_equal(repeated(30).run(ramp(), ramp(1))[0], ramp() + 30 * ramp(1))
    assert 1 < nrt.deepest_queue < 8


@pytest.mark.parametrize("age", ["no queue", "the earlier queue"])
def test_an_older_runtime_runs_launches_one_at_a_time(toolchain, nrt, age):
    if age == "no queue":
        del nrt.library.nrta_execute_schedule
    else:
        nrt.library.nrta_error_tracker_create = object()
    assert_array_equal(repeated(3).run(ramp(), ramp(1))[0], ramp() + 3 * ramp(1))
    assert (nrt.calls["nrt_execute"], nrt.calls["nrta_execute_schedule"]) == (3, 0)


def test_a_nan_is_a_value(toolchain, nrt):
    x = np.where(ramp() == 2, np.nan, ramp())
    assert_array_equal(repeated(1).run(x, ramp())[0], x + ramp())


def test_a_failed_launch_spoils_what_it_wrote_and_nothing_else(toolchain, nrt):
    model, other = built(counter()), repeated(2)
    nrt.statuses["launch"] = 1006
    with pytest.raises(InputError, match=r"device-failure.*NRT_EXEC_OOB.*run accumulate"):
        model.run(ramp())
    del nrt.statuses["launch"]
    assert_array_equal(other.run(ramp(), ramp())[0], 3 * ramp())
    for attempt in (lambda: model.run(ramp()), model.read_state, model.to_bytes):
        with pytest.raises(InputError, match="device-failure"):
            attempt()
    model.write_state({"total": ramp()})
    assert_array_equal(model.run(ramp())[0], 3 * ramp() + 2 * ramp(10))


def test_a_failure_reaches_the_thread_whose_launch_it_was(toolchain, nrt):
    model, queued, read = repeated(1), threading.Event(), threading.Event()
    (innocent,) = model.execute(ramp(), ramp())
    innocent.get()
    nrt.statuses["launch"] = 5

    def fail():
        (result,) = model.execute(ramp(), ramp())
        queued.set(), read.wait()
        with pytest.raises((DeviceError, InputError), match="NRT_TIMEOUT"):
            result.get()

    with ThreadPoolExecutor(1) as pool:
        failing = pool.submit(fail)
        queued.wait()
        try:
            assert_array_equal(innocent.get(), 2 * ramp())
        finally:
            read.set()
        failing.result()


def test_it_uses_the_cores_that_it_is_told_to(toolchain, nrt):
    os.environ["NEURON_RT_VISIBLE_CORES"] = "4-6"
    model = repeated(1)
    model.place([1, 2])
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda start: model.run(ramp(start), ramp())[0], range(6)))
    assert_array_equal(results, [ramp(start) + ramp() for start in range(6)])
    assert nrt.launches == {1: 3, 2: 3}
    with pytest.raises(InputError, match="no core 3: this process has 3"):
        model.run(ramp(), ramp(), core=3)


def test_a_forked_child_is_told_and_frees_nothing(toolchain, nrt):
    model = repeated(1)
    model.run(ramp(), ramp())
    if not (child := os.fork()):
        try:
            before = sum(nrt.calls.values())
            with pytest.raises(InputError, match="forked"):
                model.run(ramp(), ramp())
            del model
            os._exit(sum(nrt.calls.values()) - before)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("variables", "cores"),
    [
        ({}, "1"),
        ({"NEURON_RT_VISIBLE_CORES": "4-5,7"}, "5"),
        ({"NEURON_RT_VISIBLE_CORES": "9"}, "9"),
        ({"NEURON_RT_NUM_CORES": "1"}, None),
    ],
)
def test_each_rank_claims_one_core(variables, cores):
    os.environ.update(variables, RANK="3", WORLD_SIZE="4", LOCAL_RANK="1", LOCAL_WORLD_SIZE="2")
    assert (os.environ | machine.rank_settings()).get("NEURON_RT_VISIBLE_CORES") == cores


def test_a_launch_with_a_collective_is_loaded_for_its_rank(toolchain, nrt):
    pytest.importorskip("jax")
    text = """HloModule m
    add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
    ENTRY e { x = f32[8] parameter(0)  ROOT y = f32[8] all-reduce(x), replica_groups={{0,1}}, to_apply=add }"""
    model = built(ranvier.compile(text))
    os.environ.update(RANK="1", WORLD_SIZE="2", LOCAL_RANK="1", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    nrt.statuses["nrta_execute_schedule"] = 5  # The other rank never comes.
    with pytest.raises(InputError, match="Another rank may have stopped"):
        model.run(np.ones(8, np.float32))
    assert nrt.ranks == {(1, 2)}
    settings = [nrt.environment[f"NEURON_RT_{name}"] for name in ("VISIBLE_CORES", "ROOT_COMM_ID")]
    assert settings == ["1", "127.0.0.1:30500"]


class TestTheChip:
    @pytest.mark.parametrize(
        ("chip", "override", "expected"),
        [
            ("Inferentia2", "", ("inf2", 1)),
            ("Trainium1", "", ("trn1", 1)),
            ("Trainium2", "", ("trn2", 2)),
            ("Trainium2", "gen2", ("trn1", 1)),
            ("Inferentia2", "gen3", ("trn2", 2)),
        ],
    )
    def test_the_target_follows_the_machine(self, install_chip, chip, override, expected):
        install_chip(chip)
        os.environ["NEURON_PLATFORM_TARGET_OVERRIDE"] = override
        for options in (flags.parse(None).options, ranvier.compile(DIGITS / "model.pb").options):
            assert (options.target, options.lnc) == expected

    def test_a_chip_that_ranvier_does_not_know_is_not_taken_for_another(self, install_chip):
        install_chip("Trainium2")
        os.environ["NEURON_PLATFORM_TARGET_OVERRIDE"] = "trn"
        with pytest.raises(InputError, match="OVERRIDE must be"):
            flags.parse(None)

    def test_a_package_for_another_is_refused_before_the_runtime_starts(self, nrt):
        with pytest.raises(InputError, match=r"wrong-chip.*for inf2.*--target trn2"):
            counter(target="inf2").run(ramp())
        assert not nrt.calls
        assert_array_equal(counter(target="inf2").run(ramp(), device="sim")[0], 2 * ramp() + 2 * ramp(10))

    def test_chips_with_the_same_cores_run_each_others_packages(self, toolchain, nrt, install_chip):
        install_chip("Inferentia2")
        nrt.target = "trn1"
        model = package([call("add", "x y", "z")], [port("x"), port("y")], [port("z")], target="trn1n")
        assert_array_equal(model.run(ramp(), ramp())[0], 2 * ramp())

    def test_a_process_has_one_core_size(self, toolchain, nrt):
        repeated(1).run(ramp(), ramp())
        uploads = nrt.calls["nrt_tensor_write"]
        with pytest.raises(InputError, match=r"--lnc 2, but the runtime started with 1"):
            ranvier.compile(DIGITS / "model.pb", lnc=2).run(np.zeros((10, 8, 8), np.float32))
        assert nrt.calls["nrt_tensor_write"] == uploads and flags.parse(None).options.lnc == 1


class TestWhatIsMissing:
    def test_the_runtime(self):
        with pytest.raises(InputError, match=r"no-device.*Install aws-neuronx-runtime-lib"):
            counter().run(ramp(), device="neuron")

    def test_the_cores(self, nrt):
        nrt.statuses["nrt_init"] = 1
        with pytest.raises(InputError, match=r"no-device.*neuron-ls"):
            counter().run(ramp())

    def test_nothing_if_a_framework_has_started_the_runtime(self, toolchain, nrt):
        nrt.lnc = 1
        assert_array_equal(repeated(1).run(ramp(), ramp())[0], 2 * ramp())

    def test_the_toolchain(self, nrt, tmp_path):
        with pytest.raises(InputError, match=r"no-toolchain.*pip install 'nki==0.6"):
            counter().run(ramp())
        counter().save(tmp_path / "m.rvr")
        status, _, err = command.ranvier("build", tmp_path / "m.rvr")
        assert status == 1 and "[no-toolchain]" in err and not nrt.calls["nrt_tensor_write"]

    @pytest.mark.parametrize(
        ("nki", "compiler", "words"),
        [("0.5.0", "2.26.6360", "too old"), ("0.6.0", "2.28.1", "different releases"), ("0.6.0", "0.0.1", "different")],
    )
    def test_a_matching_toolchain(self, toolchain, tmp_path, nki, compiler, words):
        toolchain.install(nki, compiler)
        counter().save(tmp_path / "m.rvr")
        status, _, err = command.ranvier("build", tmp_path / "m.rvr")
        assert status == 1 and all(each in err for each in ("[wrong-toolchain]", words, "pip install"))

    def test_a_runtime_as_new_as_the_toolchain(self, toolchain, nrt):
        nrt.statuses["nrt_load"] = 10
        with pytest.raises(InputError, match=r"wrong-toolchain.*built by nki 0.6.0.*Upgrade"):
            repeated(1).run(ramp(), ramp())

    def test_a_failed_build_shows_the_log_and_leaves_the_package(self, toolchain, tmp_path):
        os.environ["COMPILER_SAYS"] = "NCC_IBIR243 went wrong"
        counter().save(path := tmp_path / "m.rvr")
        before = path.read_bytes()
        status, _, err = command.ranvier("build", path, "--jobs", 1)
        assert status == 1 and "[toolchain-failure]" in err and "NCC_IBIR243" in err and path.read_bytes() == before


@pytest.fixture
def undecided():
    os.environ.pop("RANVIER_DEVICE", None)
    device._default.cache_clear()
    yield
    device._default.cache_clear()


def test_the_default_says_once_that_it_simulates(undecided):
    with pytest.warns(ranvier.Notice, match="simulator") as notices:
        assert [device.choose(), device.choose()] == ["sim", "sim"]
    assert len(notices) == 1


def test_the_default_is_the_chip_where_there_is_one(nrt, undecided):
    assert [device.choose(), device.choose("sim")] == ["neuron", "sim"]
    with pytest.raises(InputError, match="must be sim or neuron"):
        device.choose("cuda")


def test_a_saved_module_can_be_built(toolchain, nrt, tmp_path):
    torch = pytest.importorskip("torch")
    from ranvier.torch import load, trace

    model, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
    trace(model, x).save(path := tmp_path / "m.pt")
    assert command.ranvier("build", path, "--no_cache").status == 0
    toolchain.install("0", "0")
    torch.testing.assert_close(load(path)(x), model(x).detach())
    assert nrt.launches == {0: 1}
