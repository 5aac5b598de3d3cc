"""Memory that the processes of one user on a machine have in common.

It is a file without a path, so it takes memory only as it fills, does not count against /dev/shm, and is gone
with the last process that has it open, however that ends.
"""

import fcntl
import logging
import mmap
import os
import socket
import stat
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Bytes

log = logging.getLogger("stoker")

CAN_MEET = sys.platform == "linux"  # Without /proc, processes share only what they have inherited.

among_threads = threading.Lock()  # No worker may be forked while a thread that it will lack holds this.
os.register_at_fork(
    before=among_threads.acquire,
    after_in_parent=among_threads.release,
    after_in_child=among_threads.release,
)


class SharedBytes:
    """Of the processes that ask for this `name` while one of them has it, only the first calls `fill(data)`."""

    def __init__(self, name: str, size: int, fill: Callable[[Bytes], object]) -> None:
        file = open_shared(self, name, size + 1)
        whole = np.frombuffer(mmap.mmap(file, size + 1), np.uint8)
        self.data, filled = whole[:-1], whole[-1:]
        fcntl.flock(file, fcntl.LOCK_EX)  # The system frees it if the process dies.
        try:
            if not filled[0]:
                fill(self.data)
                filled[0] = True
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)


def open_shared(owner: object, name: str, size: int) -> int:
    """Return the file of this name that another process has open, or a new one. It closes with `owner`.

    Each process leaves a link to its descriptor in a private folder, where the others find it.
    """
    file = memory.nameless_file(f"stoker-{name}")
    weakref.finalize(owner, os.close, file).atexit = False
    os.ftruncate(file, size)
    if not CAN_MEET:
        return file
    try:
        with _meeting_place() as folder:
            for link in folder.iterdir():
                theirs = link.name.partition(".")[0]
                if not _leads_to(link, theirs):
                    link.unlink(missing_ok=True)
                elif theirs == name:
                    _adopt(link, name, file)
            link = folder / f"{name}.{os.getpid()}.{file}"
            link.unlink(missing_ok=True)
            link.symlink_to(f"/proc/{os.getpid()}/fd/{file}")
        weakref.finalize(owner, _withdraw, link, os.getpid())
    except OSError as error:
        log.warning("this process keeps data of its own, since it cannot meet the others: %s", error)
    return file


@contextmanager
def _meeting_place() -> Iterator[Path]:
    """Yield this user's folder of links on this machine, and keep other processes out meanwhile."""
    folder = Path(tempfile.gettempdir(), f"stoker-caches-{os.geteuid()}-{socket.gethostname()}")
    folder.mkdir(0o700, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if (status := os.fstat(lock)).st_uid != os.geteuid() or status.st_mode & (
            stat.S_IWGRP | stat.S_IWOTH
        ):
            raise PermissionError(f"other users can write to {folder}")
        with among_threads:  # A forked process would keep the lock.
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield folder
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)
    finally:
        os.close(lock)


def _leads_to(link: Path, name: str) -> bool:
    try:
        return os.readlink(link.readlink()).startswith(f"/memfd:stoker-{name}")
    except OSError:
        return False


def _adopt(link: Path, name: str, file: int) -> None:
    """Make the descriptor `file` refer to what `link` does, unless its process has just let go of that."""
    with suppress(OSError), open(link, "r+b", buffering=0) as theirs:
        if os.readlink(f"/proc/self/fd/{theirs.fileno()}").startswith(f"/memfd:stoker-{name}"):
            os.dup2(theirs.fileno(), file, inheritable=False)


def _withdraw(link: Path, process: int) -> None:
    if os.getpid() == process:  # A forked worker leaves its parent's link.
        link.unlink(missing_ok=True)
