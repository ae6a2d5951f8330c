"""The user's limits on accuracy, size and memory, and whether a file keeps them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tfq_post.errors import QuantizationError, suggest
from tfq_post.evaluate.scores import MetricScore

# The command line needs budgets before it loads an interpreter.
if TYPE_CHECKING:
    from tfq_post.evaluate.comparison import Comparison

_MOST_CAUTION = 0.6  # of the error: 2 dB
_WORST_DROP = 16.0  # times the limit; beyond this, one miss is like another


@dataclass(frozen=True)
class Budget:
    """Each field is named as the option that sets it, and None sets no limit."""

    min_sqnr: float | None = None
    max_drop: float | Mapping[str, float] | None = None
    max_bytes: int | None = None
    max_arena: int | None = None

    def __bool__(self) -> bool:
        return any(limit is not None for limit in vars(self).values())

    def __str__(self) -> str:
        given = {name: limit for name, limit in vars(self).items() if limit is not None}
        return ", ".join(
            f"{name}={limit}" if isinstance(limit, Mapping) else f"{name}={limit:.10g}" for name, limit in given.items()
        )

    @property
    def limits_accuracy(self) -> bool:
        return self.max_drop is not None or self.min_sqnr is not None

    def is_met(self, comparison: Comparison, file_bytes: int, arena_bytes: int = 0) -> bool:
        """Whether a file with these figures keeps every limit."""
        if self.max_drop is not None:
            limited = self.limited_metrics(comparison.metrics)
            # A drop can only show on a metric where the float model has something to lose.
            if not limited or any(score.at_chance for score, _ in limited):
                return False
        return self.shortfall(comparison) <= 1 and self.fits_size(file_bytes) and self.fits_arena(arena_bytes)

    def fits_size(self, file_bytes: int) -> bool:
        return self.max_bytes is None or file_bytes <= self.max_bytes

    def fits_arena(self, arena_bytes: int) -> bool:
        return self.max_arena is None or arena_bytes <= self.max_arena

    def shortfall(self, comparison: Comparison, cautious: bool = False) -> float:
        """The error as a multiple of what the budget allows. `cautious` leaves a margin for harder samples."""
        factors = [0.0]
        if self.min_sqnr is not None:
            worst = min((output.sqnr for output in comparison.outputs), default=math.inf)
            margin = caution(comparison.uncertainty) if cautious else 1.0
            factors.append(10 ** ((self.min_sqnr - worst) / 10) * margin)
        for score, limit in self.limited_metrics(comparison.metrics):
            allowed = limit / 2 if cautious else limit
            if not score.at_chance:
                factors.append(min(score.drop / (allowed + 1e-9), _WORST_DROP))
        return max(factors)

    def limited_metrics(self, scores: Sequence[MetricScore]) -> list[tuple[MetricScore, float]]:
        """Each metric that `max_drop` names, with its limit. An output's name means its first metric."""
        if self.max_drop is None or not scores:
            return []
        if not isinstance(self.max_drop, Mapping):
            return [(scores[0], self.max_drop)]
        named: dict[str, list[MetricScore]] = {}
        for score in scores:
            for name in (score.name, f"{score.output}_{score.name}"):
                named.setdefault(name, []).append(score)
            named.setdefault(score.output, [score])
        self._check_names(list(named))
        return [(score, limit) for name, limit in self.max_drop.items() for score in named[name]]

    def check_metric_names(self, outputs: Sequence[str], metrics: Sequence[str]) -> None:
        """Raise, before anything is measured, if `max_drop` has a name that none of these metrics could have."""
        self._check_names([*metrics, *outputs, *(f"{output}_{metric}" for output in outputs for metric in metrics)])

    def _check_names(self, known: Sequence[str]) -> None:
        for name in self.max_drop if isinstance(self.max_drop, Mapping) else ():
            if name not in known:
                raise QuantizationError(
                    f"max_drop: {name!r} is no metric, and no output that has one. {suggest(name, known)}"
                )


def caution(uncertainty: float) -> float:
    """The factor by which an error may be larger on other samples: two standard errors, within a limit."""
    return 1 + min(2 * uncertainty, _MOST_CAUTION)
