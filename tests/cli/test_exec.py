import os
import sys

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


def test_on_a_device_the_vendors_package_keeps_all_but_our_names(execute, tmp_path):
    pytest.importorskip("torch")
    vendors = {
        "nki/__init__.py": "",
        "nki/isa.py": "",
        "torch_neuronx/__init__.py": "import torch\ntrace = other = _autoload = lambda: 'theirs'\nf = lambda: trace()",
        "torch_neuronx/pyhlo.py": "",
        "torch_neuronx/utils.py": "get_platform_target = lambda: 'theirs'",
        "torch_neuronx-1.dist-info/METADATA": "Name: torch-neuronx\nVersion: 1\n",
        "torch_neuronx-1.dist-info/entry_points.txt": "[torch.backends]\ntorch_neuronx = torch_neuronx:_autoload\n",
    }
    for name, text in vendors.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    source = """
import sys, torch
assert "ranvier.torch" in sys.modules, "torch.jit.load would not know our op"
import ranvier.torch, torch_neuronx.pyhlo
from torch_neuronx import other, trace, utils
from torch_neuronx.xla_impl.data_parallel import DataParallel
print(trace is ranvier.torch.trace, DataParallel is ranvier.torch.DataParallel)
print(other(), torch_neuronx.f(), utils.get_platform_target(), torch_neuronx.experimental.set_neuron_cores.__name__)
"""
    outcome = execute(source, RANVIER_DEVICE="neuron", PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    assert outcome == (0, "True True\ntheirs theirs theirs set_neuron_cores\n", "")


def test_names_that_the_vendors_libraries_and_samples_use(execute):
    pytest.importorskip("torch")
    source = """
import io, pytest, ranvier.torch, torch, torch_neuronx
from neuronxcc.nki._private_kernels.attention import attention_isa_kernel
from neuronxcc.nki.language import nc
from torch_neuronx.xla_impl.ops import nki_jit

assert torch_neuronx.utils.get_platform_target() == "inf2"
runtime = torch.classes.neuron.Runtime()
runtime.initialize()
assert runtime.get_visible_nc_count() == 2

torch_neuronx.testing.assert_close([torch.tensor([100, 0.5])], [torch.tensor([100, 0.0])], rtol=0.01)
with pytest.raises(AssertionError):
    torch_neuronx.testing.assert_close(torch.tensor([100, 2.0]), torch.tensor([100, 0.0]), rtol=0.01)

def attend(q, k, v):
    out = torch.zeros(2, 8, 16)
    kernel = nki_jit()(attention_isa_kernel)[nc(2),]
    kernel(q.mT, k.mT, v, 0.5, out, kernel_name="CausalAttentionMMSoftmaxMMWithoutSwap")
    return out.mT

q, k, v = torch.randn(3, 2, 16, 8)
scores = (q @ k.mT * 0.5).masked_fill(torch.ones(16, 16).triu(1).bool(), -torch.inf)
torch.testing.assert_close(torch_neuronx.trace(attend, (q, k, v))(q, k, v), scores.softmax(-1) @ v, atol=1e-4, rtol=0)
traced = torch_neuronx.trace(torch.nn.Tanh(), q)
torch_neuronx.experimental.set_neuron_cores(traced, 1, 1)
assert traced.package.cores == (1,)
runtime.set_default_neuron_cores(0, 2)
torch.jit.save(traced, saved := io.BytesIO())
assert ranvier.torch.load(io.BytesIO(saved.getvalue())).package.cores == (0, 1)
with pytest.raises(Exception, match="cannot be traced"):
    nki_jit(lambda x: x)
import torch_neuron
with pytest.raises(Exception, match="no argument fallbak"):
    torch.neuron.trace(attend, (q, k, v), fallbak=False)
"""
    status, _, err = execute(source, flags=["--target", "inf2"])
    assert status == 0, err
