"""The calibration samples on their way through a planned model, a few ops at a time.

There is no simulator: each stretch is written as a small model and run on the real interpreter.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tfq_post.calibrate.samples import Sample
from tfq_post.graph.model import Graph, Op, Tensor, Use
from tfq_post.graph.slices import last_reads, slice_model
from tfq_post.graph.write import write_model
from tfq_post.ops.table import multiply_adds, spec_of
from tfq_post.plan.plan import Plan
from tfq_post.runtime.session import Session
from tfq_post.runtime.workers import share_out, worker_count
from tfq_post.transform.lower import lower

_MOST_BYTES = 280 << 20
_FEWEST_SAMPLES = 8
_WORTH_A_THREAD = 1 << 18
# Small tensors go through several samples at a time, since a call costs more than they do.
_BATCH_VALUES, _LARGEST_BATCH = 1 << 19, 32
_ROW_WISE = frozenset(
    {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "SUB", "MUL", "MEAN", "MAX_POOL_2D", "AVERAGE_POOL_2D"}
)


class Stream:
    """Every sample's live tensors at one point of the graph, in their planned types."""

    def __init__(self, graph: Graph, plan: Plan, samples: Sequence[Sample]) -> None:
        self.graph, self.plan, self.position = graph, plan, 0
        self.last_reads = last_reads(graph)
        self.positions = {op: position for position, op in enumerate(graph.ops)}
        self.count = min(len(samples), max(_MOST_BYTES // self._peak_bytes(), _FEWEST_SAMPLES))
        self.values: dict[Tensor, list] = {tensor: [] for tensor in graph.inputs}
        for sample in samples[: self.count]:
            for tensor, value in zip(graph.inputs, sample.filled(graph.inputs)):
                self.values[tensor].append(plan.stored[tensor].quantize(value) if tensor in plan.stored else value)

    def _peak_bytes(self) -> int:
        changes = np.zeros(len(self.graph.ops) + 2, int)
        made = [(0, t) for t in self.graph.inputs] + [
            (i + 1, t) for i, op in enumerate(self.graph.ops) for t in op.outputs
        ]
        for position, tensor in made:
            params = self.plan.stored.get(tensor)
            size = tensor.size * (np.dtype(params.dtype).itemsize if params else 4)
            changes[position] += size
            changes[self.last_reads.get(tensor, position) + 1] -= size
        return max(int(changes.cumsum().max()), 1)

    def advance_to(self, op: Op) -> None:
        for position in range(self.position, self.positions[op]):
            if self._is_slow_table(self.graph.ops[position]):
                self._advance(position)
                self._look_up(self.graph.ops[position])
        self._advance(self.positions[op])

    def _is_slow_table(self, op: Op) -> bool:
        stored = self.plan.stored.get(op.input(0)) if op.kind == "HARD_SWISH" else None
        return bool(
            stored and stored.dtype == "int8" and stored == self.plan.wanted.get(Use(op, 0)) and op.output.size > 4096
        )

    def _look_up(self, op: Op) -> None:
        """This kernel is ten times slower than a table of its 256 results."""
        every_code = np.arange(256, dtype=np.uint8).view(np.int8)
        content = write_model(lower(slice_model([op], op.outputs), self.plan))
        table = Session(content).run([every_code])[0].tobytes()
        self.position += 1
        is_last = self.last_reads[op.input(0)] < self.position
        codes = self.values.pop(op.input(0)) if is_last else list(self.values[op.input(0)])
        for index, value in enumerate(codes):
            codes[index] = np.frombuffer(value.tobytes().translate(table), np.int8).reshape(value.shape)
        self.values[op.output] = codes

    def _advance(self, end: int) -> None:
        start, self.position = self.position, end
        ops = self.graph.ops[start:end]
        outputs = [t for each in ops for t in each.outputs if self.last_reads.get(t, -1) >= self.position]
        if not outputs:
            return
        part = slice_model(ops, outputs)
        content = write_model(lower(part, self.plan))
        inputs = [self.values[tensor] for tensor in part.graphs[0].inputs]
        self.values = {t: values for t, values in self.values.items() if self.last_reads.get(t, -1) >= self.position}
        spent = [values for values in inputs if not any(values is kept for kept in self.values.values())]
        results: list[list] = [[None] * self.count for _ in outputs]
        has_state = any(tensor.is_variable for tensor in part.tensors())

        size = sum(tensor.size for each in ops for tensor in each.outputs + each.operands if not tensor.is_constant)
        alike = all(value.shape == values[0].shape for values in inputs for value in values)
        batch = min(max(_BATCH_VALUES // size, 1), _LARGEST_BATCH) if alike and all(map(_keeps_rows_apart, ops)) else 1

        def work(numbers: Iterator[int]) -> None:
            session = Session(content)
            for number in numbers:
                taken = np.s_[number * batch : (number + 1) * batch]
                if has_state:
                    session.reset()
                made = session.run(
                    [np.concatenate(values[taken]) if batch > 1 else values[number] for values in inputs]
                )
                for found, value in zip(results, made):
                    found[taken] = list(value[:, None]) if batch > 1 else [value]
                for values in spent:
                    values[taken] = [None] * len(values[taken])

        heavy = sum(map(multiply_adds, ops)) + 16 * size > _WORTH_A_THREAD
        share_out(work, math.ceil(self.count / batch), worker_count(2 * len(content)) if heavy else 1)
        self.values |= zip(outputs, results)


def _keeps_rows_apart(op: Op) -> bool:
    """Whether the op does the same to each sample when several are stacked along its first axis."""
    if op.kind not in _ROW_WISE and spec_of(op).function is None:
        return False
    computed = [tensor for tensor in op.operands + op.outputs if not tensor.is_constant]
    if any(len(tensor.shape) < 2 or tensor.shape[0] != 1 for tensor in computed):
        return False
    if op.kind == "MEAN":
        return op.input(1).is_constant and bool((op.input(1).values % len(op.input(0).shape)).all())
    return len({len(tensor.shape) for tensor in computed}) == 1 and (not spec_of(op).weighted or len(computed) == 2)
