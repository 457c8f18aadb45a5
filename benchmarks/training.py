"""The modelled time of a whole training step of `bert_base` in bfloat16, as a multiple of its forward pass's.

The loss is the mean square of the output. Dropout is off, as in the forward pass, unless a row says otherwise.
"""

import warnings

import _reference
import torch

import ranvier.torch
from ranvier import timing

OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.01),
    "SGD with momentum": lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9),
    "AdamW": torch.optim.AdamW,
}


def step_ns(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...], name: str, flags: str) -> float:
    optimizer = OPTIMIZERS[name](model.parameters())

    def train(*inputs: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = model(*inputs).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss

    step = ranvier.torch.compile_step(train, model, optimizer, compiler_args=flags)
    return timing.profile(step.compile(*inputs)).latency_ns


def main() -> None:
    warnings.simplefilter("ignore")
    model, inputs = _reference.module("workloads.py").WORKLOADS["bert_base"]()
    model.to(torch.bfloat16)
    print("| Step | Cores | Forward, ms | Step, ms | Ratio |\n|---|--:|--:|--:|--:|")
    for cores in 1, 2:
        flags = f"--target trn2 --lnc {cores}"
        forward = timing.profile(ranvier.torch.trace(model.eval(), inputs, compiler_args=flags).package).latency_ns
        for name, drops in [*((name, False) for name in OPTIMIZERS), ("SGD", True)]:
            step = step_ns(model.train(drops), inputs, name, flags)
            label = name + ", with dropout" * drops
            print(f"| {label} | {cores} | {forward / 1e6:.2f} | {step / 1e6:.2f} | {step / forward:.2f} |", flush=True)
    print("\nAll times are modelled, not measured on a device.")


if __name__ == "__main__":
    main()
