"""Filling batches in worker processes, for Python code that threads cannot speed up. This imports PyTorch.

Each worker makes the same list of tasks and runs every n-th, and PyTorch's `DataLoader` takes their results in
turn. The position stays in the parent.
"""

import itertools
import pickle
import random
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from stoker.core.batch import Batch
from stoker.core.errors import StokerError
from stoker.reader.fill import Filler, Step
from stoker.reader.prefetch import prefetch
from stoker.reader.tasks import Task

E = TypeVar("E", bound=Exception)

_SHARED_BYTES = 1 << 18  # Above this, shared memory is quicker than a pipe.


class _Shared:
    """A NumPy array that travels between processes as a tensor."""

    def __init__(self, array: Any) -> None:
        self.tensor = torch.from_numpy(array)

    def __reduce__(self) -> tuple[Any, ...]:
        return _as_numpy, (self.tensor,)


def _as_numpy(tensor: torch.Tensor) -> Any:
    return tensor.numpy()


def _for_travel(batch: Batch) -> Batch:
    def wrap(value: Any) -> Any:
        return _Shared(value) if isinstance(value, np.ndarray) and value.nbytes > _SHARED_BYTES else value

    return batch.map_arrays(wrap)


def _unchanged(result: Any) -> Any:
    return result


def _seed_globals(key: np.uint64) -> None:
    """Seed the generators that users' functions draw on without asking for one."""
    random.seed(int(key))
    np.random.seed([int(key) >> 32, int(key) & 0xFFFFFFFF])
    torch.default_generator.manual_seed(int(key))


class _LambdaPickler(ForkingPickler):
    """Also takes lambdas and local functions. Workers are not forked on macOS, or from Python 3.14 on."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType | type) and "<" in value.__qualname__:
            return pickle.loads, (cloudpickle.dumps(value),)
        return NotImplemented


@dataclass(eq=False)
class _Work(IterableDataset[list[Step]]):
    tasks: Callable[[], Generator[Task, None, None]]

    def __reduce__(self) -> tuple[Any, ...]:
        return _work_of, (bytes(_LambdaPickler.dumps(self.tasks)),)

    def __iter__(self) -> Iterator[list[Step]]:
        worker = get_worker_info()
        assert worker is not None
        with closing(self.tasks()) as tasks:
            try:
                for task in itertools.islice(tasks, worker.id, None, worker.num_workers):
                    steps = task()
                    for step in steps:
                        step.error = step.error and _portable(step.error)
                        step.skipped = [*map(_without_frames, step.skipped)]
                    yield steps
            except Exception as error:
                yield [Step(error=_portable(error))]


def _work_of(tasks: bytes) -> _Work:
    return _Work(pickle.loads(tasks))


def _portable(error: Exception) -> Exception:
    """Return a copy of an error that can cross to the parent. One that does not pickle would hang it."""
    text = "".join(traceback.format_exception(error))
    try:
        portable: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"a worker failed:\n{text}")
    if not isinstance(error, StokerError):
        portable.add_note(f"In the worker:\n{text}")
    return _without_frames(portable)


def _without_frames(error: E) -> E:
    """Dask makes tracebacks pickle. Rebuilt in the parent, one would keep the loader and its workers alive."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


def in_workers(
    workers: int,
    context: Any,
    tasks: Callable[[Filler], Generator[Task, None, None]],
    filler: Filler,
    key: int,
) -> Generator[list[Step], None, None]:
    """Yield the results of the tasks. The workers end when the generator does."""

    def arrivals() -> Generator[Task, None, None]:
        work = _Work(partial(tasks, replace(filler, hand_over=_for_travel, reseed=_seed_globals)))
        # A generator of its own keeps the loader from drawing on the user's random numbers.
        options = {
            "collate_fn": _unchanged,
            "multiprocessing_context": context,
            "generator": torch.Generator().manual_seed(key),
        }
        seen = ""
        # The workers end with the loader's iterator. It has no name, by which a traceback or profiler could keep it.
        for steps in DataLoader(work, batch_size=None, num_workers=workers, **options):
            if steps[0].left_out is not None:  # A new buffer begins.
                seen = steps[0].seen
            elif steps[0].seen != seen and not steps[0].error:
                raise StokerError("the workers get different records from the source; it must repeat exactly")
            yield partial(filler.handed_over, steps)

    return prefetch(arrivals(), 1)
