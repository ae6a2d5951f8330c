"""What each runtime takes: ops, types, weight granularities and op versions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tfq_post.errors import QuantizationError, suggest
from tfq_post.graph.model import Op
from tfq_post.graph.schema import OP_CODES
from tfq_post.ops.table import OPS, rank, spec_of
from tfq_post.ops.versions import kernel_version
from tfq_post.options import SCHEMES, Options


@dataclass(frozen=True)
class Target:
    name: str
    schemes: tuple[str, ...]
    kernels: Mapping[str, frozenset[str]]  # by activation type
    int4_kernels: frozenset[tuple[str, str]] = frozenset()  # (op, activation type)
    integer_only: bool = False
    per_tensor_dense: frozenset[int] = frozenset()  # the weight widths that need it
    version_caps: Mapping[str, int] = field(default_factory=dict)

    def has_kernel(self, kind: str, dtype: str) -> bool:
        return kind in self.kernels.get(dtype, ())

    def over_cap(self, kind: str, version: int) -> bool:
        return version > self.version_caps.get(kind, version)

    def refusal(self, op: Op, dtype: str) -> str | None:
        """Why this op cannot run on this type here, if it cannot."""
        if not self.has_kernel(op.kind, dtype):
            return f"{self.name} has no {dtype} kernel for {op.label}"
        if rank(op) > spec_of(op).most_dimensions:
            return f"the {dtype} kernel of {op.kind} takes at most {spec_of(op).most_dimensions} dimensions"
        if self.over_cap(op.kind, version := kernel_version(op, dtype)):
            return f"{dtype} {op.kind} needs op version {version}, above max_op_version"
        return None


def _litert(dtype: str) -> frozenset[str]:
    return frozenset(kind for kind, spec in OPS.items() if spec.version(dtype))


_INT4 = frozenset((kind, "int8") for kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"))

LITERT = Target(
    "litert",
    SCHEMES,
    {dtype: _litert(dtype) for dtype in ("int8", "uint8", "int16")},
    _INT4 | {("FULLY_CONNECTED", "int16")},
)
TARGETS = {target.name: target for target in (LITERT,)}


def target_for(options: Options) -> Target:
    """The named target, narrowed by the user's own limits."""
    target = TARGETS[options.target]
    if options.scheme not in target.schemes:
        valid = " or ".join(map(repr, target.schemes))
        raise QuantizationError(f"target={target.name!r} cannot run scheme={options.scheme!r}. Use {valid}.")
    cap = options.max_op_version
    caps = dict.fromkeys(OP_CODES, cap) if isinstance(cap, int) else dict(cap or {})
    for kind in caps.keys() - OP_CODES.keys():
        raise QuantizationError(f"max_op_version names no op {kind!r}. {suggest(kind.upper(), OP_CODES)}")
    return replace(
        target,
        integer_only=target.integer_only or options.integer_only,
        per_tensor_dense=frozenset({4, 8}) if options.per_tensor_dense else target.per_tensor_dense,
        version_caps={**target.version_caps, **caps},
    )
