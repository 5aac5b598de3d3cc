"""Running independent tasks that write files, so that a second run does only what is missing."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from stoker.core.errors import StokerError
from stoker.core.progress import progress
from stoker.io.index import code_version
from stoker.io.index_cache import cache_folder
from stoker.io.output import open_output, remove_drafts
from stoker.io.publishing import discard_staged, latest, publish_staged, staging
from stoker.jobs.executors import end_workers
from stoker.jobs.folders import run_in

log = logging.getLogger("stoker")

_WRITING_LAYERS = ("core", "io", "plan", "source", "formats", "transforms", "corpora", "jobs", "egs")


def digest_of(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def stamp_of(path: str) -> tuple[int, ...] | None:
    """Return what changes whenever a file does, or `None` if it is no regular file."""
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


class Receipt(NamedTuple):
    """What a finished task leaves in the cache, which is disposable."""

    state: str  # Of the task and its outputs.
    result: Any


class Task(NamedTuple):
    """`run` pickles, writes `outputs` atomically, and returns something that survives JSON.

    `version` changes with all that the outputs depend on. It is `None` if that cannot be known.
    """

    run: Callable[[], Any]
    outputs: list[str]
    version: str | None

    def earlier(self, *, published: bool = False) -> Receipt | None:
        """Return the receipt of an earlier run, if that left the outputs as they are now.

        They may still be staged, unless they must be `published`.
        """
        if published and any(latest(path) != path for path in self.outputs):
            return None
        with suppress(OSError, ValueError, TypeError):
            receipt = Receipt(*json.loads(self._receipt_path().read_bytes()))
            return receipt if receipt.state == self._state() else None
        return None

    def note(self, result: Any) -> None:
        if state := self._state():
            with suppress(OSError, StokerError):
                cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
                with open_output(self._receipt_path()) as file:
                    file.write(json.dumps(Receipt(state, result)).encode())

    def _receipt_path(self) -> Path:
        return cache_folder() / f"{digest_of([*map(os.path.abspath, self.outputs)])}.job"

    def _state(self) -> str | None:
        # Not the change time or inode, which a chmod or a move to another disk would spoil.
        stamps = [stamp and stamp[:2] for stamp in map(stamp_of, map(latest, self.outputs))]
        known = self.version and stamps and all(stamps)
        return digest_of(self.version, stamps, code_version(*_WRITING_LAYERS)) if known else None


def run_tasks(
    title: str, tasks: Sequence[Task], executor: Executor | None, last: Task | None = None
) -> list[Any]:
    """Return the result of each task. One whose outputs are as an earlier run of it left them is not run.

    `last` runs here after them, and finds their outputs through `latest`. Only then do all outputs appear.
    """
    results = {i: receipt.result for i, task in enumerate(tasks) if (receipt := task.earlier())}
    if results:
        log.info("%s: %d of %d parts are finished already", title, len(results), len(tasks))
    missing = {i: task for i, task in enumerate(tasks) if i not in results}
    everyone = [*tasks, *filter(None, [last])]
    outputs = [path for task in everyone for path in task.outputs]
    try:
        with progress(title, len(tasks)) as advance, closing(_finished(missing, executor)) as finished:
            advance(len(results))
            for i, result in finished:
                tasks[i].note(result)
                results[i] = result
                advance(1)
        if last and (missing or not last.earlier()):
            last.note(_run_staged(last))
    except BaseException as error:
        if not isinstance(error, Exception):
            end_workers(executor)  # Or they would write new drafts after these are removed.
        unfinished = [task for task in everyone if not task.earlier()]
        discard_staged(path for task in unfinished for path in task.outputs)
        if waiting := next((latest(path) for path in outputs if latest(path) != path), None):
            count = len(everyone) - len(unfinished)
            log.warning("%d finished parts wait for the next run, in hidden files such as %s", count, waiting)
        raise
    finally:
        remove_drafts(outputs)
    publish_staged(outputs)
    return [results[i] for i in range(len(tasks))]


def _run_staged(task: Task) -> Any:
    with staging(task.outputs):
        return task.run()


def _finished(tasks: dict[int, Task], executor: Executor | None) -> Generator[tuple[int, Any], None, None]:
    """Yield each task's result as it comes. After a failure, those that cannot be called off still count."""
    if executor is None:
        yield from ((i, _run_staged(task)) for i, task in tasks.items())
        return
    futures = {
        executor.submit(run_in, os.getcwd(), partial(_run_staged, task)): i for i, task in tasks.items()
    }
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
