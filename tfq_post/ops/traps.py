"""Combinations that load and run without an error, and give wrong numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple


class Combination(NamedTuple):
    kind: str
    input: str
    weights: str
    bias: str
    output: str
    granularity: str  # of the weights: "tensor", "channel" or "block"
    has_zero_point: bool  # signed weights that are not symmetric


_DEPTHWISE, _DENSE = "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"
_EVERYWHERE: tuple[str, ...] = ()

# What it is, the targets where it is wrong, and how to tell.
_TRAPS: list[tuple[str, tuple[str, ...], Callable[[Combination], bool]]] = [
    ("16-bit activations with an int32 bias", _EVERYWHERE, lambda c: (c.input, c.bias) == ("int16", "int32")),
    (
        "depthwise with 16-bit activations and 4-bit weights",
        _EVERYWHERE,
        lambda c: (c.kind, c.input, c.weights) == (_DEPTHWISE, "int16", "int4"),
    ),
    (
        "depthwise with float input and per-tensor weights",
        _EVERYWHERE,
        lambda c: (c.kind, c.input, c.granularity) == (_DEPTHWISE, "float32", "tensor"),
    ),
    (
        "batch matmul with a per-channel right side",
        _EVERYWHERE,
        lambda c: c.kind == "BATCH_MATMUL" and c.granularity != "tensor",
    ),
    (
        "Dense with int8 input and int16 output",
        _EVERYWHERE,
        lambda c: (c.kind, c.input, c.output) == (_DENSE, "int8", "int16"),
    ),
    ("dequantizing blockwise weights", _EVERYWHERE, lambda c: (c.kind, c.granularity) == ("DEQUANTIZE", "block")),
    (
        "dequantizing per-channel weights",
        ("tflm", "ethos-u"),
        lambda c: (c.kind, c.granularity) == ("DEQUANTIZE", "channel"),
    ),
    (
        "signed weights with a zero point",
        _EVERYWHERE,
        lambda c: c.has_zero_point and c.kind not in ("DEQUANTIZE", "BATCH_MATMUL"),
    ),
    (
        "4-bit Dense with per-channel weights",
        ("tflm",),
        lambda c: (c.kind, c.weights, c.granularity) == (_DENSE, "int4", "channel"),
    ),
]


def wrong_numbers(combination: Combination, target: str) -> Iterator[str]:
    for description, targets, applies in _TRAPS:
        if (not targets or target in targets) and applies(combination):
            yield f"{description} gives wrong numbers on {target}"
