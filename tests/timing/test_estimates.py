"""The estimate by which a plan was chosen stays near the time that the profile gives its code."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ranvier
import ranvier.torch
from ranvier import timing
from ranvier.schedule import choose
from tests.pytorch.test_microscaled import E4M3, Layer, operand
from tests.support.xla import module, numbers, scalar_computation

NEAR = 1.5


def halves(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def attention(*shape, **options):
    return lambda *inputs: F.scaled_dot_product_attention(*inputs, **options), [halves(*shape) for _ in "qkv"]


def masked_attention(*shape):
    return F.scaled_dot_product_attention, [*attention(*shape)[1], halves(1, 1, shape[2], shape[2])]


def norm_of_columns(width, rows):
    return lambda x: F.layer_norm(x.T, [width]).T, [halves(width, rows)]


CASES = {
    "matmul": ("ContractionPlan", "trn2", lambda: (torch.matmul, [halves(1500, 1250), halves(1250, 2503)])),
    "decode": ("ContractionPlan", "inf2", lambda: (nn.Linear(4096, 3584).bfloat16(), [halves(1, 4096)])),
    "conv": ("ContractionPlan", "trn2", lambda: (nn.Conv2d(256, 256, 3).bfloat16(), [halves(1, 256, 104, 152)])),
    "thin conv": ("NarrowPlan", "trn2", lambda: (nn.Conv2d(3, 16, 3).bfloat16(), [halves(16, 3, 224, 224)])),
    "mx": ("MicroscaledPlan", "trn3", lambda: (Layer(2048, 4096, E4M3), operand(1024, 2048, E4M3))),
    "attention": ("AttentionPlan", "trn2", lambda: attention(1, 4, 2048, 128)),
    "attention turned by Tensor": ("AttentionPlan", "inf2", lambda: attention(1, 6, 1025, 64)),
    "online attention": ("AttentionPlan", "trn2", lambda: attention(1, 1, 9000, 64)),
    "causal attention": ("AttentionPlan", "trn2", lambda: attention(1, 4, 2048, 128, is_causal=True)),
    "masked attention": ("AttentionPlan", "trn2", lambda: masked_attention(1, 8, 1024, 64)),
    "short attention": ("ShortPlan", "trn2", lambda: attention(16, 12, 128, 64)),
    "windows": ("ShortPlan", "trn2", lambda: attention(128, 4, 49, 32)),
    "gelu": ("GeneralPlan", "inf2", lambda: (F.gelu, [halves(3001, 4096)])),
    "several tables": ("GeneralPlan", "trn2", lambda: (lambda x: x.tanh().exp().sigmoid().sqrt(), [halves(999, 4096)])),
    "polynomial": (
        "GeneralPlan",
        "trn2",
        lambda: (lambda x: (x * x + 1) * x + x.exp(), [halves(2048, 4096)]),
    ),
    "softmax": ("GeneralPlan", "trn2", lambda: (nn.Softmax(-1), [halves(5001, 3001)])),
    "softmax of short rows": ("GeneralPlan", "trn2", lambda: (nn.Softmax(-1), [halves(200_000, 10)])),
    "log of sums": ("GeneralPlan", "trn2", lambda: (lambda x: x.logsumexp(-1), [torch.zeros(2048, 8192)])),
    "layer norm": ("GeneralPlan", "trn2", lambda: (nn.LayerNorm(1024).bfloat16(), [halves(8192, 1024)])),
    "argmax": ("GeneralPlan", "inf2", lambda: (lambda x: x.argmax(-1), [halves(1024, 4096)])),
    "compact norm": ("CompactPlan", "trn2", lambda: norm_of_columns(192, 40_000)),
    "broad norm": ("BroadPlan", "inf2", lambda: norm_of_columns(768, 8192)),
    "embedding": ("IndirectPlan", "trn2", lambda: (F.embedding, [halves(8192).int(), halves(9000, 1024)])),
    "top k": ("SelectionPlan", "trn2", lambda: (lambda x: x.topk(16), [torch.zeros(512, 8000)])),
}


@pytest.fixture
def plans(monkeypatch):
    """The plan that was last built for each kernel."""
    built, build = {}, choose._build

    def recording(kernel, plan, *rest):
        built[kernel] = plan
        return build(kernel, plan, *rest)

    monkeypatch.setattr(choose, "_build", recording)
    return built


def assert_near(plans, family, package):
    profile = timing.profile(package).to_json()
    estimated_ns = sum(plan.estimated_ns * kernel.instances for kernel, plan in plans.items())
    ratio = estimated_ns / (profile["latency_ns"] - profile["launch_overhead_ns"])
    assert family in {type(plan).__name__ for plan in plans.values()}
    assert 1 / NEAR < ratio < NEAR


@pytest.mark.parametrize("name", CASES)
def test_an_estimate_is_near_the_profile(name, plans):
    family, target, make = CASES[name]
    model, inputs = make()
    traced = ranvier.torch.trace(model, tuple(inputs), compiler_args=f"--target {target} --lnc 1 --no_cache")
    assert_near(plans, family, traced.package)


@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize(
    "root",
    [
        "f32[500000] all-reduce(p0), replica_groups={{0,1,2,3}}, to_apply=f",
        "f32[1000000] all-gather(p0), replica_groups={{0,1},{2,3}}, dimensions={0}",
        "f32[500000] collective-permute(p0), source_target_pairs={{0,1},{1,2},{2,0}}",
    ],
)
def test_the_estimate_of_a_collective_is_near_the_profile(root, lnc, plans):
    text = module([numbers([500_000])], f"r = {root}", scalar_computation("f", ["f32"] * 2, "r = f32[] add(a, b)"))
    assert_near(plans, "CollectivePlan", ranvier.compile(text, target="trn2", lnc=lnc, cache=False))
