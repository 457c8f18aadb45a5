"""The timing model's predictions beside the times that AWS has published, as the Markdown table of docs/timing.md.

RANVIER_NEURON_SDK names a checkout of aws-neuron/aws-neuron-sdk, from which the kernels are read. If
RANVIER_NKI_LIBRARY names one of aws-neuron/nki-library at tag 2.29, times from its tests follow. Nothing was
fitted to those.
"""

import io
import os
import re
import runpy
import sys
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from ranvier import sim, timing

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


class Case(NamedTuple):
    group: str
    """Cases of one group compute the same thing on the same chip, so their order can be compared."""
    name: str
    target: str
    kernel: Any
    arguments: tuple[sim.Spec, ...]
    measured_ms: float
    bound: float | None
    """The relative error that the model is held to. Kernels that spilled when measured have none."""
    options: Mapping[str, Any] = {}

    def predict(self) -> timing.Profile:
        # Vendor kernels log as they are traced, and use spellings that are deprecated.
        with sim.simulating(self.target), warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            return timing.profile_traces([sim.trace_kernel(self.kernel, *self.arguments, **self.options)])


def cases(sdk: Path) -> Iterator[Case]:
    with sim.simulating():
        tutorial = _tutorial_kernels(sdk / TUTORIAL)
        matmuls = runpy.run_path(str(sdk / MATMULS))
        mamba = runpy.run_path(str(sdk / MAMBA))

    operands = sim.Spec((K, M), "float32"), sim.Spec((K, N), "float32")
    published = {"v2": (39.89, 0.35), "v3": (28.20, 0.15), "v4": (28.41, 0.15), "v5": (28.30, 0.15)}
    for kernel, (name, figures) in zip(tutorial[1:], published.items(), strict=True):
        yield Case("matmul, fp32", name, "trn2", kernel, operands, *figures)

    operands = sim.Spec((K, M), "bfloat16"), sim.Spec((K, N), "bfloat16")
    published = {
        "nki_matmul_tiled_": (51.80, 0.35),
        "nki_matmul_hoist_load_": (42.96, 0.35),
        "nki_matmul_block_free_dimension_": (22.07, 0.35),
        "nki_matmul_fully_optimized_": (6.97, 0.15),
    }
    for name, figures in published.items():
        yield Case("matmul, bf16", name, "trn1", matmuls[name], operands, *figures)

    def scan(name: str, channels: int, length: int, measured_ms: float) -> Case:
        wide, narrow = sim.Spec((1, channels, length), "float32"), sim.Spec((1, MAMBA_STATE, length), "float32")
        arguments = wide, wide, sim.Spec((channels, MAMBA_STATE), "float32"), narrow, narrow
        spilled = name == "mamba_v2" and length == 8192
        group = f"scan, {channels} x {length}"
        return Case(group, name, "trn1", mamba[name], arguments, measured_ms, None if spilled else 0.5)

    yield scan("mamba_v1", 256, 512, 0.17293)
    yield scan("mamba_v1", 4096, 512, 2.34)
    for index, length in enumerate(MAMBA_LENGTHS):
        yield from (scan(name, 4096, length, times[index]) for name, times in MAMBA_MS.items())


def held_out_cases(library: Path) -> Iterator[Case]:
    """The library's tests record these as expected times, but do not assert them or state their unit."""
    sys.path.append(str(library / "src/nkilib_src"))
    with sim.simulating(), warnings.catch_warnings(action="ignore"):
        attention = import_module("nkilib.core.attention.attention_cte").attention_cte
        mlp = import_module("nkilib.core.mlp.mlp").mlp

    for batch, queries, keys, width, dtype, causal, measured_ms in [
        (1, 4096, 16384, 128, "bfloat16", False, 0.981),
        (1, 9216, 9216, 64, "bfloat16", False, 1.250),
        (1, 9216, 9216, 64, "bfloat16", True, 0.694),
        (3, 2048, 2048, 128, "float16", True, 0.209),
    ]:
        shapes = (batch, queries, width), (batch, width, keys), (batch, keys, width)
        arguments = tuple(sim.Spec(shape, dtype) for shape in shapes)
        group = f"{batch} x {queries} x {keys} x {width}{', causal' if causal else ''}"
        yield Case(
            group, "attention_cte[2]", "trn2", attention[2], arguments, measured_ms, None, {"causal_mask": causal}
        )
    for cores, inner, measured_ms in (1, 416, 0.882), (2, 832, 0.756):
        shapes = (1, 1024, 16384), (16384, inner), (16384, inner), (inner, 16384)
        arguments = tuple(sim.Spec(shape, "bfloat16") for shape in shapes)
        yield Case(f"1024 x 16384 x {inner}", f"mlp[{cores}]", "trn2", mlp[cores], arguments, measured_ms, None)


def _tutorial_kernels(page: Path) -> list[Any]:
    """The tutorial prints its kernels in the text. They return `nl.hbm`, which NKI has since stopped accepting."""
    kernels = []
    for match in re.finditer(r"^ +@nki\.jit\n.*?^ +return result$", page.read_text(), re.MULTILINE | re.DOTALL):
        source = textwrap.dedent(match[0]).replace("buffer=nl.hbm", "buffer=nl.shared_hbm")
        scope: dict[str, Any] = {}
        exec(compile(f"import nki, nki.isa as nisa, nki.language as nl\n{source}", page.name, "exec"), scope)
        kernels.append(scope["matrix_multiply_kernel"])
    return kernels


def main() -> None:
    sdk = os.environ.get("RANVIER_NEURON_SDK")
    if not sdk:
        print("calibration: skipped, as RANVIER_NEURON_SDK is not set")
        return
    print("| Problem | Chip | Kernel | Measured, ms | Modelled, ms | Error | Bound | Limited by |")
    print("|---|---|---|--:|--:|--:|--:|---|")
    library = os.environ.get("RANVIER_NKI_LIBRARY")
    for case in [*cases(Path(sdk)), *(held_out_cases(Path(library)) if library else ())]:
        profile = case.predict()
        modelled_ms = profile.latency_ns / 1e6
        error = modelled_ms / case.measured_ms - 1
        bound = "none" if case.bound is None else f"{case.bound:.0%}" + (", missed" if abs(error) > case.bound else "")
        limit = profile.work.limiting_engine + (", spills" if profile.work.spilled_bytes else "")
        figures = f"{case.measured_ms:#.3g} | {modelled_ms:#.3g} | {error:+.0%}"
        print(f"| {case.group} | {case.target} | `{case.name}` | {figures} | {bound} | {limit} |", flush=True)


if __name__ == "__main__":
    main()
