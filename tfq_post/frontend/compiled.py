"""What a Keras model was compiled with, as plain values. Outputs go by position."""

from collections.abc import Callable
from typing import NamedTuple


class CompiledMetric(NamedTuple):
    name: str
    output: int
    function: Callable[..., float] | str  # of labels and predictions, or the name of the package's own
    higher_is_better: bool | None


class CompiledLoss(NamedTuple):
    name: str  # of Keras' function, such as "mean_squared_error", or a custom loss's own
    from_logits: bool
    is_builtin: bool = False  # whether it is Keras' own
    function: Callable[..., float] | None = None  # of labels and predictions; NaN where it cannot take them


class Compiled(NamedTuple):
    metrics: list[CompiledMetric]  # by output, with the weighted ones after all others
    losses: dict[int, CompiledLoss]
