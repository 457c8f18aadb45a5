"""A dot's stated precision, and the freshness of `rng`."""

import numpy as np
import pytest

from ranvier import InputError
from ranvier.frontends import hlo
from tests.support.run import compile_graph
from tests.support.xla import module, numbers, scalar_computation, simulated

A, B = numbers((16, 64)), numbers((64, 16), seed=1)
DOT = "r = f32[16,16] dot(p0, p1), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
CONVOLUTION = "r = f32[16,16] convolution(p0, p1), dim_labels=bf_io->bf"


def error(body, **options):
    return np.abs(simulated(module([A, B], body), A, B, **options)[0] - A @ B).max()


@pytest.mark.parametrize(
    ("product", "stated"),
    [
        (DOT, "operand_precision={highest,highest}"),
        (DOT, "algorithm=dot_f32_f32_f32"),
        (CONVOLUTION, "operand_precision={highest,highest}"),
    ],
)
def test_a_stated_precision_outranks_auto_cast(product, stated):
    options = {"auto_cast": "all"}
    assert error(f"{product}, {stated}", **options) < 1e-4 < error(product, **options)


def test_an_algorithm_sets_the_type_of_the_operands():
    assert 1e-2 < error(f"{DOT}, algorithm=dot_bf16_bf16_f32") < 0.2
    with pytest.raises(InputError, match="float64"):
        error(f"{DOT}, algorithm=dot_f64_f64_f64")


DRAW = "low = f32[] constant(0)\nhigh = f32[] constant(1)\ndrawn = f32[4] rng(low, high), distribution=rng_uniform\n"
CARRIED = "(s32[], f32[4], f32[4])"
LOOP = f"""
step {{
  carried = {CARRIED} parameter(0)
  count = s32[] get-tuple-element(carried), index=0
  last = f32[4] get-tuple-element(carried), index=2
  one = s32[] constant(1)
  next = s32[] add(count, one)
  {DRAW}
  ROOT r = {CARRIED} tuple(next, last, drawn)
}}
test {{
  carried = {CARRIED} parameter(0)
  count = s32[] get-tuple-element(carried), index=0
  two = s32[] constant(2)
  ROOT r = pred[] compare(count, two), direction=LT
}}"""


def test_rng_is_fresh_in_every_run_and_loop_step():
    body = f"""{DRAW}
    zero = s32[] constant(0)
    start = {CARRIED} tuple(zero, drawn, drawn)
    loop = {CARRIED} while(start), condition=test, body=step
    after = f32[4] rng(low, high), distribution=rng_uniform
    r = (f32[4], {CARRIED}, f32[4]) tuple(drawn, loop, after)"""
    package = compile_graph(hlo.read(module([], body, LOOP)))
    draws = np.concatenate([x for _ in range(2) for x in package.run(device="sim") if x.ndim])
    assert len(set(draws)) == len(draws) == 32


def test_rng_inside_a_map_is_refused():
    noisy = scalar_computation("noisy", ["f32"], "r = f32[] rng(a, a), distribution=rng_normal")
    with pytest.raises(InputError, match="rng in a computation on scalars"):
        hlo.read(module([A], "r = f32[16,64] map(p0), dimensions={0,1}, to_apply=noisy", noisy))
