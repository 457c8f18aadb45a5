import os
import re
import signal
from pathlib import Path

import pytest

from ranvier import selftest, sim
from ranvier.lint import lint
from ranvier.selftest import isolation
from ranvier.selftest.assumptions import UNTESTED
from ranvier.selftest.rules import UNTESTED_RULES
from ranvier.sim.reported.catalogue import RULES
from tests.support.command import ranvier


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    """The device route sets the vendor's variables."""
    monkeypatch.setattr(os, "environ", os.environ.copy())


@pytest.mark.parametrize("flags", [[], ["--lnc", "1"], ["--target", "inf2"], ["--target", "trn3", "--lnc", "1"]])
def test_the_simulator_passes(flags, tmp_path):
    outcome = ranvier("selftest", "--output", tmp_path / "report.txt", *flags)
    assert (outcome.status, ", 0 failed" in outcome.out) == (0, True), outcome.out
    report = (tmp_path / "report.txt").read_text()
    assert "simulated" in report
    assert all(check.name in report for _, check in selftest.checks())
    assert ("needs --lnc 2" in report) == bool(flags)
    assert report.startswith("```text\n") and len(report) < 65_536, "it must fit a comment on an issue"
    verdicts = re.findall(r"^(\w+) +risky +(R\d+):.*\n(.*)", report, re.MULTILINE)
    assert len(verdicts) > 30
    assert all(status == "skipped" or f"{rule}: " in detail for status, rule, detail in verdicts)


def test_it_passes_on_a_chip_as_inaccurate_as_reported():
    with sim.configured(perturb=True):
        assert [each.check.name for each in selftest.run("sim", "trn1", 1) if each.status == "FAILED"] == []


def test_each_rule_is_tried_or_said_not_to_be():
    tried = {check.name.split(":")[0] for kind, check in selftest.checks() if kind == "risky"}
    assert tried | set(", ".join(UNTESTED_RULES).split(", ")) == set(RULES)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_crash_or_a_hang_does_not_stop_the_rest(monkeypatch):
    monkeypatch.setattr(isolation, "SECONDS_MAX", 2)
    jobs = [str, lambda: os._exit(3), lambda: signal.raise_signal(signal.SIGKILL), signal.pause, lambda: "wrong", str]
    died = "the process died: "
    assert list(isolation.isolated(jobs)) == [
        "",
        died + "exit status 3",
        died + "Killed",
        "no result within 2 s",
        "wrong",
        "",
    ]


def test_each_assumption_of_the_manual_is_checked_or_said_not_to_be():
    manual = (Path(__file__).parents[2] / "docs/simulator.md").read_text()
    section = manual.split("\n## Assumptions\n")[1].split("\n## ")[0]
    checked = {check.name.split(":")[0] for kind, check in selftest.checks() if kind == "assumption"}
    assert checked | set(UNTESTED) == set(re.findall(r"^\| `([\w-]+)` \|", section, re.MULTILINE))


def test_a_wrong_value_and_a_refusal_are_reported_and_the_rest_still_runs(monkeypatch, tmp_path):
    kind, good = selftest.checks()[0]
    expected = good.expected.copy()
    expected.flat[5] = 77
    wrong, refused = good._replace(expected=expected), good._replace(arguments=("text",))
    monkeypatch.setattr(selftest, "checks", lambda: [(kind, wrong), (kind, refused), (kind, good)])
    outcome = ranvier("selftest", "--output", tmp_path / "report.txt")
    assert outcome.status == 1 and "1 passed, 2 failed" in outcome.out
    assert "1 of 768 elements differ: element 5 is" in (tmp_path / "report.txt").read_text()


def test_a_device_needs_the_vendors_packages(tmp_path):
    outcome = ranvier("selftest", "--device", "neuron", "--output", tmp_path / "report.txt")
    assert outcome.status == 1 and "no-device" in outcome.err
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_device_route_runs_with_the_simulator_in_the_vendors_place(tmp_path):
    with sim.simulating():
        outcome = ranvier("selftest", "--device", "neuron", "--target", "trn1", "--output", tmp_path / "report.txt")
    assert outcome.status == 0 and "0 failed" in outcome.out
    assert "device: neuron\n" in (tmp_path / "report.txt").read_text()
    assert (os.environ["NEURON_PLATFORM_TARGET_OVERRIDE"], os.environ["NEURON_LOGICAL_NC_CONFIG"]) == ("trn1", "1")


def test_its_kernels_are_valid_nki():
    assert lint(selftest.KERNELS.read_bytes()) == []
    assert [each for each in lint(selftest.KERNELS.with_stem("twins").read_bytes()) if each.rule not in RULES] == []
