"""The traits that a row of the op table can declare."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from tfq_post.affine import Params
from tfq_post.graph.model import Op


class Weighted(NamedTuple):
    """The operand slots of an op that multiplies its input by constant weights."""

    input: int
    weights: int
    bias: int
    axis: int  # the weights' output-channel axis


@dataclass(frozen=True)
class OpSpec:
    # The op version that brought each integer kernel; 0 where there is none.
    int8: int = 0
    uint8: int = 0
    int16: int = 0
    # free: own output parameters. moves: only moves or selects values. averages: mixes values, yet
    # cannot rescale. compares: inputs share parameters. carries: hands values to other graphs.
    scale: Literal["free", "moves", "averages", "compares", "carries"] = "free"
    # Output parameters that the kernel dictates, by type. uint8 follows from int8.
    fixed: Mapping[str, Params] = field(default_factory=dict)
    weighted: Weighted | None = None
    # The kernel's rescale factor is bounded: the largest input scale, or their product, over the output's.
    rescale: Literal["sum", "product"] | None = None
    symmetric_constants: bool = False
    most_dimensions: int = 6
    # What an element-wise op computes, so that its input's range can be judged by its output.
    function: Callable[[np.ndarray], np.ndarray] | None = None
    # Later versions that options or shapes call for, in any type.
    features: tuple[tuple[int, Callable[[Op], object]], ...] = ()

    def version(self, dtype: str) -> int:
        return getattr(self, dtype, 0)

    def fixed_output(self, dtype: str) -> Params | None:
        if dtype == "uint8" and self.fixed:
            return self.fixed["int8"].retyped(dtype)
        return self.fixed.get(dtype)

    @property
    def shares_scale(self) -> bool:
        return self.scale in ("moves", "averages", "compares")
