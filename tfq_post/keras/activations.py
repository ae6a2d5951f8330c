"""Running samples through the Keras model while watching every layer's output."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfq_post.calibrate.bind import FINGERPRINT_SIZE, LayerOutput, fingerprint_positions
from tfq_post.errors import QuantizationError, brief
from tfq_post.keras.export import quietly
from tfq_post.keras.wrapper import KerasModel


class LayerWatcher:
    """Traces the model once, for any kind of model: functional, sequential, nested or subclassed."""

    def __init__(self, wrapped: KerasModel) -> None:
        self.wrapped = wrapped
        self.outputs: list[LayerOutput] = []
        self._tensors: list[tf.Tensor] = []
        with quietly():
            self._function = wrapped.trace(self._watched_call)

    def _watched_call(self, *inputs: tf.Tensor) -> list[tf.Tensor]:
        self.outputs, self._tensors = [], []
        graph, numbers = tf.compat.v1.get_default_graph(), dict[str, int]()

        def note(layer: keras.Layer, names: tuple[str, ...], result: Any) -> None:
            for tensor in tf.nest.flatten(result):
                # What a layer makes inside a loop or a branch cannot be brought out.
                if (
                    isinstance(tensor, tf.Tensor)
                    and tensor.dtype == tf.float32
                    and getattr(tensor, "graph", 0) is graph
                ):
                    sources = (numbers[tensor.name],) if tensor.name in numbers else _sources(tensor, numbers)
                    numbers[tensor.name] = len(self.outputs)
                    self.outputs.append(LayerOutput(names, bool(layer.weights), sources))
                    self._tensors.append(tensor)

        with _hooked(self.wrapped.model, note):
            results = self.wrapped.call(*inputs)
        self._result_count = len(results)
        return [*results, *self._tensors]

    def probe(self, probes: Sequence[list[np.ndarray]]) -> list[list[np.ndarray]]:
        """Fill in each layer output's shape and fingerprint, and return the model's own outputs."""
        results: list[list[np.ndarray]] = []
        prints = [[np.zeros(0)] for _ in self.outputs]
        for probe in reversed(probes):
            with _unoptimized():
                values = [tensor.numpy() for tensor in _run(self._function, probe)]
            results.insert(0, values[: self._result_count])
            for output, parts, value in zip(self.outputs, prints, values[self._result_count :]):
                output.shape = value.shape
                picked = (
                    value.reshape(-1)[fingerprint_positions(value.size)] if value.size else np.zeros(FINGERPRINT_SIZE)
                )
                parts.insert(0, picked)
        for output, parts in zip(self.outputs, prints):
            output.fingerprint = np.concatenate(parts)
        return results

    def extremes(self, numbers: Sequence[int]) -> Callable[[list[np.ndarray]], np.ndarray]:
        """A function from one sample to the min and max of these layer outputs, as [2, len(numbers)]."""

        def reduce(*inputs: tf.Tensor) -> list[tf.Tensor]:
            values = self._function(*inputs)[self._result_count :]
            return [tf.stack([[extreme(values[n]) for n in numbers] for extreme in (tf.reduce_min, tf.reduce_max)])]

        with quietly():
            function = tf.function(reduce, autograph=False).get_concrete_function(*self.wrapped.specs)
        return lambda inputs: _run(function, inputs)[0].numpy()


@contextmanager
def _unoptimized() -> Iterator[None]:
    """Optimizing a graph takes far longer than running it twice."""
    previous = tf.config.optimizer.get_experimental_options().get("disable_meta_optimizer", False)
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": previous})


def _run(function: Any, inputs: Sequence[np.ndarray]) -> list[tf.Tensor]:
    specs = function.structured_input_signature[0]
    try:
        return function(*(tf.constant(value, spec.dtype) for value, spec in zip(inputs, specs)))
    except tf.errors.OpError as error:
        cause = error.message.strip().splitlines()[-2:]
        raise QuantizationError(f"The Keras model fails on the data: {brief(Exception(' '.join(cause)))}") from error


def _sources(tensor: tf.Tensor, numbers: dict[str, int]) -> tuple[int, ...]:
    found, seen, pending = set(), set(), list(tensor.op.inputs)
    while pending:
        source = pending.pop()
        if source.name in numbers:
            found.add(numbers[source.name])
        elif source.name not in seen:
            seen.add(source.name)
            pending += source.op.inputs
    return tuple(sorted(found))


def named_layers(container: keras.Layer, path: tuple[str, ...] = ()) -> Iterator[tuple[keras.Layer, tuple[str, ...]]]:
    """Each layer with the names that it answers to. The inside of a built-in layer counts as that layer."""
    for layer in container._flatten_layers(include_self=False, recursive=False):
        own = (*path, layer.name)
        # The inner layers of a custom one often have the same names in each instance.
        nested = bool(path) and not isinstance(container, keras.Model)
        first = ("/".join(own), layer.name) if nested else (layer.name, "/".join(own))
        yield (layer, tuple(dict.fromkeys([*first, *("/".join(own[:end]) for end in range(1, len(own))), *path])))
        is_built_in = type(layer).__module__.startswith("keras.") and not isinstance(layer, keras.Model)
        if not is_built_in and not isinstance(layer, keras.layers.RNN):
            yield from named_layers(layer, own)


@contextmanager
def _hooked(model: keras.Model, note: Callable[[keras.Layer, tuple[str, ...], Any], None]) -> Iterator[None]:
    layers = {id(layer): (layer, names) for layer, names in reversed(list(named_layers(model)))}.values()
    previous = [vars(layer).get("call") for layer, _ in layers]

    def hook(layer: keras.Layer, names: tuple[str, ...], call: Callable) -> Callable:
        # A user's own layer may branch on tensors, which works only once AutoGraph has converted it.
        autograph = tf.__internal__.autograph
        if not call.__module__.startswith("keras."):
            call = autograph.tf_convert(call, autograph.control_status_ctx())

        @tf.autograph.experimental.do_not_convert
        def watched(*args: Any, **kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            note(layer, names, result)
            return result

        return watched

    try:
        for layer, names in layers:
            vars(layer)["call"] = hook(layer, names, layer.call)
        yield
    finally:
        for (layer, _), call in zip(layers, previous):
            vars(layer).pop("call", None)
            if call is not None:
                vars(layer)["call"] = call
