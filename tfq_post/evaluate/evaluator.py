"""Scoring candidate files against the float model, whose own outputs are computed once."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from tfq_post.data.samples import Interface, Sample, sequences_of
from tfq_post.data.splits import Split
from tfq_post.evaluate.comparison import Comparison, compare_outputs
from tfq_post.evaluate.metric_choice import MetricChoice
from tfq_post.evaluate.runner import Outputs, Runner
from tfq_post.evaluate.tasks import Task, infer_tasks, labelled
from tfq_post.frontend.source import Source
from tfq_post.graph.model import Model
from tfq_post.graph.names import output_labels
from tfq_post.graph.slices import runnable
from tfq_post.graph.write import write_model
from tfq_post.progress import stage
from tfq_post.runtime.image import LARGE_MODEL

Samples = Sequence[Sequence[Sample]]  # by the entry's position in the model


@dataclass(frozen=True, eq=False)
class ModelFile:
    """A model and its bytes."""

    model: Model
    content: bytes | Path
    # Outputs already computed, by the ids of a sequence's samples, which are kept so that no id is reused.
    known: dict[tuple, tuple[list[Sample], Outputs]] = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluator:
    """Runs files on samples, and compares their outputs with the reference's."""

    reference: ModelFile
    interfaces: Sequence[Interface]
    metric_choice: MetricChoice = field(default_factory=MetricChoice)
    tasks: Sequence[Sequence[Task]] = ()  # by entry; without them, only the plain figures are measured

    @staticmethod
    def of(source: Source, canonical: Model, splits: Sequence[Split], metric_choice: MetricChoice) -> Evaluator:
        """Scores against the model as the user gave it, so that a fault in any pass would show."""
        reference, stored = ModelFile(source.model, source.content), (t.params for t in source.model.tensors())
        # The interpreter has no kernels for some kinds of fake-quant, which run only once folded.
        if canonical.unrunnable or any(p and (p.axis is not None or p.dtype not in ("int8", "uint8")) for p in stored):
            reference = ModelFile(model := runnable(canonical), write_model(model))
        return Evaluator(reference, [split.interface for split in splits], metric_choice)

    def with_tasks(self, splits: Sequence[Split], stated: Mapping[str, str], pinned: Collection[str] = ()) -> Evaluator:
        """`stated` are the user's tasks by output, and `pinned` the names and globs that the user gave ranges."""
        compiled, tasks = self.metric_choice.compiled, []
        for number, (entry, split) in enumerate(zip(self.reference.model.entries, splits)):
            samples, losses = split.for_tasks, compiled.losses if compiled else {}
            found = infer_tasks(entry, split.interface, samples, self.expected(number, samples), losses, stated)
            tasks.append([_as_pinned(name, task, pinned) for name, task in zip(entry.output_names, found)])
        return replace(self, tasks=tasks)

    def check_metric_names(self) -> None:
        self.metric_choice.check_names([label for labels in output_labels(self.reference.model) for label in labels])

    @property
    def is_large(self) -> bool:
        """Such a model has no memory to spare for doing two things at once."""
        return self.reference.model.constant_bytes() > LARGE_MODEL

    def with_state(self, entry: int, samples: Sequence[Sample]) -> list[Sample]:
        """Each step of a stream as a sample of its own, with the state that the float model had there."""
        feedback = self.interfaces[entry].feedback
        if not samples or not any(samples[0].kept[position] is None for position in feedback):
            return list(samples)
        outputs, filled = self.expected(entry, samples), []
        for index, sample in enumerate(samples):
            kept = list(sample.kept)
            for position, source in feedback.items():
                if kept[position] is None:
                    kept[position] = (
                        outputs[index - 1][source] if sample.continues else np.zeros_like(outputs[index][source])
                    )
            filled.append(replace(sample, kept=tuple(kept), continues=False))
        return filled

    def run(self, written: ModelFile, entry: int, samples: Sequence[Sample], kernels: str = "xnnpack") -> Outputs:
        sequences = {(kernels, *map(id, sequence)): sequence for sequence in sequences_of(samples)}
        if fresh := {key: sequence for key, sequence in sequences.items() if key not in written.known}:
            pending = [sample for sequence in fresh.values() for sample in sequence]
            runner = Runner(written.content, written.model, entry, self.interfaces[entry], kernels)
            with stage("Validating", len(pending)) as advance:
                outputs = iter(runner.run(pending, advance))
            written.known.update({key: (part, [next(outputs) for _ in part]) for key, part in fresh.items()})
        return [each for part in sequences_of(samples) for each in written.known[(kernels, *map(id, part))][1]]

    def expected(self, entry: int, samples: Sequence[Sample]) -> Outputs:
        return self.run(self.reference, entry, samples)

    def score(
        self, written: ModelFile, samples: Samples, kernels: str = "xnnpack", with_metric: bool = False
    ) -> Comparison:
        total = Comparison()
        for entry, drawn in enumerate(samples):
            if drawn:
                total += self.compare(entry, drawn, self.run(written, entry, drawn, kernels), with_metric)
        return total

    def compare(self, entry: int, samples: Sequence[Sample], actual: Outputs, with_metric: bool) -> Comparison:
        expected = self.expected(entry, samples)
        names, tasks = output_labels(self.reference.model)[entry], self.tasks[entry] if self.tasks else ()
        comparison = compare_outputs(names, samples, expected, actual, tasks)
        if with_metric:
            pairs = {i: pair for i in range(len(names)) if (pair := labelled(samples, expected, i))}
            for metric in self.metric_choice.metrics(names, tasks, pairs):
                after = labelled(samples, actual, metric.output)
                score = after and metric.score(names[metric.output], *pairs[metric.output], after[1])
                comparison.metrics += [score] if score else []
        return comparison


def _as_pinned(name: str, task: Task, pinned: Collection[str]) -> Task:
    """Whoever pins the range of what looks like logits knows that the depths are of no use."""
    is_pinned = any(pattern == name or fnmatchcase(name, pattern) for pattern in pinned)
    return task._replace(is_guess=False) if task.is_logits and is_pinned else task
