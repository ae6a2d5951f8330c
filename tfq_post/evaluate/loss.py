"""The compiled loss, as a judge. It may be zero or negative, so a rise is never measured as a share of the loss."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from tfq_post.evaluate.scores import LOSS, MetricScore
from tfq_post.evaluate.tasks.task import Task

Loss = Callable[[np.ndarray, np.ndarray], float]  # of labels and predictions; NaN where it cannot take them

_PARTS = 12  # of the samples, whose differences give a standard error
_MOST_RISE = 0.1  # of how far the float model's loss is above the least possible
_NEGLIGIBLE = 0.005  # of what the model has learned, where only decisions are used
_STANDARD_ERRORS = 2.2  # Student's t for so many parts
_FEWEST_FOR_CHANCE = 16  # samples; on fewer, a good model can look like chance
_HARMFUL_BLEND = 0.1  # of another sample's output: an SQNR of 17 dB about the mean
_MOST_VALUES = 1 << 20
_HUGE = 3e38  # stands for infinity, which JSON lacks


class LossBaseline:
    """The float model's loss on labelled samples, against which any number of files can be scored."""

    def __init__(self, loss: Loss, task: Task, output: str, labels: np.ndarray, expected: np.ndarray) -> None:
        self.loss, self.task, self.output, self.labels = loss, task, output, labels
        self.original = loss(labels, expected)
        self._few = np.s_[:: max(min(expected.size // _MOST_VALUES, len(labels) // (2 * _PARTS)), 1)]
        self._truth, self._expected = labels[self._few], task.for_loss(expected[self._few])

    def score(self, actual: np.ndarray, with_errors: bool, is_budgeted: bool) -> MetricScore:
        """Only `with_errors` can the loss be found to have risen."""
        # A loss that is no longer a number has risen beyond any limit.
        quantized = float(np.nan_to_num(self.loss(self.labels, actual), nan=_HUGE, posinf=_HUGE))
        score = MetricScore(
            LOSS,
            self.original,
            quantized,
            quantized - self.original,
            output=self.output,
            samples=len(self.labels),
            at_chance=self._is_at_chance,
            tolerance=self._tolerance,
        )
        if not with_errors or not (known := np.isfinite(self._before)).any() or (score.drop <= 0 and not is_budgeted):
            return score
        after = self._by_part(self._truth, self.task.for_loss(actual[self._few]))
        rises = np.nan_to_num(after - self._before, nan=_HUGE, posinf=_HUGE)[known]
        rise, error = rises.mean(), _standard_error(rises)
        is_real = rise > max(self._tolerance, _STANDARD_ERRORS * error) or quantized == _HUGE
        # Labels that the float model made itself leave it no error, beside which any is large.
        is_exact = self._tolerance <= 1e-6 * rise and quantized != _HUGE
        return replace(score, standard_error=error, has_fallen=bool(is_real and not score.at_chance and not is_exact))

    def _by_part(self, truth: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """On parts, not on single samples, since some losses compare the samples of a batch."""
        count = min(_PARTS, len(truth))
        return np.array([self.loss(truth[part::count], predictions[part::count]) for part in range(count)])

    @cached_property
    def _before(self) -> np.ndarray:
        return self._by_part(self._truth, self._expected)

    @cached_property
    def _learned(self) -> np.ndarray:
        """By part, how much higher the loss is with the labels shuffled."""
        learned = self._by_part(np.random.default_rng(0).permutation(self._truth), self._expected) - self._before
        return learned[np.isfinite(learned)]

    @cached_property
    def _is_at_chance(self) -> bool:
        if len(self._truth) < _FEWEST_FOR_CHANCE or (self._truth == self._truth[0]).all() or not self._learned.size:
            return False
        return bool(self._learned.mean() <= _standard_error(self._learned))

    @cached_property
    def _tolerance(self) -> float:
        tolerance = _MOST_RISE * self._room_for_improvement()
        if self.task.decides and self._learned.size:
            return max(tolerance, _NEGLIGIBLE * float(self._learned.mean()))
        return tolerance

    def _room_for_improvement(self) -> float:
        """How far the loss lies above the least that it could be, such as a Poisson loss's deviance."""
        truth, expected, known = self._truth, self._expected, self._before[np.isfinite(self._before)]
        if truth.size == expected.size and not self.task.decides:
            perfect = self._by_part(truth, truth.reshape(expected.shape).astype(expected.dtype))
            if (perfect <= self._before).all():
                return float((self._before - perfect).mean())
        if not known.size or (known >= 0).all():
            return float(known.mean()) if known.size else 0.0
        # A log-likelihood has no least value. Its spread from sample to sample is the one scale that it has.
        return float(known.std() * np.sqrt(len(truth) / len(self._before)))


def _standard_error(by_part: np.ndarray) -> float:
    return float(by_part.std() / np.sqrt(max(len(by_part) - 1, 1)))


def problem_without_labels(loss: Loss, expected: np.ndarray, actual: np.ndarray) -> str:
    """With the float outputs as targets: whether the loss is worse than a plainly harmful error would make it."""
    few = np.s_[:: max(min(expected.size // _MOST_VALUES, len(expected) // _FEWEST_FOR_CHANCE), 1)]
    expected, actual = expected[few], actual[few]
    if len(expected) < _FEWEST_FOR_CHANCE:
        return ""
    others = np.random.default_rng(0).permutation(expected)
    least, harmful = loss(expected, expected), loss(expected, expected + _HARMFUL_BLEND * (others - expected))
    # The loss allows it only if it takes its own outputs as targets, and is least there.
    nudged = (loss(expected, expected * np.float32(factor)) for factor in (0.98, 1.02))
    if not (harmful > least and all(value >= least for value in nudged)):
        return ""
    rise = loss(expected, actual) - least
    if rise <= harmful - least:
        return ""
    return f"has a loss of {least + rise:.4g} against the float model's outputs, where those have {least:.4g}"
