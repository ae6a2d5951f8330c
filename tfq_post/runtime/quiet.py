"""Keeping native libraries' chatter off the user's terminal."""

import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()


@contextmanager
def captured_native_output() -> Iterator[list[str]]:
    """Divert the process's stdout and stderr. The yielded list holds their lines once the block ends."""
    lines: list[str] = []
    with _lock, tempfile.TemporaryFile() as capture:
        _flush()
        originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        try:
            for descriptor in originals:
                os.dup2(capture.fileno(), descriptor)
            yield lines
        finally:
            _flush()
            for descriptor, original in originals.items():
                os.dup2(original, descriptor)
                os.close(original)
            capture.seek(0)
            lines += capture.read().decode(errors="replace").splitlines()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        if stream is not None:
            stream.flush()
