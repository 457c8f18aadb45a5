"""The times in the NKI tutorials of aws-neuron/aws-neuron-sdk. An older compiler built the kernels."""

import inspect
import re
import runpy
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.measured.case import Case
from ranvier import sim

MATMULS = "nki/examples/matrix_multiplication/matrix_multiplication_nki_kernels.py"
MAMBA = "nki/examples/fused_mamba/mamba_nki_kernels.py"
TUTORIAL = "nki/guides/tutorials/kernel-optimization.rst"
M, K, N = 4096, 8192, 8192
MAMBA_STATE = 16
MAMBA_LENGTHS = (512, 1024, 2048, 3072, 4096, 5120, 6144, 7168, 8192)
MAMBA_MS = {
    "mamba_v2": (1.61, 4.4, 8.9, 13.1, 17.6, 23.7, 27.5, 41.3, 53.33),
    "mamba_v3": (1.6, 3.3, 6.6, 10.1, 13.3, 17.3, 19.6, 24.2, 27.8),
}


def cases(sdk: Path) -> Iterator[Case]:
    with sim.simulating():
        tutorial = _tutorial_kernels(sdk / TUTORIAL)
        matmuls = runpy.run_path(str(sdk / MATMULS))
        mamba = runpy.run_path(str(sdk / MAMBA))

    def case(family: str, name: str, target: str, kernel: Any, operands: Any, measured_ms: float) -> Case:
        arguments = dict(zip(inspect.signature(kernel.func).parameters, operands, strict=False))
        return Case(family, name, 1e3 * measured_ms, kernel, arguments, target=target)

    operands = sim.Spec((K, M), "float32"), sim.Spec((K, N), "float32")
    published = {"v2": 39.89, "v3": 28.20, "v4": 28.41, "v5": 28.30}
    for kernel, (name, measured_ms) in zip(tutorial[1:], published.items(), strict=True):
        yield case("Tutorial matmuls, trn2", name, "trn2", kernel, operands, measured_ms)

    operands = sim.Spec((K, M), "bfloat16"), sim.Spec((K, N), "bfloat16")
    published = {
        "nki_matmul_tiled_": 51.80,
        "nki_matmul_hoist_load_": 42.96,
        "nki_matmul_block_free_dimension_": 22.07,
        "nki_matmul_fully_optimized_": 6.97,
    }
    for name, measured_ms in published.items():
        yield case("Tutorial matmuls, trn1", name, "trn1", matmuls[name], operands, measured_ms)

    def scan(name: str, channels: int, length: int, measured_ms: float) -> Case:
        wide, narrow = sim.Spec((1, channels, length), "float32"), sim.Spec((1, MAMBA_STATE, length), "float32")
        inputs = wide, wide, sim.Spec((channels, MAMBA_STATE), "float32"), narrow, narrow
        return case("Tutorial scans, trn1", f"{name}, {channels} x {length}", "trn1", mamba[name], inputs, measured_ms)

    yield scan("mamba_v1", 256, 512, 0.17293)
    yield scan("mamba_v1", 4096, 512, 2.34)
    for index, length in enumerate(MAMBA_LENGTHS):
        yield from (scan(name, 4096, length, times[index]) for name, times in MAMBA_MS.items())


def _tutorial_kernels(page: Path) -> list[Any]:
    """The tutorial prints its kernels in the text. They return `nl.hbm`, which NKI has since stopped accepting."""
    kernels = []
    for match in re.finditer(r"^ +@nki\.jit\n.*?^ +return result$", page.read_text(), re.MULTILINE | re.DOTALL):
        source = textwrap.dedent(match[0]).replace("buffer=nl.hbm", "buffer=nl.shared_hbm")
        scope: dict[str, Any] = {}
        exec(compile(f"import nki, nki.isa as nisa, nki.language as nl\n{source}", page.name, "exec"), scope)
        kernels.append(scope["matrix_multiply_kernel"])
    return kernels
