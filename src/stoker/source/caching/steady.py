"""`source.cache()`: what is the same in every epoch, decoded once for all ranks and workers of a machine."""

import itertools
import os
import resource
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from stoker.core.errors import FormatError
from stoker.core.seeds import EpochSeed
from stoker.source.caching.arenas import Arena, PrivateArena, SharedArena, SharedMemory
from stoker.source.caching.columns import Caching, RandomWatch
from stoker.source.column import Memo
from stoker.source.identity import Digester
from stoker.source.table import Table

_LAUNCHED = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")  # A launcher may give each rank a process group.
_made = Counter[bytes]()  # Equal caches of one process stay apart: what their functions see may have changed.


@dataclass(frozen=True)
class Steady:
    """A table whose values seem the same in every epoch."""

    table: Table
    digest: bytes
    watch: RandomWatch | None  # If it runs users' code.


def steady(table: Table, *, has_functions: bool) -> Steady | None:
    """Return what a cache must know of a table, unless users' code in it shows itself random on one record."""
    digester = Digester()
    try:
        digest = digester.of(table.columns)
    except RecursionError:  # No other process will share this cache.
        digest = os.urandom(16)
    if not (has_functions or digester.has_users_code):
        return Steady(table, digest, None)
    watch = RandomWatch(digester.generators)
    first, again = (_first_record(table, watch) if len(table) else b"" for _ in range(2))
    return None if first is None or first != again else Steady(table, digest + first, watch)


def _first_record(table: Table, watch: RandomWatch) -> bytes | None:
    """Return a digest of the first readable record, or `None` if reading it draws random numbers."""
    try:
        record, same = watch.read(lambda memo: table.probe(partial(table.record, memo=memo)), Memo())
    except FormatError:
        return b""
    return Digester().of(record) if same else None


@dataclass(frozen=True)
class Cache:
    """Turns the table of any epoch into one that keeps its records in these arenas."""

    arenas: Sequence[Arena]
    watch: RandomWatch | None

    def __call__(self, table: Table, draw: EpochSeed) -> Table:
        arenas = iter(self.arenas)
        return Caching(everything=True, new_arena=lambda _: next(arenas), watch=self.watch, cuts=False).table(
            table
        )


def caches(found: Sequence[Steady], max_bytes: float | None) -> list[Cache]:
    """Return a cache for each table. Together they keep at most `max_bytes`."""
    limit = _memory_limit()
    capacity = limit // 4 if max_bytes is None else int(min(max_bytes, limit))
    counts = [_arena_counts(each.table) for each in found]
    digest = Digester().of([_job(), capacity, counts, [each.digest for each in found]])
    _made[digest] += 1
    name = f"{digest.hex()[:40]}-{_made[digest]}"
    shared = SharedMemory(name, [*itertools.chain(*counts)], capacity, pooled=max_bytes is None)
    arenas = (SharedArena(shared, number) for number in itertools.count())
    return [Cache([next(arenas) for _ in own], each.watch) for each, own in zip(found, counts, strict=True)]


def _arena_counts(table: Table) -> list[int]:
    """Return the number of records in each arena that a cache of this table asks for."""
    counts = []

    def note(count: int) -> Arena:
        counts.append(count)
        return PrivateArena(0)

    Caching(everything=True, new_arena=note, cuts=False).table(table)
    return counts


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
