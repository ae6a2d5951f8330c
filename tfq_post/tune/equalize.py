"""Choosing a factor and a shift for each channel, so that rounding hurts least.

One scale serves all channels of an activation, so a narrow channel gets few levels. Widening it means
shrinking the weights that read it, which then get few levels instead. The factors minimize the sum of
both kinds of rounding noise, each weighted by its effect downstream. Every term of that sum is a peak
(which sets a step) times the importance of what is rounded. With the peak softened to a p-norm, a term
pushes each factor one way through its peak and the other way through its importance, and the factors are
moved until the pushes balance.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from tfq_post.affine import LIMITS
from tfq_post.calibrate.snapshots import Snapshot
from tfq_post.graph.model import Graph, Op, Tensor, Use
from tfq_post.ops.table import is_grouped, weighted_slots
from tfq_post.plan.plan import Plan
from tfq_post.transform.rescale_channels import Rescaling, reading_channels
from tfq_post.tune.bend import bend_channels
from tfq_post.tune.channels import Channels
from tfq_post.tune.tails import balanced_ends

_POWER = 16
_ROUNDS = 16
_SUMMARY_ROWS = 512
_MOST_FACTOR = 1e4
# Error feedback removes about this much of the weights' rounding noise.
_WEIGHT_NOISE_LEFT = 0.3
_RARE_FLOOR = 0.25


@dataclass
class _Activation:
    ids: np.ndarray
    lows: np.ndarray
    highs: np.ndarray
    variance: np.ndarray
    live_share: np.ndarray  # how often a channel is not clamped to zero
    importance: np.ndarray  # the downstream effect of a unit of noise


def equalize(
    graph: Graph,
    layers: Collection[Op],
    snapshots: Mapping[Tensor, Snapshot],
    plan: Plan,
    fixed: Collection[Tensor],
) -> dict[Tensor, Rescaling]:
    channels = Channels(graph, layers, snapshots, fixed)
    if not channels.scalable.any() and not channels.rectifiers:
        return {}
    seen = {
        tensor: _summary(tensor, ids, snapshots[tensor])
        for tensor, ids in channels.ids.items()
        if tensor in snapshots
    }
    _propagate_importance(graph, channels, seen)
    shifts = _shifts(graph, channels, seen, plan)
    caps = _caps(graph, channels, seen, snapshots)
    factors = np.ones(len(caps))
    for source, function, ops in channels.rectifiers:
        result = ops[-1].output
        if all(t in plan.stored and plan.stored[t].dtype != "int16" for t in (source, result)):
            values = snapshots[source].some_rows(_SUMMARY_ROWS)
            if bend := bend_channels(function, values, seen[source].highs, seen[result].importance):
                factors[seen[source].ids], shifts[source], factors[seen[result].ids] = bend
    terms: list = []
    for tensor, activation in seen.items():
        if (params := plan.stored.get(tensor)) and channels.scalable[activation.ids].any():
            terms.append(_ActivationNoise(activation, shifts.get(tensor, 0.0), params.dtype))
    for op in graph.ops:
        stored, slots = plan.constants.get(Use(op, 1)), weighted_slots(op)
        if op in layers and slots and stored and stored.params and not is_grouped(op):
            source, result = seen.get(op.input(slots.input)), seen.get(op.output)
            per_tensor = stored.params.scale.size == 1
            if source and result and (per_tensor or op.kind != "DEPTHWISE_CONV_2D"):
                scaled = channels.scalable[source.ids].any() or (
                    per_tensor and channels.scalable[result.ids].any()
                )
                if scaled and len(source.ids) == len(set(reading_channels(op).ravel())):
                    terms.append(_WeightNoise(op, source, result, stored.params.dtype, per_tensor))
    _balance(factors, terms, channels.scalable, caps)
    return {
        tensor: Rescaling(factors[ids].astype(np.float32), np.float32(shifts.get(tensor, np.zeros(len(ids)))))
        for tensor, ids in channels.ids.items()
        if (factors[ids] != 1).any() or np.any(shifts.get(tensor, 0))
    }


def _summary(tensor: Tensor, ids: np.ndarray, snapshot: Snapshot) -> _Activation:
    values = snapshot.some_rows(_SUMMARY_ROWS)
    lows, highs = balanced_ends(snapshot.lows, snapshot.highs, tensor.size // len(ids), 255)
    variance = values.var(0).astype(np.float64)
    live = np.maximum((values != 0).mean(0), 1 / len(values))
    return _Activation(ids, lows, highs, variance, live, np.zeros(len(ids)))


def _per_channel_pair(op: Op, values: np.ndarray, reduce: np.ufunc) -> np.ndarray:
    """Something of the weights, reduced over the taps to [outputs, inputs]; for depthwise, [outputs]."""
    if op.kind == "DEPTHWISE_CONV_2D":
        return reduce.reduce(values.reshape(-1, values.shape[-1]))
    return reduce.reduce(values.reshape(len(values), -1, values.shape[-1]), axis=1)


def _propagate_importance(graph: Graph, channels: Channels, seen: dict[Tensor, _Activation]) -> None:
    """Walk back from the outputs, taking noise in different channels to be independent."""
    for op in reversed(graph.ops):
        result = seen.get(op.output) if op.outputs else None
        sources = [seen[tensor] for tensor in op.operands if tensor in seen]
        if result is None:
            continue
        # Only ratios matter; normalizing keeps deep graphs from overflowing.
        total = result.importance @ result.variance
        if total > 0:
            result.importance /= total
        else:
            result.importance += 1 / max(result.variance.sum(), 1e-30)
        passed = result.importance * result.live_share
        slots = weighted_slots(op)
        if slots and sources and not is_grouped(op):
            squares = _per_channel_pair(op, np.square(op.input(slots.weights).values), np.add)
            width = len(sources[0].ids)
            effect = (
                (passed * squares).reshape(width, -1).sum(1)
                if squares.ndim == 1
                else np.float32(passed / passed.max()) @ squares * passed.max()
            )
            sources[0].importance += effect if len(effect) == width else effect.mean()
            continue
        position = 0
        for source in sources:
            width = len(source.ids)
            if op.kind == "CONCATENATION" and op in channels.carried:
                source.importance += passed[position : position + width]
                position += width
            elif len(passed) % width == 0:
                source.importance += passed.reshape(-1, width).sum(0)


def _shifts(
    graph: Graph, channels: Channels, seen: dict[Tensor, _Activation], plan: Plan
) -> dict[Tensor, np.ndarray]:
    """A layer centres the channels that it can; other ops pass on what they are given."""
    shifts: dict[Tensor, np.ndarray] = {}
    for op in graph.ops:
        if not op.outputs or op.output not in seen:
            continue
        result = seen[op.output]
        if op not in channels.carried:
            movable = channels.shiftable[result.ids] & (op.output in plan.stored)
            shifts[op.output] = np.where(movable, (result.lows + result.highs) / 2, 0.0)
            continue
        parts = [shifts.get(tensor, np.zeros(tensor.shape[-1])) for tensor in channels.carried[op]]
        if op.kind in ("ADD", "SUB"):
            shifts[op.output] = parts[0] + (parts[1] if op.kind == "ADD" else -parts[1])
        elif op.kind != "PAD":
            shifts[op.output] = np.resize(np.concatenate(parts), len(result.ids))
    return shifts


def _caps(
    graph: Graph, channels: Channels, seen: dict[Tensor, _Activation], snapshots: Mapping[Tensor, Snapshot]
) -> np.ndarray:
    """ReLU6 still clamps at 6: a channel may grow until it gets there, and one that is there must stay."""
    caps = np.full(len(channels.scalable), _MOST_FACTOR)
    for op in graph.ops:
        if op.activation == "RELU6" and op.output in seen:
            result = seen[op.output]
            np.minimum(result.highs, 6, out=result.highs)
            np.minimum.at(caps, result.ids, 6 / np.maximum(result.highs, 6 / _MOST_FACTOR))
            channels.scalable[result.ids[snapshots[op.output].highs.max(0) >= 6]] = False
    return caps


def _softened(values: np.ndarray) -> tuple[float, np.ndarray]:
    """The squared p-norm, and each value's share in it."""
    peak = max(values.max(), 1e-30)
    powers = (values / peak) ** _POWER + 1e-200
    return peak**2 * powers.sum() ** (2 / _POWER), powers / powers.sum()


def _noise(dtype: str) -> float:
    """The variance of rounding, for a range of 1."""
    return 1 / (12 * (LIMITS[dtype][1] - LIMITS[dtype][0]) ** 2)


class _ActivationNoise:
    def __init__(self, activation: _Activation, shift: np.ndarray | float, dtype: str) -> None:
        self.ids = activation.ids
        reach = np.maximum(activation.highs - shift, shift - activation.lows)
        one_sided = activation.lows.min() > -0.2 * reach.max() and not np.any(shift)
        self.importance = (
            activation.importance * activation.live_share * _noise(dtype) * (1 if one_sided else 4)
        )
        # A channel that calibration hardly woke may do more later, so it is given a typical contribution.
        weight = np.sqrt(activation.importance) + 1e-30
        typical = _RARE_FLOOR * np.median((reach * weight)[reach > 0]) / weight if reach.any() else reach
        rare = (activation.live_share < 0.02) | (reach == 0)
        self.reach = np.where(rare, np.maximum(reach, np.minimum(typical, reach.max())), reach)

    def push(self, factors: np.ndarray, up: np.ndarray, down: np.ndarray) -> None:
        own = factors[self.ids]
        peak, shares = _softened(self.reach * own)
        noise = peak * self.importance / own**2
        np.add.at(up, self.ids, noise)
        np.add.at(down, self.ids, noise.sum() * shares)


class _WeightNoise:
    def __init__(
        self, op: Op, source: _Activation, result: _Activation, dtype: str, per_tensor: bool
    ) -> None:
        weights = op.input(1).values
        peaks = _per_channel_pair(op, np.abs(weights), np.maximum).astype(np.float64)
        self.source, self.result, self.per_tensor = source, result, per_tensor
        self.is_depthwise = peaks.ndim == 1
        self.row_peaks = np.maximum(peaks if self.is_depthwise else peaks.max(1), 1e-30)
        self.powers = None if self.is_depthwise else _sixteenth_power(peaks / self.row_peaks[:, None])
        taps = weights.size // peaks.size
        self.importance = (
            result.importance * result.live_share * 4 * _noise(dtype) * _WEIGHT_NOISE_LEFT * taps
        )

    def push(self, factors: np.ndarray, up: np.ndarray, down: np.ndarray) -> None:
        ids, outputs = self.source.ids, factors[self.result.ids]
        if self.powers is None:
            ids = np.repeat(ids, len(outputs) // len(ids))
            peak, shares = _softened(self.row_peaks * outputs / factors[ids])
            noise = (
                peak
                * self.importance
                * np.repeat(self.source.variance, len(ids) // len(self.source.ids))
                * (factors[ids] / outputs) ** 2
            )
            for pushed, by_noise, by_peak in ((ids, down, up), (self.result.ids, up, down)):
                np.add.at(by_noise, pushed, noise)
                np.add.at(by_peak, pushed, noise.sum() * shares)
            return
        inputs = factors[ids]
        least = inputs.min()
        inverse = (least / inputs) ** _POWER
        sums = self.powers @ inverse + 1e-200
        rows = self.row_peaks / least * sums ** (1 / _POWER)
        signal = self.source.variance * inputs**2
        if self.per_tensor:
            peak, shares = _softened(rows * outputs)
            noise = peak * self.importance / outputs**2 * signal.sum()
            by_row = noise.sum() * shares
            np.add.at(up, self.result.ids, noise)
            np.add.at(down, self.result.ids, by_row)
        else:
            by_row = rows**2 * self.importance * signal.sum()
        np.add.at(up, ids, (by_row / sums) @ self.powers * inverse)
        np.add.at(down, ids, by_row.sum() * signal / max(signal.sum(), 1e-200))


def _sixteenth_power(values: np.ndarray) -> np.ndarray:
    for _ in range(4):
        np.square(values, out=values)
    return values


def _balance(
    factors: np.ndarray, terms: list[_ActivationNoise | _WeightNoise], scalable: np.ndarray, caps: np.ndarray
) -> None:
    for _ in range(_ROUNDS):
        up, down = np.zeros((2, len(factors)))
        for term in terms:
            term.push(factors, up, down)
        pushed = scalable & (up > 0) & (down > 0)
        factors[pushed] *= (up[pushed] / down[pushed]) ** (1 / (_POWER + 2))
        np.clip(factors, 1 / _MOST_FACTOR, np.where(scalable, caps, np.inf), out=factors)
