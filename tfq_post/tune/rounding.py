"""Rounding weights so that the layer's output, not each weight, changes least.

The cost of an error e in a row of weights is e H e', with H the covariance of the layer's inputs.
Weights are [groups, outputs, inputs], and H is [groups, inputs, inputs].
"""

from __future__ import annotations

import numpy as np

_BLOCK = 48
_SHRINKS = np.linspace(1, 0.45, 12, dtype=np.float32)


def search_steps(weights: np.ndarray, steps: np.ndarray, limits: tuple[int, int], importance: np.ndarray) -> np.ndarray:
    """The shrunk `steps` with the least squared error. Each covers a run of the last axis, kept as size 1."""
    best, least = steps, np.full(steps.shape, np.inf, np.float32)
    scaled = weights / steps
    for shrink in _SHRINKS:
        error = _nearest(scaled / shrink, limits)
        error *= shrink
        error -= scaled
        error *= error
        error *= importance
        cost = error.sum(-1, keepdims=True)
        best, least = np.where(cost < least, steps * shrink, best), np.minimum(cost, least)
    return best


def round_with_feedback(
    weights: np.ndarray, steps: np.ndarray, covariance: np.ndarray, limits: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Integer codes, as floats, and each row's cost. A column's error goes to those not yet rounded (GPTQ).

    With H = U D U' and U unit upper triangular, the cost is the sum over columns k of D_k (e U)_k^2, and
    (e U)_k depends only on columns up to k. So each column is rounded to make its own term smallest.
    """
    width = weights.shape[-1]
    # The inputs that matter most go first, while there is most left to compensate with.
    backwards = np.argsort(np.einsum("gii->gi", covariance).mean(0), kind="stable")
    order = backwards[::-1]
    root = np.linalg.cholesky(covariance.take(backwards, 1).take(backwards, 2)).astype(np.float32)[:, ::-1, ::-1]
    pivots = np.einsum("gii->gi", root)
    feedback = np.ascontiguousarray((root / pivots[:, None, :]).swapaxes(1, 2))
    exact = np.ascontiguousarray(weights.swapaxes(1, 2)[:, order])
    steps = np.broadcast_to(steps.swapaxes(1, 2), exact.shape)
    codes, errors, misses = (np.empty_like(exact) for _ in range(3))
    for start in range(0, width, _BLOCK):
        stop = min(start + _BLOCK, width)
        aims = misses[:, start:stop]
        np.add(exact[:, start:stop], feedback[:, start:stop, :start] @ errors[:, :start], out=aims)
        for k in range(start, stop):
            aim, step = aims[:, k - start], steps[:, order[k]]
            aim += (feedback[:, k : k + 1, start:k] @ errors[:, start:k])[:, 0]
            codes[:, k] = code = _nearest(aim / step, limits)
            code *= step
            np.subtract(exact[:, k], code, out=errors[:, k])
            aim -= code
    misses *= pivots[..., None]
    return codes[:, np.argsort(order)].swapaxes(1, 2), np.einsum("gio,gio->go", misses, misses)


def _nearest(values: np.ndarray, limits: tuple[int, int]) -> np.ndarray:
    np.rint(values, out=values)
    return np.minimum(np.maximum(values, limits[0], out=values), limits[1], out=values)
