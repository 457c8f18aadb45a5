"""The simulator's speed, as a ratio to XLA's CPU back end or to eager PyTorch in the same process.

Each model runs in float32 for trn2 with two cores, in a process of its own. The simulator's time is its first run, so
it includes tracing. RANVIER_SHARED names the folder of reference models, and arguments choose models by name.
"""

import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import _reference
import numpy as np

import ranvier

Run = Callable[[], Any]


def against_xla(name: str) -> tuple[Run, Run]:
    from ranvier.frontends import hlo
    from ranvier.frontends.hlo.oracle import Oracle

    path = _reference.folder() / "hlo" / f"{name}.pb"
    dtypes = [parameter.dtype.numpy for parameter in hlo.read(path).graph.parameters]
    arguments = _reference.module("hlo/inputs.py").inputs_for(path, dtypes)
    package, oracle = ranvier.compile(path, "trn2", lnc=2, auto_cast="none", cache=False), Oracle(path, as_shipped=True)
    oracle(*arguments)
    return lambda: package.run(*arguments)[0], lambda: oracle(*arguments)[0]


def against_pytorch(name: str) -> tuple[Run, Run]:
    import torch

    from ranvier.torch import trace

    torch.set_grad_enabled(False)
    model, inputs = _reference.module("workloads.py").WORKLOADS[name]()
    traced = trace(model, inputs, compiler_args="--target=trn2 --lnc=2 --auto-cast=none")
    return lambda: traced(*inputs).numpy(), lambda: model(*inputs).numpy()


MODELS = {
    "vitpose_large": ("XLA", against_xla),
    "sam_vit_huge": ("PyTorch", against_pytorch),
    "sdxl_vae_decoder": ("PyTorch", against_pytorch),
}


def timed(run: Run) -> tuple[Any, float, float]:
    wall, processor = time.perf_counter(), time.process_time()
    return run(), time.process_time() - processor, time.perf_counter() - wall


def measure(name: str) -> str:
    rival, prepare = MODELS[name]
    simulate, reference = prepare(name)
    actual, our_processor, our_wall = timed(simulate)
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    expected, their_processor, their_wall = timed(reference)
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    processor = f"{our_processor:.1f} | {their_processor:.1f} | {our_processor / their_processor:.1f}"
    return f"| `{name}` | {rival} | {processor} | {our_wall / their_wall:.1f} | {peak_gib:.1f} | {error:.0e} |"


def main() -> None:
    _reference.folder()
    os.environ.update(RANVIER_DEVICE="sim", RANVIER_STRICT="1", JAX_PLATFORMS="cpu")
    print(
        "| Model | Reference | Simulator, CPU s | Reference, CPU s | Ratio | Ratio of wall times | Peak GiB | Error |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for row in pool.map(measure, sys.argv[1:] or MODELS):
            print(row, flush=True)


if __name__ == "__main__":
    main()
