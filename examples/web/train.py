"""Train a digit classifier offline, and write it beside the page that runs it. README.md has the next steps."""

from pathlib import Path

import keras
from sklearn.datasets import load_digits

import tfq_post

HERE = Path(__file__).parent

digits = load_digits()
x, y = (digits.images[..., None] / 16).astype("float32"), digits.target

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        keras.layers.Conv2D(16, 3, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
callback = tfq_post.QuantizeCallback(HERE / "model.tflite", target="web")
model.fit(x, y, epochs=10, validation_split=0.2, verbose=0, callbacks=[callback])
(HERE / "labels.txt").write_text("".join(f"digit {digit}\n" for digit in range(10)))
