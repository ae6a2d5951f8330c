"""Train with fake-quant layers, then export with the learned ranges and no calibration data. Runs offline."""

import argparse
from pathlib import Path

import keras
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tfq_post


class FakeQuant(keras.layers.Layer):
    """Rounds its input to 8 bits, over a range that follows the training batches."""

    def build(self, shape):
        self.low = self.add_weight((), initializer="zeros", trainable=False)
        self.high = self.add_weight((), initializer="ones", trainable=False)

    def call(self, x, training=False):
        if training:
            self.low.assign(0.9 * self.low + 0.1 * tf.minimum(tf.reduce_min(x), 0.0))
            self.high.assign(0.9 * self.high + 0.1 * tf.reduce_max(x))
        return tf.quantization.fake_quant_with_min_max_vars(x, self.low, self.high)


class FakeQuantKernel(keras.layers.Dense):
    """A Dense whose weights are rounded to a symmetric 8-bit grid."""

    def call(self, x):
        peak = tf.stop_gradient(tf.reduce_max(tf.abs(self.kernel)))
        kernel = tf.quantization.fake_quant_with_min_max_vars(self.kernel, -peak, peak, narrow_range=True)
        return self.activation(tf.matmul(x, kernel) + self.bias)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("out"), help="the folder to write to")
out = parser.parse_args().out

digits = load_digits()
x_train, x_val, y_train, y_val = train_test_split(digits.data / 16, digits.target, random_state=0)

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((64,), name="pixels"),
        FakeQuant(),
        FakeQuantKernel(64, activation="relu"),
        FakeQuant(),
        FakeQuantKernel(10),
        FakeQuant(name="logits"),
    ]
)
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])

callback = tfq_post.QuantizeCallback(out / "fake_quant.tflite", validation_data=(x_val, y_val))
model.fit(x_train, y_train, epochs=20, verbose=2, callbacks=[callback])

learned = model.get_layer("logits")
print(f"Learned output step: {(learned.high.numpy() - learned.low.numpy()) / 255:.6g}")
print(f"Step in the file:    {callback.result.report.ports[-1].scale:.6g}")
