"""Functions over four CPU devices, compared with `jax.jit`. JAX must be told of the devices before it starts."""

import jax
import numpy as np
from jax import P, lax
from jax import numpy as jnp
from jax.sharding import AxisType

import ranvier.jax
from tests.support.run import assert_close


def compare(function, *arguments, **settings):
    results = ranvier.jax.jit(function, **settings)(*arguments), jax.jit(function)(*arguments)
    for actual, expected in zip(*map(jax.tree.leaves, results), strict=True):
        assert_close(actual, expected, 1e-5)


def collectives(x, w):
    def ring(carried, _):
        return lax.ppermute(carried, "model", [(0, 1), (1, 0)]) * 0.5 + x, carried.sum(keepdims=True)

    return (
        lax.psum_scatter(jax.nn.relu(x @ w), "model", scatter_dimension=1, tiled=True),
        lax.all_to_all(x, "data", 1, 0, tiled=True),
        lax.ppermute(x, ("data", "model"), [(0, 3), (2, 1)]) + lax.axis_index(("model", "data")),
        lax.ppermute(x, ("model", "data"), [(0, 1), (1, 3)]),
        lax.all_to_all(x, ("model", "data"), 0, 0) + lax.psum_scatter(x, ("model", "data"))[None],
        lax.all_gather(x, ("model", "data"), axis=1),
        lax.all_gather(x, "model", axis=1, tiled=True) - lax.pmax(x.max(), ("data", "model")),
        lax.scan(ring, x, length=3)[0],
        lax.cond(lax.axis_index("data") == 0, jnp.sin, lambda x: x.at[jnp.array([0, 0])].add(1), x),
    )


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    for kind in AxisType.Auto, AxisType.Explicit:
        mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
        specs = P("data", "model"), P("model")
        values = np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)
        x, w = (jax.device_put(each, jax.NamedSharding(mesh, spec)) for each, spec in zip(values, specs, strict=True))
        mapped = jax.shard_map(lambda x, w: lax.psum(x @ w, "model"), mesh=mesh, in_specs=specs, out_specs=P("data"))
        compare(jax.shard_map(collectives, mesh=mesh, in_specs=specs, out_specs=P(("model", "data"))), x, w)
        if kind is AxisType.Auto:
            whole = jax.NamedSharding(mesh, P())
            compare(lambda x, w, to=whole: lax.with_sharding_constraint(x @ w, to), x, w, weight_argnums=1)
            compare(lambda x, w=w: x @ w, x)
        with jax.set_mesh(mesh):
            compare(jax.value_and_grad(lambda x, w, mapped=mapped: jnp.tanh(mapped(x, w)).sum(), (0, 1)), x, w)
            if kind is AxisType.Explicit:
                compare(lambda x, w: jnp.dot(x, w, out_sharding=P("data")).reshape(8, 2, 4) + jnp.ones(4), x, w)
                assert ranvier.jax.jit(jnp.sin)(x).sharding == x.sharding
    print("agreed")


if __name__ == "__main__":
    main()
