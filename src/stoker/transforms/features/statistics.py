"""The statistics of all the frames of a source, for `Cmvn.fit`."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from stoker.core.arrays import Array, Ints, runs
from stoker.core.errors import StokerError
from stoker.core.progress import progress
from stoker.core.seeds import EpochSeed
from stoker.core.threads import default_threads, map_on_threads
from stoker.source.base import Source, check_source, is_sequential, tables_of
from stoker.source.column import Memo
from stoker.source.frames import frame_size
from stoker.source.table import Table

_TASK_FRAMES = 20_000
_GUESSED_FRAMES = 1000  # In a record whose length is not known.


def statistics_of(source: Source, stream: str | None) -> Array:
    """Return a matrix like that of `compute-cmvn-stats`. Its bits do not depend on the number of threads."""
    check_source(source)
    total, threads = None, default_threads()
    results = map_on_threads(_statistics, _tasks(source, stream), threads, ahead=2 * threads)
    with (
        closing(results),
        progress("CMVN statistics", None if is_sequential(source) else len(source)) as advance,
    ):
        for records, stats in results:
            total = stats if total is None else total + stats
            advance(records)
    if total is None or not total[0, -1]:
        raise StokerError("the source has no frames to compute CMVN statistics from")
    return total


def _tasks(source: Source, stream: str | None) -> Iterator[tuple[Table, str, Ints]]:
    for table in filter(len, tables_of(source, EpochSeed())):
        if table.faults:
            raise table.fault(min(table.faults))
        floats = (name for name, own in table.streams.items() if own.kind == "dense" and own.timed)
        name = stream or next(floats, next(iter(table.columns)))
        column = table.column(name)
        if not (column.stream.is_array and column.stream.timed):
            raise ValueError(f"Cmvn needs arrays with a time axis, but stream {name!r} is {column.stream}")
        lengths = np.full(len(table), _GUESSED_FRAMES) if column.lengths is None else column.lengths
        for records in np.split(np.arange(len(table)), runs(np.cumsum(lengths) // _TASK_FRAMES)[1:-1]):
            yield table, name, records


def _statistics(task: tuple[Table, str, Ints]) -> tuple[int, Array]:
    table, name, records = task
    try:
        values = table.columns[name].load(records, Memo())
    except StokerError:  # One at a time, the error names its record.
        values = [table.value(name, record) for record in records.tolist()]
    frames = np.concatenate(values, dtype=np.float64).reshape(-1, frame_size(table.columns[name]))
    stats = np.array([[*frames.sum(axis=0), len(frames)], [*np.einsum("ij,ij->j", frames, frames), 0]])
    if not np.isfinite(frames).all():
        record = records[[np.isfinite(value).all() for value in values].index(False)]
        raise StokerError(f"record {table.ids[record]!r} has values of {name!r} that are not finite")
    return len(records), stats
