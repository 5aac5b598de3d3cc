"""How many threads to use, and running independent work on them."""

import itertools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

MOST_THREADS = 32  # Beyond this the Python part of a batch is the limit, and more threads only hold memory.
REMOTE_THREADS = 8  # The fewest that hide the network's delay, on any number of cores.


def default_threads() -> int:
    """Return this process's share of the cores that it may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # A container's limit; "max" means none.
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return min(max(cores // max(neighbours, 1), 1), MOST_THREADS)


def map_ordered(
    function: Callable[[T], R], items: Iterable[T], executor: Executor | None, *, ahead: int | None = None
) -> Generator[R, None, None]:
    """Yield `function(item)` for each item, in order. Without an executor, each is computed when asked for.

    At most `ahead` items are submitted beyond the one in hand; by default all are. An error, also one of
    `items` itself, arrives in its turn. Closing the generator, or an error, cancels what has not started.

    >>> with ThreadPoolExecutor(2) as pool:
    ...     list(map_ordered(abs, [-1, -2, -3], pool, ahead=2))
    [1, 2, 3]
    """
    if executor is None:
        for item in items:
            yield function(item)
        return
    pending: deque[Future[R]] = deque()

    def submitted() -> Iterator[Future[R]]:
        try:
            for item in items:
                yield executor.submit(function, item)
        except Exception as error:
            failed: Future[R] = Future()
            failed.set_exception(error)
            yield failed

    futures = submitted()
    try:
        pending.extend(itertools.islice(futures, None if ahead is None else max(ahead, 1)))
        while pending:
            if pending[0].exception() is None:  # Waits.
                pending.extend(itertools.islice(futures, 1))
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def map_on_threads(
    function: Callable[[T], R],
    items: Iterable[T],
    threads: int,
    *,
    ahead: int | None = None,
    name: str = "stoker-index",
) -> Generator[R, None, None]:
    """Yield as `map_ordered` does, on threads of its own that end with it. With 0 threads, none is used."""
    pool = ThreadPoolExecutor(threads, name) if threads else None
    try:
        yield from map_ordered(function, items, pool, ahead=ahead)
    finally:
        if pool:  # The garbage collector may close this generator on one of its own threads.
            pool.shutdown(wait=not threading.current_thread().name.startswith(name), cancel_futures=True)


def map_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return `function` of each item, in order, using this process's share of the cores."""
    threads = min(default_threads(), len(items))
    return list(map_on_threads(function, items, threads if threads > 1 else 0))


def end_with_parent() -> None:
    """End this worker process when its parent ends. An orphan would wait for tasks for ever."""
    from multiprocessing import parent_process

    def watch() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
