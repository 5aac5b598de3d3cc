"""Running tasks ahead of the training loop, on threads, with their results in order."""

import operator
import queue
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, TypeVar

from stoker.core.threads import map_on_threads

T = TypeVar("T")

_PATIENCE_SECONDS = 2.0


def prefetch(tasks: Generator[Callable[[], T], None, None], threads: int) -> Generator[T, None, None]:
    """Yield the result of each task. A few more than one per thread run ahead; with 0 threads, none does.

    An error arrives in its turn, after all earlier results. Closing the generator ends the threads.
    """
    with closing(tasks):
        yield from map_on_threads(
            operator.call, tasks, threads, ahead=threads + 1 + threads // 4, name="stoker-fill"
        )


def read_ahead(items: Callable[[threading.Event], Iterator[T]]) -> Generator[T, None, None]:
    """Yield from `items(stop)`, which runs one item ahead on a thread and should end soon after `stop` is set.

    The thread is not a pool's, which the program would wait for at its end even if a pipe stays silent.
    """
    stop, wanted, ready = threading.Event(), threading.Semaphore(0), queue.SimpleQueue[tuple[bool, Any]]()

    def produce() -> None:
        try:
            for item in items(stop):
                ready.put((True, item))
                del item
                wanted.acquire()
                if stop.is_set():
                    break
        except BaseException as error:
            ready.put((False, error))
        else:
            ready.put((False, None))

    thread = threading.Thread(target=produce, name="stoker-stream", daemon=True)
    thread.start()
    try:
        while True:
            more, item = ready.get()
            if not more:
                if item is not None:
                    raise item
                return
            wanted.release()
            yield item
    finally:
        stop.set()
        wanted.release()
        if thread is not threading.current_thread():
            thread.join(_PATIENCE_SECONDS)  # A silent pipe must not hang the program.
