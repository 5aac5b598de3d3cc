"""Running independent tasks that write files, so that a second run does only what is missing."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, as_completed
from contextlib import closing, suppress
from typing import Any, NamedTuple

from stoker.core.errors import StokerError
from stoker.core.index import cache_folder, code_version
from stoker.core.output import remove_drafts
from stoker.core.progress import progress
from stoker.jobs.shipping import Identity

log = logging.getLogger("stoker")


class Task(NamedTuple):
    """`run` pickles, writes `outputs` atomically, and returns something that survives JSON."""

    run: Callable[[], Any]
    outputs: list[str]


def run_tasks(title: str, tasks: Sequence[Task], identity: Identity, executor: Executor | None) -> list[Any]:
    """Return the result of each task. One whose outputs are as an earlier run of the job left them is not run."""
    for path in (path for task in tasks for path in task.outputs if identity.reads(path)):
        raise StokerError(f"{path} is both read and written. Write to another place.")
    journal = _Journal(identity.digest)
    results = {i: found[0] for i, task in enumerate(tasks) if (found := journal.result(task))}
    if results:
        log.info("%d of %d parts are finished already", len(results), len(tasks))
    missing = {i: task for i, task in enumerate(tasks) if i not in results}
    with progress(title, len(tasks)) as advance, closing(_finished(missing, executor)) as finished:
        advance(len(results))
        for i, results[i] in finished:
            journal.note(tasks[i], results[i])
            advance(1)
    remove_drafts([path for task in tasks for path in task.outputs])
    if not identity.complete:
        journal.forget()  # It served to finish this job. Whether the next one is the same cannot be told.
    return [results[i] for i in range(len(tasks))]


def _in_folder(folder: str, run: Callable[[], Any]) -> Any:
    with suppress(FileNotFoundError):
        if os.getcwd() == folder:
            return run()
    os.chdir(folder)  # Paths in Kaldi's lists and commands are relative to where the job was started.
    return run()


def _finished(tasks: dict[int, Task], executor: Executor | None) -> Iterator[tuple[int, Any]]:
    """Yield each task's result as it comes. After a failure, those already running still count."""
    if executor is None:
        yield from ((i, task.run()) for i, task in tasks.items())
        return
    futures = {executor.submit(_in_folder, os.getcwd(), task.run): i for i, task in tasks.items()}
    try:
        for future in as_completed(futures):
            if future.exception() is not None:
                running = [other for other in futures if not other.cancel()]
                yield from (
                    (futures[other], other.result()) for other in running if other.exception() is None
                )
            yield futures[future], future.result()
    except BrokenExecutor as error:
        raise StokerError(
            "a worker died, perhaps for lack of memory. Run the job again to finish it."
        ) from error
    finally:
        for future in futures:
            future.cancel()


class _Journal:
    """The finished tasks of one job, with their outputs' stamps. It lives in the cache, and is disposable."""

    def __init__(self, digest: str) -> None:
        self.path, self.entries = cache_folder() / f"{digest}.job", {}
        with suppress(OSError, ValueError), open(self.path) as lines:
            for key, result in map(json.loads, lines):
                self.entries[key] = result

    @staticmethod
    def _key(task: Task) -> str:
        """Return what the outputs are now. A pipe or device is never the same twice."""
        if not (task.outputs and all(map(os.path.isfile, task.outputs))):
            return ""
        stamps = [
            (os.path.abspath(path), (s := os.stat(path)).st_size, s.st_mtime_ns) for path in task.outputs
        ]
        return f"{code_version()!r}{stamps}"

    def result(self, task: Task) -> tuple[Any] | None:
        key = self._key(task)
        return (self.entries[key],) if key in self.entries else None

    def note(self, task: Task, result: Any) -> None:
        with suppress(OSError):
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if key := self._key(task):
                with open(self.path, "a") as lines:
                    print(json.dumps([key, result]), file=lines)

    def forget(self) -> None:
        with suppress(OSError):
            self.path.unlink()
