"""Scoring candidate files against the float model, whose own outputs are computed once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tfq_post.calibrate.samples import Interface, Sample
from tfq_post.graph.model import Model
from tfq_post.progress import stage
from tfq_post.validate.compare import Comparison, choose_metric, compare_outputs
from tfq_post.validate.metrics import Metric
from tfq_post.validate.runner import Outputs, Runner

Samples = Mapping[int, Sequence[Sample]]  # by the entry's position in the model


@dataclass(frozen=True, eq=False)
class Written:
    """A model and its bytes."""

    model: Model
    content: bytes | Path


class Judge:
    def __init__(
        self,
        reference: Written,
        interfaces: Sequence[Interface],
        asked_metric: str | Callable | None = None,
        compiled_metric: Metric | None = None,
    ) -> None:
        self.reference, self.interfaces = reference, interfaces
        self.asked_metric, self.compiled_metric = asked_metric, compiled_metric
        self._expected: dict[tuple, list] = {}

    def run(
        self, written: Written, entry: int, samples: Sequence[Sample], kernels: str = "xnnpack"
    ) -> Outputs:
        with stage("Validating", len(samples)) as advance:
            return Runner(written.content, written.model, entry, self.interfaces[entry], kernels).run(
                samples, advance
            )

    def expected(self, entry: int, samples: Sequence[Sample]) -> Outputs:
        if any(sample.continues for sample in samples):
            key = tuple(map(id, samples))
            if key not in self._expected:
                self._expected[key] = [samples, self.run(self.reference, entry, samples)]
            return self._expected[key][1]
        if fresh := [sample for sample in samples if (id(sample),) not in self._expected]:
            # Keeping the sample alive keeps its id from being reused.
            for sample, outputs in zip(fresh, self.run(self.reference, entry, fresh)):
                self._expected[id(sample),] = [sample, outputs]
        return [self._expected[id(sample),][1] for sample in samples]

    def score(
        self, written: Written, samples: Samples, kernels: str = "xnnpack", with_metric: bool = False
    ) -> Comparison:
        total = Comparison()
        for entry, drawn in samples.items():
            if drawn:
                total += self.compare(entry, drawn, self.run(written, entry, drawn, kernels), with_metric)
        return total

    def compare(
        self, entry: int, samples: Sequence[Sample], actual: Outputs, with_metric: bool
    ) -> Comparison:
        expected = self.expected(entry, samples)
        metric = (
            choose_metric(self.asked_metric, self.compiled_metric, samples, expected) if with_metric else None
        )
        names = self.reference.model.entries[entry].output_names
        prefix = f"{self.reference.model.entries[entry].key}/" if len(self.interfaces) > 1 else ""
        return compare_outputs([prefix + name for name in names], samples, expected, actual, metric)
