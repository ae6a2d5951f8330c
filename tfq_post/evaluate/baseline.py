"""A metric on the float model, measured once, against which any number of files can be scored."""

from functools import cached_property

import numpy as np

from tfq_post.data.labels import are_class_numbers
from tfq_post.errors import QuantizationError
from tfq_post.evaluate.metrics import Metric, perfect_predictions
from tfq_post.evaluate.scores import MetricScore, tolerance

_PARTS, _SHUFFLES = 8, 6  # few, since a user's metric may be slow
_STANDARD_ERRORS = 2.3  # Student's t for so many parts
_MOST_RESAMPLED = 1 << 18  # values
# Skill runs from 0 with shuffled labels to 1 with perfect predictions. Below the second it must be beyond doubt.
_NO_SKILL, _LITTLE_SKILL = 0.03, 0.25
_FEWEST_FOR_CHANCE = 16  # samples; on fewer, a good model can look like chance


class MetricBaseline:
    """Labels and predictions have the samples first. Labels of any other structure are an array of objects."""

    def __init__(self, metric: Metric, output: str, labels: np.ndarray, expected: np.ndarray) -> None:
        self.metric, self.output, self.labels, self.expected = metric, output, labels, expected
        self.original = metric(labels, expected)
        self._few = np.s_[:: max(min(expected.size // _MOST_RESAMPLED, len(labels) // _FEWEST_FOR_CHANCE), 1)]

    def score(self, actual: np.ndarray, with_errors: bool, is_budgeted: bool) -> MetricScore | None:
        """Only `with_errors` is a standard error measured, and only for a large drop or one that a budget limits."""
        quantized = self.metric(self.labels, actual)
        drop, limit = self._sign * (self.original - quantized), tolerance(self.original, self._sign > 0)
        if not np.isfinite(drop):
            return None
        # Labels that the float model made itself leave it no error, beside which any is large.
        is_exact = self._sign < 0 and self.original <= 1e-5 * quantized
        is_large = drop > limit and not self._is_at_chance and not is_exact
        error = self._standard_error(actual) if with_errors and (is_large or is_budgeted) else None
        return MetricScore(
            self.metric.name,
            self.original,
            quantized,
            drop + 0.0,
            output=self.output,
            samples=len(self.labels),
            has_fallen=is_large and error is not None and drop > _STANDARD_ERRORS * error,
            at_chance=self._is_at_chance,
            tolerance=limit,
            standard_error=error,
        )

    def _standard_error(self, actual: np.ndarray) -> float:
        """Of the drop, by the jackknife: each part of the samples is left out in turn."""
        drops = self._expected_without_each_part - self._without_each_part(actual)
        drops = drops[np.isfinite(drops)]
        return float(drops.std() * np.sqrt(len(drops) - 1)) if len(drops) else 0.0

    @cached_property
    def _expected_without_each_part(self) -> np.ndarray:
        return self._without_each_part(self.expected)

    def _without_each_part(self, predictions: np.ndarray) -> np.ndarray:
        labels, predictions = self.labels[self._few], predictions[self._few]
        parts = np.arange(len(labels)) % _PARTS
        kept = [parts != part for part in range(min(_PARTS, len(labels)))] if len(labels) > 1 else []
        return np.array([self._tried(labels[rows], predictions[rows]) for rows in kept])

    @cached_property
    def _is_at_chance(self) -> bool:
        labels, expected, sign = self.labels[self._few], self.expected[self._few], self._sign
        if len(labels) < _FEWEST_FOR_CHANCE or labels.dtype.hasobject or (labels == labels[0]).all():
            return False
        random = np.random.default_rng(0)
        original = self.original if len(labels) == len(self.labels) else self._tried(labels, expected)
        shuffled = [self._tried(random.permutation(labels), expected)]
        # Most models are plainly better than chance, which one shuffle shows.
        possible = sign * (self._tried(labels, perfect_predictions(labels, expected)) - shuffled[0])
        if sign * (original - shuffled[0]) > 2 * _LITTLE_SKILL * possible > 0:
            return False
        shuffled += [self._tried(random.permutation(labels), expected) for _ in range(_SHUFFLES)]
        lead = sign * (original - np.mean(shuffled))
        return bool(lead <= max(_NO_SKILL * possible, min(_LITTLE_SKILL * possible, 3 * float(np.std(shuffled)))))

    @cached_property
    def _sign(self) -> int:
        """1 if higher is better. If the metric does not say, see how it rates right predictions against wrong ones."""
        if self.metric.higher_is_better is not None:
            return 1 if self.metric.higher_is_better else -1
        labels = self.labels
        if labels.dtype.hasobject:
            return -1 if self._tried(np.roll(labels, 1), self.expected) > self.original else 1
        perfect = perfect_predictions(labels, self.expected)
        if are_class_numbers(labels, self.expected):
            wrong = np.roll(perfect, 1, axis=-1)
        else:
            wrong = perfect.max() + perfect.min() - perfect if np.ptp(perfect) else perfect + 1
        return 1 if self.metric(labels, perfect) >= self.metric(labels, wrong) else -1

    def _tried(self, labels: np.ndarray, predictions: np.ndarray) -> float:
        """The user's function may refuse a resample, such as one with a single class."""
        try:
            return self.metric(labels, predictions)
        except QuantizationError:
            return np.nan
