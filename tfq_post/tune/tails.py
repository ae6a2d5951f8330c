"""Where to end a range, judged from each sample's extreme value.

The largest value seen is a poor end: with few values per sample, unseen data exceeds it often, and with
many, it is a freak that costs every other value precision. So the tail of the squared extremes is fitted
as exponential, and the range ends where the expected clipping error balances the rounding error.
"""

from __future__ import annotations

import numpy as np

_TAIL_SHARE = 0.1
# Neighbouring values tend to be clipped together.
_CLUSTER = 2


def balanced_ends(
    lows: np.ndarray, highs: np.ndarray, values_per_sample: int, steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """From extremes shaped [samples, ...], the two ends for each column."""
    lows, highs = lows.astype(np.float64), highs.astype(np.float64)
    centre = np.median(lows + highs, axis=0) / 2
    # Values that are all on one side, as after a ReLU, have their tail measured from 0.
    centre = np.where(
        lows.min(0) >= 0, np.minimum(lows.min(0), centre), np.where(highs.max(0) <= 0, highs.max(0), centre)
    )
    span = np.maximum(highs.max(0) - lows.min(0), 1e-30)
    reaches = [
        _reach(np.maximum(side, 0), span, values_per_sample, steps)
        for side in (centre - lows, highs - centre)
    ]
    return centre - reaches[0], centre + reaches[1]


def _reach(extremes: np.ndarray, span: np.ndarray, values_per_sample: int, steps: int) -> np.ndarray:
    count = len(extremes)
    tail = min(max(round(_TAIL_SHARE * count), 5), count - 1)
    squares = np.square(np.sort(extremes, axis=0)[-tail - 1 :])
    if tail < 2:
        return np.sqrt(squares[-1])
    decay = (squares[1:] - squares[0]).mean(0)
    peak = np.maximum(np.sqrt(squares[-1]), 1e-30)
    share = tail / count * min(_CLUSTER, values_per_sample) / values_per_sample
    odds = share * decay / (2 * peak) * 12 * steps**2 / span
    reach = squares[0] + decay * np.log(np.maximum(odds, 1))
    # Extremes that crowd together near the top mean a bounded quantity, with nothing beyond.
    top = min(tail, 4)
    return np.sqrt(np.minimum(reach, squares[-1] + 3 * (squares[-1] - squares[-1 - top])))
