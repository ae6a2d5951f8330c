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
