"""Trains the demo's model, and writes `model.pb` and `inputs.npz`. It needs jax and scikit-learn.

The model is a convolution, a pooling, one attention layer and a classifier. It learns from scikit-learn's copy of
"Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak. The inputs come from `drawings.txt`.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

HERE = Path(__file__).parent
WIDTH = 32
SHAPES = {"filters": (3, 3, 1, WIDTH), "places": (16, WIDTH), "qkv": (WIDTH, 3 * WIDTH), "head": (16 * WIDTH, 10)}
HELD_OUT = 297


def scores(weights, images):
    with jax.named_scope("patches"):
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(images[..., None], weights["filters"], (1, 1), "SAME", None, None, layout)
        x = jax.lax.reduce_window(jnp.maximum(x, 0), -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        x = x.reshape(-1, 16, WIDTH) + weights["places"]
    with jax.named_scope("attention"):
        query, key, value = jnp.split(jax.nn.standardize(x) @ weights["qkv"], 3, axis=-1)
        x = x + jax.nn.softmax(jnp.einsum("bqd,bkd->bqk", query, key) / WIDTH**0.5) @ value
    with jax.named_scope("head"):
        return jax.nn.gelu(x).reshape(-1, 16 * WIDTH) @ weights["head"]


@jax.jit
def step(weights, velocity, images, labels):
    def loss(weights):
        return -jnp.take_along_axis(jax.nn.log_softmax(scores(weights, images)), labels[:, None], 1).mean()

    velocity = jax.tree.map(lambda v, gradient: 0.9 * v + gradient, velocity, jax.grad(loss)(weights))
    return jax.tree.map(lambda w, v: w - 0.01 * v, weights, velocity), velocity


def train():
    data, rng = load_digits(), np.random.default_rng(0)
    images, labels = (data.images / 16).astype(np.float32), data.target
    weights = {name: rng.normal(0, np.prod(s[:-1]) ** -0.5, s).astype(np.float32) for name, s in SHAPES.items()}
    velocity = jax.tree.map(np.zeros_like, weights)
    for _ in range(1500):
        batch = rng.integers(len(images) - HELD_OUT, size=32)
        noisy = images[batch] + rng.normal(0, 0.15, (32, 8, 8)).astype(np.float32)
        weights, velocity = step(weights, velocity, noisy, labels[batch])
    right = scores(weights, images[-HELD_OUT:]).argmax(-1) == labels[-HELD_OUT:]
    print(f"{right.sum()} of {HELD_OUT} held-out digits are classified correctly")
    return jax.tree.map(np.asarray, weights)


def main():
    weights = train()
    rows = [line.split() for line in (HERE / "drawings.txt").read_text().splitlines()]
    ink = [[[".+#".index(mark) / 2 for mark in row[digit]] for row in rows] for digit in range(10)]
    np.savez(HERE / "inputs.npz", images=np.array(ink, np.float32))

    def digits(images):
        return jax.nn.softmax(scores(weights, images))

    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
    lowered = jax.jit(digits).lower(jax.ShapeDtypeStruct((10, 8, 8), np.float32))
    (HERE / "model.pb").write_bytes(lowered.compiler_ir("hlo").as_serialized_hlo_module_proto())


if __name__ == "__main__":
    main()
