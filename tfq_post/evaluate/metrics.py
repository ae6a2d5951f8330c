"""The task's own measures of quality, where there are labels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import log_softmax

from tfq_post.data.labels import are_class_numbers, are_one_hot
from tfq_post.errors import QuantizationError, brief
from tfq_post.evaluate.tasks.embedding import cosines
from tfq_post.evaluate.tasks.task import Task


def _as_flags(labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    if are_class_numbers(labels, predictions):
        return labels.reshape(*predictions.shape[:-1], 1) == np.arange(predictions.shape[-1])
    return labels.reshape(predictions.shape) > 0.5


def _decided(task: Task, labels: np.ndarray, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """The true and the predicted class of each row, or flag of each value; and whether they are classes."""
    if are_class_numbers(labels, predictions):
        return labels.ravel(), predictions.argmax(-1).ravel(), True
    labels = labels.reshape(predictions.shape)
    if predictions.dtype.kind in "iu":
        return labels.ravel(), predictions.ravel(), True
    if not task.is_thresholded and are_one_hot(labels):
        return labels.argmax(-1).ravel(), predictions.argmax(-1).ravel(), True
    return labels.ravel() > 0.5, predictions.ravel() > (0 if task.is_logits else 0.5), False


def _accuracy(task: Task, labels: np.ndarray, predictions: np.ndarray) -> float:
    truth, chosen, _ = _decided(task, labels, predictions)
    return float(np.mean(truth == chosen))


def _overlap(hit_weight: int, task: Task, labels: np.ndarray, predictions: np.ndarray) -> float:
    """F1 counts a hit twice and IoU once. Of the positives; among three classes or more, the mean over them."""
    truth, chosen, are_classes = _decided(task, labels, predictions)
    classes = np.union1d(truth, chosen)
    shares = []
    for each in classes if are_classes and classes.max() > 1 else [1]:
        hits, wrong = np.sum((truth == each) & (chosen == each)), np.sum((truth == each) != (chosen == each))
        shares.append(hit_weight * hits / (hit_weight * hits + wrong) if hits + wrong else 1.0)
    return float(np.mean(shares))


def _auc(by_column: bool, task: Task, labels: np.ndarray, predictions: np.ndarray) -> float:
    """The chance that a positive outscores a negative, with ties counting half. NaN without one of each."""
    width = predictions.shape[-1] if predictions.ndim > 1 and by_column else 1
    scores = predictions.reshape(-1, width)
    if task.kind == "classification" and task.is_logits and width > 1:
        scores = scores - np.logaddexp.reduce(scores, 1, keepdims=True)
    areas = []
    for flags, column in zip(_as_flags(labels, predictions).reshape(-1, width).T, scores.T):
        positives, negatives = column[flags], np.sort(column[~flags])
        if positives.size and negatives.size:
            beaten = sum(np.searchsorted(negatives, positives, side).mean() for side in ("left", "right"))
            areas.append(beaten / (2 * negatives.size))
    return float(np.mean(areas)) if areas else np.nan


def _perplexity(task: Task, labels: np.ndarray, predictions: np.ndarray) -> float:
    """One sample at a time, since a vocabulary makes the scores large."""
    losses = []
    for tokens, scores in zip(labels, predictions):
        rows = scores.reshape(-1, scores.shape[-1])
        logarithms = log_softmax(rows, 1) if task.is_logits else np.log(task.for_loss(rows))
        losses.append(-logarithms[np.arange(len(rows)), np.ravel(tokens).astype(int)].mean())
    return float(np.exp(np.mean(losses, dtype=np.float64)))


def _errors(labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    return labels.reshape(predictions.shape).astype(np.float64) - predictions


_NAMED: dict[str, tuple[Callable, bool]] = {
    "accuracy": (_accuracy, True),
    "auc": (partial(_auc, True), True),
    "pooled_auc": (partial(_auc, False), True),
    "cosine": (lambda _, labels, predictions: cosines(labels.reshape(predictions.shape), predictions), True),
    "f1": (partial(_overlap, 2), True),
    "iou": (partial(_overlap, 1), True),
    "perplexity": (_perplexity, False),
    "mae": (lambda _, labels, predictions: np.abs(_errors(labels, predictions)), False),
    "mse": (lambda _, labels, predictions: np.square(_errors(labels, predictions)), False),
}


def name_of(metric: str | Callable) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "name", getattr(metric, "__name__", "metric"))


@dataclass(frozen=True)
class Metric:
    """A function of labels and predictions."""

    name: str
    function: Callable[[np.ndarray, np.ndarray], float]
    higher_is_better: bool | None = None

    @staticmethod
    def of(metric: str | Callable, task: Task, name: str = "", higher: bool | None = None) -> Metric:
        if isinstance(metric, str):
            function, higher = _NAMED[metric]
            return Metric(name or metric, partial(function, task), higher)

        def measure(labels: np.ndarray, predictions: np.ndarray) -> float:
            # Keras metric objects accumulate.
            getattr(metric, "reset_state", lambda: None)()
            return metric(labels, predictions)

        return Metric(name or name_of(metric), measure, higher)

    def __call__(self, labels: np.ndarray, predictions: np.ndarray) -> float:
        try:
            return float(np.mean(self.function(labels, predictions)))
        except Exception as error:
            given = f"labels of shape {labels.shape} and predictions of shape {predictions.shape}"
            if labels.dtype.hasobject:
                given = f"a list of {len(labels)} labels such as {labels[0]!r:.80}"
            raise QuantizationError(
                f"The metric {self.name!r} fails on {given}: {brief(error, 200)}. "
                "Check the labels, or pass another `metric`."
            ) from error


def perfect_predictions(labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    if are_class_numbers(labels, predictions):
        return _as_flags(labels, predictions).astype(np.float32)
    return (labels.reshape(predictions.shape) if labels.size == predictions.size else predictions).astype(
        predictions.dtype if predictions.dtype.kind in "iu" else np.float32
    )
