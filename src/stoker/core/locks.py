"""Letting one process do some work while the others wait for its result."""

import fcntl
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_POLL_SECONDS = 0.02


@contextmanager
def taking_turns(path: Path, *, patience_seconds: float = math.inf) -> Iterator[None]:
    """Hold the lock file `path`, which is gone afterwards. It raises `OSError` if the file cannot be made.

    The lock only saves work: the block also runs where a file system has no locks, or once patience runs out.
    """
    lock = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        deadline = time.monotonic() + patience_seconds
        with suppress(OSError):
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(_POLL_SECONDS)
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_UN)  # A forked child may hold the file open.
        os.close(lock)
