"""How many threads to use, and running independent work on them."""

import functools
import glob
import itertools
import math
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

MOST_THREADS = 32  # Beyond this the Python part of a batch is the limit, and more threads only hold memory.
REMOTE_THREADS = 8  # The fewest that hide the network's delay, on any number of cores.

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

_worker = threading.local()


def _number(*names: str) -> int | None:
    """Return the number that the first of these environment variables starts with, as in Slurm's `8(x2)`."""
    found = (re.match(r"[1-9]\d*", os.environ.get(name, "")) for name in names)
    return next((int(match[0]) for match in found if match), None)


def _ranks_here() -> int:
    """Return how many ranks this machine runs, as their launcher tells it."""
    if told := _number("LOCAL_WORLD_SIZE"):  # torchrun, Accelerate, DeepSpeed
        return told
    slurm = ("SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
    if (tasks := _number("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", *slurm) or 1) > 1:
        return tasks
    # Lightning starts its own ranks, and says only how many there are in all: at most one for each GPU.
    world = _number("WORLD_SIZE", "SLURM_NTASKS") or 1
    nodes = _number("SLURM_NNODES", "NNODES") or (_number("NODE_RANK") or 0) + 1
    gpus = len(glob.glob("/dev/nvidia[0-9]*")) if world > 1 else 0
    return min(math.ceil(world / nodes), gpus or world)


def _limits(controller: str, *names: str) -> Iterator[list[str]]:
    """Yield the words of these files, for each control group of this process that has them, in either version."""
    paths = ["/"]
    with suppress(OSError):
        paths += re.findall(rf"(?m)^\d+:(?:|.*\b{controller}\b.*?):(/.*)$", _OWN_CGROUPS.read_text())
    for group in {str(folder)[1:] for path in map(Path, paths) for folder in (path, *path.parents)}:
        for root in ("", controller, "cpu,cpuacct"):
            with suppress(OSError):
                yield [
                    word for name in names for word in (_CGROUPS / root / group / name).read_text().split()
                ]


@functools.cache  # The files take a millisecond to read.
def _confinement() -> tuple[list[int], list[int]]:
    """Return the sizes of the sets of cores that hold this process, and its quotas of time, in cores."""
    sets = []
    for words in (*_limits("cpuset", "cpuset.cpus.effective"), *_limits("cpuset", "cpuset.effective_cpus")):
        spans = re.findall(r"(\d+)-?(\d*)", " ".join(words))
        sets.append(sum(int(last or first) - int(first) + 1 for first, last in spans))
    quotas = (*_limits("cpu", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return sets, [math.ceil(int(q[0]) / int(q[1])) for q in quotas if len(q) == 2 and q[0].isdigit()]


def default_threads() -> int:
    """Return this process's share of the cores that the ranks of its machine have between them."""
    machine, (sets, quotas) = os.cpu_count() or 1, _confinement()
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    # A rank may be pinned to a few of the job's cores.
    job = _number("SLURM_CPUS_ON_NODE") or min((size for size in sets if size >= allowed), default=machine)
    return min(max(min([max(job, allowed), *quotas]) // _ranks_here(), 1), allowed, MOST_THREADS)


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
    closed = threading.Event()
    pool = ThreadPoolExecutor(threads, name, setattr, (_worker, "closed", closed)) if threads else None
    try:
        yield from map_ordered(function, items, pool, ahead=ahead)
    finally:
        closed.set()
        if pool:  # The garbage collector may close this generator on one of its own threads.
            pool.shutdown(wait=not threading.current_thread().name.startswith(name), cancel_futures=True)


def wait_for(event: threading.Event) -> None:
    """Wait for what may take minutes. On a thread of a `map_on_threads` that is closed, raise `CancelledError`."""
    while not event.wait(0.2):
        if hasattr(_worker, "closed") and _worker.closed.is_set():
            raise CancelledError


def map_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return `function` of each item, in order, using this process's share of the cores."""
    threads = min(default_threads(), len(items))
    return list(map_on_threads(function, items, threads if threads > 1 else 0))
