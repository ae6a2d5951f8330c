"""Refitting each layer in turn on what the quantized layers before it really produce."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tfq_post.affine import UNBOUNDED, with_room_for_bias
from tfq_post.calibrate.samples import Sample
from tfq_post.calibrate.snapshots import Snapshot, rows_to_fit
from tfq_post.graph.mapping import release_pages
from tfq_post.graph.model import Graph, Op, Tensor, Use
from tfq_post.graph.schema import CLAMPS
from tfq_post.ops.spec import Weighted
from tfq_post.ops.table import weighted_slots
from tfq_post.plan.plan import Plan, StoredConstant
from tfq_post.plan.weights import bias_of, layer_constants
from tfq_post.progress import stage
from tfq_post.tune.fit import LayerData, input_covariance, refit_weights
from tfq_post.tune.grids import rounded
from tfq_post.tune.patches import as_matrices, gather_patches
from tfq_post.tune.stream import Stream

# Covariances grow with the square of this; a wider layer is not refitted, and is rounded in runs of inputs.
_WIDEST = 2304
# Rounding takes several working copies of the weights; above this, only the bias is corrected.
_MOST_WEIGHTS = 6 << 20


def refit_layers(
    graph: Graph,
    layers: Collection[Op],
    plan: Plan,
    samples: Sequence[Sample],
    snapshots: Mapping[Tensor, Snapshot],
) -> None:
    """Replace the planned weights and biases of `layers`."""
    fitted = [(op, slots) for op in graph.ops if op in layers and (slots := weighted_slots(op))]
    if not fitted:
        return
    stream = Stream(graph, plan, samples)
    with stage("Refitting layers", len(fitted)) as advance:
        for op, slots in fitted:
            stream.advance_to(op)
            plan.constants |= _refit(
                op, slots, plan, _layer_data(op, slots, plan, stream, snapshots[op.output])
            )
            release_pages()
            advance()


def _layer_data(op: Op, slots: Weighted, plan: Plan, stream: Stream, snapshot: Snapshot) -> LayerData:
    tensor, columns = op.input(slots.input), snapshot.columns_for(rows_to_fit(op, slots))
    stored, wanted = plan.stored.get(tensor), plan.wanted.get(Use(op, slots.input))
    codes = gather_patches(
        op, stream.values[tensor], stored.zero if stored else 0, snapshot.recorded.shape[:2], columns
    )
    inputs = stored.dequantize(codes) if stored else codes
    inputs = wanted.snap(inputs) if wanted and wanted != stored else inputs
    groups, rows, _ = inputs.shape
    means = np.full((1, 1, rows), 1 / rows, np.float32) @ inputs
    inputs -= means
    window = CLAMPS.get(op.activation, UNBOUNDED)
    window = plan.stored[op.output].range.clamp(window) if op.output in plan.stored else window
    targets = np.clip(snapshot.rows(stream.count, columns), *map(np.float32, window)).reshape(
        rows, groups, -1
    )
    return LayerData(inputs, means, np.ascontiguousarray(targets.swapaxes(0, 1)), window, stream.count)


def _refit(op: Op, slots: Weighted, plan: Plan, data: LayerData) -> dict[Use, StoredConstant]:
    planned, inputs = plan.constants[Use(op, slots.weights)], plan.wanted.get(Use(op, slots.input))
    original, bias = op.input(slots.weights), bias_of(op, slots)
    weights = as_matrices(op, original.values)
    centred_bias = data.means @ weights.swapaxes(1, 2) + (
        0 if bias is None else bias.reshape(len(weights), 1, -1)
    )
    if original.learned_step is None and original.size <= _MOST_WEIGHTS:
        width = weights.shape[-1]
        # Refitting a depthwise layer's few weights, channel by channel, costs more than it gains.
        if width > _WIDEST or op.kind == "DEPTHWISE_CONV_2D":
            runs = np.array_split(data.inputs, -(-width // (_WIDEST // 4)), axis=-1)
            planned = rounded(op, weights, plan, [input_covariance(run) for run in runs])
        else:
            weights, covariance = refit_weights(data, weights, centred_bias)
            planned = rounded(op, weights, plan, [covariance])
    assert planned.params is not None
    weights = as_matrices(op, planned.params.dequantize(planned.codes()))
    centred_bias += data.bias_change(weights, centred_bias)
    bias = (centred_bias - data.means @ weights.swapaxes(1, 2)).reshape(-1)
    if (
        not np.isfinite(bias).all()
        or with_room_for_bias(planned.params, bias / 1.25, inputs) != planned.params
    ):
        return {}
    return layer_constants(op, slots, planned, bias, inputs)
