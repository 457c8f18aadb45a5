import os

import pytest

from tests.support.command import ranvier_process


@pytest.fixture
def execute(tmp_path):
    def execute(source, *arguments, flags=(), **variables):
        (tmp_path / "script.py").write_text(source)
        environment = {name: value for name, value in (os.environ | variables).items() if value}
        return ranvier_process("exec", *flags, tmp_path / "script.py", *arguments, env=environment)

    return execute


def test_a_script_runs_as_under_python_with_our_nki(execute, tmp_path):
    (tmp_path / "neighbour.py").write_text("import nki.isa as nisa")
    source = """
import os, sys, neighbour
print(__name__, sys.argv[1:], neighbour.nisa.__name__, os.environ["RANVIER_DEVICE"], "torch" in sys.modules)
sys.exit(3)
"""
    status, out, err = execute(source, "--device", "x", "--", "-h", RANVIER_DEVICE="")
    assert (status, out) == (3, "__main__ ['--device', 'x', '--', '-h'] ranvier.sim.nki.isa sim False\n")
    assert err.count("running on the simulator") == 1


def test_a_traceback_shows_the_script_alone(execute):
    status, _, err = execute("def fail():\n    raise KeyError('mine')\n\nfail()\n")
    assert status == 1 and err.count("File ") == err.count("script.py") == 2
    assert err.endswith("KeyError: 'mine'\n")


def test_the_vendors_nki_is_never_shadowed(execute, tmp_path):
    assert "install nki and neuronx-cc" in execute("", flags=["--device", "neuron"]).err
    (tmp_path / "vendor" / "nki").mkdir(parents=True)
    (tmp_path / "vendor" / "nki" / "__init__.py").write_text("maker = 'vendor'")
    (tmp_path / "vendor" / "nki" / "isa.py").touch()
    outcome = execute("import nki; print(nki.maker)", RANVIER_DEVICE="neuron", PYTHONPATH=str(tmp_path / "vendor"))
    assert outcome == (0, "vendor\n", "")


def test_a_module_runs_as_under_python_m(tmp_path):
    (tmp_path / "tool.py").write_text("import sys, nki; print(__name__, sys.argv[1:])")
    assert ranvier_process("exec", "-m", "tool", "-m", cwd=tmp_path) == (0, "__main__ ['-m']\n", "")
