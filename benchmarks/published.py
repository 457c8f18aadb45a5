"""Ranvier's modelled times beside those that AWS has measured with `neuronx-cc`, on one core of inf2 or trn1.

    python benchmarks/published.py [part of a name ...]

The vendor's figures are from `about-neuron/benchmarks` in aws-neuron/aws-neuron-sdk. At batch 1 they are median
latencies, which include the host's time. The others are worked out from throughputs.
"""

import statistics
import sys
import warnings
from collections.abc import Callable
from functools import partial

import _models as models
import torch
import transformers

import ranvier.torch
from ranvier import timing

DENOISING_STEPS = 50


def inference_ms(build: Callable[[int], models.Example], batch: int) -> float:
    with torch.device("meta"):
        model, inputs = build(batch)
    flags = "--target inf2 --auto-cast matmult"
    traced = ranvier.torch.trace(model.eval(), example_kwargs=inputs, compiler_args=flags)
    return timing.profile(traced.package).latency_ns / 1e6


def image_ms(latent: tuple[int, int, int], batch: int) -> float:
    denoiser, decoder = (partial(build, latent=latent) for build in (models.sd2_denoiser, models.sd2_decoder))
    return DENOISING_STEPS * inference_ms(denoiser, batch) + inference_ms(decoder, batch)


def step_ms(model: torch.nn.Module, optimizer_class: type[torch.optim.Optimizer], **inputs: torch.Tensor) -> float:
    optimizer = optimizer_class(model.to(torch.bfloat16).parameters(), lr=1e-4)

    def train(**inputs: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        return loss

    step = ranvier.torch.compile_step(train, model.train(), optimizer, compiler_args="--target trn1")
    return timing.profile(step.compile(**inputs)).latency_ns / 1e6


def vit_step_ms(batch: int) -> float:
    labels = torch.zeros(batch, dtype=torch.long)
    model, _ = models.vit(batch, classes=10)
    return step_ms(model, torch.optim.AdamW, pixel_values=models.pixels(batch).bfloat16(), labels=labels)


def bert_step_ms(batch: int) -> float:
    """AWS updates once in 32 such steps, so SGD stands for adding up the gradients."""
    model, inputs = transformers.BertForMaskedLM(transformers.BertConfig(**models.BERT_LARGE)), models.text(batch)
    return step_ms(model, torch.optim.SGD, labels=inputs["input_ids"].clone(), **inputs)


def model_ms(build: Callable[..., models.Example], **sizes: int) -> Callable[[int], float]:
    return partial(inference_ms, partial(build, **sizes))


# For each model: how it is timed here, and the vendor's milliseconds by batch size.
INFERENCE = {
    "BERT-base": (model_ms(models.bert), {1: 0.999, 16: 9.352}),
    "BERT-large": (model_ms(models.bert, **models.BERT_LARGE), {1: 2.694, 4: 7.243}),
    "ViT-base": (model_ms(models.vit), {1: 1.322, 2: 2.046}),
    "ResNet-18": (model_ms(models.resnet, layers=18), {8: 2.302}),
    "ResNet-50": (model_ms(models.resnet, layers=50), {1: 0.830, 8: 3.642}),
    "ResNet-152": (model_ms(models.resnet, layers=152), {1: 1.185, 64: 52.25}),
    "VGG-16": (model_ms(models.vgg16), {1: 1.956, 8: 7.403}),
    "UNet": (model_ms(models.unet), {1: 2.232, 4: 7.914}),
    "Stable Diffusion 2": (partial(image_ms, (4, 64, 64)), {1: 1679.8}),
    "Stable Diffusion 2, inpainting": (partial(image_ms, (9, 78, 117)), {1: 7546.0}),
}
TRAINING = {"ViT-base, a step": (vit_step_ms, {64: 310.9}), "BERT-large, a step": (bert_step_ms, {16: 133.8})}


def main(*wanted: str) -> None:
    print(f"{'':32}{'batch':>6}{'modelled, ms':>14}{'measured, ms':>14}{'ratio':>7}")
    for table in INFERENCE, TRAINING:
        ratios = []
        for name, (modelled_ms, published) in table.items():
            if wanted and not any(part in name for part in wanted):
                continue
            for batch, vendor_ms in published.items():
                ours = modelled_ms(batch)
                ratios.append(ours / vendor_ms)
                print(f"{name:32}{batch:6}{ours:14.2f}{vendor_ms:14.2f}{ratios[-1]:7.2f}", flush=True)
        if ratios:
            print(f"Geometric mean of {len(ratios)}: {statistics.geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
