"""Several programs over one store, tensors that stay on the device, cores, threads and forks."""

import copy
import os
import threading
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ranvier
from ranvier import Package
from ranvier.runtime import adapters
from tests.support import command
from tests.support.handmade import call, counter, package, port, ramp


def shifted(start=10, **more):
    return package([call("add", "x w", "y")], [port("x")], [port("y")], weights={"w": ramp(start)}, **more)


def three():
    return Package.combine({"count": counter(), "again": counter(), "shift": shifted()})


@pytest.mark.parametrize("reopen", [lambda x: x, lambda x: Package.from_bytes(x.to_bytes()), copy.deepcopy])
def test_entry_points_share_state_and_equal_weights(reopen):
    entries = reopen(three()).entry_points
    entries["count"].run(ramp())
    assert_array_equal(entries["again"].run(ramp())[0], 3 * ramp() + 4 * ramp(10))
    assert_array_equal(entries["shift"].run(ramp())[0], ramp() + 2 * ramp(10))
    assert [entry.traffic.uploads for entry in entries.values()] == [3, 1, 1]
    assert entries["shift"].describe()["stored_weight_bytes"] == ramp().nbytes


def test_the_entry_point_that_is_saved_is_the_one_that_loads():
    loaded = Package.from_bytes(three().entry_points["shift"].to_bytes())
    assert (loaded.entry_point, list(loaded.entry_points)) == ("shift", ["shift", "count", "again"])


def test_new_weights_reach_every_entry_point_and_are_still_held_once():
    first = three()
    first.replace_weights({"w": ramp(1)})
    assert_array_equal(first.entry_points["shift"].run(ramp())[0], ramp() + 2 * ramp(1))
    assert first.describe()["stored_weight_bytes"] == ramp().nbytes


def test_equal_weights_of_one_program_stay_two_tensors():
    def both():
        return package([call("add", "v w", "y")], [], [port("y")], weights={"v": ramp(), "w": ramp()})

    second = Package.combine({"first": both(), "second": both()}).entry_points["second"]
    assert second.describe()["stored_weight_bytes"] == 2 * ramp().nbytes
    assert_array_equal(second.run()[0], 4 * ramp())


def test_code_for_two_chips_is_not_combined():
    with pytest.raises(ranvier.UsageError, match="inf2 with lnc 1 and trn2"):
        Package.combine({"a": shifted(), "b": shifted(target="inf2")})


def test_outputs_stay_on_the_device_between_packages():
    first, second = shifted(), shifted(1)
    (x,) = first.put(ramp())
    (z,) = second.execute(*first.execute(*first.execute(x)))
    assert (first.traffic.uploads, first.traffic.downloads, second.traffic.uploads) == (2, 0, 1)
    assert_array_equal(z, ramp() + 4 * ramp(10) + 2 * ramp(1))
    with pytest.raises(ranvier.InputError, match=r"expected x: float32\[6\], but got float32\[2, 3\]"):
        package([], [port("x", (6,))], []).run(z)


def test_a_device_array_is_never_written_by_a_run_that_it_is_given_to():
    model = package([call("accumulate", "x y", "x")], [port("x"), port("y")], [port("x"), port("y")])
    x, _ = model.put(ramp(), ramp())
    assert_array_equal(model.run(x, x), [2 * ramp(), ramp()])
    assert_array_equal(x, ramp())


def test_state_is_set_aside_on_the_device_and_taken_back():
    model = counter()
    model.run(ramp())
    aside = model.state_on_device()
    model.write_state({"total": ramp(100)})
    model.run(ramp())
    model.write_state(aside)
    assert_array_equal(model.run(ramp())[0], 3 * ramp() + 4 * ramp(10))
    with pytest.raises(ranvier.InputError, match=r"wrong-state.*wrote over it"):
        model.write_state(aside)


@pytest.fixture
def launched(monkeypatch):
    """The core of each launch."""
    cores, launch = [], adapters.NumPy.launch
    monkeypatch.setattr(adapters.NumPy, "launch", lambda self, *args: cores.append(self.core) or launch(self, *args))
    return cores


def test_runs_take_the_cores_in_turn(launched):
    model = shifted()
    model.place([2, 5])
    for core in None, None, None, 7:
        model.run(ramp(), core=core)
    assert (launched, model.traffic.uploads) == ([2, 5, 2, 7], 4 + 3)
    with pytest.raises(ranvier.InputError, match="no-such-core"):
        model.place([8])


def test_state_follows_its_package_to_another_core(launched):
    model = counter()
    model.run(ramp())
    model.place([3])
    assert_array_equal(model.run(ramp())[0], 3 * ramp() + 4 * ramp(10))
    assert launched == [0] * 3 + [3] * 3
    with pytest.raises(ranvier.InputError, match="only one core"):
        model.place([0, 1])


@pytest.fixture
def in_mid_run(monkeypatch):
    """Starts a run in another thread, and holds it inside its first launch."""
    entered, leave, launch, threads = threading.Event(), threading.Event(), adapters.NumPy.launch, []

    def held(self, *args):
        if threading.current_thread() in threads:
            entered.set()
            leave.wait(60)
        return launch(self, *args)

    def start(model):
        threads.append(threading.Thread(target=model.run, args=[ramp()]))
        threads[0].start()
        assert entered.wait(60)
        return threads[0]

    monkeypatch.setattr(adapters.NumPy, "launch", held)
    yield start
    leave.set()
    threads[0].join()


def test_a_busy_core_does_not_hold_up_another(in_mid_run):
    model = shifted()
    busy = in_mid_run(model)
    assert_array_equal(model.run(ramp(), core=1)[0], ramp() + 2 * ramp(10))
    assert busy.is_alive()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_but_never_from_half_written_state(in_mid_run):
    model = counter()
    in_mid_run(model)
    if not (child := os.fork()):
        status = 1
        try:
            with pytest.raises(ranvier.InputError, match="another thread when this process was forked"):
                model.run(ramp())
            model.write_state({"total": ramp()})
            assert_array_equal(model.run(ramp())[0], 3 * ramp() + 2 * ramp(10))
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_loading_and_running_import_no_compiler(tmp_path):
    three().save(tmp_path / "model.rvr")
    zipfile.ZipFile(tmp_path / "model.rvr").extractall(tmp_path)
    script = """
import sys, numpy as np, ranvier
x = np.ones((2, 3), np.float32)
ranvier.load("model.rvr").run(x)
print(*sorted({name.split(".")[1] for name in sys.modules if name.startswith("ranvier.")}))
with ranvier.sim.simulating():
    import model
    entries = model.entry_points()
    print(entries["count"].run(x)[0][0, 0], entries["again"].run(x)[0][0, 0])
"""
    expected = "base device errors options runtime sim target\n22.0 43.0\n"
    assert command.python("-c", script, cwd=tmp_path) == (0, expected, "")


def test_the_commands_choose_among_entry_points(tmp_path):
    three().save(path := tmp_path / "model.rvr")
    np.save(x := tmp_path / "x.npy", ramp())
    assert command.ranvier("inspect", path)[1].count("one of 3") == 3
    assert "Choose one with --entry-point" in command.ranvier("run", path, "-i", x)[2]
    assert "[[20. 23. 26.]" in command.ranvier("run", path, "-i", x, "--entry-point", "shift")[1]
