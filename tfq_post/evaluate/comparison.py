"""Float against quantized, on the same samples."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tfq_post.affine import Range, comparable, energy, sqnr
from tfq_post.data.samples import Sample
from tfq_post.evaluate.fidelity import Pair, as_rows, cosines, decisions, error_growth, fidelity, regrets
from tfq_post.evaluate.runner import Outputs
from tfq_post.evaluate.scores import ChangedSample, MetricScore, OutputScore
from tfq_post.evaluate.tasks import DECIDING, Task, labelled
from tfq_post.evaluate.verdict import output_problem

_MOST_CHANGED = 8  # as many as anyone reads


@dataclass
class Comparison:
    """The scores of one file. Those of several entries add up."""

    outputs: list[OutputScore] = field(default_factory=list)
    signal: float = 0.0
    noise: float = 0.0
    metrics: list[MetricScore] = field(default_factory=list)
    changed: list[ChangedSample] = field(default_factory=list)
    uncertainty: float = 0.0  # the standard error of `noise`, as a share of it
    task_uncertainty: float = 0.0  # the same for `task_distortion`
    tasks: list[Task] = field(default_factory=list)  # of the outputs

    @property
    def sqnr(self) -> float:
        """Over all outputs of all samples."""
        return sqnr(self.signal, self.noise)

    @property
    def distortion(self) -> float:
        """Noise over signal, with every output counting alike however large its values."""
        return sum(10 ** (-output.sqnr / 10) for output in self.outputs) / max(len(self.outputs), 1)

    @property
    def task_distortion(self) -> float:
        """The same in each task's own terms, and without state."""
        figures = [output.task_sqnr for output in self.outputs if output.task_sqnr is not None]
        return sum(10 ** (-figure / 10) for figure in figures) / len(figures) if figures else self.distortion

    @property
    def task_sqnr(self) -> float:
        """Of the worst output."""
        return min((output.task_sqnr for output in self.outputs if output.task_sqnr is not None), default=self.sqnr)

    @property
    def is_poor(self) -> bool:
        return any(output.problem for output in self.outputs) or any(metric.has_fallen for metric in self.metrics)

    @property
    def problems(self) -> list[str]:
        """What makes it poor."""
        outputs = [f"output {output.name!r} {output.problem}" for output in self.outputs if output.problem]
        fallen = [metric for metric in self.metrics if metric.has_fallen]
        return outputs + [f"{m.name} goes from {m.original:.4g} to {m.quantized:.4g}" for m in fallen]

    def __add__(self, other: Comparison) -> Comparison:
        return Comparison(
            self.outputs + other.outputs,
            self.signal + other.signal,
            self.noise + other.noise,
            self.metrics + other.metrics,
            (self.changed + other.changed)[: 2 * _MOST_CHANGED],
            max(self.uncertainty, other.uncertainty),
            max(self.task_uncertainty, other.task_uncertainty),
            self.tasks + other.tasks,
        )


def compare_outputs(
    names: Sequence[str], samples: Sequence[Sample], expected: Outputs, actual: Outputs, tasks: Sequence[Task] = ()
) -> Comparison:
    """Rare samples come last, and count only in the decisions."""
    numeric = [i for i, value in enumerate(expected[0]) if value.dtype.kind in "biuf"]
    typical = sum(not sample.is_rare for sample in samples)
    signal, noise = np.zeros((2, typical, len(names)))
    found = Comparison(tasks=[tasks[i] for i in numeric if tasks])
    for i in numeric:
        pairs, is_real = [comparable(w[i], g[i]) for w, g in zip(expected, actual)], expected[0][i].dtype.kind == "f"
        signal[:, i] = [energy(want) for want, _ in pairs[:typical]]
        noise[:, i] = [energy(got - want) for want, got in pairs[:typical]]
        found.outputs.append(score := _score(names[i], pairs[:typical], is_real))
        score.sqnr = sqnr(signal[:, i].sum(), noise[:, i].sum())
        score.task = tasks[i].kind if tasks else ""
        if score.task not in ("", "state") and any(want.size for want, _ in pairs[:typical]):
            if score.task in ("regression", "image") and not tasks[i].is_guess:
                _add_error_growth(score, *(labelled(samples, outputs, i) for outputs in (expected, actual)))
            uncertainty = _judge(score, tasks[i], as_rows(pairs), typical, is_real)
            found.task_uncertainty = max(found.task_uncertainty, uncertainty)
    for index in np.argsort(-noise.sum(1), kind="stable")[:_MOST_CHANGED].tolist():
        classes = [_top_class(outputs[index][numeric[0]]) if numeric else None for outputs in (expected, actual)]
        figure = sqnr(signal[index].sum(), noise[index].sum())
        found.changed.append(ChangedSample(samples[index].number, figure, *classes))
    found.signal, found.noise = float(signal.sum()), float(noise.sum())
    found.uncertainty = float(noise.sum(1).std() * typical**0.5 / max(noise.sum(), 1e-300))
    return found


def _score(name: str, pairs: list[Pair], is_real: bool) -> OutputScore:
    first = pairs[0][0]
    agreement = None
    if not is_real:
        agreement = _share(pairs, lambda values: values)
    elif first.ndim and first.shape[-1] > 1:
        agreement = _share(pairs, lambda values: values.argmax(-1))
    largest = max(float(np.abs(got - want).max(initial=0)) for want, got in pairs)
    varies = [any(not np.array_equal(pair[side], pairs[0][side]) for pair in pairs) for side in (0, 1)]
    return OutputScore(name, 0.0, agreement, largest if largest < 3e38 else 3e38, is_constant=varies == [True, False])


def _add_error_growth(score: OutputScore, before: Pair | None, after: Pair | None) -> None:
    if not before or not after:
        return
    parts = [*before, after[1]]
    # With no axis of channels, an image's columns are pixels.
    if score.task == "image" and before[1].ndim <= 3:
        parts = [part.ravel() for part in parts]
    if (growth := error_growth(*parts)) is not None:
        score.error_growth = min(float(growth.max()), 3e38)


def _judge(score: OutputScore, task: Task, rows: list[Pair], typical: int, is_real: bool) -> float:
    """Fill in the task's figures, and return their uncertainty."""
    counts, has_classes = decisions(task, rows, is_real), task.kind == "classification" and is_real
    lost = np.array([regrets(task, *pair).mean() for pair in rows[:typical] if pair[0].size]) if has_classes else None
    if task.is_logits and not task.is_guess:
        rows = _clipped_alike(rows)
    even = [pair for pair in rows[:typical] if pair[0].size]
    # Rare samples hold nearly all the signal of a rare event.
    is_event = task.kind in DECIDING and not task.is_guess
    # With no positive to go by, logits can only be judged by their values.
    by_values = not is_real or (is_event and task.is_logits and counts and not counts.positives.any())
    found = fidelity(Task("image") if by_values else task, rows if is_event else even)
    score.task_sqnr, score.task_sqnr_interval, uncertainty, score.column = found
    if counts:
        score.positives, _, score.misses, score.false_alarms = (int(part.sum()) for part in counts)
    if task.kind == "embedding":
        score.cosine = float(np.nan_to_num(np.mean([cosines(*pair).mean() for pair in even])))
    score.problem = output_problem(task, score, counts, lost, sum(len(want) for want, _ in even))
    return uncertainty


def _clipped_alike(rows: list[Pair]) -> list[Pair]:
    """Where the quantized logits end is no error in itself: what it costs shows in the decisions."""
    ends = Range.union(Range.of(got) for _, got in rows)
    return [(np.clip(want, *ends), got) for want, got in rows] if ends.low < ends.high else rows


def _share(pairs: list[Pair], decide: Callable[[np.ndarray], np.ndarray]) -> float:
    same = [np.ravel(decide(want) == decide(got)) for want, got in pairs if want.size]
    return float(np.concatenate(same).mean()) if same else 1.0


def _top_class(values: np.ndarray) -> int | None:
    return int(values.argmax()) if values.size > 1 and values.size == values.shape[-1] else None
