"""The second draw of models for the blind benchmark."""

import keras
import numpy as np
from blind_parts import COUNT, Problem, conv_net, fall, features_and_signals, mlp, rise, spots, waves
from keras import layers, ops
from scipy import special, stats
from sklearn.metrics import roc_auc_score


def _mae(p, x, y):
    return np.abs(p - y).mean()


def _worst_column(before, after, x, y):
    return np.max(np.abs(after - y).mean(0) / np.abs(before - y).mean(0) - 1) / 0.15


def remaining_life(random):
    def late_is_worse(truth, guess):
        return ops.mean(ops.where(guess > truth, 3.0, 1.0) * ops.abs(guess - truth), -1)

    x, signal = features_and_signals(random, 14, 1)
    y = np.clip(70 + 40 * signal + 6 * random.normal(size=signal.shape), 0, 125)
    return Problem(mlp(14, lambda h: 50 * layers.Dense(1)(h)), late_is_worse, x, y, rise(_mae))


def gps_fix(random):
    x, signals = features_and_signals(random, 10, 2)
    centre = np.float32([48.1, 11.6])
    y = centre + 0.05 * (signals + 0.2 * random.normal(size=signals.shape))
    model = mlp(10, lambda h: 0.05 * layers.Dense(2)(h) + centre)
    return Problem(model, "mae", x, y, rise(lambda p, x, y: np.hypot(*(p - y).T).mean()))


def waiting_time(random):
    x, signal = features_and_signals(random, 8, 1)
    likelihood = fall(lambda p, x, y: stats.expon.logpdf(y, scale=np.maximum(p, 0.01)).mean(), 0.1)
    y = random.exponential(np.exp(1.5 * signal))
    return Problem(mlp(8, layers.Dense(1, "exponential")), lambda t, m: ops.log(m) + t / m, x, y, likelihood)


def alloy_shares(random):
    x, signals = features_and_signals(random, 12, 5)
    y = special.softmax(signals + np.array([3, 1, 0, 0, -1]) + 0.2 * random.normal(size=signals.shape), 1)
    return Problem(mlp(12, layers.Dense(5, "softmax")), "kl_divergence", x, y, rise(_mae))


def age_from_bins(random):
    x, signal = features_and_signals(random, 10, 1)
    y = np.clip(np.rint(20 + 7 * signal[:, 0] + 2 * random.normal(size=COUNT)), 0, 39)
    expected_age = rise(lambda p, x, y: np.abs(p @ np.arange(40) - y).mean())
    return Problem(mlp(10, layers.Dense(40, "softmax")), "sparse_categorical_crossentropy", x, y, expected_age)


def box_tracker(random):
    def overlap(p, x, y):
        low, high = np.maximum(p[:, :2], y[:, :2]), np.minimum(p[:, 2:], y[:, 2:])
        shared, areas = np.maximum(high - low, 0).prod(1), sum(np.abs(b[:, 2:] - b[:, :2]).prod(1) for b in (p, y))
        return np.mean(shared / (areas - shared))

    x, signals = features_and_signals(random, 10, 4)
    centres, halves = 0.5 + 0.15 * signals[:, :2], 0.05 * np.exp(0.3 * signals[:, 2:])
    y = np.hstack([centres - halves, centres + halves]) + 0.004 * random.normal(size=(COUNT, 4))
    return Problem(mlp(10, layers.Dense(4)), "mae", x, y, fall(overlap, 0.03))


def beam_choice(random):
    x, signals = features_and_signals(random, 12, 32)
    y = -70 + 6 * signals + random.normal(size=signals.shape)
    gain = fall(lambda p, x, y: y[np.arange(len(y)), p.argmax(1)].mean(), 0.3)
    return Problem(mlp(12, lambda h: 6 * layers.Dense(32)(h) - 70), "mse", x, y, gain)


def soft_bits(random):
    bits = random.integers(0, 2, (COUNT, 4))
    x = (2 * bits - 1) @ random.normal(size=(4, 8)) + 0.9 * random.normal(size=(COUNT, 8))
    error_rate = rise(lambda p, x, y: 0.01 + np.mean((p > 0) != y), 0.25)
    return Problem(mlp(8, layers.Dense(4)), keras.losses.BinaryCrossentropy(from_logits=True), x, bits, error_rate)


def prediction_interval(random):
    def interval_score(labels, bounds, library=ops):
        low, high = bounds[:, :1], bounds[:, 1:]
        return high - low + 20 * (library.maximum(low - labels, 0) + library.maximum(labels - high, 0))

    x, signals = features_and_signals(random, 8, 2)
    y = 5 * signals[:, :1] + 0.4 * np.exp(0.4 * signals[:, 1:]) * random.normal(size=(COUNT, 1))
    score = rise(lambda p, x, y: interval_score(y, p, np).mean(), 0.1)
    return Problem(mlp(8, layers.Dense(2)), interval_score, x, y, score)


def option_price(random):
    x = random.uniform([0.6, 0.1, 0.1], [1.4, 2, 0.5], (COUNT, 3))
    spread = x[:, 2:] * np.sqrt(x[:, 1:2])
    d = np.log(x[:, :1]) / spread + spread / 2
    y = x[:, :1] * stats.norm.cdf(d) - stats.norm.cdf(d - spread)
    return Problem(mlp(3, layers.Dense(1, "softplus")), "mse", x, y, rise(_mae))


def weather_station(random):
    x, signals = features_and_signals(random, 12, 4)
    usual, spreads = np.float32([12, 1013, 70, 4]), np.float32([8, 9, 15, 2])
    y = usual + spreads * (signals + 0.25 * random.normal(size=signals.shape))
    return Problem(mlp(12, lambda h: layers.Dense(4)(h) * spreads + usual), "log_cosh", x, y, _worst_column)


def retrieval(random):
    def in_batch(targets, queries):
        scores = ops.matmul(queries, ops.transpose(targets)) / 4
        return ops.logsumexp(scores, -1) - ops.sum(queries * targets, -1) / 4

    x, signals = features_and_signals(random, 16, 24)
    recall = fall(lambda p, x, y: np.mean((p @ y.T).argmax(1) == np.arange(len(y))), 0.02)
    y = signals + 0.4 * random.normal(size=signals.shape)
    return Problem(mlp(16, layers.Dense(24)), in_batch, x, 5 * y / np.linalg.norm(y, axis=1, keepdims=True), recall)


def pairwise_reward(random):
    x, signals = features_and_signals(random, 10, 2)
    y = random.random((COUNT, 1)) < special.expit(3 * np.diff(signals))
    accuracy = fall(lambda p, x, y: np.mean((np.diff(p) > 0) == y), 0.02)
    return Problem(
        mlp(10, layers.Dense(2)), lambda y, r: ops.softplus((1 - 2 * y) * (r[:, 1:] - r[:, :1])), x, y, accuracy
    )


def one_class_distance(random):
    x, signal = features_and_signals(random, 10, 1)
    y = signal > np.quantile(signal, 0.95)
    model = mlp(10, lambda h: ops.sum(ops.square(layers.Dense(6)(h)), 1, keepdims=True))
    area = fall(lambda p, x, y: roc_auc_score(y, p), 0.01)
    return Problem(model, lambda y, d: (1 - y) * d + y / (d + 0.05), x, y, area)


def rainfall(random):
    x, signals = features_and_signals(random, 10, 6)
    y = np.maximum(signals + 0.3 * random.normal(size=signals.shape), 0) ** 2 * 5
    error = rise(lambda p, x, y: np.abs(np.log1p(np.maximum(p, 0)) - np.log1p(y)).mean())
    return Problem(mlp(10, lambda h: 5 * layers.Dense(6, "softplus")(h)), "msle", x, y, error)


def missing_readings(random):
    _, signals = features_and_signals(random, 3, 16)
    x = signals * (random.random(signals.shape) > 0.15)
    error = rise(lambda p, x, y: np.abs(p - y)[x == 0].mean())
    return Problem(mlp(16, layers.Dense(16)), "mse", x, signals, error)


def echo_canceller(random):
    voice = 0.2 * waves(random, 48)
    x = voice + np.sin(np.arange(48) * 2.5 + random.uniform(0, 6, (COUNT, 1)))[..., None]
    body = [layers.Conv1D(12, 9, padding="same", activation="tanh"), layers.Conv1D(1, 9, padding="same")]
    error = rise(lambda p, x, y: np.square(p - y).mean(), 0.25)
    return Problem(keras.Sequential([keras.Input((48, 1)), *body]), "mse", x, voice, error)


def heart_rate(random):
    clean = waves(random, 14)
    y = 60 + 400 * np.abs(np.diff(clean, axis=1)).mean(1)
    body = [layers.LSTM(16), layers.Dense(1), layers.Rescaling(50, 150)]
    x = clean + 0.15 * random.normal(size=clean.shape)
    return Problem(keras.Sequential([keras.Input((14, 1)), *body]), "huber", x, y, rise(_mae))


def optical_flow(random):
    x, density = spots(random, 3)
    y = np.concatenate(np.gradient(density, axis=(1, 2)), -1) * 8
    end_point = rise(lambda p, x, y: np.linalg.norm(p - y, axis=-1).mean())
    return Problem(conv_net(layers.Conv2D(2, 3, padding="same")), "mae", x, y, end_point)


def alpha_matte(random):
    x, density = spots(random, 2)
    model = conv_net(layers.Conv2D(1, 3, padding="same", activation="sigmoid"))
    return Problem(model, "binary_crossentropy", x, np.clip(2 * density - 0.3, 0, 1), rise(_mae))


def cell_outlines(random):
    def overlap(p, x, y):
        return np.mean(
            [np.sum((p.argmax(-1) == c) & (y == c)) / np.sum((p.argmax(-1) == c) | (y == c)) for c in (1, 2)]
        )

    x, density = spots(random, 2)
    model, y = (
        conv_net(layers.Conv2D(3, 3, padding="same", activation="softmax")),
        np.digitize(density[..., 0], [0.2, 0.6]),
    )
    return Problem(model, "sparse_categorical_crossentropy", x, y, fall(overlap, 0.02))


PROBLEMS = [
    remaining_life,
    gps_fix,
    waiting_time,
    alloy_shares,
    age_from_bins,
    box_tracker,
    beam_choice,
    soft_bits,
    prediction_interval,
    option_price,
    weather_station,
    retrieval,
    pairwise_reward,
    one_class_distance,
    rainfall,
    missing_readings,
    echo_canceller,
    heart_rate,
    optical_flow,
    alpha_matte,
    cell_outlines,
]
