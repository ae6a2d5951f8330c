"""Whether a poor result is the fault of a port: would the float model be as poor behind it?"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tfq_post.data.samples import Sample
from tfq_post.evaluate.comparison import Comparison
from tfq_post.evaluate.evaluator import Evaluator, ModelFile
from tfq_post.evaluate.ports import quantized_ports
from tfq_post.evaluate.runner import Outputs, Runner
from tfq_post.graph.names import Port

_MOST_INPUTS = 8  # each takes a run of the float model


class PortTrial(NamedTuple):
    port: Port
    comparison: Comparison  # with nothing quantized but this port


def port_trials(
    evaluator: Evaluator, written: ModelFile, entry: int, samples: Sequence[Sample], with_errors: bool = True
) -> Iterator[PortTrial]:
    signature, interface = written.model.entries[entry], evaluator.interfaces[entry]
    inputs, outputs = quantized_ports(signature.graph)

    def trial(role: str, position: int, name: str, actual: Outputs) -> PortTrial:
        return PortTrial(
            Port(signature.graph, role, position, name), evaluator.compare(entry, samples, actual, True, with_errors)
        )

    reference = Runner(evaluator.reference.content, evaluator.reference.model, entry, interface)
    for position, (spec, port) in enumerate(zip(interface.inputs[:_MOST_INPUTS], inputs)):
        reference.rounded_state = {position: port.params} if port.params and spec.is_state else {}
        if reference.rounded_state:
            yield trial("input", position, spec.name, reference.run(samples))
        elif port.params and spec.dtype == "float32":
            rounded = [
                replace(s, kept=(*s.kept[:position], port.params.snap(s.inputs[position]), *s.kept[position + 1 :]))
                for s in samples
            ]
            yield trial("input", position, spec.name, reference.run(rounded))
    for position, (name, port) in enumerate(zip(signature.output_names, outputs)):
        if port.params and position not in interface.feedback.values():
            expected = evaluator.expected(entry, samples)
            actual = [[*run[:position], port.params.snap(run[position]), *run[position + 1 :]] for run in expected]
            yield trial("output", position, name, actual)
