"""Spreading samples over the cores. The interpreter and NumPy release the GIL while they work."""

import os
import threading
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

# Each worker holds its own packed weights and activations.
_WORKER_MEMORY = 600 << 20
_MOST_WORKERS = 8


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def worker_count(bytes_each: int) -> int:
    return max(1, min(cores(), _MOST_WORKERS, _WORKER_MEMORY // max(bytes_each, 1)))


def share_out(work: Callable[[Iterator[int]], Outcome], count: int, workers: int) -> list[Outcome]:
    """Call `work` once per worker; between them, their iterators yield each index below `count` once, rising."""
    workers = min(workers, count)
    if workers <= 1:
        return [work(iter(range(count)))]
    indices, stop = iter(range(count)), threading.Event()

    def run() -> Outcome:
        try:
            return work(index for index in indices if not stop.is_set())
        except BaseException:
            stop.set()
            raise

    # The caller is one of the workers, since waking a thread can take longer than a short job.
    with ThreadPoolExecutor(workers - 1) as pool:
        others = [pool.submit(run) for _ in range(workers - 1)]
        return [run(), *(other.result() for other in others)]


def map_in_threads(function: Callable[[Item], Outcome], items: Iterable[Item]) -> list[Outcome]:
    listed = list(items)
    parts = share_out(lambda mine: {i: function(listed[i]) for i in mine}, len(listed), worker_count(0))
    results = ChainMap(*parts)
    return [results[index] for index in range(len(listed))]
