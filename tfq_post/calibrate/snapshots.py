"""What tuning needs to know of the float model's activations, noted during calibration.

Whole activations would not fit in memory. A tensor is seen as rows of channels (one row per pixel or
time step), and each sample leaves its extremes by channel and a few rows from known positions.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfq_post.graph.model import Graph, Op, Tensor
from tfq_post.ops.spec import Weighted
from tfq_post.ops.table import weighted_slots

_MOST_VALUES = 64 << 20
# Beyond these, further samples only add to the statistics, so that memory does not grow with them.
_ENOUGH_SAMPLES, _MOST_EXTREMES = 256, 2 << 20
_RANGE_VALUES = 1 << 16
_ROWS_PER_WEIGHT = 32
_FEWEST_ROWS, _FEWEST_DEPTHWISE_ROWS = 4096, 512
_MOST_PATCH_VALUES = 8 << 20


@dataclass(frozen=True)
class Snapshot:
    recorded: np.ndarray  # [samples, rows kept, channels]
    lows: np.ndarray  # [samples, channels]
    highs: np.ndarray
    rescaling: tuple[np.ndarray, np.ndarray] | None = None  # factor and shift, applied as rows are read

    def rescaled(self, factor: np.ndarray, shift: np.ndarray) -> Snapshot:
        return Snapshot(self.recorded, (self.lows - shift) * factor, (self.highs - shift) * factor, (factor, shift))

    def positions(self, row_count: int) -> np.ndarray:
        """[samples, rows kept]: where the rows come from, in a tensor that has this many."""
        return row_positions(row_count, *self.recorded.shape[:2])

    def rows(self, samples: slice, columns: slice) -> np.ndarray:
        """[rows, channels], from these samples and these of each one's rows."""
        rows = self.recorded[samples, columns]
        if self.rescaling:
            # NumPy is slow on short rows, so a sample's are taken as one.
            factor, shift = (np.tile(part, rows.shape[1]) for part in self.rescaling)
            rows = rows.reshape(len(rows), -1)
            rows = (rows - shift) * factor if shift.any() else rows * factor
        return rows.reshape(-1, self.recorded.shape[-1])

    def columns_for(self, rows: int, samples: int) -> slice:
        """The columns that give about this many rows over so many samples."""
        return np.s_[:: max(self.recorded.shape[1] // math.ceil(max(rows, 1) / samples), 1)]

    def some_rows(self, rows: int) -> np.ndarray:
        return self.rows(np.s_[:], self.columns_for(rows, len(self.recorded)))


def rows_to_fit(op: Op, slots: Weighted) -> int:
    """How many of a layer's output rows are enough to fit its weights."""
    weights = op.input(slots.weights)
    fan_in = weights.size // weights.shape[slots.axis]
    if op.kind == "DEPTHWISE_CONV_2D":
        return max(min(_ROWS_PER_WEIGHT * fan_in, _MOST_PATCH_VALUES // weights.size), _FEWEST_DEPTHWISE_ROWS)
    return min(max(_ROWS_PER_WEIGHT * fan_in, _FEWEST_ROWS), _MOST_PATCH_VALUES // fan_in + 1)


@functools.lru_cache(maxsize=512)
def row_positions(row_count: int, sample_count: int, kept: int) -> np.ndarray:
    """Which rows each sample gives: one at random from each of `kept` equal stretches."""
    edges = np.arange(kept + 1) * row_count // kept
    jitter = np.random.default_rng(row_count).random((sample_count, kept))
    return edges[:-1] + (jitter * np.diff(edges)).astype(np.intp)


class Snapshots(dict[Tensor, Snapshot]):
    def __init__(self, graph: Graph, sample_count: int) -> None:
        tensors = [t for t in graph.tensors() if t.is_activation and t.shape and t.size and not t.is_variable]
        tensors = [tensor for tensor in tensors if not tensor.signature or tensor.signature[-1] != -1]
        channels = sum(tensor.shape[-1] for tensor in tensors)
        self.sample_count = sample_count = min(sample_count, max(_MOST_EXTREMES // max(channels, 1), _ENOUGH_SAMPLES))
        wanted = {tensor: _RANGE_VALUES // tensor.shape[-1] for tensor in tensors}
        for op in graph.ops:
            if (slots := weighted_slots(op)) and op.output in wanted:
                wanted[op.output] = max(wanted[op.output], rows_to_fit(op, slots))
        kept = {t: min(math.ceil(max(rows, 1) / sample_count), t.size // t.shape[-1]) for t, rows in wanted.items()}
        total = sample_count * sum(rows * tensor.shape[-1] for tensor, rows in kept.items())
        self._lay_out({tensor: max(rows * min(_MOST_VALUES, total) // total, 1) for tensor, rows in kept.items()})

    def side_by_side(self, tensors: Sequence[Tensor]) -> np.ndarray:
        """Move these snapshots, still empty, to one block with a row for each sample, so that one copy fills them."""
        return self._lay_out({t: self[t].recorded.shape[1] if t in self else 0 for t in tensors})

    def _lay_out(self, kept: dict[Tensor, int]) -> np.ndarray:
        """Each row of the block has all the recorded rows, then all the lows, then all the highs."""
        widths = [tensor.shape[-1] for tensor in kept]
        sizes = [rows * width for rows, width in zip(kept.values(), widths)] + 2 * widths
        # One block gets huge pages from the system, which are much quicker to touch for the first time.
        block = np.zeros((self.sample_count, sum(sizes)), np.float32)
        parts = np.split(block, np.cumsum(sizes[:-1], dtype=int), axis=1)
        for number, (tensor, rows) in enumerate(kept.items()):
            if rows:
                recorded, lows, highs = parts[number :: len(kept)]
                self[tensor] = Snapshot(recorded.reshape(self.sample_count, rows, -1), lows, highs)
        return block

    def record(self, indices: list[int], tensor: Tensor, values: np.ndarray) -> tuple[float, float] | None:
        """Note these samples' values, stacked, and return their extremes, which come free."""
        snapshot = self.get(tensor)
        wanted = bisect.bisect_left(indices, self.sample_count)
        if snapshot is None or not wanted:
            return None
        if wanted < len(indices):
            self.record(indices[:wanted], tensor, values[:wanted])
            return None
        count, channels = len(values), snapshot.recorded.shape[-1]
        if values.shape[1:][-1:] != (channels,):
            self.pop(tensor, None)
            return None
        rows = values[0].size // channels
        positions = snapshot.positions(rows)[indices] + np.arange(count)[:, None] * rows
        snapshot.recorded[indices] = values.reshape(-1, channels).take(positions, 0)
        # NumPy reduces long rows far quicker than short ones, so several go side by side first.
        wide = values.reshape(count, -1, channels * _rows_abreast(rows, channels))
        lows, highs = (
            each.reduce(each.reduce(wide, 1).reshape(count, -1, channels), 1) for each in (np.minimum, np.maximum)
        )
        snapshot.lows[indices], snapshot.highs[indices] = lows, highs
        return lows.min(), highs.max()


@functools.lru_cache(maxsize=512)
def _rows_abreast(row_count: int, channels: int) -> int:
    most = min(2048 // channels, math.isqrt(row_count)) if row_count > 16 else 1
    return next(count for count in range(max(most, 1), 0, -1) if row_count % count == 0)
