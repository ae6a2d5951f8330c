"""One pass of the samples through the float model, gathering statistics for every activation."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tfq_post.affine import Range
from tfq_post.calibrate.histogram import Histogram
from tfq_post.calibrate.samples import Sample, sequences_of
from tfq_post.calibrate.snapshots import Snapshots
from tfq_post.calibrate.statistics import Statistics, TensorStatistics
from tfq_post.errors import QuantizationError
from tfq_post.graph.model import Graph, Model, Tensor
from tfq_post.progress import stage
from tfq_post.runtime.tracer import Program, Tracer
from tfq_post.runtime.workers import share_out

_VALUES_PER_SAMPLE = 1024
_PENDING_RUNS = 128
_LARGEST = float(np.finfo(np.float32).max)


@functools.lru_cache(maxsize=256)
def _picks(size: int) -> np.ndarray:
    """Where a histogram looks. It depends on the size alone, so that shards agree."""
    return np.sort(np.random.default_rng(size).integers(0, size, _VALUES_PER_SAMPLE))


class _Tally:
    """One thread's running statistics."""

    def __init__(self, snapshots: Snapshots | None, layers: Mapping[Tensor, str]) -> None:
        self.snapshots = snapshots
        self.layers = layers
        self.index = self.number = 0
        self.pending: dict[Tensor, list[tuple[float, float, np.ndarray]]] = defaultdict(list)
        self.tensors: dict[str, TensorStatistics] = {}

    def observe(self, tensor: Tensor, value: np.ndarray) -> None:
        if not value.size:
            return
        flat = value.reshape(-1)
        extremes = self.snapshots.record(self.index, tensor, value) if self.snapshots else None
        low, high = extremes or (np.minimum.reduce(flat), np.maximum.reduce(flat))
        if low != low:
            raise QuantizationError(
                f"The float model computes NaN at {self.layers.get(tensor, tensor.name)!r} on sample {self.number}. "
                "Check that the weights are finite and that the data is preprocessed as in training."
            )
        runs = self.pending[tensor]
        runs.append(
            (low, high, flat.take(_picks(flat.size)) if flat.size > _VALUES_PER_SAMPLE else flat.copy())
        )
        if len(runs) == _PENDING_RUNS:
            self.settle(tensor)

    def settle(self, tensor: Tensor) -> None:
        lows, highs, values = zip(*self.pending.pop(tensor))
        extent = Range(float(min(lows)), float(max(highs))).clamp(Range(-_LARGEST, _LARGEST))
        found = TensorStatistics(tensor.name, extent, Histogram.of(np.concatenate(values)))
        self.tensors[tensor.key] = self.tensors[tensor.key] + found if tensor.key in self.tensors else found


def measure(
    model: Model,
    fingerprint: str,
    samples: Mapping[Graph, Sequence[Sample]],
    snapshots: Mapping[Graph, Snapshots],
) -> Statistics:
    program = Program(model, lambda tensor: tensor.is_activation)
    layers = {tensor: op.layer for tensor, op in model.producers().items()}
    statistics = Statistics(fingerprint)
    for graph, drawn in samples.items():
        tallies = _measure_entry(program, graph, drawn, snapshots.get(graph), layers)
        parts = [Statistics(fingerprint, 0, tally.tensors) for tally in tallies]
        statistics = statistics.merge(Statistics(fingerprint, len(drawn)), *parts)
    return statistics


def _measure_entry(
    program: Program,
    graph: Graph,
    samples: Sequence[Sample],
    snapshots: Snapshots | None,
    layers: Mapping[Tensor, str],
) -> list[_Tally]:
    sequences = sequences_of(samples)
    firsts = np.cumsum([0, *map(len, sequences)]).tolist()

    def work(positions: Iterator[int]) -> _Tally:
        tally = _Tally(snapshots, layers)
        tracer = Tracer(program, tally.observe)
        for position in positions:
            tracer.reset()
            for step, sample in enumerate(sequences[position]):
                tally.index, tally.number = firsts[position] + step, sample.number
                tracer.run(graph, sample.inputs)
                advance()
        for tensor in list(tally.pending):
            tally.settle(tensor)
        return tally

    with stage("Calibrating", len(samples)) as advance:
        return share_out(work, len(sequences), program.workers)
