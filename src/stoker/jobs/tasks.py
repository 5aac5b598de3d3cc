"""Running independent tasks that write files, so that a second run does only what is missing."""

import hashlib
import json
import logging
import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from stoker import __version__
from stoker.core.errors import StokerError
from stoker.core.progress import progress
from stoker.io.index import cache_folder, code_version
from stoker.io.output import open_output, remove_drafts

log = logging.getLogger("stoker")


def digest_of(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def stamp_of(path: str) -> tuple[int, ...] | None:
    """Return what changes whenever a file does, or `None` if it is no regular file."""
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


class Task(NamedTuple):
    """`run` pickles, writes `outputs` atomically, and returns something that survives JSON.

    `version` changes with all that the outputs depend on. It is `None` if that cannot be known. Each
    finished task leaves a receipt in the cache, which is disposable.
    """

    run: Callable[[], Any]
    outputs: list[str]
    version: str | None

    def earlier(self) -> list[Any]:
        """Return a list of the result of an earlier run, if that left the outputs as they are now."""
        with suppress(OSError, ValueError):
            state, result = json.loads(self._receipt().read_bytes())
            if state == self._state():
                return [result]
        return []

    def note(self, result: Any) -> None:
        if state := self._state():
            with suppress(OSError, StokerError):
                cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
                with open_output(self._receipt()) as file:
                    file.write(json.dumps([state, result]).encode())

    def _receipt(self) -> Path:
        return cache_folder() / f"{digest_of([*map(os.path.abspath, self.outputs)])}.job"

    def _state(self) -> str | None:
        # Not the change time or inode, which a chmod or a move to another disk would spoil.
        stamps = [stamp and stamp[:2] for stamp in map(stamp_of, self.outputs)]
        known = self.version and stamps and all(stamps)
        return digest_of(self.version, stamps, __version__, code_version()) if known else None


def refuse_leftover(path: str) -> None:
    """Raise if the file of the part after the last exists."""
    if os.path.isfile(path):
        raise StokerError(
            f"{path} is left from a run with more parts, and would be read with these. Remove it."
        )


def run_tasks(title: str, tasks: Sequence[Task], executor: Executor | None) -> list[Any]:
    """Return the result of each task. One whose outputs are as an earlier run of it left them is not run."""
    results = {i: result for i, task in enumerate(tasks) for result in task.earlier()}
    if results:
        log.info("%s: %d of %d parts are finished already", title, len(results), len(tasks))
    missing = {i: task for i, task in enumerate(tasks) if i not in results}
    try:
        with progress(title, len(tasks)) as advance, closing(_finished(missing, executor)) as finished:
            advance(len(results))
            for i, result in finished:
                tasks[i].note(result)
                results[i] = result
                advance(1)
    finally:
        remove_drafts([path for task in tasks for path in task.outputs])
    return [results[i] for i in range(len(tasks))]


def _finished(tasks: dict[int, Task], executor: Executor | None) -> Generator[tuple[int, Any], None, None]:
    """Yield each task's result as it comes. After a failure, those that cannot be called off still count."""
    if executor is None:
        yield from ((i, task.run()) for i, task in tasks.items())
        return
    futures = {executor.submit(_run_in, os.getcwd(), task.run): i for i, task in tasks.items()}
    try:
        for future in as_completed(futures):
            i = futures.pop(future)
            if future.exception() is not None:
                running = [other for other in futures if not other.cancel()]
                yield from ((futures[other], other.result()) for other in running if not other.exception())
            yield i, future.result()
    finally:
        for future in futures:
            future.cancel()


class _Folder(threading.Condition):
    """The working folder of a worker, whose threads may be given tasks of jobs in different folders."""

    path, users = "", 0

    @contextmanager
    def at(self, path: str) -> Iterator[None]:
        with self:
            self.wait_for(lambda: not self.users or self.path == path)
            try:
                os.chdir(path)
            except OSError as error:
                raise StokerError(f"a worker cannot enter {path}. All must share the file system.") from error
            self.path, self.users = path, self.users + 1
        try:
            yield
        finally:
            with self:
                self.users -= 1
                self.notify_all()


_folder = _Folder()


def _run_in(folder: str, run: Callable[[], Any]) -> Any:
    with _folder.at(folder):  # Paths in Kaldi's lists and commands are relative to where the job started.
        return run()
