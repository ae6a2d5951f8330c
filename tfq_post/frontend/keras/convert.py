"""A quiet float conversion. The converter never quantizes: all that follows it is ours."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import tensorflow as tf

from tfq_post.errors import QuantizationError, brief, listed
from tfq_post.frontend.settings import ExportSettings
from tfq_post.graph.model import Model, Signature
from tfq_post.graph.read import read_model
from tfq_post.ops.spec import Role
from tfq_post.ops.table import has_role

SIGNATURE = "serving_default"

# From types of TensorFlow op to the layers that have them.
Blame = Callable[[Collection[str]], list[str]]


def convert_function(function: Any, settings: ExportSettings, blame: Blame = lambda _: []) -> Model:
    if writes := {
        op.type for op in function.graph.get_operations() if op.type.startswith("Assign") and "Variable" in op.type
    }:
        raise QuantizationError(
            f"The model updates variables when it predicts{_within(blame(writes))} "
            "(a custom layer with memory, or dropout that stays on). "
            "Make such state an input and an output, and name the pair in `state`."
        )
    # Given the model as its trackable object, the converter leaves variable reads in the graph.
    model = convert(tf.lite.TFLiteConverter.from_concrete_functions([function]), settings, blame)
    graph = model.graphs[0]
    for ports, tensors in ((graph.inputs, function.inputs), (graph.outputs, function.outputs)):
        order = [tensor.op.name for tensor in tensors]
        if all(port.name in order for port in ports):
            ports.sort(key=lambda port: order.index(port.name))
    return model


def convert(converter: Any, settings: ExportSettings, blame: Blame = lambda _: []) -> Model:
    converter.allow_custom_ops = settings.allows_custom_ops
    try:
        content = converter.convert()
    except Exception as error:
        ops = sorted(set(re.findall(r"'tf\.(\w+)' op", str(error))))
        cause = f"it has no builtin op for {', '.join(ops)}" if ops else brief(error, 600)
        cause += _within(blame(ops or re.findall(r"\btf\.(\w+)", str(error))[:1]))
        advice = "Replace the layer at fault, or move it out of the model."
        if any(op.startswith("TensorList") for op in ops):
            advice = "Recurrent layers need dynamic_batch=False."
        raise QuantizationError(
            f"The converter cannot export the model to TensorFlow Lite: {cause}. {advice}"
        ) from error
    model = read_model(content)
    # TensorFlow's own LSTM has no state but variables, whatever op the converter makes of it.
    for op in model.ops():
        op.forgets = has_role(op, Role.LSTM)
    return model


def _within(layers: list[str]) -> str:
    if not layers:
        return ""
    return f", in layer {listed(layers)}" if len(layers) == 1 else f", in layers {listed(layers)}"


def with_signature(model: Model, inputs: Sequence[str], outputs: Sequence[str]) -> Model:
    graph = model.graphs[0]
    if (len(graph.inputs), len(graph.outputs)) != (len(inputs), len(outputs)):
        raise QuantizationError("The converter changed the number of inputs or outputs. Remove any that are unused.")
    for tensor, name in zip(graph.outputs + graph.inputs, [*outputs, *inputs]):
        tensor.name = name
    positions = ({name: position for position, name in enumerate(names)} for names in (inputs, outputs))
    model.signatures = [Signature(SIGNATURE, graph, *positions)]
    return model
