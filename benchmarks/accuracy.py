"""The error of each workload in bfloat16 against its float32 self, on the simulator and in eager PyTorch.

Arguments choose workloads by name. The two largest take minutes, and run only when named.
"""

import sys
import warnings

import _reference
import torch

import ranvier.torch

workloads = _reference.module("workloads.py")
ONLY_WHEN_NAMED = ("sam_vit_huge", "sdxl_vae_decoder")


def errors(actual: torch.Tensor, expected: torch.Tensor) -> tuple[float, float]:
    """The largest and the root-mean-square error, each relative to the same measure of `expected`."""
    difference = actual.float() - expected
    return float(difference.abs().max() / expected.abs().max()), float(difference.norm() / expected.norm())


@torch.no_grad()
def main() -> None:
    warnings.simplefilter("ignore")
    print("| Workload | Largest error | Ratio to PyTorch's | RMS error | Ratio to PyTorch's |\n|---|--:|--:|--:|--:|")
    for name in sys.argv[1:] or [name for name in workloads.WORKLOADS if name not in ONLY_WHEN_NAMED]:
        model, inputs = workloads.WORKLOADS[name]()
        expected = model(*inputs)
        model = model.to(torch.bfloat16)
        inputs = tuple(tensor.to(torch.bfloat16) if tensor.is_floating_point() else tensor for tensor in inputs)
        theirs = errors(model(*inputs), expected)
        ours = errors(ranvier.torch.trace(model, inputs, compiler_args="--lnc 1 --no_cache")(*inputs), expected)
        cells = " | ".join(f"{mine:.1e} | {mine / other:.2f}" for mine, other in zip(ours, theirs, strict=True))
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
