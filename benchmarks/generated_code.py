"""How near the generated code comes to the chip's limit: each workload's floor divided by its modelled latency.

Models are converted to bfloat16 and compiled for one trn2 core. Arguments choose workloads by name.
"""

import argparse
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import _reference
import torch

from ranvier import timing
from ranvier.api.weights import bind
from ranvier.compiler import compile_model
from ranvier.frontends import hlo
from ranvier.frontends.torch import to_model
from ranvier.graph.ir import Model
from ranvier.options import Options
from ranvier.torch.capture import capture

workloads = _reference.module("workloads.py")

HLO_TWINS = {
    "sam_vit_huge": ("sam_vit_huge_encoder.pb", 327),
    "sdxl_vae_decoder": ("sdxl_vae_decoder_104x152.pb", 95),
}
"""The same model as HLO, and its one parameter that is no weight."""
ON_TWO_CORES = ("matmul_4096", *HLO_TWINS)

OTHER_SHAPES = {
    "matmul_4096": [(1025, 4096), (3001, 4096), (8192, 4096)],
    "matmul_ragged": [(777, 2500), (1531, 2500), (5001, 2500)],
    "matmul_decode": [(3, 4096), (17, 4096)],
    "conv3x3": [(1, 256, 65, 67), (1, 256, 131, 257), (3, 256, 96, 97)],
    "attention_d128": [(1, 8, 1025, 128), (1, 8, 4097, 128), (1, 7, 3001, 128), (3, 8, 2048, 128), (1, 2, 9001, 128)],
    "layernorm": [(1025, 4096), (5001, 4096), (3, 4099, 4096)],
    "softmax": [(32768, 1000), (513, 50257), (5001, 3001), (4099, 8191)],
    "patch_embed_attention": [(3, 3, 256, 192), (1, 3, 208, 272)],
    "vitpose_large": [(1, 3, 256, 192), (3, 3, 256, 192), (7, 3, 256, 192)],
    "sam_vit_huge": [(3, 3, 1024, 1024)],
    "sdxl_vae_decoder": [(1, 4, 67, 93), (2, 4, 64, 64)],
    "small_cnn_b256": [(3, 3, 224, 224), (127, 3, 224, 224), (509, 3, 224, 224)],
    "bert_base": [(1, 128), (3, 100), (8, 129), (5, 197), (3, 512), (17, 77)],
    "resnet50": [(1, 3, 224, 224), (5, 3, 224, 224), (13, 3, 197, 263)],
}


def resized(build: Callable[[], Any], shape: tuple[int, ...]) -> Any:
    model, inputs = build()
    return model, tuple(torch.ones(shape, dtype=tensor.dtype) for tensor in inputs)


def traced(name: str) -> Model:
    """Times do not depend on values, so no weight is ever made."""
    with torch.device("meta"):
        model, inputs = workloads.WORKLOADS[name]()
    inputs = tuple(tensor.to(torch.bfloat16) if tensor.is_floating_point() else tensor for tensor in inputs)
    return to_model(capture(model.to(torch.bfloat16), inputs).graph)


def with_weights_bound(file: str, image: int) -> Model:
    model = hlo.read(_reference.folder() / "hlo" / file)
    return bind(model, {index: None for index in range(len(model.graph.parameters)) if index != image})


def modelled(model: Model, **options: Any) -> timing.Profile:
    return timing.profile(compile_model(model, Options(target="trn2", **options)))


def without_overlap_ns(profile: timing.Profile) -> float:
    """The sum of each kernel's busiest engine. DMA is left out, since weights move while earlier kernels run."""
    engines = "tensor", "vector", "scalar"
    return sum(max(kernel.work.engine_busy_ns.get(engine, 0) for engine in engines) for kernel in profile.kernels)


def variants(name: str, other_shapes: bool) -> Iterator[str]:
    yield name
    for shape in OTHER_SHAPES[name] if other_shapes else ():
        label = f"{name} at {'x'.join(map(str, shape))}"
        workloads.WORKLOADS[label] = partial(resized, workloads.WORKLOADS[name], shape)
        yield label


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(workloads.WORKLOADS))
    parser.add_argument("--other-shapes", action="store_true", help="also run each workload at other input shapes")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    comparisons = []
    print("| Workload | Floor | Modelled | Share | Tensor | Vector | Scalar | DMA | Kernel by kernel | HBM, MB |")
    print("|---" + "|--:" * 9 + "|")
    for name in [label for chosen in args.names for label in variants(chosen, args.other_shapes)]:
        model, floor = traced(name), workloads.floor_ns(name)
        profile = modelled(model)
        latency = profile.latency_ns
        busy = [profile.work.engine_busy_ns.get(engine, 0) for engine in ("tensor", "vector", "scalar", "dma")]
        cells = [f"{ns / 1e3:,.0f}" for ns in (floor, latency, *busy, without_overlap_ns(profile))]
        cells.insert(2, f"{floor / latency:.1%}")
        print(f"| {name} |", " | ".join(cells), f"| {profile.hbm_bytes / 1e6:,.0f} |", flush=True)
        if name in ON_TWO_CORES:
            comparisons.append(f"{name} on two cores: {latency / modelled(model, lnc=2).latency_ns:.2f} times as fast")
        if name in HLO_TWINS:
            twin = modelled(with_weights_bound(*HLO_TWINS[name]), auto_cast="all")
            comparisons.append(f"{name} from HLO with --auto-cast all: {twin.latency_ns / latency:.2f} times as long")
    print("", *comparisons, "All times are in us, and modelled, not measured on a device.", sep="\n")


if __name__ == "__main__":
    main()
