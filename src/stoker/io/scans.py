"""Running the independent scans that build an index: on threads, or on the executor that the caller chose."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from stoker.core.threads import map_ordered, map_threads
from stoker.io.files import Files

T = TypeVar("T")
R = TypeVar("R")

Advance = Callable[[int], Any]

_FEWEST_TASKS, _MOST_TASKS = 8, 1024
_FILES_SENT = 1 << 21  # Each task carries the names of all files, so more files make fewer tasks.

_executor = ContextVar[Executor | None]("executor", default=None)


@contextmanager
def scanning_on(executor: Executor | None) -> Iterator[None]:
    """Give the scans that this thread starts inside the block to `executor`."""
    token = _executor.set(executor)
    try:
        yield
    finally:
        _executor.reset(token)


def executor_of(files: Files) -> Executor | None:
    """Return what scans these files, if not this process. Only this one has the spooled bytes of a pipe."""
    return None if len(files.spool) else _executor.get()


def map_scans(
    scan: Callable[[T, Advance], R],
    items: Sequence[T],
    files: Files,
    advance: Advance,
    here: Callable[[Callable[[T], R], Sequence[T]], Iterable[R]] = map_threads,
) -> Iterator[R]:
    """Yield `scan(item, advance)` for each item, in order. The earliest item's error is the one raised.

    `scan` reads `files`, changes nothing that it shares, and pickles. Without an executor, `here` runs it.
    """
    executor = executor_of(files)
    if executor is None or len(items) < 2:
        yield from here(lambda item: scan(item, advance), items)
        return
    size = -(-len(items) // min(max(_FILES_SENT // len(files), _FEWEST_TASKS), _MOST_TASKS))
    groups = [items[i : i + size] for i in range(0, len(items), size)]
    with closing(map_ordered(partial(_scan_all, scan), groups, executor)) as finished:
        for results, amount in finished:
            advance(amount)
            yield from results


def _scan_all(scan: Callable[[T, Advance], R], items: Sequence[T]) -> tuple[list[R], int]:
    amounts: list[int] = []

    def advance(amount: int) -> bool:
        amounts.append(amount)
        return True  # To a scan that asks whether to go on.

    with scanning_on(None):  # A forked worker has inherited the executor.
        return [scan(item, advance) for item in items], sum(amounts)
