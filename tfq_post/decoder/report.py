"""Putting a decoder's report together."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tfq_post.affine import energy, sqnr
from tfq_post.decoder.convention import LOGITS, Decoder
from tfq_post.decoder.driver import Driver
from tfq_post.evaluate.comparison import Comparison
from tfq_post.evaluate.runtimes.compiled_model import CPU, refused
from tfq_post.evaluate.runtimes.trial import RuntimeResult
from tfq_post.evaluate.scores import RuntimeCheck
from tfq_post.ops.timing import int8_share, matrix_work
from tfq_post.report.accuracy_findings import accuracy_findings
from tfq_post.report.budget_findings import budget_findings
from tfq_post.report.describe import describe_budget, describe_layers, describe_ports
from tfq_post.report.findings import by_severity, cost_findings
from tfq_post.report.records import Finding, Record
from tfq_post.report.report import Report
from tfq_post.report.request import Request
from tfq_post.report.runtime_findings import runtime_findings
from tfq_post.runtime.compiled_model import Job, run_job
from tfq_post.tune.candidate import Candidate

_SAME_KERNELS = 40.0  # dB between two APIs that both run XNNPACK


def decoder_record(candidate: Candidate, comparison: Comparison, float_bytes: int, origin: str, tokens: int) -> Record:
    """`origin` is that of the validation texts, and `tokens` is how many calibrated."""
    shipped = candidate.shipped.model
    decoder = Decoder.of(shipped)
    assert decoder is not None
    one_token = replace(shipped, graphs=[decoder.decode.graph])
    return Record(
        scheme=candidate.recipe.scheme,
        target=candidate.recipe.target,
        float_bytes=float_bytes,
        quantized_bytes=len(candidate.content),
        calibration_samples=tokens,
        validation_samples=comparison.samples,
        validated_on=origin,
        sqnr=comparison.sqnr,
        outputs=comparison.outputs,
        metric=comparison.metrics[0],
        metrics=comparison.metrics,
        ports=describe_ports(shipped, "float"),
        layers=describe_layers(shipped, candidate.plan.choices, None),
        multiply_adds=matrix_work(one_token),
        int8_share=int8_share(one_token),
    )


def decoder_report(record: Record, comparison: Comparison, request: Request, runtime: RuntimeResult) -> Report:
    record = replace(record, runtimes=[runtime.check])
    if request.budget:
        overrides = record.budget.overrides if record.budget else {}
        budget = describe_budget(request.budget, comparison, record.quantized_bytes)
        record = replace(record, budget=replace(budget, overrides=overrides))
    return Report(**vars(replace(record, findings=by_severity(_findings(record, comparison, request, runtime)))))


def _findings(record: Record, comparison: Comparison, request: Request, runtime: RuntimeResult) -> Iterator[Finding]:
    yield from budget_findings(record, comparison, request)
    yield from accuracy_findings(record, comparison, request)
    if record.repair:
        yield Finding("repaired", "note", f"{record.repair.raised}, since {record.repair.reason}.")
    yield from runtime_findings([runtime], request.target)
    yield from cost_findings(record, request)


def on_compiled_model(content: bytes, driver: Driver, token: int) -> RuntimeResult:
    """One step of `decode`, against the same on the interpreter."""
    entry = driver.decoder.decode
    driver.restart()
    named = driver.inputs(entry, np.array([token]))
    inputs = [named[name] for name in entry.input_names]
    run = run_job(Job(content, [inputs], [False], entry.key, entry.inputs, entry.outputs))
    if run.failure:
        return refused(CPU, f"it fails: {run.failure}")
    expected, actual = driver.step(token), run.outputs[0][entry.outputs[LOGITS]].ravel()
    if not sqnr(energy(expected), energy(actual - expected)) > _SAME_KERNELS:
        return refused(CPU, "its logits differ from the interpreter's")
    has_blocks = any(tensor.params and tensor.params.block for tensor in entry.graph.tensors())
    check = RuntimeCheck(CPU, True, detail="one step, with the interpreter's logits")
    return RuntimeResult(check, needs_xnnpack=has_blocks)
