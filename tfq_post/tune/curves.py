"""Recognizing the element-wise function that a tensor's readers compute."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tfq_post.graph.model import Op
from tfq_post.ops.table import OPS, spec_of

Curve = Callable[[np.ndarray], np.ndarray]


def curve_of(readers: Sequence[Op]) -> tuple[Curve, Op] | None:
    """The function, and the op that gives its result. Swish arrives as two ops."""
    if len(readers) == 1 and (function := spec_of(readers[0]).function):
        return function, readers[0]
    logistic = OPS["LOGISTIC"].function
    if logistic and [op.kind for op in readers] == ["LOGISTIC", "MUL"] and readers[0].output in readers[1].inputs:
        return ((lambda x: x * logistic(x)), readers[1]) if readers[1].activation == "NONE" else None
    return None


def is_rectifier(function: Curve) -> bool:
    """Whether large values pass unchanged, and very negative ones level off."""
    with np.errstate(over="ignore"):
        low, high = function(np.array([-40.0, 40.0]))
    return bool(abs(low) < 2 and abs(high - 40) < 1e-3)
