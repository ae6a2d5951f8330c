"""Which metrics a report lists: the user's, the compiled ones, or the one that an output's task calls for."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from tfq_post.data.labels import are_class_numbers, are_flags, are_one_hot
from tfq_post.errors import QuantizationError, suggest
from tfq_post.evaluate.budget import Budget
from tfq_post.evaluate.metrics import Metric, name_of
from tfq_post.evaluate.scores import METRICS
from tfq_post.evaluate.tasks import DECIDING, Task
from tfq_post.frontend.compiled import Compiled, CompiledLoss

Labelled = Mapping[int, tuple[np.ndarray, np.ndarray]]  # labels and float predictions, by output


@dataclass(frozen=True)
class MetricChoice:
    """All that calls for a metric."""

    asked: str | Callable | Mapping[str, str | Callable] | None = None  # as the option `metric`
    budget: Budget = field(default_factory=Budget)
    compiled: Compiled | None = None

    def metrics(self, names: Sequence[str], tasks: Sequence[Task], pairs: Labelled) -> list[Metric]:
        """For outputs with these names, tasks and labels. The main metric comes first."""
        metrics = [*self._from_option(names, tasks, pairs), *self._from_compiled(tasks, pairs)]
        for output in sorted(pairs.keys() - {metric.output for metric in metrics}):
            loss = self.compiled.losses.get(output) if self.compiled else None
            if usual := _usual(tasks[output], loss, *pairs[output]):
                metrics.append(Metric.of(usual, output, tasks[output]))
        for name in self.budget.max_drop if isinstance(self.budget.max_drop, Mapping) else ():
            if pairs and name in METRICS and name not in (*names, *(metric.name for metric in metrics)):
                metrics.append(Metric.of(name, min(pairs), tasks[min(pairs)]))
        distinct: dict[tuple[int, str], Metric] = {}
        for metric in metrics:
            distinct.setdefault((metric.output, metric.name), metric)
        return list(distinct.values())

    def check_names(self, outputs: Sequence[str]) -> None:
        """Raise for a name in `metric` or `max_drop` that nothing could have, whatever the weights and the labels."""
        for key, metric in self._by_key.items():
            if key and key not in outputs and isinstance(metric, str) and key != metric and len(outputs) > 1:
                raise QuantizationError(f"metric: the model has no output {key!r}. {suggest(key, outputs)}")
        asked = [name_of(metric) if not key or key in outputs else key for key, metric in self._by_key.items()]
        compiled = [metric.name for metric in self.compiled.metrics] if self.compiled else []
        self.budget.check_metric_names(outputs, [*asked, *compiled, *METRICS])

    @property
    def _by_key(self) -> Mapping[str, str | Callable]:
        """A key is an output's name, the name to report, or empty."""
        if isinstance(self.asked, Mapping):
            return self.asked
        return {"": self.asked} if self.asked else {}

    def _from_option(self, names: Sequence[str], tasks: Sequence[Task], pairs: Labelled) -> Iterator[Metric]:
        for key, metric in self._by_key.items() if pairs else ():
            if key not in names:
                yield Metric.of(metric, min(pairs), tasks[min(pairs)], key)
            elif (output := names.index(key)) in pairs:
                yield Metric.of(metric, output, tasks[output])
            else:
                raise QuantizationError(f"metric: output {key!r} has no labels. Give y as a dict or a list, by output.")

    def _from_compiled(self, tasks: Sequence[Task], pairs: Labelled) -> Iterator[Metric]:
        for name, output, function, higher_is_better in self.compiled.metrics if self.compiled else ():
            # One that fails on these labels was compiled for others.
            with suppress(QuantizationError, KeyError):
                metric = Metric.of(function, output, tasks[output], name, higher_is_better)
                metric(*pairs[output])
                yield metric


def _usual(task: Task, loss: CompiledLoss | None, labels: np.ndarray, predictions: np.ndarray) -> str | None:
    fits = labels.size == predictions.size
    if loss and fits and loss.name in ("mean_squared_error", "mse", "MSE"):
        return "mse"
    if task.kind == "classification":
        has_classes = fits and (predictions.dtype.kind != "f" or are_one_hot(labels.reshape(predictions.shape)))
        return "accuracy" if has_classes or are_class_numbers(labels, predictions) else None
    if not fits or task.kind == "state":
        return None
    if task.kind in DECIDING:
        return "accuracy" if are_flags(labels) or not task.is_logits else None
    return "cosine" if task.kind == "embedding" else "mae"
