"""Where each activation's range comes from: the user, a fake-quant node, calibration, then the default."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tfq_post.affine import Grid, Range
from tfq_post.graph.model import Op, Tensor


@dataclass(frozen=True)
class Ranges:
    pinned: Mapping[Tensor, Range] = field(default_factory=dict)
    measured: Mapping[Tensor, Range] = field(default_factory=dict)
    defaults: Mapping[str, Range] = field(default_factory=dict)  # by the type that the tensor will get
    mean_squares: Mapping[Tensor, float] = field(default_factory=dict)  # of outputs with fixed parameters
    cramped_inputs: Collection[Tensor] = ()  # whose features are too unlike for one scale

    def free(self, tensor: Tensor, dtype: str) -> Range | None:
        """The range of a tensor whose parameters nothing dictates."""
        return self.measured.get(tensor) or self.defaults.get(dtype)

    def known(self, tensor: Tensor) -> Range | None:
        """What the tensor is known to hold; never a default."""
        return Range.of(tensor.values) if tensor.is_constant else self.pinned.get(tensor) or self.measured.get(tensor)


def learned_grid(op: Op) -> Grid:
    return Grid.nudged(op.option("min"), op.option("max"), op.option("numBits"), op.option("narrowRange"))
