"""A histogram with bins fixed in advance, so that counts merge exactly and in any order."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

# A bin is a float32's sign, exponent and top five mantissa bits: at most 3% wide.
_DROPPED_BITS = 18
BIN_COUNT = 1 << (32 - _DROPPED_BITS)
# About how many of a tensor's values are counted in each run.
VALUES_PER_RUN = 1024


def bins_of(values: np.ndarray) -> np.ndarray:
    return values.view(np.uint32) >> _DROPPED_BITS


@dataclass(frozen=True, eq=False)
class Histogram:
    bins: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    counts: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    @staticmethod
    def of(values: np.ndarray) -> Histogram:
        return Histogram.counting(bins_of(values))

    @staticmethod
    def counting(bins: np.ndarray) -> Histogram:
        return Histogram._of_counts(np.bincount(bins.ravel()))

    @staticmethod
    def _of_counts(counts: np.ndarray) -> Histogram:
        filled = np.flatnonzero(counts > 0)
        return Histogram(filled, counts[filled])

    def __add__(self, other: Histogram) -> Histogram:
        counts = np.zeros(BIN_COUNT, np.int64)
        for part in (self, other):
            counts[part.bins] += part.counts
        return Histogram._of_counts(counts)

    def __eq__(self, other: object) -> bool:
        same_bins = isinstance(other, Histogram) and np.array_equal(self.bins, other.bins)
        return same_bins and np.array_equal(self.counts, other.counts)  # type: ignore[attr-defined]

    def points(self, per_bin: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Values spread evenly over each bin, in rising order, and the count that each stands for."""
        offsets = ((np.arange(per_bin) + 0.5) / per_bin * (1 << _DROPPED_BITS)).astype(np.int64)
        values = ((self.bins[:, None] << _DROPPED_BITS) + offsets).astype(np.uint32).view(np.float32).ravel()
        order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
        return values[order].astype(np.float64), np.repeat(self.counts / per_bin, per_bin)[order]
