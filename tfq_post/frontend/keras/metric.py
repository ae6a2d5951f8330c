"""The metrics and losses that a Keras model was compiled with."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import keras
import numpy as np

from tfq_post.frontend.compiled import Compiled, CompiledLoss, CompiledMetric
from tfq_post.frontend.keras.private import higher_is_better, metrics_as_given
from tfq_post.frontend.keras.wrapper import KerasModel


def compiled(wrapped: KerasModel) -> Compiled:
    """For a model that has been traced. A metric that cannot be copied is left out."""
    names = wrapped.output_names
    metrics = [_metric(*pair) for given in metrics_as_given(wrapped.model) for pair in _by_output(given, names)]
    losses = {output: _loss(loss) for loss, output in _by_output(getattr(wrapped.model, "loss", None), names)}
    return Compiled([metric for metric in metrics if metric], losses)


def _by_output(given: Any, names: list[str]) -> list[tuple[Any, int]]:
    if isinstance(given, Mapping):
        given = [given.get(name) for name in names]
    elif not isinstance(given, list | tuple) or len(names) == 1:
        given = [given] * len(names)
    return [(each, output) for output, own in enumerate(given) for each in keras.tree.flatten(own) if each is not None]


def _metric(identifier: Any, output: int) -> CompiledMetric | None:
    if identifier in ("accuracy", "acc"):
        return CompiledMetric("accuracy", output, "accuracy", True)
    try:
        metric = keras.metrics.get(identifier)
        if isinstance(metric, keras.metrics.Metric):
            # A copy, so that training's own running figure is left alone.
            metric = type(metric).from_config(metric.get_config())
        else:
            metric = keras.metrics.MeanMetricWrapper(metric, name=getattr(metric, "__name__", "metric"))
    except Exception:
        return None

    def measure(labels: np.ndarray, predictions: np.ndarray) -> float:
        metric.reset_state()
        metric.update_state(labels, predictions)
        return float(np.mean(keras.ops.convert_to_numpy(metric.result())))

    name = identifier if isinstance(identifier, str) else metric.name
    # Keras counts scores into bins, which hide what rounding does to their order.
    config = metric.get_config() if type(metric) is keras.metrics.AUC else {}
    if config.get("curve") == "ROC" and config.get("label_weights") is None:
        return CompiledMetric(name, output, "auc" if config["multi_label"] else "pooled_auc", True)
    return CompiledMetric(name, output, measure, higher_is_better(metric))


def _loss(loss: Any) -> CompiledLoss:
    settings = {}
    # "crossentropy" names no loss until Keras has seen the labels, and only objects have a config.
    with suppress(Exception):
        loss = keras.losses.get(loss)
        settings = loss.get_config()
    function = partial(_measured_loss, loss) if callable(loss) else None
    if isinstance(loss, partial):
        loss, settings = loss.func, loss.keywords
    # Keras' own objects can be renamed, but not the functions that they wrap.
    named = getattr(loss, "fn", loss) if type(loss).__module__.startswith("keras.") else loss
    name = named if isinstance(named, str) else getattr(named, "__name__", getattr(named, "name", type(named).__name__))
    is_builtin = isinstance(named, str) or (getattr(named, "__module__", None) or "").startswith("keras.")
    return CompiledLoss(name, bool(settings.get("from_logits")), is_builtin, function)


def _measured_loss(loss: Any, labels: np.ndarray, predictions: np.ndarray) -> float:
    """As `fit` would give it, without weights."""
    if labels.shape == predictions.shape[:-1] and predictions.shape[-1] == 1:
        labels = labels[..., None]
    try:
        given = (keras.ops.convert_to_tensor(np.asarray(part, np.float32)) for part in (labels, predictions))
        return float(np.mean(keras.ops.convert_to_numpy(loss(*given)), dtype=np.float64))
    except Exception:  # the user's code, on labels that it may not have been written for
        return np.nan
