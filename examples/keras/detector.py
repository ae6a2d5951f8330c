"""Train a small detector of coloured squares, and get an int8 .tflite with its mAP. Runs offline."""

import argparse
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import tfq_post

SIDE, CELLS, CLASSES = 64, 8, 3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("out"), help="the folder to write to")
out = parser.parse_args().out


def dataset(count, seed):
    """Pictures of one to three squares. Each has a row for each square: class, centre and size, from 0 to 1."""
    random = np.random.default_rng(seed)
    pictures, labels = random.uniform(0, 0.3, (count, SIDE, SIDE, 3)).astype(np.float32), []
    for picture in pictures:
        labels.append([])
        for colour in random.permutation(CLASSES)[: random.integers(1, 4)]:
            size = random.integers(10, 24)
            left, top = random.integers(0, SIDE - size, 2)
            picture[top : top + size, left : left + size, colour] += 0.7
            labels[-1].append([colour, (left + size / 2) / SIDE, (top + size / 2) / SIDE, size / SIDE, size / SIDE])
    ragged = tf.ragged.constant(labels, tf.float32, ragged_rank=1)
    return tf.data.Dataset.from_tensor_slices((pictures, ragged)).batch(32)


class Detector(keras.Model):
    """Each square is the business of the cell that holds its centre."""

    def train_step(self, batch):
        pictures, labels = batch
        classes, boxes = tf.cast(labels.values[:, 0], tf.int32), labels.values[:, 1:]
        cells = tf.cast(boxes[:, :2] * CELLS, tf.int32)
        anchors = tf.stack([tf.cast(labels.value_rowids(), tf.int32), cells[:, 1] * CELLS + cells[:, 0]], 1)
        with tf.GradientTape() as tape:
            found = self(pictures, training=True)
            wanted = tf.minimum(tf.scatter_nd(anchors, tf.one_hot(classes, CLASSES), tf.shape(found[..., 4:])), 1)
            misplaced = tf.reduce_mean(tf.abs(tf.gather_nd(found[..., :4], anchors) - boxes))
            loss = 20 * tf.reduce_mean(ops.binary_crossentropy(wanted, found[..., 4:])) + 10 * misplaced
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        (mean_loss,) = self.metrics
        mean_loss.update_state(loss)
        return {"loss": mean_loss.result()}


keras.utils.set_random_seed(0)
x = picture = keras.Input((SIDE, SIDE, 3), name="picture")
for filters, stride in ((16, 2), (24, 2), (32, 2), (32, 1), (32, 1)):
    x = layers.Conv2D(filters, 3, stride, "same", activation="silu")(x)
x = layers.Reshape((CELLS * CELLS, -1))(x)
centres = (np.indices((CELLS, CELLS))[::-1].reshape(2, -1).T + 0.5) / CELLS
anchor_boxes = np.float32(np.hstack([centres, np.full_like(centres, 0.25)]))
boxes = layers.Dense(4, name="offsets")(x) / CELLS + anchor_boxes
scores = layers.Dense(CLASSES, "sigmoid", bias_initializer=keras.initializers.Constant(-4), name="scores")(x)
model = Detector(picture, layers.Concatenate(name="detections")([boxes, scores]))
model.compile(keras.optimizers.Adam(3e-3), jit_compile=False)

train = dataset(1600, seed=0)
callback = tfq_post.QuantizeCallback(
    out / "detector.tflite", data=train, validation_data=dataset(200, seed=1), report=out / "detector.html"
)
model.fit(train, epochs=10, verbose=2, callbacks=[callback])

metric = callback.result.report.metric
print(f"{metric.name}: {metric.original:.3f} in float, {metric.quantized:.3f} in int8")
