"""The instructions that tflite-micro with CMSIS-NN takes for each op, on a Cortex-M4 and on a Cortex-M55.

The rates were fitted to counts under QEMU, of random layers and whole models built with GCC 12 at -O2. They are not
cycles: an emulator knows nothing of wait states, and a Helium instruction takes several beats.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tfq_post.graph.model import Model, Op
from tfq_post.graph.schema import kinds
from tfq_post.ops.cmsis_nn import conv_of
from tfq_post.ops.spec import Role
from tfq_post.ops.table import has_role, is_conversion, layout_of, moves_values, multiply_adds
from tfq_post.ops.targets import Target
from tfq_post.ops.timing import runs_of

_FAMILIES = {
    kind: family
    for family, members in {
        "copy": "RESHAPE SQUEEZE EXPAND_DIMS READ_VARIABLE ASSIGN_VARIABLE VAR_HANDLE CALL_ONCE WHILE IF GATHER",
        "join": "CONCATENATION PACK UNPACK SPLIT SPLIT_V",
        "pad": "PAD PADV2",
        "slice": "SLICE STRIDED_SLICE",
        "add": "ADD",
        "multiply": "MUL",
        "extreme": "MAXIMUM MINIMUM",
        "pool": "MAX_POOL_2D AVERAGE_POOL_2D",
        "reduce": "MEAN REDUCE_MAX REDUCE_MIN",
        "softmax": "SOFTMAX",
        "sigmoid": "LOGISTIC TANH",
        "matmul": "BATCH_MATMUL",
    }.items()
    for kind in kinds(members)
}


class Rate(NamedTuple):
    """Instructions."""

    call: float
    step: float  # for each multiply-add, or each value that any other op reads
    output: float  # for each value written


class BoardTiming(NamedTuple):
    """`rates` has each family of kernels for 8 bits, and for 16-bit values and 4-bit weights where they differ."""

    core: str
    rates: Mapping[str, Mapping[str, Rate]]

    def of(self, op: Op, precision: str) -> float:
        """`precision` is the activations' type. Boards run no float layers, which count as 16-bit ones."""
        rates = self.rates[family_of(op, precision)]
        rate = rates.get(_width(op, precision), rates["int8"])
        return rate.call + rate.step * steps_of(op, precision) + rate.output * sum(t.size for t in op.outputs)

    def of_ops(self, kernels: Iterable[tuple[Op, str]], converted_values: int = 0) -> float:
        """Of running each op once in its precision, and of conversions that are not among them."""
        conversion = self.rates["conversion"]["int8"]
        converting = (conversion.step + conversion.output) * converted_values
        return sum(self.of(op, precision) for op, precision in kernels) + converting

    def of_file(self, model: Model) -> int:
        """Of one Invoke, to two digits."""
        total = sum(runs * self.of(op, op.output.dtype if op.outputs else "int8") for op, runs in runs_of(model))
        return int(float(f"{total:.2g}"))


def timing_for(target: Target) -> BoardTiming:
    """An Ethos-U sits beside a core with Helium. Any other board is taken for the slower core."""
    return CORTEX_M55 if target.board == "cortex-m55" or target.accelerator else CORTEX_M4


def family_of(op: Op, precision: str) -> str:
    """Ops that the same kernel runs, or kernels of like speed."""
    if conv := conv_of(op):
        if conv.layout == "depthwise":
            return "depthwise" if conv.is_plain_depthwise else "general depthwise"
        if conv.layout == "transposed":
            return "transposed" if _scatters(op, precision) else "reversed conv"
        return "pointwise" if conv.is_pointwise else "conv"
    if layout_of(op):
        return "dense"
    if has_role(op, Role.LSTM):
        return "lstm"
    if is_conversion(op):
        return "conversion"
    family = _FAMILIES.get(op.kind, "move" if moves_values(op) else "other")
    broadcasts = family in ("add", "multiply") and op.input(0).size != op.input(1).size
    return "broadcast" if broadcasts else family


def steps_of(op: Op, precision: str) -> int:
    if layout_of(op) == "transposed" and _scatters(op, precision):
        return math.prod(op.input(2).shape[:3]) * op.input(1).size
    if has_role(op, Role.LSTM):
        matrices = sum(tensor.size for tensor in op.operands if tensor.is_constant and len(tensor.shape) == 2)
        return math.prod(op.output.shape[:-1]) * matrices
    if _FAMILIES.get(op.kind) == "pool":
        return op.output.size * op.option("filterHeight") * op.option("filterWidth")
    return op.input(0).size if _FAMILIES.get(op.kind) == "reduce" else multiply_adds(op)


def _scatters(op: Op, precision: str) -> bool:
    """Whether a transpose conv multiplies only the input's own values, and not the zeros between them too."""
    conv = conv_of(op)
    return precision != "int8" or bool(conv and conv._replace(dtype=precision).adds_up_rows)


def _width(op: Op, precision: str) -> str:
    if precision in ("int16", "float"):
        return "int16"
    return "int4" if any(tensor.dtype == "int4" for tensor in op.operands) else "int8"


CORTEX_M4 = BoardTiming(
    "Cortex-M4",
    {
        "add": {"int8": Rate(730, 0, 81), "int16": Rate(660, 0, 78)},
        "broadcast": {"int8": Rate(1700, 0, 56), "int16": Rate(1500, 0, 57)},
        "conv": {"int8": Rate(2400, 2.1, 67), "int16": Rate(1600, 2.2, 81), "int4": Rate(2500, 3.8, 69)},
        "conversion": {"int8": Rate(230, 0, 43)},
        "copy": {"int8": Rate(210, 0, 0.53), "int16": Rate(210, 0, 1.1)},
        "dense": {"int8": Rate(520, 2.1, 59), "int16": Rate(340, 2.4, 85), "int4": Rate(510, 4.9, 60)},
        "depthwise": {"int8": Rate(2100, 9.2, 16), "int16": Rate(690, 13, 150), "int4": Rate(1700, 17, 40)},
        "extreme": {"int8": Rate(660, 0, 8), "int16": Rate(890, 0, 16)},
        "general depthwise": {"int8": Rate(1400, 8.9, 82), "int16": Rate(710, 14, 130), "int4": Rate(1300, 8.7, 140)},
        "join": {"int8": Rate(1500, 0, 4.3), "int16": Rate(1600, 0, 5.4)},
        "lstm": {"int8": Rate(5700, 0.83, 720)},
        "matmul": {"int8": Rate(1300, 2.3, 85), "int16": Rate(1100, 1.3, 89)},
        "move": {"int8": Rate(590, 0, 11), "int16": Rate(500, 0, 21)},
        "multiply": {"int8": Rate(710, 0, 37), "int16": Rate(670, 0, 33)},
        "other": {"int8": Rate(410, 0, 100), "int16": Rate(1000, 0, 50)},
        "pad": {"int8": Rate(460, 0, 4.7), "int16": Rate(490, 0, 38)},
        "pointwise": {"int8": Rate(1100, 1.4, 46), "int16": Rate(880, 1.9, 61), "int4": Rate(690, 3.3, 44)},
        "pool": {"int8": Rate(1600, 5.7, 18), "int16": Rate(1400, 6.4, 17)},
        "reduce": {"int8": Rate(1100, 170, 32), "int16": Rate(1100, 170, 34)},
        "reversed conv": {"int8": Rate(22000, 2, 44)},
        "sigmoid": {"int8": Rate(170, 0, 370), "int16": Rate(160, 0, 25)},
        "slice": {"int8": Rate(0, 0, 48)},
        "softmax": {"int8": Rate(280, 0, 530), "int16": Rate(260, 0, 58)},
        "transposed": {"int8": Rate(2300, 2.9, 66), "int16": Rate(1600, 100, 140)},
    },
)
CORTEX_M55 = BoardTiming(
    "Cortex-M55",
    {
        "add": {"int8": Rate(750, 0, 14), "int16": Rate(720, 0, 10)},
        "broadcast": {"int8": Rate(1800, 0, 56), "int16": Rate(1500, 0, 57)},
        "conv": {"int8": Rate(1700, 0.25, 27), "int16": Rate(1400, 0.79, 43), "int4": Rate(1800, 0.37, 37)},
        "conversion": {"int8": Rate(220, 0, 44)},
        "copy": {"int8": Rate(210, 0, 0.56), "int16": Rate(210, 0, 1.1)},
        "dense": {"int8": Rate(600, 0.58, 25), "int16": Rate(360, 1.2, 86), "int4": Rate(630, 0.37, 50)},
        "depthwise": {"int8": Rate(2500, 2.5, 10), "int16": Rate(700, 12, 150), "int4": Rate(1900, 4.5, 7)},
        "extreme": {"int8": Rate(710, 0, 1.2), "int16": Rate(890, 0, 17)},
        "general depthwise": {"int8": Rate(1600, 8, 57), "int16": Rate(730, 13, 120), "int4": Rate(1300, 7.5, 140)},
        "join": {"int8": Rate(1500, 0, 4.4), "int16": Rate(1600, 0, 5.6)},
        "lstm": {"int8": Rate(8100, 0, 390)},
        "matmul": {"int8": Rate(2000, 0.64, 61), "int16": Rate(1200, 0.046, 78)},
        "move": {"int8": Rate(670, 0, 9.5), "int16": Rate(500, 0, 21)},
        "multiply": {"int8": Rate(740, 0, 7.2), "int16": Rate(680, 0, 7.7)},
        "other": {"int8": Rate(400, 0, 100), "int16": Rate(1000, 0, 50)},
        "pad": {"int8": Rate(420, 0, 1.8), "int16": Rate(510, 0, 38)},
        "pointwise": {"int8": Rate(650, 0.1, 17), "int16": Rate(880, 0.44, 39), "int4": Rate(700, 0.33, 27)},
        "pool": {"int8": Rate(2000, 2, 8.9), "int16": Rate(2000, 1.7, 11)},
        "reduce": {"int8": Rate(1100, 170, 32), "int16": Rate(1200, 170, 33)},
        "reversed conv": {"int8": Rate(7200, 0.23, 19)},
        "sigmoid": {"int8": Rate(180, 0, 360), "int16": Rate(160, 0, 25)},
        "slice": {"int8": Rate(0, 0, 49)},
        "softmax": {"int8": Rate(280, 0, 560), "int16": Rate(270, 0, 60)},
        "transposed": {"int8": Rate(2800, 1.3, 39), "int16": Rate(1700, 110, 140)},
    },
)
