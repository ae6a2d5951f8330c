"""Which metrics a report lists: the user's, the compiled ones, the one that a task calls for, and the loss."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from tfq_post.data.labels import are_class_numbers
from tfq_post.data.samples import Sample
from tfq_post.errors import QuantizationError, suggest
from tfq_post.evaluate.baseline import MetricBaseline
from tfq_post.evaluate.budget import Budget
from tfq_post.evaluate.loss import LossBaseline
from tfq_post.evaluate.metrics import Metric, name_of
from tfq_post.evaluate.observed import labelled
from tfq_post.evaluate.perplexity import PerplexityBaseline
from tfq_post.evaluate.predictor import Restructure
from tfq_post.evaluate.runner import Outputs
from tfq_post.evaluate.scores import DETECTION_METRICS, LOSS, METRIC_NAMES, METRICS, PERPLEXITY
from tfq_post.evaluate.structured import Structured, on_lists, structured_labels, structured_predictions
from tfq_post.evaluate.tasks.language import Language
from tfq_post.evaluate.tasks.task import Task
from tfq_post.frontend.compiled import Compiled, CompiledLoss


class Measure(NamedTuple):
    """A baseline, and how to take the predictions that it scores from a file's outputs."""

    baseline: MetricBaseline | LossBaseline | PerplexityBaseline
    predictions: Callable[[Outputs], np.ndarray | None]


@dataclass(frozen=True)
class MetricChoice:
    """All that calls for a metric."""

    asked: str | Callable | Mapping[str, str | Callable] | None = None  # as the option `metric`
    budget: Budget = field(default_factory=Budget)
    compiled: Compiled | None = None
    restructure: Restructure | None = None

    @property
    def losses(self) -> Mapping[int, CompiledLoss]:
        return self.compiled.losses if self.compiled else {}

    @property
    def by_key(self) -> Mapping[str, str | Callable]:
        """What the user asked for. A key is an output's name, the name to report, or empty."""
        if isinstance(self.asked, Mapping):
            return self.asked
        return {"": self.asked} if self.asked else {}

    def measures(
        self, names: Sequence[str], tasks: Sequence[Task], samples: Sequence[Sample], expected: Outputs
    ) -> list[Measure]:
        """For outputs with these names and tasks. The main metric comes first."""
        return _Measures(self, names, tasks, samples, expected).all()

    def check_names(self, outputs: Sequence[str], evaluated: Sequence[str] = ()) -> None:
        """Raise for a name in `metric` or `max_drop` that nothing could have, whatever the weights and the labels."""
        for key, metric in self.by_key.items():
            if key and key not in outputs and isinstance(metric, str) and key != metric and len(outputs) > 1:
                raise QuantizationError(f"metric: the model has no output {key!r}. {suggest(key, outputs)}")
        asked = [name_of(metric) if not key or key in outputs else key for key, metric in self.by_key.items()]
        compiled = [metric.name for metric in self.compiled.metrics] if self.compiled else []
        losses = [LOSS] if self.losses else []
        self.budget.check_metric_names(outputs, [*evaluated, *asked, *compiled, *losses, *METRIC_NAMES])


class _Measures:
    """Collects the measures for one set of samples, each once."""

    def __init__(
        self,
        choice: MetricChoice,
        names: Sequence[str],
        tasks: Sequence[Task],
        samples: Sequence[Sample],
        expected: Outputs,
    ) -> None:
        self.choice, self.names, self.tasks, self.samples, self.expected = choice, names, tasks, samples, expected
        self.pairs = {i: pair for i in range(len(names)) if (pair := labelled(samples, expected, i))}
        self.found: dict[tuple[int | None, str], Measure] = {}  # by output and name

    def all(self) -> list[Measure]:
        for key, metric in self.choice.by_key.items():
            self._add_asked(key, metric)
        for task in dict.fromkeys(self.tasks):
            self._add_of_task(task)
        for output in filter(self._has_tokens, range(len(self.tasks))):
            self._add_perplexity(output, PERPLEXITY)
        for name, output, function, higher_is_better in self.choice.compiled.metrics if self.choice.compiled else ():
            # One that fails on these labels was compiled for others.
            with suppress(QuantizationError, KeyError):
                self._add(output, Metric.of(function, self.tasks[output], name, higher_is_better))
        for output, pair in self.pairs.items():
            task, loss = self.tasks[output], self.choice.losses.get(output)
            if not any(output == other for other, _ in self.found) and (usual := task.usual_metric(*pair, loss)):
                self._add(output, Metric.of(usual, task))
        for output, baseline in self._losses():
            self.found.setdefault((output, LOSS), Measure(baseline, partial(self._predictions, output)))
        self._add_budgeted()
        return list(self.found.values())

    def _add(self, output: int, metric: Metric) -> None:
        if (output, metric.name) not in self.found:
            baseline = MetricBaseline(metric, self.names[output], *self.pairs[output])
            self.found[output, metric.name] = Measure(baseline, partial(self._predictions, output))

    def _has_tokens(self, output: int) -> bool:
        """Whether it is a language model's, with a label for each position, even if samples differ in length."""
        if not isinstance(self.tasks[output], Language):
            return False
        labels = [(s.label(output), values[output]) for s, values in zip(self.samples, self.expected) if not s.is_rare]
        fits = [are_class_numbers(y, scores) or y.size == scores.size for y, scores in labels if y is not None]
        return bool(fits) and all(fits)

    def _add_perplexity(self, output: int, name: str) -> None:
        if (output, name) not in self.found:
            task = cast(Language, self.tasks[output])
            baseline = PerplexityBaseline(task, name, self.names[output], self.samples, self.expected)
            self.found[output, name] = Measure(baseline, baseline.losses)

    def _add_asked(self, key: str, metric: str | Callable) -> None:
        is_output = key in self.names
        output, name = (self.names.index(key), "") if is_output else (min(self.pairs, default=None), key)
        if metric in DETECTION_METRICS:
            if not any(self._add_of_task(task, only=metric) for task in dict.fromkeys(self.tasks)) and self.pairs:
                raise QuantizationError(f"metric: {metric!r} needs a detector, and boxes as its labels.")
        elif metric == PERPLEXITY and output is not None and self._has_tokens(output):
            self._add_perplexity(output, name or PERPLEXITY)
        elif output is not None and output in self.pairs:
            self._add(output, Metric.of(metric, self.tasks[output], name))
        elif callable(metric) and (found := structured_labels(self.samples, self.names, output)):
            self._add_structured(
                on_lists(metric, found.output, self.choice.restructure), name or name_of(metric), found
            )
        elif is_output and self.pairs:
            raise QuantizationError(f"metric: output {key!r} has no labels. Give y as a dict or a list, by output.")

    def _add_structured(self, function: Callable, name: str, found: Structured) -> None:
        predictions = partial(structured_predictions, found.positions)
        output = "" if found.output is None else self.names[found.output]
        baseline = MetricBaseline(Metric(name, function), output, found.labels, predictions(self.expected))
        self.found[found.output, name] = Measure(baseline, predictions)

    def _add_of_task(self, task: Task, only: object = None) -> bool:
        """The metrics that a task has for labels of its own structure. Returns whether it has any."""
        found = structured_labels(self.samples, self.names, None)
        if found is None or not (metrics := task.metrics_on(list(found.labels))):
            return False
        predictions, output = partial(structured_predictions, found.positions, read=task.read), task.outputs[0]
        original = predictions(self.expected)
        for name, function in metrics.items():
            if only in (None, name) and (output, name) not in self.found:
                metric = Metric(name, function, higher_is_better=True)
                baseline = MetricBaseline(metric, self.names[output], found.labels, original)
                self.found[output, name] = Measure(baseline, predictions)
        return True

    def _losses(self) -> Iterator[tuple[int, LossBaseline]]:
        for output, loss in self.choice.losses.items():
            if loss.function and output in self.pairs:
                baseline = LossBaseline(loss.function, self.tasks[output], self.names[output], *self.pairs[output])
                # One that fails on these labels was compiled for others.
                if np.isfinite(baseline.original):
                    yield output, baseline

    def _add_budgeted(self) -> None:
        """A metric that only `max_drop` names is measured on the first output that has labels."""
        limits = self.choice.budget.max_drop
        for name in limits if isinstance(limits, Mapping) and self.pairs else ():
            if name in METRICS and name not in (*self.names, *(other for _, other in self.found)):
                self._add(min(self.pairs), Metric.of(name, self.tasks[min(self.pairs)]))

    def _predictions(self, output: int, actual: Outputs) -> np.ndarray | None:
        pair = labelled(self.samples, actual, output)
        return pair[1] if pair else None
