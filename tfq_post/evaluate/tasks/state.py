"""State: an output that is only fed back, and so counts only through the others."""

from dataclasses import dataclass

from tfq_post.evaluate.observed import Observed
from tfq_post.evaluate.scores import OutputScore
from tfq_post.evaluate.tasks.task import Judgement, OneOutputTask


@dataclass(frozen=True)
class State(OneOutputTask):
    kinds = ("state",)

    def judge_output(self, observed: Observed, plain: OutputScore) -> Judgement:
        return Judgement()


@dataclass(frozen=True)
class Cache(State):
    """State that signatures hand to each other. It has no score, so no budget or finding can be about it."""

    is_scored = False
