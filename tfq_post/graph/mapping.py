"""Model files mapped into memory, so that their weights are never copied."""

import mmap
import weakref
from pathlib import Path

# Smaller files are simply read: a mapped one must not be overwritten while it is in use.
_WORTH_MAPPING = 64 << 20
_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def load_file(path: Path) -> bytes | mmap.mmap:
    if path.stat().st_size < _WORTH_MAPPING:
        return path.read_bytes()
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _maps.add(mapped)
    return mapped


def release_pages() -> None:
    """Hand the pages read so far back to the system; they are read again on demand."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for mapped in list(_maps):
            mapped.madvise(mmap.MADV_DONTNEED)
