"""Train a small CNN on scikit-learn's handwritten digits, and get an int8 .tflite. Runs offline."""

import argparse
from pathlib import Path

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tfq_post

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("out"), help="the folder to write to")
out = parser.parse_args().out

digits = load_digits()
x_train, x_val, y_train, y_val = train_test_split(digits.images[..., None] / 16, digits.target, random_state=0)

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((8, 8, 1), name="image"),
        keras.layers.Conv2D(16, 3, padding="same", activation="relu"),
        keras.layers.Conv2D(32, 3, activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Flatten(),
        keras.layers.Dense(64, activation="relu"),
        keras.layers.Dense(10, activation="softmax", name="digit"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])

callback = tfq_post.QuantizeCallback(
    out / "digits.tflite", data=x_train, validation_data=(x_val, y_val), report=out / "digits.html"
)
model.fit(x_train, y_train, epochs=12, verbose=2, callbacks=[callback])

print("The int8 model reads", callback.result.predict(x_val[:10]).argmax(1), "for", y_val[:10])
