"""Tuning on models of other shapes, trained here on Fashion-MNIST (a folder of its four .gz files)."""

import sys
from pathlib import Path

import corpus
import keras
import numpy as np
import peers
from keras import layers
from table import header, row, start

import tfq_post

sys.path.append(str(Path(__file__).parents[1] / "examples" / "keras"))
from fashion_mnist import load


def block(x, layer, activation):
    return layers.Activation(activation)(layers.BatchNormalization(momentum=0.8)(layer(x)))


def mlp(x):
    x = layers.Flatten()(x)
    for units in (256, 128, 64):
        x = block(x, layers.Dense(units), "relu")
    return layers.Dense(10)(x)


def swish_with_squeeze_excite(x):
    x = block(x, layers.Conv2D(16, 3, 2, "same"), "swish")
    for width, stride in ((48, 2), (64, 1)):
        wide = block(block(x, layers.Conv2D(width, 1), "swish"), layers.DepthwiseConv2D(3, stride, "same"), "swish")
        gate = layers.Dense(width, "sigmoid")(
            layers.Dense(8, "relu")(layers.GlobalAveragePooling2D(keepdims=True)(wide))
        )
        narrow = block(wide * gate, layers.Conv2D(24, 1), "linear")
        x = narrow if stride > 1 else x + narrow
    return layers.Dense(10)(layers.GlobalAveragePooling2D()(block(x, layers.Conv2D(64, 1), "swish")))


def autoencoder(x):
    for filters in (12, 24):
        x = block(x, layers.Conv2D(filters, 3, 2, "same"), "relu")
    x = block(x, layers.Conv2DTranspose(12, 3, 2, "same"), "relu")
    return layers.Flatten()(layers.Conv2DTranspose(1, 3, 2, "same")(x))


def main() -> None:
    (x, y), (test, labels) = load(start(__doc__, "data").data)
    x, y, test = x[:20_000, ..., None] / np.float32(255), y[:20_000], test[..., None] / np.float32(255)
    header("model", "converter", "`tune=False`", "default", "4-bit, `tune=False`", "4-bit")
    for body in (mlp, swish_with_squeeze_excite, autoencoder):
        keras.utils.set_random_seed(0)
        image = keras.Input((28, 28, 1))
        model, classifies = keras.Model(image, body(image)), body is not autoencoder
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True) if classifies else "mse"
        model.compile(keras.optimizers.Adam(3e-3), loss)
        model.fit(x, y if classifies else x.reshape(-1, 784), batch_size=64, epochs=2, verbose=0)
        expected = model.predict(test, batch_size=500, verbose=0)
        files = [peers.converter_from_keras(model, x[:200])] + [
            tfq_post.quantize(model, x[:200], weight_bits=bits, tune=tune).content
            for bits in (8, 4)
            for tune in (False, True)
        ]
        scores = [corpus.score(expected, corpus.run(content, test, 1), labels) for content in files]
        name = (
            body.__name__.replace("_", " ") + f", float top-1 {np.mean(expected.argmax(1) == labels):.2%}" * classifies
        )
        row(name, *(score if classifies else f"{score.sqnr:.1f} dB" for score in scores))


if __name__ == "__main__":
    main()
