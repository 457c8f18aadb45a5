"""Kernels that hand each slice on within one loop, against eager PyTorch."""

import math
import re

import pytest
import torch
from torch import nn

import ranvier.torch
from ranvier import timing
from ranvier.base.affine import ZERO, Affine, Var
from ranvier.base.dtypes import DType
from ranvier.link import relays
from ranvier.lint import lint
from ranvier.machine import ir
from ranvier.machine.ir import Buffer, Engine, Memory, whole
from ranvier.machine.relay import relay_body
from ranvier.target import TARGETS
from tests.backend.stacks import Step, assert_as_near_as_eager, feed_forward, norm, random_stack

CHIPS = ["--lnc 1", "--lnc 2", "--target trn1"]
RELAY = "slices passes through these kernels"


def between_layers(width, tokens, *layers):
    """The tokens of its input and its result are contiguous, as a product's are in SBUF."""
    inner = nn.Sequential(nn.Linear(width, width), *layers, nn.Linear(width, width))
    return Step(lambda x, layers: layers(x.mT).mT.contiguous(), inner).bfloat16(), torch.randn(width, tokens).bfloat16()


@pytest.mark.usefixtures("eager_to_relay")
@pytest.mark.parametrize("seed", range(18))
def test_random_stacks(seed):
    model, x = (each.bfloat16() for each in random_stack(seed))
    traced = ranvier.torch.trace(model, x, compiler_args=CHIPS[seed % len(CHIPS)])
    x[-1, 1, 2, 3] = math.nan
    assert_as_near_as_eager(traced, model, x)


@pytest.mark.parametrize(("width", "tokens"), [(96, 6272), (160, 3840), (384, 1568)])
def test_a_norm_shares_a_loop_with_the_layers_after_it_and_loads_no_table_there(width, tokens, monkeypatch):
    torch.manual_seed(0)
    model, x = between_layers(width, tokens, feed_forward(width, norm(width), nn.GELU()))
    traced = ranvier.torch.trace(model, x, compiler_args="--lnc 1")
    source, together = traced.package.source, timing.profile(traced.package)
    assert RELAY in source and re.search(r"op0=nl.rsqrt,\s+operand0=0.0,\s+engine=nisa.engine.gpsimd", source)
    assert together.to_json()["table_load_ns"] < 2 * TARGETS["trn2"].costs.table_load_ns
    assert not list(lint(source))
    assert_as_near_as_eager(traced, model, x)
    monkeypatch.setattr(relays, "MEMBERS_MAX", 1)
    apart = ranvier.torch.trace(model, x, compiler_args="--lnc 1 --no_cache")
    assert together.latency_ns < timing.profile(apart.package).latency_ns


def test_what_is_too_large_for_sbuf_passes_in_slices():
    torch.manual_seed(0)
    model, x = between_layers(192, 6272, feed_forward(192, norm(192), nn.GELU()))
    traced = ranvier.torch.trace(model, x, compiler_args="--lnc 1")
    assert timing.profile(traced.package).to_json()["hbm_bytes"] < 3 * x.nbytes


@pytest.mark.usefixtures("eager_to_relay")
@pytest.mark.parametrize("chip", CHIPS)
def test_a_tensor_that_is_wanted_later_is_written_whole(chip):
    torch.manual_seed(0)
    layers = [nn.Linear(96, 96) for _ in range(5)]

    def skipping(x, first, second, third, fourth, last):
        early = second(first(x).relu()).relu()
        return last(fourth(third(early).relu()).flip(0) + early)

    model, x = between_layers(96, 4096, Step(skipping, *layers))
    traced = ranvier.torch.trace(model, x, compiler_args=chip)
    assert RELAY in traced.package.source
    assert_as_near_as_eager(traced, model, x)


def test_only_what_no_slice_changes_leaves_the_loop():
    part = Var("part", 4)
    source, result = (Buffer(name, Memory.SBUF, DType.F32, 128, 32) for name in ("source", "result"))
    steady, reused = tiles = [Buffer(name, Memory.SBUF, DType.F32, 128, 8) for name in ("steady", "reused")]
    given, made = (ir.Access(each, DType.F32, Affine.of(part, 8), ((1, 8),), 128) for each in (source, result))
    setting = ir.Memset(Engine.VECTOR, whole(steady), 1.0)
    looped = (
        ir.Memset(Engine.VECTOR, whole(reused), 2.0),
        ir.TensorTensor(Engine.VECTOR, made, "add", given, whole(reused)),
        ir.Memset(Engine.VECTOR, whole(reused), 3.0),
        ir.TensorTensor(Engine.VECTOR, made._replace(offset=ZERO), "add", whole(steady), whole(reused)),
    )
    body = relay_body([(*map(ir.Allocate, tiles), setting, *looped)], [], [part], TARGETS["trn2"])
    assert body == (ir.Allocate(steady), setting, ir.Loop(part, (ir.Allocate(reused), *looped)))


@pytest.mark.parametrize(
    ("batch", "tokens", "dropped", "width"), [(3, 1025, 1, 40), (3, 1025, 205, 40), (5, 577, 1, 96)]
)
def test_two_cores_that_both_write_all_of_a_tensor_read_their_own_halves(batch, tokens, dropped, width):
    torch.manual_seed(0)
    layers = nn.LayerNorm(width, elementwise_affine=False), nn.Linear(width, 256), nn.Linear(256, 64)
    model = Step(lambda x, normalise, up, down: down(up(normalise(x)[:, dropped:]).relu()), *layers).bfloat16()
    x = torch.randn(batch, tokens, width).bfloat16()
    assert_as_near_as_eager(ranvier.torch.trace(model, x, compiler_args="--lnc 2"), model, x)
