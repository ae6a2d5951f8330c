"""Rounding weights so that the layer's output, not each weight, changes least.

The cost of an error e in a row of weights is e H e', with H the Hessian: the covariance of the layer's inputs.
Weights are [groups, outputs, inputs], and H is [groups, inputs, inputs].
"""

from itertools import zip_longest

import numpy as np

from tfq_post.tune.algebra import cholesky, diagonal, transposed

_RUN_SHARE = 32  # costs under 0.3 dB against one column at a time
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


def with_zeros_kept(steps: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A step for each weight. That of a pruned one is so large that no feedback can move it off zero."""
    return np.where(weights == 0, np.float32(1e20), steps)


class Rounder:
    """Each column's error goes to the columns not yet rounded (GPTQ).

    With H = U D U' and U unit upper triangular, the cost is the sum over columns k of D_k (e U)_k^2, and
    (e U)_k depends only on columns up to k. So each column is rounded to make its own term smallest.
    """

    def __init__(self, covariance: np.ndarray) -> None:
        self.order, self.runs = _rounding_order(diagonal(covariance).mean(0))
        self.feedback = feedback_of(covariance, self.order)
        self.inverses = [np.linalg.inv(self.feedback[:, run, run]) for run in self.runs if run.stop - run.start > 1]

    def codes(self, weights: np.ndarray, steps: np.ndarray, limits: tuple[int, int]) -> np.ndarray:
        """Integers, as floats."""
        exact = transposed(weights).take(self.order, 1)
        # Where a row has one step, counting in steps saves dividing by it run after run.
        by_column = transposed(steps)[:, self.order] if steps.shape[-1] > 1 else None
        exact /= transposed(steps) if by_column is None else 1
        codes, errors = np.empty_like(exact), np.empty_like(exact)
        for run, inverse in zip_longest(self.runs, self.inverses):
            aims = self.feedback[:, run, : run.start] @ errors[:, : run.start]
            if inverse is not None:
                aims = inverse @ aims
            aims += exact[:, run]
            if by_column is None:
                codes[:, run] = _nearest(aims, limits)
            else:
                codes[:, run] = _nearest(aims / by_column[:, run], limits)
                aims = codes[:, run] * by_column[:, run]
            np.subtract(exact[:, run], aims, out=errors[:, run])
        return transposed(codes.take(np.argsort(self.order), 1))


def feedback_of(costs: np.ndarray, order: np.ndarray) -> np.ndarray:
    """U', in that order: row k says how much of each earlier error the k-th should make up for."""
    root = cholesky(costs.take(order[::-1], 1).take(order[::-1], 2))
    root /= diagonal(root)[:, None, :].copy()
    return np.ascontiguousarray(transposed(root)[:, ::-1, ::-1])


def _rounding_order(variances: np.ndarray) -> tuple[np.ndarray, list[slice]]:
    """The order of the columns, and the runs of it that are rounded at once.

    The inputs that matter most go first, while there is most left to compensate with. The columns of a
    run do not make up for each other, which costs little while they are a small share of those left.
    """
    edges = [0]
    while (left := len(variances) - edges[-1]) > 0:
        edges.append(edges[-1] + max(left // _RUN_SHARE, 1))
    return np.argsort(-variances, kind="stable"), list(map(slice, edges, edges[1:]))


def _nearest(values: np.ndarray, limits: tuple[int, int]) -> np.ndarray:
    np.rint(values, out=values)
    return np.minimum(np.maximum(values, limits[0], out=values), limits[1], out=values)
