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
_STACKED_VALUES, _MOST_STACKED = 1 << 18, 32
_LARGEST = float(np.finfo(np.float32).max)


@functools.lru_cache(maxsize=256)
def _picks(size: int) -> np.ndarray:
    """Where a histogram looks. It depends on the size alone, so that shards agree."""
    return np.sort(np.random.default_rng(size).integers(0, size, _VALUES_PER_SAMPLE))


class _Stack:
    """One tensor's values from several runs. Small ones wait here, since NumPy calls cost more than they do."""

    def __init__(self, shape: tuple[int, ...], size: int) -> None:
        self.values = np.empty((min(_STACKED_VALUES // size, _MOST_STACKED), *shape), np.float32)
        self.indices: list[int] = []


class _Tally:
    """One thread's running statistics."""

    def __init__(self, samples: Sequence[Sample], snapshots: Snapshots | None, layers: Mapping[Tensor, str]) -> None:
        self.samples, self.snapshots, self.layers = samples, snapshots, layers
        self.index = 0
        self.stacks: dict[Tensor, _Stack] = {}
        self.pending: dict[Tensor, list[tuple[float, float, np.ndarray]]] = defaultdict(list)
        self.tensors: dict[str, TensorStatistics] = {}

    def observe(self, tensor: Tensor, value: np.ndarray) -> None:
        if not 0 < value.size <= _STACKED_VALUES // 2:
            self._note(tensor, [self.index], value[None])
            return
        stack = self.stacks.get(tensor)
        if stack is None or stack.values.shape[1:] != value.shape:
            self._empty(tensor)
            stack = self.stacks[tensor] = _Stack(value.shape, value.size)
        stack.values[len(stack.indices)] = value
        stack.indices.append(self.index)
        if len(stack.indices) == len(stack.values):
            self._empty(tensor)

    def finish(self) -> dict[str, TensorStatistics]:
        for tensor in self.stacks:
            self._empty(tensor)
        for tensor in list(self.pending):
            self._settle(tensor)
        return self.tensors

    def _empty(self, tensor: Tensor) -> None:
        if (stack := self.stacks.get(tensor)) and stack.indices:
            self._note(tensor, stack.indices, stack.values[: len(stack.indices)])
            stack.indices = []

    def _note(self, tensor: Tensor, indices: list[int], values: np.ndarray) -> None:
        if not values.size:
            return
        flat = values.reshape(len(values), -1)
        extremes = self.snapshots.record(indices, tensor, values) if self.snapshots else None
        low, high = extremes or (flat.min(), flat.max())
        if low != low:
            number = self.samples[indices[np.isnan(flat).any(1).argmax()]].number
            raise QuantizationError(
                f"The float model computes NaN at {self.layers.get(tensor, tensor.name)!r} on sample {number}. "
                "Check that the weights are finite and that the data is preprocessed as in training."
            )
        size, notes = flat.shape[1], self.pending[tensor]
        notes.append((low, high, flat.take(_picks(size), 1).ravel() if size > _VALUES_PER_SAMPLE else flat.flatten()))
        if len(notes) * len(values) >= _PENDING_RUNS:
            self._settle(tensor)

    def _settle(self, tensor: Tensor) -> None:
        lows, highs, values = zip(*self.pending.pop(tensor))
        extent = Range(float(min(lows)), float(max(highs))).clamp(Range(-_LARGEST, _LARGEST))
        found = TensorStatistics(tensor.name, extent, Histogram.of(np.concatenate(values)))
        self.tensors[tensor.key] = self.tensors[tensor.key] + found if tensor.key in self.tensors else found


def measure(
    model: Model, fingerprint: str, samples: Mapping[Graph, Sequence[Sample]], snapshots: Mapping[Graph, Snapshots]
) -> Statistics:
    program = Program(model, lambda tensor: tensor.is_activation)
    layers = {tensor: op.layer for tensor, op in model.producers().items()}
    statistics = Statistics(fingerprint)
    for graph in filter(samples.__contains__, model.graphs):
        drawn = samples[graph]
        tallies = _measure_entry(program, graph, drawn, snapshots.get(graph), layers)
        parts = [Statistics(fingerprint, 0, tensors) for tensors in tallies]
        statistics = statistics.merge(Statistics(fingerprint, len(drawn)), *parts)
    return statistics


def _measure_entry(
    program: Program, graph: Graph, samples: Sequence[Sample], snapshots: Snapshots | None, layers: Mapping[Tensor, str]
) -> list[dict[str, TensorStatistics]]:
    sequences = sequences_of(samples)
    firsts = np.cumsum([0, *map(len, sequences)]).tolist()

    def work(positions: Iterator[int]) -> dict[str, TensorStatistics]:
        tally = _Tally(samples, snapshots, layers)
        tracer = Tracer(program, tally.observe)
        for position in positions:
            tracer.reset()
            for step, sample in enumerate(sequences[position]):
                tally.index = firsts[position] + step
                tracer.run(graph, sample.inputs)
                advance()
        return tally.finish()

    with stage("Calibrating", len(samples)) as advance:
        return share_out(work, len(sequences), program.workers)
