"""Running samples through a written model: real values in and out, whatever the file's own types."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tfq_post.affine import Params
from tfq_post.data.samples import Interface, Sample, sequences_of
from tfq_post.graph.model import Model, Tensor
from tfq_post.graph.write import write_model
from tfq_post.runtime.image import LARGE_MODEL
from tfq_post.runtime.session import Session, SignatureSession
from tfq_post.runtime.workers import cores, share_out, worker_count

Outputs = list[list[np.ndarray]]  # by sample, then by output

# Below this much work per sample, a second interpreter costs more to set up than it saves.
_WORTH_A_THREAD = 1 << 21


class Runner:
    def __init__(
        self, content: bytes | Path, model: Model, entry_number: int, interface: Interface, kernels: str = "xnnpack"
    ) -> None:
        """`model` is `content` as read, or as it was written."""
        self.content, self.interface, self.kernels, self.threads = content, interface, kernels, 1
        self.entry = model.entries[entry_number]
        self.rounded_state: dict[int, Params] = {}  # by input; to try what a port would do to a float model
        self.is_first = entry_number == 0
        size = len(content) if isinstance(content, bytes) else content.stat().st_size
        if size > LARGE_MODEL and kernels == "xnnpack":
            self.kernels, self.threads = "builtin", cores()
        self.activations = sum(tensor.size for op in self.entry.graph.ops for tensor in op.outputs)
        self.workers = worker_count(2 * size + self.activations)

    def open(self) -> Session:
        if self.is_first:
            return Session(self.content, self.kernels, self.threads)
        entry = self.entry
        return SignatureSession(
            self.content, self.kernels, self.threads, entry.key, entry.input_names, entry.output_names
        )

    def run(self, samples: Sequence[Sample], advance: Callable[[], None] = lambda: None) -> Outputs:
        sequences = sequences_of(samples)
        results: list[Outputs] = [[] for _ in sequences]
        ports = self.entry.graph.outputs

        def work(positions: Iterator[int]) -> None:
            session = None
            for position in positions:
                # Resource variables cannot be reset.
                session = session if session and not self.interface.has_memory else self.open()
                session.reset()
                raw: list[np.ndarray] = []
                for sample in sequences[position]:
                    raw = session.run(self._inputs(sample, raw))
                    results[position].append([decode(value, port) for value, port in zip(raw, ports)])
                    advance()

        share_out(work, len(sequences), self.workers if self.activations * len(samples) > _WORTH_A_THREAD else 1)
        return [outputs for sequence in results for outputs in sequence]

    def _inputs(self, sample: Sample, previous: list[np.ndarray]) -> list[np.ndarray]:
        graph, kept = self.entry.graph, list(sample.kept)
        for position, source in self.interface.feedback.items():
            if kept[position] is None and previous:
                state, params = decode(previous[source], graph.outputs[source]), self.rounded_state.get(position)
                kept[position] = params.snap(state) if params else state
        return (replace(sample, kept=tuple(kept)) if previous else sample).filled(graph.inputs)


def through_tail(model: Model, outputs: Outputs) -> Outputs:
    """The outputs that the user's program ends up with, from those of a model that may have been cut short."""
    if model.tail is None:
        return outputs
    session = Session(write_model(model.tail), "xnnpack", 1)
    return [session.run(values) for values in outputs]


def decode(value: np.ndarray, port: Tensor) -> np.ndarray:
    return port.params.dequantize(value) if port.params else value
