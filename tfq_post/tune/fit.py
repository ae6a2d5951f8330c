"""Fitting one layer, so that from its quantized inputs it gives the float model's outputs.

Arrays are [groups, rows, features]. The rows of a sample are adjacent.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tfq_post.affine import Range

# Strengths of the pull toward the original weights, as multiples of inputs / rows.
_RIDGES = (3.0, 0.3, 0.03)
_CHECKED_SHARE = 4
# The same pull for rounding, which must not hide its errors where these rows merely happen to be blind.
_ROUNDING_RIDGE, _LEAST_RIDGE = 0.1, 0.002


@dataclass
class LayerData:
    inputs: np.ndarray  # centred
    means: np.ndarray  # [groups, 1, inputs]
    targets: np.ndarray  # within `window`
    window: Range  # outputs beyond it are clamped, so errors out there cost nothing
    sample_count: int

    def residuals(self, weights: np.ndarray, centred_bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What the outputs lack, and which of them that matters for."""
        outputs = self.inputs @ weights.swapaxes(1, 2)
        outputs += centred_bias
        low, high = map(np.float32, self.window)
        matters = (np.maximum(outputs, self.targets) > low) & (np.minimum(outputs, self.targets) < high)
        np.subtract(self.targets, outputs, out=outputs)
        outputs *= matters
        return outputs, matters

    def bias_change(self, weights: np.ndarray, centred_bias: np.ndarray) -> np.ndarray:
        """The mean residual where it matters, shrunk if it is small against its own sampling error."""
        residuals, matters = self.residuals(weights, centred_bias)
        by_sample = residuals.reshape(len(residuals), self.sample_count, -1, residuals.shape[-1]).mean(2)
        mean = by_sample.mean(1, keepdims=True)
        doubt = by_sample.var(1, keepdims=True) / max(self.sample_count - 1, 1e-3)
        share = np.maximum(matters.mean(1, np.float32, keepdims=True), 0.02)
        return mean * np.maximum(1 - doubt / np.maximum(np.square(mean), 1e-36), 0) / share


def refit_weights(
    data: LayerData, weights: np.ndarray, centred_bias: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Better float weights by ridge regression, and the covariance under which to round them.

    The ridge is chosen on samples that the trial fits did not see. If none helps there, the weights stay.
    """
    residuals = data.residuals(weights, centred_bias)[0]
    residuals -= residuals.mean(1, keepdims=True)
    rows, width = data.inputs.shape[1:]
    cut = rows - rows // data.sample_count * (data.sample_count // _CHECKED_SHARE)
    parts = [(data.inputs[:, part], residuals[:, part]) for part in (np.s_[:cut], np.s_[cut:])]
    (fit_cov, fit_pull), (check_cov, check_pull) = (
        (x.swapaxes(1, 2) @ x, x.swapaxes(1, 2) @ e) for x, e in parts
    )
    covariance = fit_cov + check_cov
    chosen, best = 0.0, 0.0
    for ridge in _RIDGES if cut < rows else ():
        change = _solve(_damped(fit_cov, ridge * width / rows), fit_pull)
        gain = float(np.sum(change * (2 * check_pull - check_cov @ change)))
        if not gain > best:
            break
        chosen, best = ridge, gain
    if chosen:
        weights = weights + _solve(
            _damped(covariance, chosen * width / rows), fit_pull + check_pull
        ).swapaxes(1, 2)
    return weights, _for_rounding(covariance, rows)


def input_covariance(inputs: np.ndarray) -> np.ndarray:
    return _for_rounding(inputs.swapaxes(1, 2) @ inputs, inputs.shape[1])


def _for_rounding(covariance: np.ndarray, rows: int) -> np.ndarray:
    return _damped(covariance, _LEAST_RIDGE + _ROUNDING_RIDGE * covariance.shape[-1] / rows)


def _damped(covariance: np.ndarray, strength: float) -> np.ndarray:
    damped = covariance.copy()
    variances = np.einsum("gii->gi", damped)
    # Halfway between each input's own variance and the mean: a quiet input may be louder on unseen data.
    variances += max(strength, 1e-5) * (variances + variances.mean(-1, keepdims=True)) / 2 + 1e-20
    return damped


def _solve(covariance: np.ndarray, pull: np.ndarray) -> np.ndarray:
    return np.linalg.solve(covariance, pull)
