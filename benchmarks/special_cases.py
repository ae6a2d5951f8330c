"""Small models on which a step of tuning pays that does little for the corpus. Each gives a model, data and options."""

import keras
import numpy as np
from keras import layers


def _fitted(model: keras.Model, x: np.ndarray, y: np.ndarray) -> keras.Model:
    model.compile(keras.optimizers.Adam(3e-3), "mse")
    model.fit(x, y, epochs=20, batch_size=64, verbose=0)
    return model


def tilt_sensor() -> tuple[keras.Model, np.ndarray, dict]:
    """two angles from a three-axis sensor, in `int16`"""
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(2000, 3)).astype(np.float32)
    angles = np.arctan(x[:, :2] / np.hypot(x[:, 2:], 1))
    model = keras.Sequential([keras.Input((3,)), layers.Dense(24, "tanh"), layers.Dense(24, "tanh"), layers.Dense(2)])
    return _fitted(model, x, angles), x, {"scheme": "int16"}


def linear_bottleneck() -> tuple[keras.Model, np.ndarray, dict]:
    """a linear layer on log-spectra, which lie far from zero"""
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    sources = random.normal(size=(2000, 6))
    x = np.float32(sources @ random.normal(size=(6, 64)) / 3 - 8)
    model = keras.Sequential([keras.Input((64,)), layers.Dense(12), layers.Dense(32, "relu"), layers.Dense(3)])
    return _fitted(model, x, np.sin(sources[:, :3])), x, {}


def uneven_table() -> tuple[keras.Model, np.ndarray, dict]:
    """an untrained encoder whose common words have rows 30 times longer than its rare ones, as `"mixed"`"""
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    table = random.normal(size=(500, 64)) * np.geomspace(1, 1 / 30, 500)[:, None]
    ids = keras.Input((12,), dtype="int32")
    x = layers.LayerNormalization(epsilon=1e-6)(layers.Embedding(*table.shape, weights=[table])(ids))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 32)(x, x))
    options = {"overrides": {"*": "mixed"}, "integer_only": True}
    return keras.Model(ids, layers.Dense(16)(x)), random.integers(0, 500, (600, 12), np.int32), options


BY_STEP = {"few_weight_scales": tilt_sensor, "channel_shifts": linear_bottleneck, "table_factors": uneven_table}
