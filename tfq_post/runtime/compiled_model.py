"""Running a file through `CompiledModel`, LiteRT's current API, on the CPU or the GPU.

That happens in a child process, since the GPU accelerator aborts on some files, and the API writes to the terminal
until its process ends.
"""

import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_SCRIPT = Path(__file__).with_name("compiled_model_child.py")
# The accelerator says these things only in its log.
_ADAPTER = re.compile(r"Selected adapter: ([^,(\n]+)")
_NO_DEVICE = re.compile(r"Failed to initialize \w+ environment|GPU accelerator could not be loaded")
_LEFT_OUT = re.compile(r"not supported by GPU delegate:\n(.*?)\n[^\n]*operations will run", re.DOTALL)
_ERROR = re.compile(r"^(?:[EF]\d{4} [^\]]*\]|ERROR:(?: \[[^\]]*\])?) ([^\[].+)", re.MULTILINE)


class Job(NamedTuple):
    """Samples for a file's first graph, in that graph's own types and order."""

    content: bytes
    samples: Sequence[Sequence[np.ndarray]]
    restarts: Sequence[bool]  # before which samples the file is loaded afresh
    signature: str
    input_positions: Mapping[str, int]  # by name in the signature, if there is one
    output_positions: Mapping[str, int]
    on_gpu: bool = False


class Run(NamedTuple):
    outputs: list[list[np.ndarray]]  # by sample, then by output
    is_fully_accelerated: bool  # as the API says, which counts what XNNPACK takes too
    failure: str
    log: str

    @property
    def found_no_gpu(self) -> bool:
        return bool(_NO_DEVICE.search(self.log))

    @property
    def is_all_on_gpu(self) -> bool:
        return self.is_fully_accelerated and not self.left_out

    @property
    def adapter(self) -> str:
        """The GPU's name, or the software driver's."""
        return next(iter(_ADAPTER.findall(self.log)), "this host's GPU").strip()

    @property
    def left_out(self) -> list[str]:
        """The accelerator's own reasons for the ops that it did not take."""
        return [line.strip(": ") for found in _LEFT_OUT.findall(self.log) for line in found.splitlines()]


class Child:
    """A process that runs one job after another. It starts with the first, and again after a crash."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process: Any = None
        self._stop: Callable[[], object] = lambda: None

    def start(self) -> None:
        """Unless it is running. This does not wait for it to be ready."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()

    def run(self, job: Job) -> Run:
        with self._lock:
            self.start()
            try:
                outputs, is_fully_accelerated, failure = self._exchange(job)
            except BaseException:
                # Its answer would be taken for that of the next job.
                self._process.kill()
                self._process.wait()
                raise
            self._log.seek(0)
            log = self._log.read().decode(errors="replace")
            self._log.truncate(0)
        return Run(outputs, is_fully_accelerated, failure and next(iter(_ERROR.findall(log)), failure), log)

    def _start(self) -> None:
        self._stop()
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 (it lives as long as the process)
        # -P would do this, from Python 3.11: the script's folder must not shadow other modules.
        command = [sys.executable, "-c", f"import runpy; runpy.run_path({str(_SCRIPT)!r}, run_name='__main__')"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        self._stop = weakref.finalize(self, _stop, self._process, self._log, os.getpid())

    def _exchange(self, job: Job) -> tuple[list[list[np.ndarray]], bool, str]:
        try:
            pickle.dump(job._asdict(), self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, OSError):
            return [], False, f"it crashed (status {self._process.wait()})"


def _stop(process: subprocess.Popen, log: Any, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError), log, process:
            process.kill()


@cache
def _child_of(process: int) -> Child:
    """Starting one takes longer than checking a small file, so each process keeps its own."""
    return Child()


def start_child() -> None:
    """Let it load LiteRT while other work goes on."""
    _child_of(os.getpid()).start()


def run_job(job: Job) -> Run:
    # A GPU's memory should not stay taken.
    return (Child() if job.on_gpu else _child_of(os.getpid())).run(job)
