"""Writing files so that a failure leaves the previous one in place."""

import os
import secrets
import shutil
import tempfile
from pathlib import Path

from tfq_post.errors import QuantizationError

PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, content: bytes) -> Path:
    """Write beside the destination, then rename over it. Creates the folder."""
    destination = _destination(path)
    scratch = destination.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(scratch, "xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if destination.exists():
                shutil.copymode(destination, scratch)
            os.replace(scratch, destination)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from error
    return Path(path)


def check_writable(path: PathLike) -> None:
    """Raise now if `write_atomically` would fail later. Leaves nothing behind."""
    destination = _destination(path)
    try:
        with tempfile.TemporaryFile(dir=next(p for p in destination.parents if p.exists())):
            pass
    except OSError as error:
        raise _unwritable(path, error) from error


def _destination(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise QuantizationError(f"The output path must be a str or a Path, not {type(path).__name__}.")
    destination = Path(os.path.realpath(os.path.expanduser(path)))
    if os.path.isdir(destination) or os.fspath(path).endswith(("/", os.sep)):
        raise QuantizationError(f"Cannot write {os.fspath(path)!r}: it is a folder. Give a file name.")
    if os.path.exists(destination) and not destination.is_file():
        raise QuantizationError(f"Cannot write {os.fspath(path)!r}: it is not a regular file.")
    return destination


def _unwritable(path: PathLike, error: OSError) -> QuantizationError:
    return QuantizationError(
        f"Cannot write {os.fspath(path)!r}: {error.strerror or error}. "
        "Choose a writable folder with free space. Any previous file is unchanged."
    )
