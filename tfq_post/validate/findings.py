"""What the user should know about a result, in plain words, each with its fix."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tfq_post.affine import Range
from tfq_post.calibrate.samples import Interface, Sample
from tfq_post.calibrate.split import WildSample
from tfq_post.graph.model import Model, Op, Tensor, Use
from tfq_post.ops.table import moves_values
from tfq_post.plan.plan import Choice, Plan
from tfq_post.plan.precision import OVERRIDDEN
from tfq_post.validate.records import Finding
from tfq_post.validate.report import Report

_FEW_SAMPLES = 32
_UNLIKE = 4  # the ratio of spans at which two sets of data cannot be the same thing
_SATURATED = 0.01
_LOOKED_AT = 32
# Below the first, outputs are unusable; below the second, they need labels or classes to vouch for them.
_BAD_SQNR, _DOUBTFUL_SQNR = 10.0, 20.0
_ENOUGH_TO_VOUCH = 20
_RAISE_PRECISION = (
    "Look at report.sensitivity() for the layers at fault, or set min_sqnr or max_drop to have them raised."
)


def by_severity(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: finding.severity != "warning")


def outcome_findings(report: Report) -> Iterator[Finding]:
    """What the report's own figures show."""
    if report.budget and not report.budget.met:
        metric = report.metric
        reached = [
            f"{min((output.sqnr for output in report.outputs), default=report.sqnr):.1f} dB",
            f"{report.quantized_bytes:,} bytes",
        ]
        reached += [f"a drop of {metric.drop:.4f} in {metric.name}"] if metric else []
        message = f"The budget ({report.budget.goal}) is not met. The best found has {', '.join(reached)}."
        yield Finding("budget_missed", "warning", message, "Relax it, give more data, or allow a wider type.")
    yield from _accuracy_findings(report)
    yield from _sample_findings(report)
    yield from _island_findings(report)


def _accuracy_findings(report: Report) -> Iterator[Finding]:
    if report.validated_on == "random":
        severity = (
            "warning"
            if report.scheme in ("int8", "uint8", "int16") and not report.calibration_samples
            else "note"
        )
        message = "Accuracy was not measured: with no data, the file was only run on random input."
        yield Finding("not_validated", severity, message, "Give validation_data.")
        return
    for output in report.outputs:
        if output.is_constant:
            message = f"Output {output.name!r} is constant: the same for every sample, although the float model's varies."
            yield Finding(
                "constant_output", "warning", message, "Check the calibration data and any pinned ranges."
            )
    metric, count = report.metric, report.validation_samples
    # On few samples, one or two changed answers are chance.
    tolerance = max(0.02, 2 / count) * max(abs(metric.original), 1e-9) if metric else 0.0
    if metric and metric.drop > tolerance and report.sqnr < 30:
        message = (
            f"Accuracy is poor: {metric.name} went from {metric.original:.4f} to {metric.quantized:.4f}."
        )
        yield Finding("poor_accuracy", "warning", message, _RAISE_PRECISION)
        return
    for output in report.outputs:
        agrees = output.agreement is not None and output.agreement >= 0.9
        vouched = count >= _ENOUGH_TO_VOUCH and (agrees or (metric is not None and len(report.outputs) == 1))
        if output.sqnr < (_BAD_SQNR if vouched else _DOUBTFUL_SQNR):
            agreement = (
                "" if output.agreement is None else f", and {output.agreement:.0%} top-class agreement"
            )
            message = (
                f"Accuracy is poor: output {output.name!r} has an SQNR of {output.sqnr:.1f} dB{agreement}."
            )
            yield Finding("poor_accuracy", "warning", message, _RAISE_PRECISION)


def _sample_findings(report: Report) -> Iterator[Finding]:
    if 0 < report.calibration_samples < _FEW_SAMPLES:
        message = f"Too few samples: only {report.calibration_samples} calibrated the model, so ranges may be too narrow."
        severity = "warning" if report.validated_on == "calibration" else "note"
        yield Finding(
            "few_samples", severity, message, "Give 100 or more that cover what the model will see."
        )


def wild_findings(wild: Sequence[WildSample], interface: Interface, left_out: bool) -> Iterator[Finding]:
    for sample in wild:
        outcome = "It was left out of calibration." if left_out else "It stretches every range."
        yield Finding(
            "wild_sample",
            "note" if left_out else "warning",
            f"Calibration sample {sample.number} is an outlier: its input {interface.inputs[sample.position].name!r} "
            f"is {sample.factor:.0f} times larger than any ordinary sample's. {outcome}",
            "Remove it if it is corrupt; if such values are real, pin the input with `ranges` or use scheme='int16'.",
        )


def input_findings(
    interface: Interface, ports: Sequence[Tensor], calibration: Sequence[Sample], validation: Sequence[Sample]
) -> Iterator[Finding]:
    """`ports` are the quantized inputs, whose parameters say where values saturate."""
    known, fresh = ([sample.inputs for sample in group[:_LOOKED_AT]] for group in (calibration, validation))
    for position, (spec, port) in enumerate(zip(interface.inputs, ports)):
        values = [inputs[position] for inputs in fresh if inputs[position] is not None]
        if spec.dtype != "float32" or not values:
            continue
        seen = _typical_range(values)
        before = _typical_range([inputs[position] for inputs in known]) if known else None
        if before and _scaled_unlike(before, seen):
            yield Finding(
                "scale_mismatch",
                "warning",
                f"The calibration data is scaled unlike the validation data: input {spec.name!r} runs from "
                f"{before.low:.3g} to {before.high:.3g} in calibration, but from {seen.low:.3g} to {seen.high:.3g} in validation.",
                "Apply the same preprocessing to both, as in training.",
            )
        elif port.params:
            covered, slack = port.params.range, 2 * port.params.step
            outside = sum(
                np.count_nonzero((v < covered.low - slack) | (v > covered.high + slack)) for v in values
            )
            if (share := outside / max(sum(value.size for value in values), 1)) > _SATURATED and outside > 4:
                yield _saturation(f"input {spec.name!r}", share, covered)


def output_saturation(
    names: Sequence[str], ports: Sequence[Tensor], expected: Sequence[list[np.ndarray]]
) -> Iterator[Finding]:
    for position, (name, port) in enumerate(zip(names, ports)):
        if port.params:
            covered = port.params.range
            slack = 0.05 * covered.span
            values = np.concatenate([outputs[position].ravel() for outputs in expected[:_LOOKED_AT]])
            if (
                values.size
                and (share := np.mean((values < covered.low - slack) | (values > covered.high + slack)))
                > 5 * _SATURATED
            ):
                yield _saturation(f"output {name!r}", float(share), covered)


def _saturation(what: str, share: float, covered: Range) -> Finding:
    return Finding(
        "saturation",
        "warning" if share > 10 * _SATURATED else "note",
        f"Saturation: {share:.0%} of the validation values of {what} lie outside its range, {covered.low:.3g} to "
        f"{covered.high:.3g}, and are clipped.",
        "Calibrate on data that covers them, or widen the range with `ranges`.",
    )


def _typical_range(values: Sequence[np.ndarray]) -> Range:
    return Range.union(map(Range.of, values))


def _scaled_unlike(first: Range, second: Range) -> bool:
    narrow, wide = sorted((first, second), key=lambda extent: extent.span)
    # 0 to 1 against -1 to 1 is only twice as wide.
    shifted = (first.low >= 0) != (second.low >= 0) and min(first.low, second.low) < -0.4 * wide.span
    return wide.span > _UNLIKE * narrow.span or shifted


def clash_findings(model: Model, plan: Plan) -> Iterator[Finding]:
    producers, uses = model.producers(), model.uses()
    entries = {entry.graph for entry in model.entries}

    def origin(tensor: Tensor) -> str:
        op = producers.get(tensor)
        while (
            op
            and moves_values(op)
            and len(sources := [t for t in op.operands if t.is_activation]) == 1
            and sources[0] in producers
            and op.kind in ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE")
        ):
            op = producers[sources[0]]
        return op.layer if op else tensor.name

    def reaches_output(op: Op) -> bool:
        users = [use.user for tensor in op.outputs for use in uses[tensor]]
        return any(
            user in entries or (isinstance(user, Op) and moves_values(user) and reaches_output(user))
            for user in users
        )

    for clash in {clash.op.layer: clash for clash in plan.clashes}.values():
        final = reaches_output(clash.op)
        levels = 255 * clash.fine_range.span / clash.coarse_range.span
        yield Finding(
            "clashing_ranges",
            "warning" if final else "note",
            f"Clashing ranges: layer {clash.op.layer!r} puts {origin(clash.fine)!r} ({clash.fine_range.low:.3g} to "
            f"{clash.fine_range.high:.3g}) on one scale with {origin(clash.coarse)!r} ({clash.coarse_range.low:.3g} to "
            f"{clash.coarse_range.high:.3g}), which leaves the first about {max(levels, 1):.0f} of 256 levels.",
            "Use io='float', return them as separate outputs, or scale them alike."
            if final
            else "Scale them alike, or set these layers to 'int16' in overrides.",
        )


def _island_findings(report: Report) -> Iterator[Finding]:
    if report.float_ops:
        layers = list(dict.fromkeys(op.layer for op in report.float_ops))
        yield Finding(
            "float_island",
            "note",
            f"Float islands: {len(report.float_ops)} ops, in {', '.join(map(repr, layers[:4]))}"
            f"{' and others' if len(layers) > 4 else ''}, run in float between conversions, which integer-only hardware cannot do.",
            "Replace those layers if the device needs it; integer_only=True makes this an error.",
        )


def weight_findings(model: Model, plan: Plan) -> Iterator[Finding]:
    """Layers that are stored otherwise than the scheme, or their fake-quant training, would have it."""
    remarks = {op.layer: choice.reason for op, choice in plan.choices.items() if _is_remarkable(choice)}
    for reason in dict.fromkeys(remarks.values()):
        layers = [layer for layer in remarks if remarks[layer] == reason]
        yield Finding(
            "other_precision", "note", f"{_listed(layers)} did not get the scheme's own form: {reason}."
        )
    if not any(op.kind == "FAKE_QUANT" for op in model.ops()) and all(
        t.learned_step is None for t in model.tensors()
    ):
        return
    unlearned, requantized = [], []
    for op in model.ops():
        stored = plan.constants.get(Use(op, 1))
        if stored and stored.format and stored.params:
            weights = op.input(1)
            error = np.abs(stored.params.dequantize(stored.codes()) - weights.values)
            if (error > 1e-2 * stored.params.spread(stored.params.scale, weights.shape)).any():
                (unlearned if weights.learned_step is None else requantized).append(op.layer)
    for code, layers, what, fix in (
        (
            "unlearned_weights",
            unlearned,
            "had no learned range, so they were quantized from their own values",
            "Add fake-quant to them, if accuracy needs it.",
        ),
        (
            "requantized_weights",
            requantized,
            "were trained on a grid that has no exact integer form here, so some channels were requantized",
            "Train with symmetric, narrow-range fake-quant; or use scheme='uint8' for an asymmetric grid.",
        ),
    ):
        if layers := list(dict.fromkeys(layers)):
            more = f" and {len(layers) - 4} more" if len(layers) > 4 else ""
            yield Finding(
                code, "note", f"The weights of {', '.join(map(repr, layers[:4]))}{more} {what}.", fix
            )


def _is_remarkable(choice: Choice) -> bool:
    """Ops left wholly in float are listed elsewhere, and overrides are the user's own."""
    return (
        choice.reason not in ("", OVERRIDDEN)
        and not choice.reason.startswith("it only moves")
        and choice.weight_bits != 32
    )


def _listed(layers: Sequence[str]) -> str:
    more = f" and {len(layers) - 4} more" if len(layers) > 4 else ""
    return ", ".join(map(repr, layers[:4])) + more
