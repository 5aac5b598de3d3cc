"""Where tasks run: in this process, in others on this machine, or on a Dask cluster."""

import logging
import operator
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor
from contextlib import contextmanager

from stoker.core.errors import StokerError
from stoker.core.extras import needs_extra

log = logging.getLogger("stoker")

_AGAIN = "Run the job again to finish it."


def _start_worker(jobs: int) -> None:
    os.environ["LOCAL_WORLD_SIZE"] = str(jobs)  # Gives each worker its share of the cores.
    for number in (signal.SIGINT, signal.SIGTERM):  # End at once. The parent removes the drafts.
        signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """End this worker when its parent ends. An orphan would wait for tasks for ever."""
    from multiprocessing import parent_process

    if parent := parent_process():
        parent.join()
        os._exit(1)


def _start(pool: Executor) -> None:
    """Start a worker, which under `spawn` and `forkserver` first runs the main script once more."""
    try:
        pool.submit(int).result()
    except (BrokenExecutor, ConnectionError, EOFError) as error:
        raise StokerError(
            "the worker processes did not start. Each imports your script, so with jobs= put its work under "
            '`if __name__ == "__main__":`.'
        ) from error


@contextmanager
def _processes(jobs: int) -> Iterator[Executor]:
    from concurrent.futures import ProcessPoolExecutor

    pool = ProcessPoolExecutor(jobs, initializer=_start_worker, initargs=(jobs,))
    try:
        _start(pool)
        yield pool
    except BrokenExecutor as error:
        raise StokerError(f"a worker died, perhaps for lack of memory. {_AGAIN}") from error
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _cluster(address: str) -> Iterator[Executor]:
    with needs_extra("dask"):
        from distributed import Client, KilledWorker
    try:
        client = Client(address, set_as_default=False)
    except OSError as error:
        raise StokerError(f"cannot reach a Dask scheduler at {address}. Is it running?") from error
    with client:
        if not client.nthreads():
            log.warning("the scheduler has no workers yet; waiting for some")
        try:
            yield client.get_executor(pure=False)
        except KilledWorker as error:
            raise StokerError(
                f"one task killed several workers, perhaps for lack of memory. {_AGAIN}"
            ) from error
        except CancelledError as error:
            raise StokerError(f"the scheduler dropped the tasks, or has ended. {_AGAIN}") from error


@contextmanager
def executor_for(
    jobs: int, scheduler: str | None, executor: Executor | None = None
) -> Iterator[Executor | None]:
    """Give the executor that the arguments ask for, or `None` to run tasks here."""
    if operator.index(jobs) < 1:
        raise ValueError(f"{jobs=} must be at least 1")
    if (jobs > 1) + (scheduler is not None) + (executor is not None) > 1:
        raise ValueError("give only one of jobs, scheduler and executor")
    if scheduler is None and jobs == 1:
        yield executor
        return
    with _processes(jobs) if scheduler is None else _cluster(scheduler) as own:
        yield own


@contextmanager
def indexing(
    *, jobs: int = 1, scheduler: str | None = None, executor: Executor | None = None
) -> Iterator[Executor | None]:
    """Index the sources opened in the block on `jobs` processes, a Dask `scheduler` or any `executor`.

    The indexes are those that a plain open builds, and are cached alike. The block is given the executor.
    """
    from stoker.io.scans import scanning_on

    with executor_for(jobs, scheduler, executor) as runner, scanning_on(runner):
        yield runner
