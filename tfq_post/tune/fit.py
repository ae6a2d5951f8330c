"""Fitting one layer, so that from its quantized inputs it gives the float model's outputs.

Weights are [groups, outputs, inputs], biases [groups, 1, outputs], and data [groups, rows, features].
The samples come in a fixed number of folds, which threads share out and the ridge is chosen on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfq_post.affine import Range
from tfq_post.tune.algebra import Cholesky, add_to_rows, column_means, transposed

Map = Callable[[Callable[[Any], Any], Iterable], Iterable]

# Strengths of the pull toward the original weights, as multiples of inputs / rows.
_RIDGES = (3.0, 0.3, 0.03)
# The same pull for rounding, which must not hide its errors where these rows merely happen to be blind.
_ROUNDING_RIDGE, _LEAST_RIDGE = 0.2, 0.002
_RAREST_SHARE = 0.02


class Fold:
    def __init__(
        self, inputs: np.ndarray, step: float, zero: int, targets: np.ndarray, window: Range, sample_count: int
    ) -> None:
        """`inputs` are codes, with the rows of a sample adjacent. Outputs beyond `window` are clamped."""
        self.sample_count, self.abreast = sample_count, inputs.shape[1] // sample_count
        self.inputs = inputs.astype(np.float32, order="C")  # centred, below
        means = column_means(self.inputs)
        add_to_rows(self.inputs, -means, self.abreast)
        self.inputs *= np.float32(step)
        self.means = (means - np.float32(zero)) * np.float32(step)
        self.targets = np.clip(targets, *map(np.float32, window), order="C")
        # Each end that a target reaches, with the targets that do not.
        self.low, self.high = map(np.float32, window)
        self.above, self.below = self.targets > self.low, self.targets < self.high

    def residuals(self, weights: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What the outputs lack, and where that matters: not where output and target are clamped alike."""
        outputs = self.inputs @ transposed(weights)
        add_to_rows(outputs, self.means @ transposed(weights) + bias, self.abreast)
        matters = ((outputs > self.low) | self.above) & ((outputs < self.high) | self.below)
        np.subtract(self.targets, outputs, out=outputs)
        outputs *= matters
        return outputs, matters

    def covariance(self, columns: slice = np.s_[:]) -> np.ndarray:
        inputs = self.inputs[..., columns]
        return inputs.swapaxes(1, 2) @ inputs


@dataclass
class LayerData:
    folds: Sequence[Fold]
    map: Map

    @property
    def rows(self) -> int:
        return sum(fold.inputs.shape[1] for fold in self.folds)

    def rounding_covariance(self, columns: slice) -> np.ndarray:
        return self._for_rounding(sum(self.map(lambda fold: fold.covariance(columns), self.folds)))

    def _for_rounding(self, covariance: Any) -> np.ndarray:
        return _damped(covariance, _LEAST_RIDGE + _ROUNDING_RIDGE * covariance.shape[-1] / self.rows)

    def refit(self, weights: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Better float weights by ridge regression, and the covariance under which to round them.

        The ridge is chosen on a fold that the trial fits did not see. If none helps there, the weights stay.
        """

        def moments(fold: Fold) -> tuple[np.ndarray, np.ndarray]:
            return fold.covariance(), fold.inputs.swapaxes(1, 2) @ fold.residuals(weights, bias)[0]

        covariances, pulls = zip(*self.map(moments, self.folds))
        if len(self.folds) < 2:
            return weights, self._for_rounding(covariances[0])
        fit_covariance, fit_pull, size = sum(covariances[1:]), sum(pulls[1:]), weights.shape[-1] / self.rows
        chosen, best = 0.0, 0.0
        for ridge in _RIDGES:
            change = _solve(_damped(fit_covariance, ridge * size), fit_pull)
            gain = float(np.vdot(change, 2 * pulls[0] - covariances[0] @ change))
            if not gain > best:
                break
            chosen, best = ridge, gain
        covariance = fit_covariance + covariances[0]
        if chosen:
            change = _solve(_damped(covariance, chosen * size), fit_pull + pulls[0])
            weights = weights + change.swapaxes(1, 2)
        return weights, self._for_rounding(covariance)

    def corrected_bias(self, weights: np.ndarray, original: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """The bias for `weights` that leaves no mean error, as far as the samples can vouch for one."""
        means = sum(fold.means * np.float32(fold.inputs.shape[1] / self.rows) for fold in self.folds)
        bias = bias + means @ (original - weights).swapaxes(1, 2)

        def by_sample(fold: Fold) -> tuple[np.ndarray, np.ndarray]:
            residuals, matters = fold.residuals(weights, bias)
            shape = len(residuals), fold.sample_count, fold.abreast, -1
            counts = matters.view(np.uint8).reshape(shape).sum(1, np.uint32).sum(1, np.float32, keepdims=True)
            return column_means(residuals.reshape(shape))[:, :, 0], counts / matters.shape[1]

        parts, shares = zip(*self.map(by_sample, self.folds))
        errors = np.concatenate(parts, 1)
        mean = errors.mean(1, keepdims=True)
        doubt = errors.var(1, keepdims=True) / max(errors.shape[1] - 1, 1e-3)
        trust = np.maximum(1 - doubt / np.maximum(np.square(mean), 1e-36), 0)
        return bias + mean * trust / np.maximum(np.mean(shares, 0, np.float32), _RAREST_SHARE)


def _damped(covariance: Any, strength: float) -> np.ndarray:
    damped = covariance.copy()
    variances = np.einsum("gii->gi", damped)
    # Halfway between each input's own variance and the mean: a quiet input may be louder on unseen data.
    variances += max(strength, 1e-4) * (variances + variances.mean(-1, keepdims=True)) / 2 + 1e-20
    return damped


def _solve(covariance: np.ndarray, pull: Any) -> np.ndarray:
    try:
        return Cholesky(covariance).solve(pull)
    except np.linalg.LinAlgError:
        return np.zeros_like(pull)
