"""Fitting one layer, so that from its quantized inputs it gives the float model's outputs.

Weights are [groups, outputs, inputs], biases [groups, 1, outputs], and data [groups, rows, features].
The samples come in a fixed number of folds, which threads share out and the ridge is chosen on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg.lapack import sposv

from tfq_post.affine import Range

Map = Callable[[Callable[[Any], Any], Iterable], Iterable]

# Strengths of the pull toward the original weights, as multiples of inputs / rows.
_RIDGES = (3.0, 0.3, 0.03)
# The same pull for rounding, which must not hide its errors where these rows merely happen to be blind.
_ROUNDING_RIDGE, _LEAST_RIDGE = 0.2, 0.002
_RAREST_SHARE = 0.02


@dataclass
class Fold:
    inputs: np.ndarray  # centred; the rows of a sample are adjacent
    means: np.ndarray  # [groups, 1, inputs]
    targets: np.ndarray  # within `window`
    window: Range  # outputs beyond it are clamped, so errors out there cost nothing
    sample_count: int

    def residuals(self, weights: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What the outputs lack, and where that matters."""
        outputs = self.inputs @ weights.swapaxes(1, 2)
        outputs += self.means @ weights.swapaxes(1, 2) + bias
        low, high = map(np.float32, self.window)
        matters = ((outputs > low) | (self.targets > low)) & ((outputs < high) | (self.targets < high))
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
            share = matters.view(np.uint8).sum(1, np.uint32, keepdims=True) / matters.shape[1]
            return residuals.reshape(len(residuals), fold.sample_count, -1, residuals.shape[-1]).mean(2), share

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
    if len(covariance) > 1 or len(pull[0]) < 200:
        return np.linalg.solve(covariance, pull)
    # NumPy would use LU in float64, which is several times slower.
    _, solution, failed = sposv(covariance[0].T, pull[0], overwrite_a=True)
    return np.zeros_like(pull) if failed else solution[None]
