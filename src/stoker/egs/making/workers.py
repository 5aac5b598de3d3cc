"""Running tasks that hold the GIL on several processes, with the results in order."""

import itertools
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from stoker.core.errors import StokerError
from stoker.core.threads import end_with_parent

C = TypeVar("C")
T = TypeVar("T")
R = TypeVar("R")

_FEW_TASKS = 4  # Up to this many are done sooner than processes start.
_AHEAD = 3  # Tasks in flight for each process.

_function: Callable[[Any], Any]  # Set in worker processes only.


def _begin(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    end_with_parent()


def _call(task: Any) -> Any:
    return _function(task)


def map_in_order(
    function: Callable[[T], R], items: Iterable[tuple[C, T]], processes: int
) -> Generator[tuple[C, R], None, None]:
    """Yield `(context, function(task))` for each `(context, task)`, holding only a few at a time.

    Close the generator before any pipe that is being written: forked workers hold it open.
    """
    items = iter(items)
    first = list(itertools.islice(items, _FEW_TASKS + 1 if processes > 1 else 0))
    items = itertools.chain(first, items)
    if len(first) <= _FEW_TASKS:
        yield from ((context, function(task)) for context, task in items)
        return
    from concurrent.futures import Future
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    pool = ProcessPoolExecutor(processes, initializer=_begin, initargs=(function,))
    pending: deque[tuple[C, Future[R]]] = deque()
    try:
        while True:
            room = _AHEAD * processes - len(pending)
            pending += [
                (context, pool.submit(_call, task)) for context, task in itertools.islice(items, room)
            ]
            if not pending:
                return
            context, future = pending.popleft()
            yield context, future.result()
    except BrokenProcessPool:
        raise StokerError("a worker process died; it may have run out of memory") from None
    finally:
        pool.shutdown(cancel_futures=True)
