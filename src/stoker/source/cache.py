"""`source.cache()`: what is the same in every epoch, decoded once for all ranks and workers of a machine."""

import os
import pickle
import random
import resource
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from stoker.core.errors import FormatError
from stoker.core.seeds import EpochSeed
from stoker.source.column import Column, Memo
from stoker.source.holding import Keeper, held
from stoker.source.identity import Digester
from stoker.source.shelves import PrivateShelf, SharedMemory, SharedShelf, Shelf
from stoker.source.table import Table

T = TypeVar("T")

_LAUNCHED = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")  # A launcher may give each rank a process group.
_made = Counter[bytes]()  # Equal caches of one process stay apart: what their functions see may have changed.


@dataclass(frozen=True)
class Steady:
    """A table whose values seem the same in every epoch."""

    table: Table
    digest: bytes
    generators: list[Any] | None  # Those that users' code refers to, if there is such code.


def steady(table: Table, *, has_functions: bool) -> Steady | None:
    """Return what a cache must know of a table, unless users' code in it shows itself random on one record."""
    digester = Digester()
    try:
        digest = digester.of(table.columns)
    except RecursionError:  # No other process will share this cache.
        digest = os.urandom(16)
    if not (has_functions or digester.has_users_code):
        return Steady(table, digest, None)
    first, again = (_first_record(table, digester.generators) if len(table) else b"" for _ in range(2))
    return None if first is None or first != again else Steady(table, digest + first, digester.generators)


def _first_record(table: Table, generators: Sequence[Any]) -> bytes | None:
    """Return a digest of the first readable record, or `None` if reading it draws random numbers."""
    memo, before = Memo(), _states(generators)
    try:
        record = table.probe(lambda record: table.record(record, memo))
    except FormatError:
        return b""
    return None if memo.drew or _states(generators) != before else Digester().of(record)


def _states(generators: Sequence[Any]) -> bytes:
    """Return the states of these generators and of the global ones."""
    torch = [sys.modules["torch"].default_generator] if "torch" in sys.modules else []
    states: list[Any] = [random.getstate(), np.random.get_state()]
    for generator in (*generators, *torch):
        if isinstance(generator, random.SystemRandom):
            states.append(generator.random())
        elif isinstance(generator, np.random.Generator | np.random.RandomState | random.Random):
            states.append(generator)
        else:
            states.append(generator.get_state().numpy())
    return pickle.dumps(states)


def caches(parts: Sequence[Steady], max_bytes: float | None) -> list["Cache"]:
    """Return a cache for each part. Together they keep at most `max_bytes`."""
    limit = _memory_limit()
    capacity = limit // 4 if max_bytes is None else int(min(max_bytes, limit))
    surveys = [_Survey() for _ in parts]
    for part, survey in zip(parts, surveys, strict=True):
        _held_table(part.table, survey)
    counts = [count for survey in surveys for count in survey.counts]
    digest = Digester().of([_job(), capacity, counts, [part.digest for part in parts]])
    _made[digest] += 1
    shared = SharedMemory(f"{digest.hex()[:40]}-{_made[digest]}", counts, capacity)
    shelves = (SharedShelf(shared, number) for number in range(len(counts)))
    return [
        Cache([next(shelves) for _ in survey.counts], part.generators)
        for part, survey in zip(parts, surveys, strict=True)
    ]


def _job() -> object:
    """Return what the ranks of this job have in common. Another job may find other data behind the same code."""
    given = os.environ
    if "RANK" in given and "MASTER_PORT" in given:
        return given.get("MASTER_ADDR"), given["MASTER_PORT"]
    if given.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return given.get("SLURM_JOB_ID"), given.get("SLURM_STEP_ID")
    return os.getppid() if any(name in given for name in _LAUNCHED) else os.getpgrp()


def _memory_limit() -> int:
    """Return the memory of the machine, or what a container, a scheduler or `ulimit` allows of it."""
    limits = [
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        resource.getrlimit(resource.RLIMIT_AS)[0],
    ]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            root, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            for folder in (Path(group), *Path(group).parents) if controllers in ("", "memory") else ():
                with suppress(OSError, ValueError):  # "max" means no limit.
                    limits.append(int(Path(f"/sys/fs/cgroup/{root}/{folder}/{name}").read_text()))
    return min(limit for limit in limits if limit > 0)


def _held_table(table: Table, keeper: Keeper) -> Table:
    columns = {
        name: held(c, everything=True, keeper=keeper, count=len(table)) for name, c in table.columns.items()
    }
    return replace(table, columns=columns)


class _ForAllEpochs(Keeper):
    def holds_frames(self, column: Column) -> bool:
        return column.lengths is not None and column.exact


class _Survey(_ForAllEpochs):
    """Notes the shelves that a table asks for."""

    def __init__(self) -> None:
        self.counts: list[int] = []

    def shelf(self, count: int) -> Shelf:
        self.counts.append(count)
        return PrivateShelf(0)


class Cache(_ForAllEpochs):
    """Turns the table of any epoch into one that keeps its records on these shelves.

    A function may draw random numbers for only some records. So nothing is kept of a call during which
    its `rng`, one of `generators` or a global generator has moved.
    """

    def __init__(self, shelves: list[SharedShelf], generators: list[Any] | None) -> None:
        self._shelves, self._generators, self._given = shelves, generators, 0

    def __call__(self, table: Table, draw: EpochSeed) -> Table:
        return _held_table(table, Cache(self._shelves, self._generators))

    def shelf(self, count: int) -> Shelf:
        self._given += 1
        return self._shelves[self._given - 1]

    def decode(self, read: Callable[[Memo], T], memo: Memo) -> tuple[T, bool]:
        if self._generators is None:
            return read(memo), True
        own, before = memo.shared(self, Memo), _states(self._generators)  # Later functions draw in the other.
        result = read(own)
        memo.drew |= own.drew
        own.drew |= _states(self._generators) != before
        return result, not own.drew
