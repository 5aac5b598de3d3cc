"""How many threads to use, and running independent work on them."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

MOST_THREADS = 32  # Beyond this the Python part of a batch is the limit, and more threads only hold memory.


def default_threads() -> int:
    """Return this process's share of the cores that it may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # A container's limit; "max" means none.
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return min(max(cores // max(neighbours, 1), 1), MOST_THREADS)


def map_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return `function` of each item, in order. The earliest item's error is the one raised."""
    threads = min(default_threads(), len(items))
    if threads <= 1:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(threads, "stoker-index")
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def end_with_parent() -> None:
    """End this worker process when its parent ends. An orphan would wait for tasks for ever."""
    from multiprocessing import parent_process

    def watch() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
