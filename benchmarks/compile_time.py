"""Compile time of each reference HLO file beside XLA CPU's, in one process and with no cache.

Times are CPU seconds, which a busy machine disturbs less than the clock does. XLA's are summed over its threads, so its
wall time is shown too.
"""

import resource
import time
import warnings
from collections.abc import Callable
from functools import partial

import _reference

import ranvier
from ranvier.base.dtypes import DType
from ranvier.compiler import compile_model
from ranvier.frontends.hlo.oracle import Oracle
from ranvier.graph import build
from ranvier.graph.ir import Graph, Model
from ranvier.graph.ops import Fn
from ranvier.options import Options


def seconds(work: Callable[[], object]) -> tuple[float, float]:
    """CPU time and wall time."""
    cpu, wall = time.process_time(), time.perf_counter()
    work()
    return time.process_time() - cpu, time.perf_counter() - wall


def stack(layers: int) -> Model:
    x = first = build.parameter(0, (1, 1024, 1024), DType.BF16)
    for layer in range(layers):
        weight = build.weight(f"w{layer}", x.shape, x.dtype)
        x = build.add(x, build.softmax(build.apply(Fn.GELU, build.dot(x, weight)), 2))
    return Model(Graph((first,), (x,)))


def main() -> None:
    warnings.simplefilter("ignore")
    files = sorted((_reference.folder() / "hlo").glob("*.pb"))
    ranvier.compile(files[0], cache=False)  # Neither side pays for its imports.
    ours = {path: seconds(partial(ranvier.compile, path, cache=False)) for path in files}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    Oracle(files[0])
    print("| File | Ranvier, s | XLA CPU, s | XLA CPU wall, s | Ratio |\n|---|--:|--:|--:|--:|")
    for path in files:
        try:
            cpu, wall = seconds(partial(Oracle, path, as_shipped=True))
            theirs = f"{cpu:.2f} | {wall:.2f} | {ours[path][0] / cpu:.2f}"
        except ranvier.Error:
            theirs = "cannot | | "
        print(f"| {path.stem} | {ours[path][0]:.2f} | {theirs} |", flush=True)
    few, many = (seconds(partial(compile_model, stack(layers), Options()))[0] for layers in (200, 2000))
    print(f"\nPeak memory of Ranvier's compilations: {peak:.0f} MiB")
    print(f"Ten times the layers (200 to 2,000): {many / few:.1f} times the time")


if __name__ == "__main__":
    main()
