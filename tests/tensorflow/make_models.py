"""`python make_models.py FOLDER` saves small models there, each with inputs and TensorFlow's own outputs."""

import os
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
random = np.random.default_rng(0)


def normal(*shape):
    return random.normal(size=shape).astype("float32")


def convolutional():
    """A SavedModel of Keras, with an open batch."""
    keras.utils.set_random_seed(0)
    image, layers = keras.Input((17, 12, 3), name="image"), keras.layers
    x = layers.BatchNormalization(moving_mean_initializer="random_normal")(layers.Conv2D(8, 3, 2, "same")(image))
    x = layers.MaxPool2D()(layers.ReLU(6)(x))
    x = layers.AveragePooling2D(3, 1, "same")(layers.DepthwiseConv2D(3, padding="same", activation="swish")(x) + x)
    model = keras.Model(image, layers.Dense(5, "softmax")(layers.Dropout(0.5)(layers.Flatten()(x))))
    model.export("convolutional", verbose=False)
    images = normal(3, 17, 12, 3)
    np.savez("convolutional.npz", image=images, expected=model(images))


def attention():
    """A frozen graph, as TensorFlow 1 builds them."""
    given = {"x": normal(2, 7, 16), "mask": np.array([[1] * 7, [1] * 4 + [0] * 3], "int32")}
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x, mask = (v1.placeholder(value.dtype, value.shape, name) for name, value in given.items())
        q, k, v = (tf.reshape(x @ (normal(16, 16) / 4), [tf.shape(x)[0], -1, 2, 8]) for _ in range(3))
        scores = tf.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5 - 1e4 * tf.cast(1 - mask, "float32")[:, None, None]
        mixed = tf.reshape(tf.einsum("bhqk,bkhd->bqhd", tf.nn.softmax(scores), v), [2, 7, 16]) + x
        mixed = tf.identity(mixed, name="mixed")
        mean, variance = tf.nn.moments(mixed, [2], keepdims=True)
        y = tf.identity(tf.nn.gelu((mixed - mean) * tf.math.rsqrt(variance + 1e-6)), name="y")
        middle, expected = session.run([mixed, y], {x: given["x"], mask: given["mask"]})
    Path("attention.pb").write_bytes(graph.as_graph_def().SerializeToString())
    np.savez("attention.npz", **given, mixed=middle, expected=expected)


def legacy():
    """A SavedModel of TensorFlow 1, and its graph without the variables' values."""
    values = normal(2, 4)
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x = v1.placeholder("float32", [2, 4], "x")
        y = tf.tanh(x @ v1.Variable(normal(4, 3), use_resource=False), name="y")
        Path("unfrozen.pb").write_bytes(graph.as_graph_def().SerializeToString())
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(
            session, "legacy", {"features": x}, {"second": y, "first": x * 2, "size": tf.shape(y)}
        )
        np.savez("legacy.npz", features=values, first=values * 2, size=[2, 3], second=session.run(y, {x: values}))


def counter():
    """A SavedModel whose calls change a variable."""
    module = tf.Module()
    module.total = tf.Variable(0.0)
    add = tf.function(lambda x: module.total.assign_add(x) * 2, input_signature=[tf.TensorSpec([])])
    tf.saved_model.save(module, "counter", add)


def refused():
    bodies = {
        "text": lambda x: tf.strings.length(tf.strings.as_string(x)),
        "open": lambda _: v1.placeholder("float32", [1, None], "other") * 2,
        "sized": lambda x: tf.ones(x) * 2,
    }
    for name, body in bodies.items():
        with tf.Graph().as_default() as graph:
            body(v1.placeholder("int32", [2], "x"))
        Path(f"{name}.pb").write_bytes(graph.as_graph_def().SerializeToString())


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    for make in convolutional, attention, legacy, counter, refused:
        make()
