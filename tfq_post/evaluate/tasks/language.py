"""Language models: a program draws the next token from the whole distribution at each position."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from tfq_post.affine import energy, sqnr
from tfq_post.data.labels import are_class_numbers
from tfq_post.evaluate.observed import Observed
from tfq_post.evaluate.scores import PERPLEXITY, MetricScore, OutputScore, tolerance
from tfq_post.evaluate.tasks.task import Clues, Judgement, ScoresTask, Task
from tfq_post.evaluate.views import of_energies
from tfq_post.frontend.compiled import CompiledLoss
from tfq_post.ops.table import is_table_lookup

_MOST_KL = 0.1  # nats for each token: perplexity then rises by about a tenth
_STANDARD_ERRORS = 2.0


class TokenErrors(NamedTuple):
    """Sums over some positions."""

    positions: int
    kl: float  # from the float model's distribution
    agreeing: int  # positions with the same top token
    signal: float
    noise: float
    float_loss: float  # cross-entropies of the next token, where it is known
    quantized_loss: float
    largest: float  # error of any logit

    @staticmethod
    def of(want: np.ndarray, got: np.ndarray, next_tokens: np.ndarray | None = None) -> TokenErrors:
        """From logits as [positions, vocabulary]."""
        got = np.nan_to_num(got, posinf=1e15, neginf=-1e15)
        before, after = (log_softmax(side.astype(np.float64), 1) for side in (want, got))
        rows, chosen = ((), ()) if next_tokens is None else (np.arange(len(want)), next_tokens)
        return TokenErrors(
            positions=len(want),
            kl=max(float(np.vdot(np.exp(before), before - after)), 0.0),
            agreeing=int((want.argmax(1) == got.argmax(1)).sum()),
            signal=energy(want),
            noise=energy(got - want),
            float_loss=-float(before[rows, chosen].sum()),
            quantized_loss=-float(after[rows, chosen].sum()),
            largest=float(np.abs(got - want).max()),
        )

    @staticmethod
    def total(parts: Sequence[TokenErrors]) -> TokenErrors:
        return TokenErrors._make(map(sum, zip(*parts)))._replace(largest=max(part.largest for part in parts))

    @property
    def sqnr(self) -> float:
        return sqnr(self.signal, self.noise)

    @property
    def agreement(self) -> float:
        return self.agreeing / self.positions


@dataclass(frozen=True)
class Language(ScoresTask):
    kinds = ("language",)

    @classmethod
    def from_graph(cls, clues: Clues) -> Task | None:
        """Logits for each position of some ids, with one for each row of the table that embeds those."""
        shape = clues.graph.outputs[clues.position].shape
        lookups = filter(is_table_lookup, clues.graph.ops)
        is_over_tokens = any((*op.input(1).shape, op.input(0).shape[0]) == shape for op in lookups)
        is_scores = len(shape) == 3 and is_over_tokens and clues.are_logits and not clues.has_custom_loss
        suits_loss = clues.keras_loss in ("", "sparse_categorical_crossentropy", "categorical_crossentropy")
        return cls.of("language", clues, "graph") if is_scores and suits_loss else None

    def is_clipped(self, score: OutputScore) -> bool:
        return False

    @property
    def decides(self) -> bool:
        return False

    def usual_metric(self, labels: np.ndarray, predictions: np.ndarray, loss: CompiledLoss | None) -> str | None:
        return PERPLEXITY if are_class_numbers(labels, predictions) else None

    def judge_output(self, observed: Observed, plain: OutputScore) -> Judgement:
        def logits(values: np.ndarray) -> np.ndarray:
            return values if self.is_logits else np.log(self.for_loss(values))

        return self.judgement([TokenErrors.of(logits(want), logits(got)) for want, got in observed.typical])

    @staticmethod
    def judgement(parts: Sequence[TokenErrors]) -> Judgement:
        """Its figure in dB is the mean KL divergence's: 10 dB for 0.1, and 30 dB for 0.001."""
        whole = TokenErrors.total(parts)
        view = of_energies(np.array([part.positions for part in parts]), np.array([part.kl for part in parts]))
        kl = whole.kl / whole.positions
        problem = f"has a mean KL of {kl:.2g} from the float model, and its top token for {whole.agreement:.0%}"
        return Judgement([replace(view, name="in KL")], problem if kl > _MOST_KL else "", kl=kl)

    @staticmethod
    def perplexity(tokens: Sequence[TokenErrors]) -> MetricScore:
        """From each token's own figures."""
        losses = np.array([(token.float_loss, token.quantized_loss) for token in tokens])
        original, quantized = np.exp(np.minimum(losses.mean(0), 80)).tolist()
        error = quantized * float(np.diff(losses).std()) / len(tokens) ** 0.5
        drop, limit = quantized - original, tolerance(original, higher_is_better=False)
        has_fallen = drop > max(limit, _STANDARD_ERRORS * error)
        return MetricScore(
            PERPLEXITY,
            original,
            quantized,
            drop,
            samples=len(tokens),
            has_fallen=has_fallen,
            tolerance=limit,
            standard_error=error,
        )
