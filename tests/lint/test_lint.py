import json
import os
import textwrap
from pathlib import Path

import pytest

from ranvier.cli import main
from ranvier.lint import lint

HEADER = "import nki\nimport nki.isa as nisa\nimport nki.language as nl\n"


def kernel(body, before=""):
    return f"{HEADER}{before}\n@nki.jit\ndef kernel(x, t):\n{textwrap.indent(body, '    ')}\n    return x\n"


def rules(source, severity="error"):
    return [finding.rule for finding in lint(source) if finding.severity == severity]


ERRORS = [
    ("unsupported-syntax", "a = [i for i in range(3)]"),
    ("unsupported-syntax", "a = max(i for i in range(3))"),
    ("unsupported-syntax", "f = lambda: 1"),
    ("unsupported-syntax", "try:\n    pass\nfinally:\n    pass"),
    ("identity-test", "a = t is None"),
    ("wide-integer", "a = 5_000_000_000"),
    ("dict-key", "a = {1: 2}"),
    ("nested-function", "def helper():\n    pass"),
    ("nested-function", "def body(i):\n    pass\nnl.fori_loop(0, 2, body)\nbody(0)"),
    ("device-loop", "def body():\n    pass\nnl.fori_loop(0, 2, body)"),
    ("device-loop", "def body(i):\n    pass\nwith nl.no_reorder():\n    nl.fori_loop(0, 2, body)"),
    ("register-arithmetic", "def body(i):\n    a = x[i * 2]\nnl.fori_loop(0, 2, body_fun=body)"),
    ("register-arithmetic", "for i in nl.dynamic_range(4):\n    if i:\n        pass"),
    ("unknown-name", "nisa.dma_cpy(dst=t, src=x)"),
    ("unknown-name", "a = nl.arange(4)"),
    ("unknown-name", "a = nisa.engine.matrix"),
    ("arguments", "nisa.dma_copy(dst=t, src=x, mask=t)"),
    ("arguments", "nisa.tensor_tensor(dst=t, data1=t, op=nl.add)"),
    ("arguments", "nisa.reciprocal(t, t, dst=t)"),
    ("literal-enum", "nisa.dma_copy(dst=t, src=x, dge_mode=2)"),
    ("literal-enum", "a = nl.ndarray((1, 1), nl.float32, 'sbuf')"),
    ("not-on-hardware", "nisa.tensor_tensor(dst=t, data1=t, data2=t, op=nl.divide)"),
    ("not-on-hardware", "nisa.activation(t, nl.cos, t)"),
    ("output-buffer", "x = nl.ndarray((1, 1), nl.float32, buffer=nl.hbm)"),
]


@pytest.mark.parametrize(("rule", "body"), ERRORS)
def test_each_fault_is_one_error(rule, body):
    assert rules(kernel(body)) == [rule]


@pytest.mark.parametrize(
    ("rule", "source"),
    [
        ("keyword-only", kernel("helper()", "def helper(*, a=1):\n    pass")),
        ("identity-test", kernel("a = outer", "def inner(a):\n    return a is None\ndef outer():\n    inner(1)")),
        ("class-base", kernel("a = Plain()", "class Plain:\n    pass")),
        ("old-namespace", kernel("old.load(x)", "import neuronxcc.nki.language as old")),
        ("arguments", kernel("copy(dst=t)", "from nki.isa import dma_copy as copy")),
        ("list-argument", kernel("pass") + "kernel[2](1, t=[1, 2])"),
        ("arguments", kernel("pass").replace("@nki.jit", "@nki.jit(platform_target='trn2')")),
        ("closure", HEADER + "def make(n):\n    @nki.jit\n    def kernel(x):\n        return x[n]\n    return kernel"),
        ("syntax", "def broken(:"),
        ("syntax", b"\xff\xfe\x00"),
    ],
)
def test_faults_outside_the_entry_point(rule, source):
    assert rules(source) == [rule]


@pytest.mark.parametrize(
    ("rule", "body"),
    [
        ("deprecated", "for i in nl.affine_range(2):\n    pass"),
        ("nested-jit", "kernel(x, t)"),
        (
            "nested-device-loop",
            "def a(i):\n    def b(j):\n        pass\n    nl.fori_loop(0, 2, b)\nnl.fori_loop(0, 2, a)",
        ),
    ],
)
def test_warnings(rule, body):
    assert (rules(kernel(body)), rules(kernel(body), "warning")) == ([], [rule])


def test_a_sound_kernel_and_its_host_code_pass():
    before = textwrap.dedent("""
        class Tiling(nl.NKIObject):
            rows: int

        def options(values):
            return [value for value in values if value is not None], nisa.get_nc_version()
    """)
    body = textwrap.dedent("""
        tiling = Tiling(rows=nl.tile_size.pmax)
        options = {"dst": t}
        def body(i):
            nisa.dma_copy(src=x[nl.ds(i, tiling.rows)], **options)
        nl.fori_loop(0, 512, body, step=128)
        def other(i):
            for i in range(2):
                nisa.dma_copy(dst=t, src=x[i * 2])
        nl.fori_loop(0, 2, other)
    """)
    assert lint(kernel(body, before)) == []


def test_a_file_without_kernels_is_not_called_clean():
    assert rules("x = 1", "warning") == ["no-kernel"]


def test_the_command_names_the_place_and_fails(tmp_path, capsys):
    path = tmp_path / "kernel.py"
    path.write_bytes(b"\xef\xbb\xbf" + kernel("nisa.dma_cpy(dst=t, src=x)").replace("\n", "\r\n").encode())
    assert main(["lint", str(path)]) == 1
    assert f"{path}:7:5: error [unknown-name] `nki.isa.dma_cpy` does not exist; did you mean `dma_copy`?" in (
        capsys.readouterr().out
    )
    assert main(["lint", "--json", str(path)]) == 1
    assert json.loads(capsys.readouterr().out)[0]["line"] == 7


def test_warnings_fail_the_command_only_when_strict(tmp_path):
    path = tmp_path / "kernel.py"
    path.write_text(kernel("a = nl.affine_range(2)"))
    assert (main(["lint", str(path)]), main(["lint", "--strict", str(path)])) == (0, 1)


@pytest.mark.parametrize(
    "folder", ["matrix_multiplication", "fused_mamba", "average_pool2d", "transpose2d", "simulate"]
)
def test_the_vendors_examples_pass(folder):
    sdk = os.environ.get("RANVIER_NEURON_SDK") or pytest.skip("RANVIER_NEURON_SDK is not set")
    files = sorted(Path(sdk, "nki/examples", folder).glob("*.py"))
    assert files
    assert {path.name: rules(path.read_bytes()) for path in files} == {path.name: [] for path in files}
