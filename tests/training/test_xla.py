"""A torch_xla script under `ranvier exec`, against torch_xla's own CPU device.

RANVIER_XLA_PYTHON names the Python of an environment that has Ranvier's `xla` extra.
"""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support import command
from tests.support.run import assert_close

SCRIPT = Path(__file__).with_name("xla_script.py")


@pytest.fixture
def run(tmp_path):
    if not (python := os.environ.get("RANVIER_XLA_PYTHON")):
        pytest.skip("RANVIER_XLA_PYTHON is not set")
    environment = os.environ | {"PJRT_DEVICE": "CPU", "PYTHONPATH": str(SCRIPT.parents[2] / "src")}

    def run(*words):
        flags = {"NEURON_CC_FLAGS": f"--cache_dir={tmp_path}"}
        done = subprocess.run([python, *words], capture_output=True, text=True, env=environment | flags, timeout=900)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr

    return run


@pytest.mark.slow
@pytest.mark.parametrize("dropout", ["0", "0.3"])
def test_a_script_runs_unchanged(run, tmp_path, dropout):
    (ours, notices), (theirs, _) = run("-m", "ranvier", "exec", SCRIPT, dropout), run(SCRIPT, dropout)
    assert_close(np.array(ours["values"]), np.array(theirs["values"]), 1e-4)
    assert (ours["executions"], theirs["executions"]) == (0, 6) and "on the host" not in notices
    # The first step makes the momentum buffers. The other five are one graph, though the learning rate changes.
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == 2


@pytest.mark.slow
def test_a_value_read_before_the_step_is_announced(run):
    results, notices = run("-m", "ranvier", "exec", SCRIPT, "0", "--read-early")
    assert results["executions"] == 6 and notices.count("torch_xla computed some values itself") == 1


def test_an_untested_version_is_refused(tmp_path):
    (tmp_path / "torch_xla.py").write_text("__version__ = '2.10.0'")
    (tmp_path / "script.py").write_text("import torch_xla")
    status, _, errors = command.ranvier_process("exec", tmp_path / "script.py")
    assert status == 1 and "torch_xla 2.10.0 is installed" in errors and ".[xla]" in errors
