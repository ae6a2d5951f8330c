"""What a firmware engineer should know: the memory at its peak, state, and what was never run on a board."""

from collections.abc import Iterator

from tfq_post.errors import plural
from tfq_post.graph.model import Model
from tfq_post.ops.memory import arena_size, peak_of
from tfq_post.ops.micro import variable_count
from tfq_post.ops.spec import Role
from tfq_post.ops.table import has_role
from tfq_post.report.records import Finding, Record
from tfq_post.report.request import Request

_MOST_NAMED = 4  # tensors
_MOST_QUOTED = 4  # of Vela's warnings


def keeps_lstm_state(model: Model) -> bool:
    """Whether nothing in the graph zeroes a fused LSTM's state."""
    written = model.producers()
    lstms = (op for op in model.ops() if has_role(op, Role.LSTM))
    return any(tensor.is_variable and tensor not in written for op in lstms for tensor in op.operands)


def micro_findings(report: Record, model: Model, request: Request) -> Iterator[Finding]:
    target = request.target
    yield from _arena_findings(report, model, request.budget.max_arena)
    if keeps_lstm_state(model):
        message = (
            "The fused LSTM keeps its state between calls on LiteRT, Ethos-U and tflite-micro's reference kernels, "
            "but not on CMSIS-NN. It was validated with a reset before each sample."
        )
        fix = "Call Reset() on tflite-micro, or reset_all_variables() on LiteRT, before each Invoke."
        yield Finding("needs_reset", "note", message, fix)
    if count := variable_count(model):
        message = f"The model keeps its state between calls, in {plural(count, 'variable')}."
        fix = f"Give the interpreter MicroResourceVariables::Create(allocator, {count}); their ResetAll() starts"
        fix = fix if target.is_micro else "A new interpreter starts"
        yield Finding("keeps_state", "note", message, f"{fix} a new stream.")
    yield from _vela_findings(report)
    if target.is_micro:
        message = "The rules for CMSIS-NN and ESP-NN were read from their sources, and not run."
        yield Finding("board_not_run", "note", message, "Check your board with the C source's test vectors.")


def _vela_findings(report: Record) -> Iterator[Finding]:
    if warned := [warning for check in report.runtimes for warning in check.warnings]:
        more = f" It has {len(warned) - _MOST_QUOTED} more in report.runtimes." if len(warned) > _MOST_QUOTED else ""
        message = f"Vela warns: {' '.join(warning.rstrip('.') + '.' for warning in warned[:_MOST_QUOTED])}{more}"
        fix = "Describe your board with vela_options='--config FILE.ini --system-config NAME --memory-mode NAME'."
        yield Finding("vela_warns", "note", message, fix if any("default" in warning for warning in warned) else "")


def _arena_findings(report: Record, model: Model, limit: int | None) -> Iterator[Finding]:
    if not limit or not (check := report.memory) or not (size := check.arena_bytes):
        return
    if size > limit:
        needs = f"an estimated {size:,} bytes" if check.arena_is_estimate else f"{size:,} bytes"
        message = f"The budget (max_arena={limit}) is not met: the model needs {needs}."
        if peak := peak_of(model):
            alive = [f"{t.name!r} ({t.dtype}{list(t.shape)}, {arena_size(t):,} bytes)" for t in peak.alive]
            more = f" and {len(alive) - _MOST_NAMED} smaller" if len(alive) > _MOST_NAMED else ""
            message += (
                f" The peak, {peak.size:,} bytes, is at layer {peak.op.layer!r} ({peak.op.label}), where these are "
                f"alive: {', '.join(alive[:_MOST_NAMED])}{more}."
            )
        fix = f"Make those tensors smaller, with a stride or fewer channels, or relax it to max_arena={size}."
        yield Finding("budget_missed", "warning", message, fix)
    elif size + (check.cmsis_nn_bytes or 0) > limit:
        message = f"The arena fits, but CMSIS-NN may need up to {size + (check.cmsis_nn_bytes or 0):,} bytes."
        yield Finding("arena_tight", "note", message, "AllocateTensors on the board will tell.")
