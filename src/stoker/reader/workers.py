"""Filling batches in worker processes, for Python code that threads cannot speed up. This imports PyTorch.

Each worker makes the same list of tasks and runs every n-th, and PyTorch's `DataLoader` takes their results in
turn. The position stays in the parent.
"""

import itertools
import pickle
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from stoker.core.batch import Batch
from stoker.core.errors import StokerError
from stoker.reader.checkpoint import Position
from stoker.reader.epochs import Epochs
from stoker.reader.prefetch import prefetch
from stoker.reader.ranks import Share
from stoker.reader.tasks import Done, Filler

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


@dataclass(eq=False)
class _Work(IterableDataset[Done | Exception]):
    epochs: Epochs
    position: Position
    share: Share
    filler: Filler

    def __iter__(self) -> Iterator[Done | Exception]:
        worker = get_worker_info()
        assert worker is not None
        with closing(self.epochs.tasks(self.position, self.share, self.filler, paced=False)) as tasks:
            try:
                for task in itertools.islice(tasks, worker.id, None, worker.num_workers):
                    done = task()
                    yield done._replace(error=done.error and _portable(done.error))
            except Exception as error:
                yield _portable(error)


def _portable(error: Exception) -> Exception:
    """Return a copy of an error that can cross to the parent. One that does not pickle would hang it."""
    text = "".join(traceback.format_exception(error))
    try:
        portable: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"a worker failed:\n{text}")
    if not isinstance(error, StokerError):
        portable.add_note(f"In the worker:\n{text}")
    return portable


def results_from_workers(
    epochs: Epochs, position: Position, share: Share, filler: Filler, workers: int, context: Any
) -> Generator[Done, None, None]:
    """Yield the results of an epoch's tasks. The workers end when the generator does."""

    def hand_over(done: Done) -> Done:
        return done._replace(
            batches=[each._replace(batch=filler.hand_over(each.batch)) for each in done.batches]
        )

    def arrivals() -> Generator[Callable[[], Done], None, None]:
        work = _Work(epochs, position, share, replace(filler, hand_over=_for_travel))
        # A generator of its own keeps the loader from drawing on the user's random numbers.
        options = {
            "collate_fn": _unchanged,
            "multiprocessing_context": context,
            "generator": torch.Generator(),
        }
        results: Any = iter(DataLoader(work, batch_size=None, num_workers=workers, **options))
        seen: dict[int, str] = {}
        try:
            for done in results:
                if isinstance(done, Exception):
                    raise done
                if seen.setdefault(done.outline.number, done.outline.seen) != done.outline.seen:
                    raise StokerError(
                        "the workers get different records from the stream; it must repeat exactly"
                    )
                yield partial(hand_over, done)
        finally:
            # PyTorch has no public way, and otherwise waits until no traceback refers to the iterator.
            results._shutdown_workers()

    return prefetch(arrivals(), 1)
