"""Where tasks run: in this process, in others on this machine, or on a Dask cluster."""

import logging
import multiprocessing
import operator
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait

from stoker.core.errors import StokerError
from stoker.core.extras import needs_extra

log = logging.getLogger("stoker")

_AGAIN = "Run the job again to finish it."


class _Workers(ProcessPoolExecutor):
    """Processes that end with this one, or when they are told to. An orphan would wait for tasks for ever."""

    def __init__(self, jobs: int) -> None:
        told, self.order_to_end = multiprocessing.Pipe(duplex=False)
        super().__init__(jobs, initializer=_start_worker, initargs=(jobs, told))


def _start_worker(jobs: int, told: Connection) -> None:
    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        wait([parent.sentinel, told])
        os._exit(1)

    os.environ["LOCAL_WORLD_SIZE"] = str(jobs)  # Gives each worker its share of the cores.
    for number in (signal.SIGINT, signal.SIGTERM):  # End at once. The parent removes the drafts.
        signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()


def end_workers(executor: Executor | None) -> None:
    """End the processes that `jobs=` has started, in the middle of their tasks. Others' executors go on."""
    if isinstance(executor, _Workers):
        with suppress(BrokenPipeError):  # They have ended already.
            executor.order_to_end.send(None)
        executor.shutdown(cancel_futures=True)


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
    pool = _Workers(jobs)
    try:
        _start(pool)
        yield pool
    except BrokenExecutor as error:
        raise StokerError(f"a worker died, perhaps for lack of memory. {_AGAIN}") from error
    except (SystemExit, KeyboardInterrupt):
        end_workers(pool)
        raise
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
