"""What compiling, saving and loading add to the host's peak memory, as a share of the weights. It needs Linux.

python benchmarks/memory.py [--layers 32] [--width 4096]

The default model has 2 GiB of weights. The peak is the kernel's own count, so it includes the pages of mapped files.
"""

import argparse
import re
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import ranvier
import ranvier.torch

LIMIT = 0.3


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def build(layers, width):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers))).eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--width", type=int, default=4096)
    args = parser.parse_args()
    weight_bytes, shares = args.layers * args.width**2 * 4, []

    @contextmanager
    def measured(name):
        Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
        before, start = resident("VmRSS"), time.perf_counter()
        yield
        shares.append((resident("VmHWM") - before) / weight_bytes)
        print(f"{name:40}{shares[-1]:6.3f}{time.perf_counter() - start:8.1f} s", flush=True)

    ranvier.torch.trace(build(1, 8), torch.ones(1, 8))  # So that no import is counted.
    model, x = build(args.layers, args.width), torch.ones(1, args.width)
    print(f"{weight_bytes / 2**30:.2f} GiB of weights; added peak memory over that, and time:")
    with tempfile.TemporaryDirectory() as folder:
        module, package, checkpoint = (Path(folder, name) for name in ("model.pt", "model.rvr", "model.safetensors"))
        with measured("trace"):
            traced = ranvier.torch.trace(model, x, compiler_args="--no_cache")
        with measured("save the module"):
            torch.jit.save(traced, module)
        with measured("load the module"):
            traced = ranvier.torch.load(module)
        with measured("save its package"):
            traced.package.save(package)
        with measured("load the package"):
            ranvier.load(package)
        package.unlink()
        save_file(model.state_dict(), checkpoint)
        model.to("meta")  # Before the measurement, which the freed memory would flatter.
        with measured("trace on meta, and pack from safetensors"):
            traced = ranvier.torch.trace(model, x.to("meta"), compiler_args="--no_cache")
            ranvier.torch.replace_weights(traced, checkpoint)
    return max(shares) > LIMIT


if __name__ == "__main__":
    raise SystemExit(main())
