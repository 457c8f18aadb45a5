"""Programs as people write them in JAX, in which the operators meet in ways that no test of one operator shows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.run import assert_close
from tests.support.xla import interpreted, numbers, simulated


def recurrent_gradient(x, w, _):
    def loss(w):
        return lax.scan(lambda h, row: (jnp.tanh(h @ w + row), h.sum()), x[0], x)[1].sum()

    return jax.grad(loss)(w)


def embedding_gradient(x, w, ids):
    return jax.grad(lambda w: -jnp.take_along_axis(jax.nn.log_softmax(w[ids] @ w.T), ids[:, None], 1).mean())(w)


def convolution_gradient(x, w, _):
    def loss(image, filters):
        y = lax.conv_general_dilated(image, filters, (2, 1), "SAME", feature_group_count=2)
        return jnp.square(lax.reduce_window(y, -jnp.inf, lax.max, (1, 1, 3, 2), (1, 1, 2, 1), "SAME")).sum()

    return jax.grad(loss, (0, 1))(x.reshape(1, 4, 8, 6), w[:9].reshape(8, 2, 3, 3))


def greedy_decoding(x, w, ids):
    def step(state):
        at, token, cache = state
        cache = lax.dynamic_update_slice(cache, w[token][None], (at, 0))
        return at + 1, jnp.argmax(jnp.tanh(cache.sum(0)) @ w), cache

    return lax.while_loop(lambda state: (state[0] < 9) & (state[1] != 99), step, (0, ids[0], jnp.zeros_like(x)))


def expert_routing(x, w, _):
    weights, experts = lax.top_k(jax.nn.softmax(x @ w), 2)
    order = jnp.argsort(experts.ravel())
    loads = jnp.bincount(experts.ravel(), length=16)
    return jax.ops.segment_sum(x[order // 2] * weights.ravel()[order, None], order // 2, 12), jnp.cumsum(loads)


def sampling(x, _, ids):
    a, b, c, d = jax.random.split(jax.random.key(ids[0]), 4)
    draws = jax.random.normal(a, x.shape), jax.random.randint(b, [9], -5, 1000), jax.random.permutation(c, 11)
    return *draws, jax.random.categorical(d, x)


def gaussian_process(x, w, _):
    factor = jnp.linalg.cholesky(x @ x.T + jnp.eye(12))
    return jax.scipy.linalg.cho_solve((factor, True), w[:12]), jnp.log(jnp.diag(factor)).sum()


def searching(x, _, ids):
    found = jnp.searchsorted(jnp.sort(x[0]), x[1]), jnp.unique(ids, size=8), jnp.nonzero(x > 1, size=20)
    return *found, jnp.median(x, 0), jnp.histogram(x, 5)[0], jnp.roll(x, ids[1], 1), lax.cumlogsumexp(x, 1)


def warping(x, w, _):
    sampled = jax.scipy.ndimage.map_coordinates(x, [w * 3 + 5, w.T * 3 + 7], order=1)
    return sampled, jax.image.resize(x, (17, 9), "bilinear"), jnp.pad(x, 3, "reflect"), jnp.rot90(x)


def branching_rows(x, w, ids):
    def row(i, v):
        return lax.switch(i % 3, [jnp.sin, lambda v: v @ w, lambda v: v.at[i].multiply(2)], v)

    return jax.vmap(row)(ids, x), lax.map(lambda pair: row(*pair), (ids, x)), lax.associative_scan(jnp.maximum, x)


PROGRAMS = [
    recurrent_gradient,
    embedding_gradient,
    convolution_gradient,
    greedy_decoding,
    expert_routing,
    sampling,
    gaussian_process,
    searching,
    warping,
    branching_rows,
]


@pytest.mark.slow
@pytest.mark.parametrize("run", [interpreted, simulated])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_matches_jax(program, run):
    arrays = numbers([12, 16]), numbers([16, 16], seed=1) / np.float32(4), numbers([12], "s32", spread=16)
    compiled = jax.jit(program, keep_unused=True)
    text = compiled.trace(*arrays).lower(lowering_platforms=("tpu",)).as_text()
    for actual, expected in zip(run(text, *arrays), jax.tree.leaves(compiled(*arrays)), strict=True):
        assert_close(actual, expected, 1e-4)
