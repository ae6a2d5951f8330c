"""The script that `compiled_model` starts. It reads jobs from its input, and imports nothing of the package."""

import math
import os
import pickle
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel, HardwareAccelerator


def _serve() -> None:
    # Native code may print, which must not mix with the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        try:
            answer = (*_run_job(SimpleNamespace(**pickle.load(sys.stdin.buffer))), "")
        except (RuntimeError, ValueError) as error:
            answer = [], False, " ".join(str(error).split())
        pickle.dump(answer, answers)
        answers.flush()


def _run_job(job: SimpleNamespace) -> tuple[list[list[np.ndarray]], bool]:
    """The outputs by sample, and whether the accelerator took every op."""
    hardware = HardwareAccelerator.CPU | HardwareAccelerator.GPU if job.on_gpu else HardwareAccelerator.CPU
    model, outputs = CompiledModel.from_buffer(job.content, hardware), list[list[np.ndarray]]()
    for inputs, restart in zip(job.samples, job.restarts):
        if restart and outputs:
            model = CompiledModel.from_buffer(job.content, hardware)
        outputs.append(_run(model, job, inputs))
    return outputs, model.is_fully_accelerated()


def _run(model: CompiledModel, job: SimpleNamespace, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    number = max(model.get_signature_index(job.signature), 0)
    signature = model.get_signature_by_index(number)
    values = [inputs[job.input_positions.get(name, slot)] for slot, name in enumerate(signature["inputs"])]
    for slot, (buffer, value) in enumerate(zip(model.create_input_buffers(number), values)):
        if tuple(buffer.get_tensor_details()["shape"]) != value.shape:
            model.resize_input_tensor(slot, value.shape, number, strict=False)
    sources, results = model.create_input_buffers(number), model.create_output_buffers(number)
    # As bytes, since the Python binding knows only some of the types.
    for buffer, value in zip(sources, values):
        buffer.write(np.ravel(value).view(np.int8))
    model.run_by_index(number, sources, results)
    by_position = {job.output_positions.get(name, slot): slot for slot, name in enumerate(signature["outputs"])}
    return [_read(results[by_position[position]]) for position in sorted(by_position)]


def _read(buffer: Any) -> np.ndarray:
    details = buffer.get_tensor_details()
    dtype, shape = np.dtype(details["dtype"]), details["shape"]
    return buffer.read(dtype.itemsize * math.prod(shape), np.int8).view(dtype).reshape(shape)


if __name__ == "__main__":
    _serve()
