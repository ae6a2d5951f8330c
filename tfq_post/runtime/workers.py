"""Spreading samples over the cores. The interpreter and NumPy release the GIL while they work."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Outcome = TypeVar("Outcome")

# Each worker holds its own packed weights and activations.
_WORKER_MEMORY = 600 << 20
_MOST_WORKERS = 8


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def worker_count(bytes_each: int) -> int:
    return max(1, min(cores(), _MOST_WORKERS, _WORKER_MEMORY // max(bytes_each, 1)))


def share_out(work: Callable[[Iterator[int]], Outcome], count: int, workers: int) -> list[Outcome]:
    """Call `work` once per worker; between them, their iterators yield each index below `count` once."""
    workers = min(workers, count)
    if workers <= 1:
        return [work(iter(range(count)))]
    stop = threading.Event()

    def run(first: int) -> Outcome:
        try:
            return work(index for index in range(first, count, workers) if not stop.is_set())
        except BaseException:
            stop.set()
            raise

    with ThreadPoolExecutor(workers) as pool:
        try:
            return list(pool.map(run, range(workers)))
        finally:
            stop.set()
