"""A progress bar for work that turns out to be long."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from stoker.core.urls import redact

_QUIET_SECONDS = 1.0


@contextmanager
def progress(
    title: str, total: int | None, *, after: float = _QUIET_SECONDS
) -> Iterator[Callable[[int], None]]:
    """Yield a function that any thread can call with each amount done.

    The bar appears only on a terminal, and only once `after` seconds have passed.
    """
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda amount: None
        return
    start, done, lock = time.monotonic(), 0, threading.Lock()
    show: Callable[[int], None] | None = None

    def open_bar() -> Callable[[int], None]:
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        bar = stack.enter_context(
            Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
        )
        task = bar.add_task(escape(redact(title)), total=total)
        return lambda completed: bar.update(task, completed=completed)

    def advance(amount: int) -> None:
        nonlocal done, show
        with lock:
            done += amount
            if show is None and time.monotonic() - start >= after:
                show = open_bar()
            if show:
                show(done)

    with ExitStack() as stack:
        yield advance
