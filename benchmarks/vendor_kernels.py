"""Ranvier's compiled code beside AWS's hand-tuned kernels, under the same timing model: one trn2 core, bfloat16.

RANVIER_NEURON_SDK names a checkout of aws-neuron/aws-neuron-sdk, and RANVIER_NKI_LIBRARY one of aws-neuron/nki-library
at tag 2.29. Both sides get their activations in the layout that the vendor's kernel asks for. Filters and MLP weights
are known to Ranvier at compile time. The vendor's kernels get the reordering with which they were
measured, and ours run in source order. Arguments choose kernels by name.
"""

import io
import os
import runpy
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from ranvier import sim, timing
from ranvier.base.dtypes import DType
from ranvier.compiler import compile_model
from ranvier.graph import build
from ranvier.graph.ir import Graph, Model, Node
from ranvier.graph.ops import Fn, Window
from ranvier.options import Options

MATMULS = "nki/examples/matrix_multiplication/matrix_multiplication_nki_kernels.py"


class Problem(NamedTuple):
    result: Node
    inputs: tuple[Node, ...]
    weights: tuple[Node, ...]
    options: dict[str, Any]
    """The vendor's kernel is called with the inputs, the weights and these."""


def inputs(*shapes: tuple[int, ...]) -> tuple[Node, ...]:
    return tuple(build.parameter(index, shape, DType.BF16) for index, shape in enumerate(shapes))


def weights(*shapes: tuple[int, ...]) -> tuple[Node, ...]:
    return tuple(build.weight(f"w{index}", shape, DType.BF16) for index, shape in enumerate(shapes))


def matmul(m: int, k: int, n: int) -> Problem:
    left, right = inputs((k, m), (k, n))
    return Problem(build.dot_general(left, right, ((0,), (0,))), (left, right), (), {})


def attention(heads: int, tokens: int, width: int) -> Problem:
    query, key, value = inputs((heads, tokens, width), (heads, width, tokens), (heads, tokens, width))
    scores = build.multiply(build.dot(query, key), width**-0.5)
    result = build.dot(build.softmax(scores, 2), value)
    return Problem(result, (query, key, value), (), {"scale": width**-0.5, "causal_mask": False})


def conv1d(batch: int, channels: int, features: int, length: int, taps: int) -> Problem:
    (signal,), (filters,) = inputs((batch, channels, length)), weights((taps, channels, features))
    edge = taps // 2
    result = build.conv(signal, build.transpose(filters, (2, 1, 0)), [Window(taps, low=edge, high=edge)])
    return Problem(result, (signal,), (filters,), {"padding": (edge, edge)})


def mlp(tokens: int, hidden: int, inner: int) -> Problem:
    def linear(x: Node, weight: Node) -> Node:
        return build.dot_general(x, weight, ((2,), (0,)))

    (x,) = inputs((1, tokens, hidden))
    gate, up, down = weights((hidden, inner), (hidden, inner), (inner, hidden))
    gated = build.multiply(build.apply(Fn.SILU, linear(x, gate)), linear(x, up))
    return Problem(linear(gated, down), (x,), (gate, up, down), {})


class Contest(NamedTuple):
    problem: Callable[..., Problem]
    module: str | None
    """Where the kernel is in nki-library, or None for the SDK's example."""
    shapes: tuple[tuple[int, ...], ...]


CONTESTS = {
    "nki_matmul_fully_optimized_": Contest(matmul, None, ((2048, 1024, 1024), (4096, 4096, 4096), (4096, 8192, 8192))),
    "attention_cte": Contest(
        attention, "core.attention.attention_cte", ((1, 4096, 128), (8, 2048, 128), (16, 1024, 64))
    ),
    "conv1d": Contest(
        conv1d, "experimental.conv.conv1d", ((1, 1024, 1024, 3000, 3), (8, 256, 512, 2048, 5), (4, 32, 128, 4096, 7))
    ),
    "mlp": Contest(mlp, "core.mlp.mlp", ((1024, 16384, 416), (2048, 4096, 1024), (512, 1024, 448))),
}


def ours(problem: Problem) -> timing.Profile:
    return timing.profile(compile_model(Model(Graph(problem.inputs, (problem.result,))), Options("trn2", lnc=1)))


def theirs(name: str, problem: Problem, sdk: Path) -> timing.Profile:
    module = CONTESTS[name].module
    with sim.simulating("trn2"), warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        kernel = (vars(import_module(f"nkilib.{module}")) if module else runpy.run_path(str(sdk / MATMULS)))[name]
        arguments = [sim.Spec(node.shape, node.dtype.value) for node in problem.inputs + problem.weights]
        return timing.profile_traces([sim.trace_kernel(kernel, *arguments, **problem.options)], reorder=True)


def main() -> None:
    sdk, library = os.environ.get("RANVIER_NEURON_SDK"), os.environ.get("RANVIER_NKI_LIBRARY")
    if not sdk or not library:
        print("vendor_kernels: skipped, as RANVIER_NEURON_SDK and RANVIER_NKI_LIBRARY are not both set")
        return
    sys.path.append(str(Path(library, "src/nkilib_src")))
    print("| Vendor's kernel | Shape | Vendor, modelled us | Ranvier, modelled us | Ratio |")
    print("|---|---|--:|--:|--:|")
    for name in sys.argv[1:] or CONTESTS:
        contest = CONTESTS[name]
        for shape in contest.shapes:
            problem = contest.problem(*shape)
            vendor, ranvier = theirs(name, problem, Path(sdk)), ours(problem)
            sizes = ", ".join(map("{} {}".format, contest.problem.__code__.co_varnames, shape))
            times = " | ".join(
                f"{each.latency_ns / 1e3:.0f} ({each.work.limiting_engine})" for each in (vendor, ranvier)
            )
            print(f"| `{name}` | {sizes} | {times} | {ranvier.latency_ns / vendor.latency_ns:.2f} |", flush=True)


if __name__ == "__main__":
    main()
