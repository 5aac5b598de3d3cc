"""Where tasks run: in this process, in others on this machine, or on a Dask cluster."""

import multiprocessing
import operator
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager

from stoker.core.errors import StokerError
from stoker.core.extras import needs_extra
from stoker.core.urls import redact


def _start_worker(jobs: int) -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    os.environ["LOCAL_WORLD_SIZE"] = str(jobs)  # Gives each worker its share of the cores.
    threading.Thread(target=end_with_parent, daemon=True).start()


@contextmanager
def executor_for(
    jobs: int, scheduler: str | None, executor: Executor | None = None
) -> Iterator[Executor | None]:
    """Give the executor that the arguments ask for, or `None` to run tasks here."""
    if operator.index(jobs) < 1:
        raise ValueError(f"{jobs=} must be at least 1")
    if (jobs > 1) + (scheduler is not None) + (executor is not None) > 1:
        raise ValueError("give only one of jobs, scheduler and executor")
    if scheduler is not None:
        with needs_extra("dask"):
            from distributed import Client
        try:
            client = Client(scheduler, set_as_default=False)
        except OSError as error:
            raise StokerError(
                f"cannot reach a Dask scheduler at {redact(scheduler)}. Is it running?"
            ) from error
        with client:
            yield client.get_executor(pure=False)
    elif jobs > 1:
        pool = ProcessPoolExecutor(jobs, initializer=_start_worker, initargs=(jobs,))
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
    else:
        yield executor
