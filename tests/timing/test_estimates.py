"""The estimate by which a plan was chosen stays near the time that the profile gives its code."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ranvier.torch
from ranvier import timing
from ranvier.schedule import choose
from ranvier.target import TARGETS

NEAR = 1.5
OVERPRICED = {"attention": 1.9, "softmax": 1.8}
"""These estimates are not near. They may fall, and must not rise."""


def halves(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def attention(*shape):
    return F.scaled_dot_product_attention, (halves(*shape), halves(*shape), halves(*shape))


def norm_of_columns(width, rows):
    return lambda x: F.layer_norm(x.T, [width]).T, (halves(width, rows),)


CASES = {
    "matmul": ("ContractionPlan", "trn2", lambda: (torch.matmul, (halves(1500, 1250), halves(1250, 2503)))),
    "decode": ("ContractionPlan", "inf2", lambda: (nn.Linear(4096, 3584).bfloat16(), (halves(1, 4096),))),
    "conv": ("ContractionPlan", "trn2", lambda: (nn.Conv2d(256, 256, 3).bfloat16(), (halves(1, 256, 104, 152),))),
    "thin conv": ("NarrowPlan", "trn2", lambda: (nn.Conv2d(3, 16, 3).bfloat16(), (halves(16, 3, 224, 224),))),
    "attention": ("AttentionPlan", "trn2", lambda: attention(1, 4, 2048, 128)),
    "short attention": ("ShortPlan", "trn2", lambda: attention(16, 12, 128, 64)),
    "windows": ("ShortPlan", "trn2", lambda: attention(128, 4, 49, 32)),
    "gelu": ("GeneralPlan", "inf2", lambda: (F.gelu, (halves(3001, 4096),))),
    "softmax": ("GeneralPlan", "trn2", lambda: (nn.Softmax(-1), (halves(5001, 3001),))),
    "compact norm": ("CompactPlan", "trn2", lambda: norm_of_columns(192, 40_000)),
    "broad norm": ("BroadPlan", "inf2", lambda: norm_of_columns(768, 8192)),
    "embedding": (
        "IndirectPlan",
        "trn2",
        lambda: (F.embedding, (torch.zeros(8192, dtype=torch.int32), halves(9000, 1024))),
    ),
    "top k": ("SelectionPlan", "trn2", lambda: (lambda x: x.topk(16), (torch.zeros(512, 8000),))),
}


@pytest.mark.parametrize("name", CASES)
def test_an_estimate_is_near_the_profile(name, monkeypatch):
    family, target, make = CASES[name]
    plans, build = {}, choose._build

    def recording(kernel, plan, *rest):
        plans[kernel] = plan
        return build(kernel, plan, *rest)

    monkeypatch.setattr(choose, "_build", recording)
    traced = ranvier.torch.trace(*make(), compiler_args=f"--target {target} --lnc 1 --no_cache")
    profile = timing.profile(traced.package)
    estimated_ns = sum(plan.estimated_ns for plan in plans.values())
    profiled_ns = profile.latency_ns - TARGETS[target].launch_ns
    assert family in {type(plan).__name__ for plan in plans.values()}
    assert 1 / NEAR < estimated_ns / profiled_ns < OVERPRICED.get(name, NEAR)
