"""The user's own function, `evaluate`, which outranks every other judge. It may be slow, so each file gets one call."""

import numbers
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from tfq_post.errors import QuantizationError, brief
from tfq_post.evaluate.comparison import Comparison
from tfq_post.evaluate.scores import MetricScore, tolerance

_NAME = "evaluate"  # of a single number


class UserFunction:
    def __init__(self, function: Callable[[Callable], Any], reference: Callable) -> None:
        self._function, self._reference = function, reference
        self._known: dict[int, dict[str, float]] = {}

    @cached_property
    def original(self) -> dict[str, float]:
        """The float model's figures, by name."""
        return self._measured(self._reference, "float")

    def scores(self, predictor: Callable, file_hash: int) -> list[MetricScore]:
        if not np.isfinite(list(self.original.values())).all():
            raise QuantizationError(
                f"`evaluate` gives {self.original} for the float model. It must give finite numbers."
            )
        if file_hash not in self._known:
            self._known[file_hash] = self._measured(predictor, "quantized")
        figures = self._known[file_hash]
        if figures.keys() != self.original.keys():
            raise QuantizationError(
                f"`evaluate` gives {list(self.original)} for the float model, but {list(figures)} for the quantized "
                "one. It must give the same names for both."
            )
        # A figure that is no longer a number has fallen beyond any limit.
        return [_score(name, self.original[name], float(np.nan_to_num(figures[name], nan=-3e38))) for name in figures]

    def _measured(self, predictor: Callable, model: str) -> dict[str, float]:
        try:
            returned = self._function(predictor)
        except Exception as error:
            raise QuantizationError(
                f"`evaluate` fails on the {model} model: {type(error).__name__}: {brief(error)}. It is called with one "
                "argument, a function like `result.predict`."
            ) from error
        figures = returned if isinstance(returned, Mapping) else {_NAME: returned}
        if not figures or not all(map(_is_number, figures.values())):
            raise QuantizationError(
                f"`evaluate` must return a number, or a dict of numbers, with higher better; not {returned!r:.80}."
            )
        return {str(name): float(figure) for name, figure in figures.items()}


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or tuple(getattr(value, "shape", [None])) == ()


def _score(name: str, original: float, quantized: float) -> MetricScore:
    # A negative figure is an error with its sign turned.
    limit, drop = tolerance(original, higher_is_better=original > 0), original - quantized
    # Where the float model has no error at all, it is the function's own reference, and any rounding would count.
    has_fallen = drop > limit and original != 0
    return MetricScore(name, original, quantized, drop, has_fallen=has_fallen, tolerance=limit, is_from_evaluate=True)


def with_estimates(trial: Comparison, measured: Comparison) -> Comparison:
    """A trial's comparison, with stand-ins for the function's scores. Each drop shrinks as the error does."""
    share = trial.task_distortion / max(measured.task_distortion, 1e-300)
    scores = [score for score in measured.metrics if score.is_from_evaluate]
    return trial.with_evaluated([_score(s.name, s.original, s.original - share * s.drop) for s in scores])
