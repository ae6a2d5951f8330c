"""The task's own measures of quality, where there are labels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from tfq_post.data.labels import are_class_numbers, are_one_hot
from tfq_post.errors import QuantizationError, brief
from tfq_post.evaluate.fidelity import cosines
from tfq_post.evaluate.scores import MetricScore
from tfq_post.evaluate.tasks import DECIDING, Task
from tfq_post.evaluate.verdict import tolerance

_RESAMPLES = 24  # enough for a standard error, since a Keras metric takes milliseconds
_MOST_RESAMPLED = 1 << 18  # values
# Skill runs from 0 with shuffled labels to 1 with perfect predictions. Below the second it must be beyond doubt.
_NO_SKILL, _LITTLE_SKILL = 0.03, 0.25
_FEWEST_FOR_CHANCE = 16  # samples; on fewer, a good model can look like chance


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
    if task.kind not in DECIDING and are_one_hot(labels):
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


def _errors(labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    return labels.reshape(predictions.shape).astype(np.float64) - predictions


_NAMED: dict[str, tuple[Callable, bool]] = {
    "accuracy": (_accuracy, True),
    "auc": (partial(_auc, True), True),
    "pooled_auc": (partial(_auc, False), True),
    "cosine": (lambda _, labels, predictions: cosines(labels.reshape(predictions.shape), predictions), True),
    "f1": (partial(_overlap, 2), True),
    "iou": (partial(_overlap, 1), True),
    "mae": (lambda _, labels, predictions: np.abs(_errors(labels, predictions)), False),
    "mse": (lambda _, labels, predictions: np.square(_errors(labels, predictions)), False),
}


def name_of(metric: str | Callable) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "name", getattr(metric, "__name__", "metric"))


@dataclass(frozen=True)
class Metric:
    """A function of labels and predictions, for one output."""

    name: str
    function: Callable[[np.ndarray, np.ndarray], float]
    output: int = 0
    higher_is_better: bool | None = None

    @staticmethod
    def of(metric: str | Callable, output: int, task: Task, name: str = "", higher: bool | None = None) -> Metric:
        if isinstance(metric, str):
            function, higher = _NAMED[metric]
            return Metric(name or metric, partial(function, task), output, higher)

        def measure(labels: np.ndarray, predictions: np.ndarray) -> float:
            # Keras metric objects accumulate.
            getattr(metric, "reset_state", lambda: None)()
            return metric(labels, predictions)

        return Metric(name or name_of(metric), measure, output, higher)

    def __call__(self, labels: np.ndarray, predictions: np.ndarray) -> float:
        try:
            return float(np.mean(self.function(labels, predictions)))
        except Exception as error:
            raise QuantizationError(
                f"The metric {self.name!r} fails on labels of shape {labels.shape} and predictions of shape "
                f"{predictions.shape}: {brief(error, 200)}. Check the labels, or pass another `metric`."
            ) from error

    def score(self, output: str, labels: np.ndarray, expected: np.ndarray, actual: np.ndarray) -> MetricScore | None:
        original, quantized = self(labels, expected), self(labels, actual)
        sign = 1 if self._rises_with_quality(labels, expected) else -1
        if not np.isfinite(drop := sign * (original - quantized)):
            return None
        score = MetricScore(self.name, original, quantized, drop + 0.0, output=output, samples=len(labels))
        few = np.s_[:: max(min(expected.size // _MOST_RESAMPLED, len(labels) // _FEWEST_FOR_CHANCE), 1)]
        score.at_chance = self._is_at_chance(labels[few], expected[few], sign)
        # Labels that the float model made itself leave it no error, beside which any is large.
        is_exact = sign < 0 and original <= 1e-5 * quantized
        if drop > tolerance(original, sign > 0) and not score.at_chance and not is_exact:
            score.has_fallen = drop > 2 * self._standard_error(labels[few], expected[few], actual[few])
        return score

    def _standard_error(self, labels: np.ndarray, expected: np.ndarray, actual: np.ndarray) -> float:
        picks = np.random.default_rng(0).integers(0, len(labels), (_RESAMPLES, len(labels)))
        drops = np.array([self._tried(labels[p], expected[p]) - self._tried(labels[p], actual[p]) for p in picks])
        return float(drops[known].std()) if (known := np.isfinite(drops)).any() else 0.0

    def _is_at_chance(self, labels: np.ndarray, expected: np.ndarray, sign: int) -> bool:
        if len(labels) < _FEWEST_FOR_CHANCE or (labels == labels[0]).all():
            return False
        random, original = np.random.default_rng(0), self._tried(labels, expected)
        shuffled = [self._tried(random.permutation(labels), expected)]
        # Most models are plainly better than chance, which one shuffle shows.
        possible = sign * (self._tried(labels, _perfect(labels, expected)) - shuffled[0])
        if sign * (original - shuffled[0]) > 3 * _LITTLE_SKILL * possible > 0:
            return False
        shuffled += [self._tried(random.permutation(labels), expected) for _ in range(_RESAMPLES // 2)]
        lead = sign * (original - np.mean(shuffled))
        return bool(lead <= max(_NO_SKILL * possible, min(_LITTLE_SKILL * possible, 3 * float(np.std(shuffled)))))

    def _tried(self, labels: np.ndarray, predictions: np.ndarray) -> float:
        """The user's function may refuse a resample, such as one with a single class."""
        try:
            return self(labels, predictions)
        except QuantizationError:
            return np.nan

    def _rises_with_quality(self, labels: np.ndarray, predictions: np.ndarray) -> bool:
        """If the metric does not say, see how it rates perfect predictions against wrong ones."""
        if self.higher_is_better is not None:
            return self.higher_is_better
        perfect = _perfect(labels, predictions)
        if are_class_numbers(labels, predictions):
            wrong = np.roll(perfect, 1, axis=-1)
        else:
            wrong = perfect.max() + perfect.min() - perfect + (np.ptp(perfect) == 0)
        return self(labels, perfect) >= self(labels, wrong)


def _perfect(labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    if are_class_numbers(labels, predictions):
        return _as_flags(labels, predictions).astype(np.float32)
    return (labels.reshape(predictions.shape) if labels.size == predictions.size else predictions).astype(
        predictions.dtype if predictions.dtype.kind in "iu" else np.float32
    )
