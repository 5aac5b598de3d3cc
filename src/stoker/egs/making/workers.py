"""Sharing a recipe's tasks among processes. Its kernels are so short that threads would queue for the GIL."""

import itertools
import signal
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from typing import TypeVar

from stoker.core.errors import StokerError
from stoker.core.threads import end_with_parent, map_ordered
from stoker.egs.making.recipes import Given, GraphRecipe, Made

C = TypeVar("C")

_FEW_TASKS = 8  # Up to this many are done sooner than processes start.

_recipe: GraphRecipe  # Set in worker processes only.


def _begin(recipe: GraphRecipe) -> None:
    global _recipe
    _recipe = recipe
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    end_with_parent()


def _make(task: Sequence[Given]) -> list[Made]:
    return _recipe(task)


def made_in_order(
    recipe: GraphRecipe, tasks: Iterable[tuple[C, Sequence[Given]]], processes: int
) -> Generator[tuple[C, list[Made]], None, None]:
    """Yield each task's context with what is made of its graphs.

    Close the generator before any pipe that is being written: forked workers hold it open.
    """
    tasks = iter(tasks)
    first = list(itertools.islice(tasks, _FEW_TASKS + 1 if processes > 1 else 0))
    tasks = itertools.chain(first, tasks)
    if len(first) <= _FEW_TASKS:
        yield from ((context, recipe(task)) for context, task in tasks)
        return
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    def sent() -> Iterable[Sequence[Given]]:
        for context, task in tasks:
            contexts.append(context)
            yield task

    contexts = deque[C]()
    pool = ProcessPoolExecutor(processes, initializer=_begin, initargs=(recipe,))
    try:
        for made in map_ordered(_make, sent(), pool, ahead=3 * processes):
            yield contexts.popleft(), made
    except BrokenProcessPool:
        raise StokerError("a worker process died; it may have run out of memory") from None
    finally:
        pool.shutdown(cancel_futures=True)
