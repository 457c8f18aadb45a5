"""The activations as devices compute them, and what compiled programs keep exact all the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ranvier.jax
from ranvier import sim
from tests.support.kernels import compute, nisa, nl, on_tiles, tile

STRICT = False
POSITIVE = np.linspace(0.1, 3, 512, dtype=np.float32).reshape(4, -1)


def activated(op, x, **settings):
    with sim.configured(**settings):
        return compute(lambda dst, data: nisa.activation(dst, getattr(nl, op), data), x)


def test_exp_is_zero_below_minus_87():
    x = np.float32([[-86.9, -87.1, -100, -np.inf, np.nan]])
    assert_array_equal(activated("exp", x), [[np.exp(x[0, 0]), 0, 0, 0, np.nan]])
    assert_array_equal(activated("exp", x, device_rules=False), np.exp(x))


@pytest.mark.parametrize(("op", "error"), [("exp", 1.5e-5), ("sqrt", 3.5e-6), ("rsqrt", 4.4e-5), ("gelu", 1.5e-5)])
def test_perturbing_moves_each_result_by_the_reported_error(op, error):
    moved = activated(op, POSITIVE, perturb=True).astype(np.float64) / activated(op, POSITIVE) - 1
    assert_allclose(np.abs(moved), error, atol=2e-7)
    assert 0.3 < (moved > 0).mean() < 0.7


@pytest.mark.parametrize("op", ["copy", "relu", "abs", "sign", "square"])
def test_some_functions_are_exact(op):
    assert_array_equal(activated(op, POSITIVE - 1, perturb=True), activated(op, POSITIVE - 1))


def test_a_perturbed_function_keeps_its_bounds_and_is_still_a_function():
    x = np.tile(POSITIVE[:1] * 10, (2, 1))
    result = activated("tanh", x, perturb=True)
    assert result.max() <= 1 and (result[0] == result[1]).all()


def test_the_variable_sets_the_default(monkeypatch):
    exact, moved = activated("exp", POSITIVE), activated("exp", POSITIVE, perturb=True)
    monkeypatch.setenv("RANVIER_PERTURB", "1")
    assert_array_equal(activated("exp", POSITIVE), moved)
    assert_array_equal(activated("exp", POSITIVE, perturb=False), exact)


def test_a_sum_does_not_depend_on_where_its_terms_are_thrown_away():
    def body(x):
        total = tile(4, 1)
        nisa.activation_reduce(tile(4, 1).broadcast(1, 128), nl.square, x, nl.add, total)
        return total

    with pytest.warns(sim.KernelWarning, match="stride of 0"):
        assert_allclose(on_tiles(body, POSITIVE)[:, 0], np.square(POSITIVE).sum(1), rtol=1e-6)


def test_copy_takes_a_constant_bias_on_v2():
    with sim.configured("trn1", strict=True):
        assert_array_equal(compute(lambda dst, x: nisa.activation(dst, nl.copy, x, 2.0), POSITIVE), POSITIVE + 2)


def integer_arithmetic(whole, other, x):
    unsigned = whole.astype(jnp.uint32)
    return (
        whole // other,
        whole % other,
        unsigned // 7,
        whole * whole,
        other**3,
        jax.lax.clz(whole),
        whole >> other % 32,
    )


def rounding(whole, other, x):
    quotient = (other * 49).astype(jnp.float32) / other
    return jnp.floor(x), jnp.ceil(x), jnp.round(x), x.astype(jnp.int32), jnp.fmod(x, 0.75), jnp.floor(quotient)


def indices_and_comparisons(whole, other, x):
    return jnp.argsort(x), jnp.argmax(x), jax.lax.top_k(x, 5)[1], x[other], x > 1, jnp.abs(x) == x, jnp.sign(x)


def whole_powers(whole, other, x):
    return (other.astype(jnp.float32) ** 2).astype(jnp.int32), jnp.frexp(x)[1], jnp.power(other, other % 4)


@pytest.mark.parametrize("program", [integer_arithmetic, rounding, indices_and_comparisons, whole_powers])
def test_what_is_promised_exact_stays_so(program):
    rng = np.random.default_rng(0)
    whole, other = rng.integers(-(2**31), 2**31, 256).astype(np.int32), np.arange(1, 257, dtype=np.int32) % 255 + 1
    x = np.round(rng.normal(0, 50, 256) * 4).astype(np.float32) / 4
    with sim.configured(perturb=True):
        actual = ranvier.jax.jit(program)(whole, other, x)
    for index, (ours, theirs) in enumerate(zip(actual, jax.jit(program)(whole, other, x), strict=True)):
        assert_array_equal(ours, theirs, f"result {index}")
