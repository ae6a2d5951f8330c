"""Where each activation's range comes from: the user, a fake-quant node, calibration, then the default."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from tfq_post.affine import LIMITS, Grid, Range
from tfq_post.calibrate.calibration import Calibration
from tfq_post.calibrate.estimators import ESTIMATORS
from tfq_post.graph.model import Model, Op, Tensor
from tfq_post.graph.names import resolve_pins
from tfq_post.ops.table import spec_of
from tfq_post.recipe.entries import Decides
from tfq_post.recipe.recipe import Recipe


@dataclass(frozen=True)
class Ranges:
    pinned: Mapping[Tensor, Range] = field(default_factory=dict)
    measured: Mapping[Tensor, Range] = field(default_factory=dict)
    defaults: Mapping[str, Range] = field(default_factory=dict)  # by the type that the tensor will get
    mean_squares: Mapping[Tensor, float] = field(default_factory=dict)  # of outputs with fixed parameters
    cramped_inputs: Collection[Tensor] = ()  # whose features are too unlike for one scale
    masked: Collection[Tensor] = ()  # whose values are no longer those that calibration saw
    settled: Collection[Tensor] = ()  # whose ranges were chosen for the mixed form, and must stay
    sentinels: Mapping[Tensor, float] = field(default_factory=dict)  # inputs' padding values, which may saturate
    deciding: Mapping[Tensor, Decides] = field(default_factory=dict)  # logits, and what is done with them

    def free(self, tensor: Tensor, dtype: str) -> Range | None:
        """The range of a tensor whose parameters nothing dictates."""
        return self.measured.get(tensor) or self.defaults.get(dtype)

    def known(self, tensor: Tensor) -> Range | None:
        """What the tensor is known to hold; never a default."""
        return Range.of(tensor.values) if tensor.is_constant else self.pinned.get(tensor) or self.measured.get(tensor)


def learned_grid(op: Op) -> Grid:
    return Grid.nudged(op.option("min"), op.option("max"), op.option("numBits"), op.option("narrowRange"))


def estimate_ranges(model: Model, calibration: Calibration, recipe: Recipe) -> Ranges:
    statistics = calibration.statistics
    measured: dict[Tensor, Range] = {}
    mean_squares = {}
    if statistics and recipe.is_integer:
        lowest, highest = LIMITS[recipe.scheme]
        estimator = ESTIMATORS[recipe.estimator or "minmax"]
        found = ((tensor, statistics.tensors.get(tensor.key)) for tensor in model.tensors() if tensor.is_activation)
        measured = {tensor: estimator(seen, highest - lowest) for tensor, seen in found if seen}
        for tensor in (op.output for op in model.ops() if spec_of(op).fixed and op.output in measured):
            values, counts = statistics.tensors[tensor.key].histogram.points()
            mean_squares[tensor] = float(np.square(values) @ counts / max(counts.sum(), 1))
    return Ranges(resolve_pins(model, calibration.pinned), measured, calibration.defaults, mean_squares)
