"""Hand-written NKI kernels inside a JAX function."""

import jax
import numpy as np
import pytest

import ranvier.jax
from tests.support import own_kernels as own
from tests.support.run import assert_close

X, Y = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)


@jax.custom_vjp
def product(x, y):
    return own.combined(x, y)


product.defvjp(lambda x, y: (product(x, y), (x, y)), lambda saved, g: (product(g, saved[1]), product(g, saved[0])))


def test_values_and_gradients():
    def loss(multiply):
        return jax.value_and_grad(lambda x, y: (jax.jit(multiply)(x, y) * x).sum())

    for actual, expected in zip(ranvier.jax.jit(loss(product))(X, Y), loss(jax.numpy.multiply)(X, Y), strict=True):
        assert_close(actual, expected)


def test_a_write_shows_only_in_the_result_and_vmap_takes_turns():
    def function(x, y):
        return jax.vmap(lambda more: own.accumulate(x, more))(jax.numpy.stack([x, y])) - x

    assert_close(ranvier.jax.jit(function)(X, Y), np.stack([X, Y]))


def test_a_model_file_cannot_bring_a_kernel():
    call = 'custom-call(x), custom_call_target="RanvierKernel", backend_config="import os"'
    with pytest.raises(ranvier.Error, match="another process"):
        ranvier.compile(f"HloModule m\nENTRY e {{\n x = f32[2] parameter(0)\n ROOT y = f32[2] {call}\n}}")
