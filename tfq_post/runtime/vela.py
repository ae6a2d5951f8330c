"""Compiling a file with Vela, Arm's compiler for Ethos-U NPUs."""

import csv
import importlib.util
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfq_post.graph.model import Model
from tfq_post.graph.read import read_model
from tfq_post.ops.memory import arena_size
from tfq_post.runtime.session import RunError

_MEMORIES = ("sram", "dram", "on_chip_flash", "off_chip_flash")
_OWN_FOLDER = re.compile(r"(?<=')[^']*config_files[/\\]")  # as its messages quote it


class Compilation(NamedTuple):
    content: bytes
    model: Model  # every op but the NPU's own runs on the CPU
    sram_bytes: int
    dram_bytes: int
    flash_bytes: int
    cycles: int  # of the NPU's ops alone
    warnings: tuple[str, ...]

    @property
    def planned_bytes(self) -> int:
        """The part of tflite-micro's arena that Vela has laid out."""
        offsets = np.frombuffer(self.model.metadata.get("OfflineMemoryAllocation", bytes(12)), np.int32)[3:]
        placed = ((offsets[int(tensor.key.partition(":")[2])], tensor) for tensor in self.model.graphs[0].tensors())
        return max((int(at) + arena_size(tensor) for at, tensor in placed if at >= 0), default=0) if offsets.size else 0


def is_installed() -> bool:
    return importlib.util.find_spec("ethosu") is not None


def compile_with_vela(content: bytes, accelerator: str, options: Sequence[str] = ()) -> Compilation:
    """`options` are the user's own words for its command line."""
    with tempfile.TemporaryDirectory(prefix="tfq_post-") as name:
        folder = Path(name)
        (folder / "model.tflite").write_bytes(content)
        command = [sys.executable, "-m", "ethosu.vela", "model.tflite", "--accelerator-config", accelerator]
        command += ["--output-dir", ".", *map(_with_full_path, options)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        compiled = folder / "model_vela.tflite"
        if done.returncode or not compiled.exists():
            given = f" with vela_options={' '.join(options)!r}" if options else ""
            raise RunError(f"Vela cannot compile the model{given}: {_cause(done)}")
        (summary,) = csv.DictReader(next(folder.glob("model_summary_*.csv")).read_text().splitlines())
        content = compiled.read_bytes()
    used = {area: round(1024 * float(summary[f"{area}_memory_used"])) for area in _MEMORIES}
    # The larger NPUs' default systems hold the weights in DRAM, to which the file is still copied from flash.
    flash = used["on_chip_flash"] + used["off_chip_flash"] or len(content)
    cycles = int(float(summary["cycles_total"]))
    return Compilation(content, read_model(content), used["sram"], used["dram"], flash, cycles, _warnings(done.stdout))


def _with_full_path(word: str) -> str:
    """Vela runs in another folder. A name that is no file here, such as Arm/vela.ini, may be one of its own."""
    flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
    path = Path(value).expanduser() if value.endswith(".ini") else None
    return f"{flag}{equals}{path.resolve()}" if path and path.is_file() else word


def _cause(done: subprocess.CompletedProcess[str]) -> str:
    lines = _OWN_FOLDER.sub("", done.stderr or done.stdout).strip().splitlines()
    if stated := lines and re.search(r"(?:.*Error|: error): (.*?)['\"]?$", lines[-1]):
        return stated[1]
    return " ".join(lines[-2:]) or f"it crashed (status {done.returncode})"


def _warnings(printed: str) -> tuple[str, ...]:
    found = re.findall(r"^Warning\b[^:\n]*: *(.+)$", _OWN_FOLDER.sub("", printed), re.MULTILINE)
    return tuple(dict.fromkeys(found))
