"""How much memory tflite-micro needs for a written file, or on an NPU for its compiled form."""

from tfq_post.evaluate.evaluator import ModelFile
from tfq_post.graph.model import Model
from tfq_post.ops.memory import ALIGNMENT, estimated_arena
from tfq_post.ops.targets import Target
from tfq_post.runtime import micro, vela


def arena_of(written: ModelFile, target: Target) -> int:
    """Measured where the runtime is installed and can load the file, and otherwise estimated."""
    assert isinstance(written.content, bytes)
    if target.accelerator and vela.is_installed():
        compiled = vela.compile_with_vela(written.content, target.accelerator, target.vela_options)
        return estimated_arena(compiled.model, compiled.planned_bytes)
    loaded = micro.is_installed() and micro.run_in_micro(written.content, [], [], 0, ample_arena(written.model))
    return (loaded and loaded.arena_bytes) or estimated_arena(written.model)


def ample_arena(model: Model) -> int:
    size = min(sum(8 * tensor.size + 256 for tensor in model.tensors()) + (1 << 20), 1 << 30)
    return size - size % ALIGNMENT
