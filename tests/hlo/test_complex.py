"""Complex numbers and Fourier transforms, against JAX on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ranvier import InputError
from ranvier.frontends import hlo
from ranvier.graph.interpret import evaluate
from tests.support.run import assert_close, simulate
from tests.support.xla import numbers


def complexes(*shape, seed=0):
    return numbers((*shape, 2), seed=seed).view(np.complex64)[..., 0]


def as_pairs(x):
    return np.stack([x.real, x.imag], -1) if np.iscomplexobj(x) else np.asarray(x)


def read(function, *arrays):
    return hlo.read(jax.jit(function).lower(*arrays).compiler_ir("hlo").as_serialized_hlo_module_proto())


def check(function, *arrays, run=evaluate):
    model, expected = read(function, *arrays), jax.tree.leaves(function(*map(jnp.asarray, arrays)))
    assert model.complex_inputs == {index for index, x in enumerate(arrays) if np.iscomplexobj(x)}
    assert model.complex_outputs == {index for index, x in enumerate(expected) if np.iscomplexobj(x)}
    for actual, reference in zip(run(model.graph, list(map(as_pairs, arrays))), expected, strict=True):
        assert_close(actual, as_pairs(reference), 2e-5)


def test_arithmetic():
    def function(z, w):
        functions = jnp.exp, jnp.log, jnp.sqrt, jnp.sin, jnp.cos, jnp.sign, jnp.abs, jnp.angle, jnp.conj
        return [f(z) for f in functions], z * w - 2j, z / (w * 1e30), z**w, z @ w.T, z == w.at[0].set(z[0])

    check(function, complexes(3, 5), complexes(3, 5, seed=1))


def test_movement_sums_and_loops():
    def function(z, index):
        grown = jax.lax.fori_loop(0, 3, lambda _, each: each * z + jnp.array([1j, 2, 3, 4 - 1j, 5]), z)
        return grown, jnp.where(z.real > 0, z, 1)[index], z.at[index].add(z), z.sum(0), jnp.pad(z.T[::-1], 1)

    check(function, complexes(3, 5), np.int32([2, 0, 2]))


@pytest.mark.parametrize("shape", [(2, 6), (3, 5, 7), (2, 2200), (1, 3 * 1031)])
def test_transforms(shape):
    def function(x, z):
        return jnp.fft.rfft2(x), jnp.fft.fft(z), jnp.fft.ifftn(z), jnp.fft.irfft2(z, shape[-2:])

    check(function, numbers(shape), complexes(*shape))


def test_a_long_filter_on_the_simulator():
    def filtered(x):
        return jnp.fft.irfft(jnp.fft.rfft(x) * jnp.exp(1j * jnp.arange(1025) / 400))

    check(filtered, numbers((2, 2048)), run=lambda graph, arrays: simulate(graph, *arrays))


def test_a_complex_product_of_many_is_refused():
    with pytest.raises(InputError, match="other than by adding"):
        read(jnp.prod, complexes(4))
