"""Whole programs, and what `ranvier profile` and `ranvier exec --profile` make of them."""

import json
from collections import defaultdict
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from ranvier import timing
from ranvier.base.location import Source
from ranvier.runtime.package import Package
from ranvier.runtime.program import If, KernelCall, Repeat, While
from ranvier.sim.trace import Call
from ranvier.timing import summary
from ranvier.timing.work import Work
from tests.support import handmade
from tests.support.command import ranvier, ranvier_process
from tests.support.handmade import call, port

ADD = call("add", "x x2", "y")
HOSTILE = "</td><script>alert(1)</script>\x1b[2J[bold]"


def package(*steps):
    return handmade.package(steps, [port("x"), port("x2")], [port("y")])


@pytest.fixture(scope="module")
def once():
    return timing.profile(package(ADD))


@pytest.fixture
def saved(tmp_path):
    named = replace(ADD, kernels=(KernelCall("combine", (Source(HOSTILE, HOSTILE),)),))
    package(Repeat(3, (named,)), call("less", "x x2", "z")).save(tmp_path / "model.rvr")
    return tmp_path / "model.rvr"


def test_one_launch(once):
    assert (once.launch_count, once.hbm_bytes) == (1, 3 * 24)
    (kernel,) = once.kernels
    assert (kernel.name, [source.name for source in kernel.sources]) == ("combine", ["add.1"])
    assert once.latency_ns == pytest.approx(once.target.launch_ns + kernel.work.time_ns)


@pytest.mark.parametrize(
    ("step", "launches", "note"),
    [
        (Repeat(5, (Repeat(2, (ADD,)),)), 10, None),
        (While((ADD,), "y", (ADD, ADD)), 4, "one trip"),
        (If("x", (ADD,), (ADD, ADD, ADD)), 3, "slower branch"),
    ],
)
def test_control_flow(once, step, launches, note):
    profile = timing.profile(package(step))
    assert (profile.launch_count, profile.kernels[0].calls) == (launches, launches)
    assert profile.latency_ns == pytest.approx(launches * once.latency_ns)
    assert profile.hbm_bytes == launches * once.hbm_bytes
    assert [note in each for each in profile.notes] == ([True] if note else [])


def test_host_traffic_is_reported_beside_the_latency(once):
    costs = once.target.costs
    copies_ns = 3 * costs.host_copy_ns + 48 / costs.to_device_bytes_per_ns + 24 / costs.to_host_bytes_per_ns
    assert once.host == (48, 24, pytest.approx(copies_ns + costs.host_wait_ns))
    branching = timing.profile(package(If("x", (ADD,), (ADD,))))
    assert branching.latency_ns == once.latency_ns
    assert branching.host.time_ns - once.host.time_ns == pytest.approx(costs.host_copy_ns + costs.host_wait_ns, abs=1)


def test_each_entry_point_can_be_profiled(tmp_path):
    Package.combine({"once": package(ADD), "twice": package(ADD, ADD)}).save(tmp_path / "both.rvr")
    first = json.loads(ranvier("profile", tmp_path / "both.rvr", "--json").out)
    second = json.loads(ranvier("profile", tmp_path / "both.rvr", "--json", "--entry-point", "twice").out)
    assert (first["launch_count"], second["launch_count"]) == (1, 2) and "twice" in first["notes"][0]
    wrong = ranvier("profile", tmp_path / "both.rvr", "--entry-point", "thrice")
    assert wrong.status and "['once', 'twice']" in wrong.err


def test_a_kernel_in_parts_has_the_loads_of_its_weights(once):
    names = "rows_1_weights", "rows_1_part0", "rows_1_weights", "rows_1_halves", "rows_1_part1"
    calls = [Call(name, number // 2 if name == names[0] else 0) for number, name in enumerate(names)]
    launch = replace(once.runs[0].launch, calls={call: Work(hbm_bytes=10**n) for n, call in enumerate(calls)})
    run = summary.Run(launch, 1, tuple(KernelCall(name, ()) for name in names))
    traffic = [(name, work.hbm_bytes) for name, _, work in summary._kernels_of(run)]
    assert traffic == [(names[1], 11), (names[4], 11100)]


def test_json(saved):
    report = json.loads(ranvier("profile", saved, "--json").out)
    assert report["modelled"] and report["launch_count"] == 4
    assert list(report["engine_busy_ns"]) == ["tensor", "vector", "scalar", "gpsimd", "sync", "dma"]
    slowest = report["kernels"][0]
    assert (slowest["source_ops"], slowest["calls"], slowest["limiting_engine"]) == ([HOSTILE, "add.1"], 4, "gpsimd")
    assert (slowest["bound"], next(iter(slowest["waited_for_ns"]))) == ("waiting", "vector") and slowest["advice"]
    assert report["layer_ns"][HOSTILE] == pytest.approx(3 * report["layer_ns"]["layer.0"], rel=0.01)
    in_kernels = sum(kernel["time_ns"] for kernel in report["kernels"])
    assert report["latency_ns"] == pytest.approx(in_kernels + report["launch_overhead_ns"])


def test_text_says_that_it_is_modelled_and_cannot_drive_the_terminal(saved):
    status, out, _ = ranvier("profile", saved)
    assert status == 0 and out.startswith("Modelled latency")
    assert "\x1b" not in out and "[bold]" in out


def test_the_trace_has_a_track_for_each_engine_and_slices_do_not_overlap(saved, tmp_path):
    report = json.loads(ranvier("profile", saved, "--json", "--trace", tmp_path / "out.json").out)
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert {"vector", "gpsimd", "dma from gpsimd"} <= set(names.values())
    ends = defaultdict(float)
    for event in (event for event in events if event["ph"] == "X"):
        assert event["ts"] >= ends[names[event["tid"]]] - 1e-6
        ends[names[event["tid"]]] = event["ts"] + event["dur"]
    assert 1e3 * ends["launches"] == pytest.approx(report["latency_ns"], abs=1)
    assert ends["vector"] < ends["dma from gpsimd"] == pytest.approx(ends["launches"], abs=2e-3)


def test_the_page_is_self_contained_and_names_stay_text(saved, tmp_path):
    assert ranvier("profile", saved, "--html", tmp_path / "out.html").status == 0
    tags, attributes, text = [], set(), []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attrs):
            tags.append(tag)
            attributes.update(dict(attrs))

        def handle_data(self, data):
            text.append(data)

    Reader().feed((tmp_path / "out.html").read_text())
    assert "script" not in tags and not attributes & {"src", "href"}
    assert sum(HOSTILE in each for each in text) == 2
    assert tags.count("svg") == 3


def test_a_program_without_launches(tmp_path):
    handmade.package([], [port("x")], [port("x")]).save(tmp_path / "empty.rvr")
    outcome = ranvier("profile", tmp_path / "empty.rvr", "--html", tmp_path / "a.html", "--trace", tmp_path / "a.json")
    assert outcome.status == 0 and "0 ns" in outcome.out


def test_exec_profiles_kernels_and_packages_and_keeps_the_scripts_status(saved, tmp_path, monkeypatch):
    monkeypatch.delenv("RANVIER_CAUTIOUS")
    (tmp_path / "script.py").write_text(
        handmade.SOURCE
        + "import sys, numpy, ranvier\n"
        + "x = numpy.ones((2, 3), 'float32')\n"
        + "for _ in range(5):\n    accumulate(x.ravel().copy(), x.ravel())\n"
        + "ranvier.load(sys.argv[1]).run(x, x)\n"
        + "sys.exit(3)\n"
    )
    outcome = ranvier_process("exec", "--profile", "--json", tmp_path / "script.py", saved)
    assert outcome.status == 3
    calls = {kernel["name"]: kernel["calls"] for kernel in json.loads(outcome.out)["kernels"]}
    assert calls == {"accumulate": 5, "add": 3, "less": 1}
