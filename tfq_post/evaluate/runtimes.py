"""Proving the written file on the runtime that it is meant for."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tfq_post.affine import comparable, energy
from tfq_post.data.samples import Sample, restarted
from tfq_post.errors import QuantizationError, plural
from tfq_post.evaluate.arena import ample_arena
from tfq_post.evaluate.evaluator import Evaluator, ModelFile
from tfq_post.evaluate.ports import quantized_ports
from tfq_post.evaluate.runner import Outputs, decode
from tfq_post.evaluate.scores import RuntimeCheck
from tfq_post.evaluate.tasks.task import UNUSABLE_SQNR
from tfq_post.graph.model import Model, Tensor
from tfq_post.ops.ethos_u import NPU_OP
from tfq_post.ops.memory import cmsis_allowance, estimated_arena
from tfq_post.ops.micro import lacks_kernel, resolver_lines
from tfq_post.ops.table import multiply_adds, spec_of
from tfq_post.ops.targets import Target
from tfq_post.runtime import micro, vela
from tfq_post.runtime.session import RunError

# Reference kernels are about a hundred times slower than XNNPACK: these are the multiply-adds they get.
_REFERENCE_WORK, _MICRO_WORK = 5e7, 5e8
_MOST_SAMPLES = 8  # a wrong kernel shows in any few
_ENOUGH_VALUES, _MOST_TO_CONFIRM = 4096, 64  # of the outputs, and samples, to be sure that one is wrong
_ROUNDING_STEPS = 2.5
# Kernels round differently, but a runtime this much worse than XNNPACK computes something else.
_WORSE_BY, _GOOD_ENOUGH = 6.0, 25.0


class RuntimeResult(NamedTuple):
    check: RuntimeCheck
    xnnpack_sqnr: float | None = None  # on the same samples, if the runtime computes something else
    missing_extra: str = ""
    needs_xnnpack: bool = False
    compiled: bytes | None = None


class RuntimeChecks:
    """Runs a few samples on each runtime that a target stands for, and compares the outputs with XNNPACK's."""

    def __init__(self, evaluator: Evaluator, written: ModelFile, samples: Sequence[Sample]) -> None:
        self.evaluator, self.written, self.samples = replace(evaluator, tasks=()), written, samples
        self._reference_samples = self._few_samples(_REFERENCE_WORK)
        self._is_blockwise = any(tensor.params and tensor.params.block for tensor in written.model.tensors())

    def run_ahead(self, target: Target) -> None:
        """Do the slow, single-threaded part of `for_target`, which will meet any error again."""
        if not target.is_micro and not self._is_blockwise:
            with suppress(RunError):
                self.evaluator.run(self.written, 0, self._reference_samples, "reference")

    def for_target(self, target: Target) -> Iterator[RuntimeResult]:
        # The wheel cannot run what only an NPU has a kernel for.
        on_micro = target.is_micro and not (target.accelerator and any(map(lacks_kernel, self.written.model.ops())))
        yield self._micro() if on_micro else self._reference_kernels()
        if target.accelerator:
            yield self._vela(target.accelerator)
        if target.unverified_compiler:
            detail = f"planned from its published rules, and not verified on {target.unverified_compiler}"
            yield RuntimeResult(RuntimeCheck(target.name, False, detail=detail))

    def _few_samples(self, work: float) -> list[Sample]:
        per_sample = max(sum(map(multiply_adds, self.written.model.ops())), 1)
        return restarted(self.samples[: int(min(max(work / per_sample, 1), _MOST_SAMPLES))])

    def _scored(self, runtime: str, samples: Sequence[Sample], outputs: Outputs) -> RuntimeResult:
        sqnr = self.evaluator.compare(0, samples, outputs, with_metric=False).sqnr
        usual = self.evaluator.score(self.written, [samples]).sqnr
        ports = quantized_ports(self.written.model.graphs[0])[1]
        gap = _steps_apart(outputs, self.evaluator.run(self.written, 0, samples), ports, float_step=1e-6)
        is_worse = sqnr < min(usual - _WORSE_BY * (1 if len(samples) > 1 else 2), _GOOD_ENOUGH)
        # Where an output is only a step or two high, one step is all of its SQNR.
        differs = is_worse and not gap <= _ROUNDING_STEPS and not self._is_one_samples_fault(samples, outputs)
        check = RuntimeCheck(runtime, True, sqnr, plural(len(samples), "sample"))
        if sqnr < UNUSABLE_SQNR and not differs:
            check.sqnr, check.detail = None, f"{check.detail}, with results like XNNPACK's"
        return RuntimeResult(check, usual if differs else None)

    def _is_one_samples_fault(self, samples: Sequence[Sample], outputs: Outputs) -> bool:
        """Whether the two runtimes are alike once the worst sample of each is set aside."""
        if len(samples) <= _MOST_SAMPLES:
            return False
        expected = self.evaluator.expected(0, samples)
        errors = [
            sorted(map(_error, expected, run))[:-1] for run in (outputs, self.evaluator.run(self.written, 0, samples))
        ]
        return sum(errors[0]) <= 10 ** (_WORSE_BY / 10) * sum(errors[1])

    def _reference_kernels(self) -> RuntimeResult:
        runtime = "reference kernels"
        if self._is_blockwise:
            check = RuntimeCheck(runtime, False, detail="they cannot run blockwise weights")
            return RuntimeResult(check, needs_xnnpack=True)
        samples = self._reference_samples
        try:
            return self._confirmed(self._on_kernels(runtime, "reference", samples), "reference")
        except RunError as error:
            if "Didn't find op" not in str(error):
                raise
        # The reference resolver lacks a few ops, in any type.
        return self._confirmed(self._on_kernels("built-in kernels", "builtin", samples), "builtin")

    def _on_kernels(self, runtime: str, kernels: str, samples: Sequence[Sample]) -> RuntimeResult:
        return self._scored(runtime, samples, self.evaluator.run(self.written, 0, samples, kernels))

    def _confirmed(self, result: RuntimeResult, kernels: str) -> RuntimeResult:
        """A disagreement gets a second look on more samples."""
        if result.xnnpack_sqnr is None:
            return result
        return self._on_kernels(result.check.runtime, kernels, self._samples_to_confirm(self._reference_samples))

    def _samples_to_confirm(self, first: Sequence[Sample]) -> list[Sample]:
        """Of a few softmax rows, the one near a tie carries all the error, whichever kernels round it."""
        values = max(sum(tensor.size for tensor in self.written.model.graphs[0].outputs), 1)
        return restarted(self.samples[: int(np.clip(_ENOUGH_VALUES / values, len(first), _MOST_TO_CONFIRM))])

    def _micro(self) -> RuntimeResult:
        if not micro.is_installed():
            return RuntimeResult(estimated_memory(self.written.model), missing_extra="tflm")
        if self.evaluator.interfaces[0].feedback:
            return self._on_micro(self._few_samples(_MICRO_WORK)[:1])
        result = self._on_micro(samples := self._few_samples(_MICRO_WORK))
        return result if result.xnnpack_sqnr is None else self._on_micro(self._samples_to_confirm(samples))

    def _on_micro(self, samples: Sequence[Sample]) -> RuntimeResult:
        model, graph, runtime = self.written.model, self.written.model.graphs[0], "tflite-micro"
        assert isinstance(self.written.content, bytes)
        inputs = [sample.filled(graph.inputs) for sample in samples]
        restarts = [not sample.continues for sample in samples]
        run = micro.run_in_micro(self.written.content, inputs, restarts, len(graph.outputs), ample_arena(model))
        if run.failure:
            raise QuantizationError(
                f"tflite-micro cannot run the quantized model: {run.failure} {_layer_hint(model, run.failure)}"
                "Replace that layer, or use target='litert'."
            )
        outputs = [[decode(value, port) for value, port in zip(values, graph.outputs)] for values in run.outputs]
        result = self._scored(runtime, samples, outputs)
        kernels = "reference" if all(spec_of(op).in_reference for op in model.ops()) else "builtin"
        reference = self.evaluator.run(self.written, 0, samples, kernels)
        gap = _steps_apart(outputs, reference, graph.outputs)
        result.check.detail += f", within {gap:.0f} steps of LiteRT's reference kernels"
        return result._replace(check=_with_memory(result.check, model, run.arena_bytes or 0, is_estimate=False))

    def _vela(self, accelerator: str) -> RuntimeResult:
        if not vela.is_installed():
            return RuntimeResult(RuntimeCheck("Vela", False, detail="not installed"), missing_extra="ethos-u")
        assert isinstance(self.written.content, bytes)
        compiled = vela.compile_with_vela(self.written.content, accelerator)
        left = [op for op in compiled.model.ops() if op.custom_code != NPU_OP]
        for op in filter(lacks_kernel, left):
            raise QuantizationError(
                f"Vela leaves {op.label} of layer {op.layer!r} to the CPU, and tflite-micro has no kernel for it. "
                "Replace that layer, or use target='tflm', which rewrites what it can."
            )
        on_cpu = [f"{op.layer} ({op.label})" for op in left]
        where = (
            f"{len(on_cpu)} ops fall back to the CPU: {', '.join(on_cpu[:6])}" if on_cpu else "every op runs on the NPU"
        )
        dram = f", DRAM {compiled.dram_bytes:,}" if compiled.dram_bytes else ""
        costs = (
            f"SRAM {compiled.sram_bytes:,} bytes{dram}, flash {compiled.flash_bytes:,}, {compiled.cycles:,} NPU cycles"
        )
        check = RuntimeCheck("Vela", True, detail=f"on {accelerator}, {where}; {costs}", cpu_ops=on_cpu)
        check.sram_bytes, check.flash_bytes, check.cycles = compiled.sram_bytes, compiled.flash_bytes, compiled.cycles
        arena = estimated_arena(compiled.model, compiled.planned_bytes)
        return RuntimeResult(_with_memory(check, compiled.model, arena, is_estimate=True), compiled=compiled.content)


def estimated_memory(model: Model) -> RuntimeCheck:
    check = RuntimeCheck("tflite-micro", False, detail="not installed")
    return _with_memory(check, model, estimated_arena(model), is_estimate=True)


def _with_memory(check: RuntimeCheck, model: Model, arena: int, is_estimate: bool) -> RuntimeCheck:
    detail, scratch = f"{check.detail}; arena {arena:,} bytes", cmsis_allowance(model)
    if is_estimate:
        detail += " (an estimate from the tensors' lifetimes)"
    if scratch:
        detail += f", and allow {scratch:,} more for CMSIS-NN's scratch buffers"
    return replace(
        check,
        detail=detail,
        arena_bytes=arena,
        arena_is_estimate=is_estimate,
        resolver=resolver_lines(model),
        cmsis_nn_bytes=scratch,
    )


def _error(expected: list[np.ndarray], actual: list[np.ndarray]) -> float:
    pairs = (comparable(want, got) for want, got in zip(expected, actual) if want.dtype.kind in "biuf")
    return sum(energy(got - want) for want, got in pairs)


def _steps_apart(first: Outputs, second: Outputs, ports: Sequence[Tensor], float_step: float = 1.0) -> float:
    steps = [port.params.step if port.params else float_step for port in ports]
    pairs = (each for pair in zip(first, second) for each in zip(*pair, steps) if each[0].dtype.kind in "biuf")
    return max((float(np.abs(np.subtract(*comparable(a, b))).max(initial=0)) / step for a, b, step in pairs), default=0)


def _layer_hint(model: Model, failure: str) -> str:
    named = [op for op in model.ops() if f"Node {op.kind} " in failure or f"'{op.kind}'" in failure]
    return f"The op is in layer {named[0].layer!r}. " if named else ""
