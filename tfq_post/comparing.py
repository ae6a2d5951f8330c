"""Scoring any quantized file, from this package or another tool, against its float model."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tfq_post.affine import energy
from tfq_post.data.batches import replayable
from tfq_post.data.samples import Sample
from tfq_post.data.splits import GIVEN, Sampling, Split, check_labels, draw_splits
from tfq_post.errors import QuantizationError, suggest
from tfq_post.evaluate.comparison import Comparison
from tfq_post.evaluate.evaluator import Evaluator, ModelFile
from tfq_post.evaluate.latency import measure_latency
from tfq_post.evaluate.metric_choice import MetricChoice
from tfq_post.evaluate.ports import check_inputs, quantized_ports
from tfq_post.evaluate.runner import Outputs, Runner
from tfq_post.evaluate.scores import Latency
from tfq_post.evaluate.tasks import stated_tasks
from tfq_post.frontend.settings import ExportSettings
from tfq_post.frontend.source import Source, open_source
from tfq_post.graph.model import Signature, Tensor
from tfq_post.graph.names import label_by_tensor_names
from tfq_post.ops.timing import int8_share, matrix_work, slowdown
from tfq_post.options import Options, parse_options
from tfq_post.progress import showing
from tfq_post.report import findings
from tfq_post.report.accuracy_findings import accuracy_findings, budget_findings
from tfq_post.report.describe import describe_float_ops, describe_layers, describe_ports
from tfq_post.report.inspection import scheme_of
from tfq_post.report.records import Budget, Finding, Record
from tfq_post.report.report import Report, warn_or_raise
from tfq_post.report.request import Request
from tfq_post.result import Result

_OPTIONS = (
    "min_sqnr", "max_drop", "metric", "task", "strict", "validation_samples", "state", "custom_objects", "safe_mode",
    "verbose", "rnn_state",
)  # fmt: skip


def compare(model: Any, quantized: Any, data: Any, **options: Any) -> Report:
    """Run both models on `data`. `quantized` is a Result, or the bytes or path of a .tflite.

    With `min_sqnr` or `max_drop`, the report's `budget` says whether they are met.
    """
    for name in options.keys() - set(_OPTIONS):
        raise QuantizationError(f"compare has no option {name!r}. {suggest(name, _OPTIONS)}")
    if data is None:
        raise QuantizationError("compare needs data to run both models on.")
    data = replayable(data)
    settings = parse_options(options)
    request = Request(budget=settings.budget, chosen=settings.chosen)
    with showing(settings.verbose):
        export = ExportSettings.of(settings.starting_recipe, settings.custom_objects, settings.safe_mode)
        original = open_source(model, data, export)
        candidate = open_source(quantized.content if isinstance(quantized, Result) else quantized, data, export)
        sampling = Sampling(validation_samples=settings.validation_samples, state=settings.state)
        splits = draw_splits(original.model, None, data, sampling)
        comparison, found = _compared(original, candidate, splits, settings)
    record = _record(original, candidate, comparison, splits)
    if request.budget:
        record = replace(
            record, budget=Budget(str(request.budget), request.budget.is_met(comparison, candidate.size), {})
        )
    found += [*budget_findings(record, request), *accuracy_findings(record, comparison.tasks, request)]
    found += [*findings.island_findings(record), *findings.cost_findings(record, request)]
    record = replace(record, findings=findings.by_severity(found))
    report = Report(**vars(record), measure_latency=_deferred_latency(original, candidate, splits))
    if settings.strict:
        warn_or_raise(report, report, strict=True)
    return report


def assert_accuracy(model: Any, quantized: Any, data: Any, **options: Any) -> Report:
    """Fail a test, showing the report, unless `quantized` is within `min_sqnr` or `max_drop` of `model`."""
    __tracebackhide__ = True
    if options.get("min_sqnr") is None and options.get("max_drop") is None:
        raise QuantizationError("assert_accuracy needs something to assert: give min_sqnr or max_drop.")
    report = compare(model, quantized, data, **options)
    if not (report.budget and report.budget.met):
        raise AssertionError(f"The quantized model misses its budget.\n{report}")
    return report


def _compared(
    original: Source, candidate: Source, splits: Sequence[Split], options: Options
) -> tuple[Comparison, list[Finding]]:
    """The scores of every entry that has data, and where that data does not fit the file's inputs."""
    reference, interfaces = ModelFile(original.model, original.content), [split.interface for split in splits]
    evaluator = Evaluator(reference, interfaces, MetricChoice(options.metric, options.budget, original.compiled))
    evaluator.check_metric_names()
    evaluator = evaluator.with_tasks(splits, stated_tasks(original.model, options.task))
    if options.max_drop is not None:
        check_labels(splits)
    comparison, found = Comparison(), list[Finding]()
    for number, split in enumerate(splits):
        if split.validation_origin == GIVEN:
            counterpart = _counterpart(split.entry, candidate)
            outputs = _run(candidate, counterpart, split, evaluator.expected(number, split.validation))
            comparison += evaluator.compare(number, split.for_report, outputs, with_metric=True)
            ports = quantized_ports(candidate.model.entries[counterpart].graph)[0]
            order = _input_order(split.entry, candidate.model.entries[counterpart])
            problems = check_inputs(split.interface, [ports[i] for i in np.argsort(order)], [], split.validation, False)
            found += map(findings.port_finding, problems)
    return comparison, found


def _deferred_latency(original: Source, candidate: Source, splits: Sequence[Split]) -> Callable[[], Latency] | None:
    if len(splits) > 1 or not (order := _input_order(splits[0].entry, candidate.model.entries[0])):
        return None
    sample = splits[0].validation[0].owned()
    both = [sample, replace(sample, kept=tuple(sample.kept[position] for position in order))]
    return partial(measure_latency, (original.model, candidate.model), splits[0].interface, both)


def _record(original: Source, candidate: Source, comparison: Comparison, splits: Sequence[Split]) -> Record:
    model = candidate.model
    label_by_tensor_names(model)
    scheme = scheme_of(model)
    return Record(
        scheme=scheme,
        target="litert",
        float_bytes=original.size,
        quantized_bytes=candidate.size,
        calibration_samples=0,
        validation_samples=sum(len(split.validation) for split in splits if split.validation_origin == GIVEN),
        validated_on=GIVEN,
        sqnr=comparison.sqnr,
        outputs=comparison.outputs,
        metric=next(iter(comparison.metrics), None),
        ports=describe_ports(model, "float"),
        float_ops=describe_float_ops(model, {}) if "int" in scheme else [],
        layers=describe_layers(model, {}, None),
        changed_samples=comparison.changed,
        metrics=comparison.metrics,
        multiply_adds=matrix_work(model),
        int8_share=int8_share(model),
        expected_slowdown=slowdown(original.model, model),
    )


def _counterpart(entry: Signature, candidate: Source) -> int:
    keys = [other.key for other in candidate.model.entries]
    if entry.key not in keys and len(keys) > 1:
        raise QuantizationError(f"The quantized file has no signature {entry.key!r}. {suggest(entry.key, keys)}")
    return keys.index(entry.key) if entry.key in keys else 0


def _fits(first: Tensor, second: Tensor) -> bool:
    return first.size == second.size or first.is_dynamic or second.is_dynamic


def _mismatch(what: str, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> QuantizationError:
    shapes = [", ".join(str(list(tensor.shape)) for tensor in side) for side in (ours, theirs)]
    return QuantizationError(
        f"These are not the same model: the float {what} have shape {shapes[0]}, and the quantized {shapes[1]}."
    )


def _input_order(ours: Signature, theirs: Signature) -> list[int]:
    """For each of their inputs, ours. Other tools reorder inputs, but keep their names."""
    names = ours.input_names
    by_name = sorted(names) == sorted(theirs.input_names)
    order = [names.index(name) for name in theirs.input_names] if by_name else list(range(len(names)))
    inputs = ours.graph.inputs, theirs.graph.inputs
    if len(inputs[0]) != len(inputs[1]) or not all(_fits(inputs[0][i], port) for i, port in zip(order, inputs[1])):
        raise _mismatch("inputs", *inputs)
    return order


def _run(candidate: Source, number: int, split: Split, expected: Outputs) -> Outputs:
    """The quantized file's outputs, in the float model's order."""
    ours, theirs = split.entry, candidate.model.entries[number]
    if len(ours.graph.outputs) != len(theirs.graph.outputs):
        raise _mismatch("outputs", ours.graph.outputs, theirs.graph.outputs)
    order = _input_order(ours, theirs)

    def reordered(sample: Sample) -> Sample:
        return replace(sample, kept=tuple(sample.kept[position] for position in order))

    def run(samples: Sequence[Sample], feedback: dict[int, int]) -> Outputs:
        runner = Runner(candidate.content, candidate.model, number, replace(split.interface, feedback=feedback))
        return runner.run([reordered(sample) for sample in samples])

    if sorted(ours.output_names) == sorted(theirs.output_names):
        positions = [theirs.output_names.index(name) for name in ours.output_names]
    else:
        positions = _likest(expected[0], run(split.validation[:1], {})[0])
    if not all(_fits(port, theirs.graph.outputs[i]) for port, i in zip(ours.graph.outputs, positions)):
        raise _mismatch("outputs", ours.graph.outputs, theirs.graph.outputs)
    feedback = {order.index(state): positions[source] for state, source in split.interface.feedback.items()}
    return [[outputs[position] for position in positions] for outputs in run(split.for_report, feedback)]


def _likest(expected: list[np.ndarray], actual: list[np.ndarray]) -> list[int]:
    """The converter loses output names and may reverse their order, which leaves only their values to go by."""

    def distance(pair: tuple[int, ...]) -> float:
        want, got = expected[pair[0]], actual[pair[1]]
        return energy(want.ravel() - 1.0 * got.ravel()) / (energy(want) + 1e-30) if want.size == got.size else np.inf

    matched: dict[int, int] = {}
    for ours, theirs in sorted(itertools.product(range(len(expected)), repeat=2), key=distance):
        if ours not in matched and theirs not in matched.values():
            matched[ours] = theirs
    return [matched[position] for position in range(len(expected))]
