"""Each layer's error in the file that ships: what it adds alone, and what has accumulated by its output."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tfq_post.affine import energy, sqnr
from tfq_post.data.splits import Split
from tfq_post.evaluate.tasks.task import Task
from tfq_post.graph.model import Model, Op, Tensor
from tfq_post.graph.slices import runnable
from tfq_post.ops.layers import layer_output
from tfq_post.ops.table import spec_of
from tfq_post.report.records import LayerErrors
from tfq_post.runtime.tracer import Program, Tracer
from tfq_post.search.sensitivity import MOST_SAMPLES, MOST_WRITTEN, Sensitivity
from tfq_post.transform.lower.passes import lower
from tfq_post.tune.candidate import Candidate

_TRACED_SAMPLES = 6  # each tensor has many values


def deferred_layer_errors(
    candidate: Candidate, original: Model, splits: Sequence[Split], tasks: Sequence[Sequence[Task]]
) -> Callable[[], LayerErrors]:
    """`original` is the float model before any channel was rescaled.

    Until it runs, the function holds on to the models and its own copy of a few samples, and to nothing else.
    """
    few = [[sample.owned() for sample in split.validation[:MOST_SAMPLES]] for split in splits]
    return partial(
        _measured, Sensitivity(replace(candidate), [split.interface for split in splits], few, tasks=tasks), original
    )


def _measured(sensitivity: Sensitivity, original: Model) -> LayerErrors:
    candidate = sensitivity.candidate
    is_affordable = candidate.model.constant_bytes() * len(sensitivity.layers) <= MOST_WRITTEN
    errors = sensitivity.all_alone(candidate.plan.choices) if is_affordable else {}
    alone = {name: sqnr(1.0, error) for name, error in errors.items() if error}
    return LayerErrors(alone, _accumulated(sensitivity, runnable(original)))


def _accumulated(sensitivity: Sensitivity, original: Model) -> dict[str, float]:
    """Runs both models on each sample, and compares the last tensor of every layer."""
    candidate, model = sensitivity.candidate, runnable(sensitivity.candidate.model)
    ends = {tensor: name for name, ops in sensitivity.layers.items() if (tensor := layer_output(ops))}
    quantized, uses = lower(model, candidate.plan), model.uses()
    # Readers of a rectifier or a mask ignore what lies below the range, so that is no error.
    floors = {
        tensor: extent.low
        for tensor, extent in candidate.ranges.measured.items()
        if tensor in ends and all(isinstance(user, Op) and _ignores_depths(user) for user, _ in uses[tensor])
    }
    exact: dict[Tensor, list[np.ndarray]] = defaultdict(list)
    energies: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def compare(tensor: Tensor, value: np.ndarray) -> None:
        if exact[tensor] and (expected := exact[tensor].pop(0)).shape == value.shape:
            if rescaling := candidate.rescalings.get(tensor):
                expected = (expected - rescaling.shift) * rescaling.factor
            expected = np.maximum(expected, floors.get(tensor, -np.inf))
            actual = tensor.params.dequantize(value) if tensor.params else value
            energies[ends[tensor]] += energy(expected), energy(actual - expected)

    tracers = [
        Tracer(Program(original, ends.__contains__), lambda tensor, value: exact[tensor].append(value.copy())),
        Tracer(Program(quantized, ends.__contains__), compare),
    ]
    for entry, samples in enumerate(sensitivity.samples):
        for sample in samples[:_TRACED_SAMPLES]:
            exact.clear()
            for tracer, traced in zip(tracers, (original, quantized)):
                tracer.reset()
                tracer.run(graph := traced.entries[entry].graph, sample.filled(graph.inputs))
    return {name: sqnr(*pair) for name, pair in energies.items()}


def _ignores_depths(op: Op) -> bool:
    return spec_of(op).function is not None or spec_of(op).maximum is not None
