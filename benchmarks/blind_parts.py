"""What the blind benchmark's models are made of. Each has synthetic data, and a measure of harm whose limit is 1."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import layers

COUNT, UNSEEN = 7000, 2000


class Problem(NamedTuple):
    model: keras.Model
    loss: object
    x: np.ndarray
    y: np.ndarray
    harm: Callable[..., float]  # of the float outputs, the quantized ones, the inputs and the labels


def trained(make: Callable[[np.random.Generator], Problem], seed: int) -> Problem:
    keras.utils.set_random_seed(seed)
    made = make(np.random.default_rng(seed))
    made = made._replace(x=np.float32(made.x), y=np.float32(made.y))
    made.model.compile(keras.optimizers.Adam(0.004), made.loss, steps_per_execution=32)
    made.model.fit(made.x[:-UNSEEN], made.y[:-UNSEEN], 64, 6 if made.x.ndim > 2 else 20, verbose=0)
    return made


def mlp(width: int, head: Callable) -> keras.Model:
    features = keras.Input((width,))
    return keras.Model(features, head(layers.Dense(40, "relu")(layers.Dense(48, "relu")(features))))


def features_and_signals(random: np.random.Generator, width: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Features, and smooth functions of them with unit spread."""
    x = random.normal(size=(COUNT, width))
    signals = np.tanh(x @ random.normal(size=(width, 8)) / width**0.5) @ random.normal(size=(8, count))
    return x, (signals - signals.mean(0)) / signals.std(0)


def rise(error: Callable, share: float = 0.15) -> Callable[..., float]:
    """Harm where an error of (outputs, inputs, labels) must not rise by this share."""
    return lambda before, after, x, y: (error(after, x, y) / error(before, x, y) - 1) / share


def fall(score: Callable, amount: float) -> Callable[..., float]:
    """Harm where a score of (outputs, inputs, labels) must not fall by this much."""
    return lambda before, after, x, y: (score(before, x, y) - score(after, x, y)) / amount


def waves(random: np.random.Generator, steps: int) -> np.ndarray:
    periods, phases = random.uniform(6, 20, (COUNT, 1)), random.uniform(0, 6, (COUNT, 1))
    return np.sin(2 * np.pi * np.arange(steps) / periods + phases)[..., None]


def spots(random: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Pictures with up to `count` spots, and the spots' density."""
    centres, present = random.uniform(2, 14, (COUNT, count, 2, 1, 1)), random.random((COUNT, count, 1, 1)) < 0.7
    present[:, 0] = True
    density = (present * np.exp(-np.square(np.mgrid[:16, :16] - centres).sum(2) / 3)).sum(1)[..., None]
    return density + 0.1 * random.normal(size=density.shape), density


def conv_net(*head: keras.Layer) -> keras.Model:
    convs = (layers.Conv2D(8, 3, padding="same", activation="relu") for _ in range(2))
    return keras.Sequential([keras.Input((16, 16, 1)), *convs, *head])
