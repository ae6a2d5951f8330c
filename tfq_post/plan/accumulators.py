"""Keeping sums of 16-bit values within 32 bits, which is all that several kernels of LiteRT and CMSIS-NN give them.

The input's step gives way, since it has 8 bits more to spare than the weights have.
"""

import numpy as np

from tfq_post.affine import LIMITS
from tfq_post.graph.model import Op, Use
from tfq_post.ops.table import spec_of, weighted_slots
from tfq_post.plan.groups import Group
from tfq_post.plan.plan import Plan, StoredConstant
from tfq_post.plan.ties import Ties, operand_of

_LARGEST_SUM = LIMITS["int32"][1]
_SAFE_GAIN = _LARGEST_SUM // -LIMITS["int16"][0]  # no 16-bit input can overflow with this or less
_TUNING_ROOM = 1.25  # by which tuned weights may raise a layer's gain


def bound_sums(op: Op, plan: Plan, ties: Ties) -> bool:
    """Coarsen a 16-bit input until no values within its range can overflow the op's sums. Returns whether it did."""
    slots = weighted_slots(op)
    use = Use(op, slots.input if slots else 0)
    wanted = ties.wanted.get(use)
    if not wanted or wanted.dtype != "int16":
        return False
    gain = _TUNING_ROOM * weight_gain(op, plan.constants[Use(op, slots.weights)]) if slots else _averaged_count(op)
    if gain <= _SAFE_GAIN:
        return False
    group = wanted.root
    extent = ties.ranges.known(operand_of(use)) or group.extent
    # Rounding may add half a step to every value.
    least = extent.peak / max(_LARGEST_SUM / gain - 0.5, 1) if extent else 0.0
    if group.params().step >= least * (1 - 1e-6):
        return False
    if group.fixed:
        # Its other readers keep the fixed parameters, and this one gets a conversion.
        group = ties.wanted[use] = Group(group.sets, group.dtype)
        group.cover(extent)
        if spec_of(op).shares_scale:
            ties.written[op.output] = group
    group.least_step = least
    return True


def keeps_sums_bounded(op: Op, tuned: StoredConstant, planned: StoredConstant) -> bool:
    """Whether the step that a 16-bit input got for the planned weights also serves for the tuned ones."""
    gain = weight_gain(op, tuned)
    return gain <= _SAFE_GAIN or gain <= _TUNING_ROOM * weight_gain(op, planned)


def weight_gain(op: Op, weights: StoredConstant) -> int:
    """The largest sum that inputs of one step can give, or a bound on it where that is harmless."""
    slots = weighted_slots(op)
    assert slots and weights.params
    taps = weights.values.size // weights.values.shape[slots.axis]
    bound = taps * -LIMITS[weights.params.dtype][0]
    # Tuning moves 4-bit scales freely, so that any code may become the largest.
    if _TUNING_ROOM * bound <= _SAFE_GAIN or weights.params.dtype == "int4":
        return bound
    others = tuple(axis for axis in range(weights.values.ndim) if axis != slots.axis)
    return int(np.abs(weights.codes()).sum(others, np.int64).max())


def _averaged_count(op: Op) -> int:
    """The values that a mean or an average pool adds up for one output."""
    if spec_of(op).scale == "averages":
        return op.option("filterHeight", 1) * op.option("filterWidth", 1)
    is_mean = spec_of(op).rescale == "sum" and spec_of(op).within_input
    return op.input(0).size // max(op.output.size, 1) if is_mean else 1
