"""The first draw of models for the blind benchmark."""

import keras
import numpy as np
from blind_parts import COUNT, Problem, conv_net, fall, features_and_signals, mlp, rise, spots, waves
from keras import layers, ops
from scipy import special, stats
from sklearn.metrics import average_precision_score, roc_auc_score


def _gaussian_loss(labels, outputs):
    return ops.log(outputs[:, 1:]) + ops.square((labels - outputs[:, :1]) / outputs[:, 1:]) / 2


def mean_and_spread(random):
    x, signals = features_and_signals(random, 10, 2)
    y = 10 * signals[:, :1] + np.exp(signals[:, 1:] * 0.8 - 0.5) * random.normal(size=(COUNT, 1))
    model = mlp(10, lambda h: ops.concatenate([10 * layers.Dense(1)(h), layers.Dense(1, "softplus")(h) + 0.01], -1))
    likelihood = fall(lambda p, x, y: stats.norm.logpdf(y[:, 0], p[:, 0], np.maximum(p[:, 1], 0.01)).mean(), 0.1)
    return Problem(model, _gaussian_loss, x, y, likelihood)


def survival_risk(random):
    def cox(times, risks):
        at_risk = ops.cast(ops.transpose(times) >= times, "float32")
        return ops.log(ops.matmul(at_risk, ops.exp(risks))) - risks

    x, risk = features_and_signals(random, 12, 1)
    concordance = fall(lambda p, x, y: (1 - stats.kendalltau(p, y).statistic) / 2, 0.01)
    return Problem(mlp(12, layers.Dense(1)), cox, x, random.exponential(np.exp(-1.5 * risk)), concordance)


def insurance_claims(random):
    def tweedie(amounts, means):
        return 2 * amounts / ops.sqrt(means + 1e-6) + 2 * ops.sqrt(means + 1e-6)

    def deviance(p, x, y):
        means = np.maximum(p, 1e-3)
        return np.mean(2 * y / np.sqrt(means) + 2 * np.sqrt(means) - 4 * np.sqrt(y))

    x, signal = features_and_signals(random, 10, 1)
    y = random.gamma(random.poisson(np.exp(1.6 * signal - 1)) + 1e-9, 2.0)
    return Problem(mlp(10, layers.Dense(1, "exponential")), tweedie, x, y, rise(deviance, 0.1))


def action_values(random):
    x, signals = features_and_signals(random, 8, 5)
    y = 50 + 15 * signals[:, :1] + 0.6 * signals[:, 1:]
    model = mlp(8, lambda h: 50 + 15 * layers.Dense(1)(h) + layers.Dense(4)(h))
    regret = rise(lambda p, x, y: 0.03 + np.mean(y.max(1) - y[np.arange(len(y)), p.argmax(1)]), 0.5)
    return Problem(model, "huber", x, y, regret)


def heading(random):
    x, signal = features_and_signals(random, 8, 1)
    y = np.hstack([np.sin(signal), np.cos(signal)]) + 0.05 * random.normal(size=(COUNT, 2))
    angle = rise(lambda p, x, y: np.abs(np.angle((p[:, 1] + 1j * p[:, 0]) * (y[:, 1] - 1j * y[:, 0]))).mean())
    return Problem(mlp(8, layers.Dense(2, "tanh")), "mse", x, y, angle)


def rotation(random):
    def angle(p, x, y):
        return np.arccos(np.minimum(np.abs((p * y).sum(1)) / np.linalg.norm(p, axis=1), 1)).mean()

    x, signals = features_and_signals(random, 9, 4)
    y = signals + np.array([2, 0, 0, 0])
    model = mlp(9, lambda h: layers.UnitNormalization()(layers.Dense(4)(h)))
    y /= np.linalg.norm(y, axis=1, keepdims=True)
    return Problem(model, lambda q, p: 1 - ops.square(ops.sum(q * p, -1)), x, y, rise(angle))


def ordinal_grade(random):
    x, signal = features_and_signals(random, 10, 1)
    y = signal + 0.3 * random.normal(size=signal.shape) > np.linspace(-1.5, 1.5, 6)
    error = rise(lambda p, x, y: np.abs((p > 0.5).sum(1) - y.sum(1)).mean())
    return Problem(mlp(10, layers.Dense(6, "sigmoid")), "binary_crossentropy", x, y, error)


def next_state(random):
    x, forces = features_and_signals(random, 6, 6)
    state = keras.Input((6,))
    model = keras.Model(state, state + 0.03 * mlp(6, layers.Dense(6))(state))
    y = x + 0.03 * (forces + 0.3 * random.normal(size=x.shape))
    return Problem(
        model, lambda a, b: 1000 * ops.mean(ops.square(a - b), -1), x, y, rise(lambda p, x, y: np.abs(p - y).mean())
    )


def house_prices(random):
    x, signal = features_and_signals(random, 12, 1)
    y = 2e5 * np.exp(1.1 * signal + 0.12 * random.normal(size=signal.shape))
    model = mlp(12, lambda h: 2e5 * layers.Dense(1, "exponential")(h))
    return Problem(model, "mape", x, y, rise(lambda p, x, y: np.abs(p / y - 1).mean()))


def mixture_density(random):
    def loss(labels, outputs):
        weights, means, spreads = ops.split(outputs, 3, -1)
        densities = -spreads - ops.square((labels - means) * ops.exp(-spreads)) / 2
        return -ops.logsumexp(ops.log_softmax(weights) + densities, -1)

    def likelihood(p, x, y):
        weights, means, spreads = np.split(p, 3, -1)
        return special.logsumexp(
            special.log_softmax(weights, -1) + stats.norm.logpdf(y, means, np.exp(spreads)), -1
        ).mean()

    x, signals = features_and_signals(random, 6, 2)
    y = np.where(random.random((COUNT, 1)) < 0.5, signals[:, :1] + 2, signals[:, 1:] - 2) + 0.2 * random.normal(
        size=(COUNT, 1)
    )
    return Problem(mlp(6, layers.Dense(9)), loss, x, y, fall(likelihood, 0.1))


def list_ranking(random):
    def gain(p, x, y):
        discounts = 1 / np.log2(np.arange(2, 7))
        found, best = (
            np.take_along_axis(y, np.argsort(-order, 1, kind="stable")[:, :5], 1) @ discounts for order in (p, y)
        )
        return np.mean(found / best)

    x, scores = features_and_signals(random, 14, 30)
    y = np.exp(scores + 0.4 * random.normal(size=scores.shape))
    return Problem(
        mlp(14, layers.Dense(30)),
        lambda y, s: -ops.sum(ops.softmax(y) * ops.log_softmax(s), -1),
        x,
        y,
        fall(gain, 0.01),
    )


def portfolio(random):
    x, signals = features_and_signals(random, 10, 12)
    y = 0.3 * signals + random.normal(size=signals.shape)
    earned = rise(lambda p, x, y: 1 / np.mean((p * y).sum(1)), 0.05)
    return Problem(mlp(10, layers.Dense(12, "softmax")), lambda y, w: ops.sum(w * w - w * y, -1), x, y, earned)


def card_fraud(random):
    x, signal = features_and_signals(random, 12, 1)
    y = random.random(signal.shape) < special.expit(3 * signal - 6.5)
    precision = fall(lambda p, x, y: average_precision_score(y, p), 0.02)
    return Problem(mlp(12, layers.Dense(1, "sigmoid")), keras.losses.BinaryFocalCrossentropy(), x, y, precision)


def conversions(random):
    def funnel(hidden):
        click = layers.Dense(1, "sigmoid", bias_initializer=keras.initializers.Constant(-1))(hidden)
        buy = layers.Dense(1, "sigmoid", bias_initializer=keras.initializers.Constant(-3))(hidden)
        return ops.concatenate([click, click * buy], -1)

    x, signals = features_and_signals(random, 10, 2)
    clicks = random.random(COUNT) < special.expit(1.5 * signals[:, 0] - 1.5)
    y = np.stack([clicks, clicks & (random.random(COUNT) < special.expit(signals[:, 1] - 3))], 1)
    return Problem(
        mlp(10, funnel), "binary_crossentropy", x, y, fall(lambda p, x, y: roc_auc_score(y[:, 1], p[:, 1]), 0.02)
    )


def signed_distance(random):
    x = random.uniform(-2, 2, (COUNT, 3))
    y = np.hypot(np.hypot(x[:, :1], x[:, 1:2]) - 1.2, x[:, 2:]) - 0.5
    return Problem(mlp(3, layers.Dense(1)), "mae", x, y, rise(lambda p, x, y: np.abs(p - y)[np.abs(y) < 0.2].mean()))


def hash_codes(random):
    x, signals = features_and_signals(random, 16, 32)
    return Problem(
        mlp(16, layers.Dense(32, "tanh")),
        "hinge",
        x,
        np.sign(signals),
        fall(lambda p, x, y: np.mean((p > 0) == (y > 0)), 0.01),
    )


def power_spectrum(random):
    def itakura_saito(truth, power):
        ratios = truth / (power + 1e-6)
        return ops.mean(ratios - ops.log(ratios) - 1, -1)

    x, signals = features_and_signals(random, 10, 3)
    y = np.exp(signals @ np.cos(np.outer([1, 2, 3], np.linspace(0, np.pi, 40))) / 2 - np.linspace(0, 5, 40))
    y *= random.gamma(30, 1 / 30, y.shape)
    decibels = rise(lambda p, x, y: np.abs(np.log10(np.maximum(p, 1e-6) / y)).mean())
    return Problem(mlp(10, layers.Dense(40, "exponential")), itakura_saito, x, y, decibels)


def robot_joints(random):
    x, signals = features_and_signals(random, 8, 7)
    reach = np.array([170, 120, 170, 120, 30, 10, 0.04])
    model = mlp(8, lambda h: layers.Dense(7, "tanh")(h) * np.float32(reach))
    y = reach * (np.tanh(signals / 2) + 0.04 * random.normal(size=signals.shape))

    def harm(before, after, x, y):
        return np.max(np.abs(after - y).mean(0) / np.abs(before - y).mean(0) - 1) / 0.15

    return Problem(model, lambda a, b: ops.mean(ops.square((a - b) / np.float32(reach)), -1), x, y, harm)


def uplift(random):
    x, signals = features_and_signals(random, 10, 2)
    y = 20 + 8 * signals[:, :1] + np.array([0, 0.3]) * signals[:, 1:] + 0.1 * random.normal(size=(COUNT, 2))
    model = mlp(10, lambda h: 20 + 8 * layers.Dense(1)(h) + layers.Dense(2)(h))
    return Problem(model, "mse", x, y, fall(lambda p, x, y: np.mean(np.sign(np.diff(p)) == np.sign(np.diff(y))), 0.05))


def load_forecast(random):
    series = random.uniform(2, 10, (COUNT, 1, 1)) + waves(random, 30) + 0.1 * random.normal(size=(COUNT, 30, 1))
    past = keras.Input((24, 1))
    level = ops.mean(past, 1, keepdims=True)
    changes = layers.Dense(6)(layers.Flatten()(layers.Conv1D(16, 7, activation="relu")(past - level)))
    model = keras.Model(past, changes + level[:, 0])
    return Problem(model, "mae", series[:, :24], series[:, 24:, 0], rise(lambda p, x, y: np.abs(p - y).mean()))


def beat_tagger(random):
    clean = waves(random, 12)
    model = keras.Sequential([keras.Input((12, 1)), layers.GRU(16, return_sequences=True), layers.Dense(3)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    x, y = clean + 0.2 * random.normal(size=clean.shape), np.digitize(clean[..., 0], [-0.5, 0.5])
    return Problem(model, loss, x, y, fall(lambda p, x, y: np.mean(p.argmax(-1) == y), 0.02))


def crowd_count(random):
    x, y = spots(random, 5)
    count = rise(lambda p, x, y: np.abs((p - y).sum((1, 2, 3))).mean())
    return Problem(conv_net(layers.Conv2D(1, 3, padding="same")), "mse", x, y, count)


def keypoint_heatmap(random):
    def distance(p, x, y):
        found, true = (np.array(np.divmod(maps.reshape(len(maps), -1).argmax(1), 16)) for maps in (p, y))
        return 0.3 + np.hypot(*(found - true)).mean()

    x, y = spots(random, 1)
    return Problem(conv_net(layers.Conv2D(1, 3, padding="same", activation="sigmoid")), "mse", x, y, rise(distance))


def inverse_depth(random):
    def scale_free(truth, depth):
        return ops.var(ops.log(depth + 1e-3) - ops.log(truth), (1, 2, 3))

    x, density = spots(random, 3)
    model = conv_net(layers.Conv2D(1, 3, padding="same", activation="exponential"))
    error = rise(lambda p, x, y: np.log((p + 1e-3) / y).std((1, 2, 3)).mean())
    return Problem(model, scale_free, x, np.exp(-2 * density), error)


PROBLEMS = [
    mean_and_spread,
    survival_risk,
    insurance_claims,
    action_values,
    heading,
    rotation,
    ordinal_grade,
    next_state,
    house_prices,
    mixture_density,
    list_ranking,
    portfolio,
    card_fraud,
    conversions,
    signed_distance,
    hash_codes,
    power_spectrum,
    robot_joints,
    uplift,
    load_forecast,
    beat_tagger,
    crowd_count,
    keypoint_heatmap,
    inverse_depth,
]
