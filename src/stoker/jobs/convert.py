"""`convert`: writing any source in any format."""

import itertools
import logging
import operator
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Ints, offsets_of
from stoker.core.checks import check_count
from stoker.core.errors import StokerError
from stoker.core.progress import progress
from stoker.core.seeds import EpochSeed
from stoker.core.stream import Stream
from stoker.core.threads import default_threads, map_on_threads
from stoker.formats.writing import Writer, is_labels
from stoker.io.files import PathLike
from stoker.io.index import saving_indexes
from stoker.io.output import Outputs, remove_drafts
from stoker.io.publishing import exiting_on_signals, latest, refuse_overwriting
from stoker.jobs.destinations import Destination, parse_destination, paths_of
from stoker.jobs.executors import indexing
from stoker.jobs.shipping import Identity, Parcel, shipped
from stoker.jobs.tasks import Task, run_tasks
from stoker.plan.order import permutation
from stoker.source.base import (
    Source,
    check_source,
    files_of,
    is_sequential,
    runs_commands,
    table_of,
    tables_of,
)
from stoker.source.portions import Portion, portions_of, sizes_of
from stoker.source.table import Table
from stoker.source.traits import Traits, noting_sources

log = logging.getLogger("stoker")


@exiting_on_signals()
def convert(
    source: Source,
    destination: PathLike,
    *,
    format: str | None = None,
    streams: Sequence[str] | None = None,
    parts: int = 1,
    shuffle: bool = False,
    seed: int = 0,
    compress: bool = False,
    jobs: int = 1,
    scheduler: str | None = None,
    executor: Executor | None = None,
) -> list[str]:
    """Write `source`, or some of its `streams`, and return the paths of the files.

    `destination` is a file ending in .ark, .htk, .ctf, .cbf, .tar or .parquet, a Kaldi wspecifier, or a folder
    together with a `format`: kaldi, htk, ctf, cbf, webdataset, parquet or shar. The files appear together, when
    all are whole.

    Each of the `parts` is a task. Tasks run here, on `jobs` processes, on the Dask cluster at `scheduler`, or on
    any `executor`, with the same bytes. Running the same job again writes only the parts that are missing.
    `compress` stores Kaldi matrices as `CM`, which rounds.
    """
    check_source(source)
    check_count("parts", parts, 1)
    target = parse_destination(os.fspath(destination), format, count=parts, compress=compress)
    draw = EpochSeed(operator.index(seed))
    with indexing(jobs=jobs, scheduler=scheduler, executor=executor) as runner, noting_sources() as opened:
        if is_sequential(source) and parts == 1 and not shuffle:
            classes_known = all(stream.classes or not is_labels(stream) for stream in source.streams.values())
            if classes_known or not target.kind.needs_classes:
                tables = (_chosen(table, streams) for table in tables_of(source, draw))
                return _convert_in_order(tables, target, files_of(source), opened)
        table = _checked(_chosen(table_of(source, draw), streams), target)
        if len(table) < parts:
            raise StokerError(f"{len(table)} records cannot make {parts} parts")
        written = target.prepare(table.streams, files_of(source))
        order = permutation(len(table), draw.key("convert")) if shuffle else np.arange(len(table))
        target = target.surveyed(table, whole=True)
        job = _Job(table, order, _cuts(table, order, parts), target, _streams(table, target))
        job.run(runner, repeatable=target.writes_files and not runs_commands(source))
        _save_indexes(target, table.streams)
        return written


def _save_indexes(target: Destination, streams: dict[str, Stream]) -> None:
    """Save an index beside the files, which are whole without it."""
    memory.release()  # The writers' buffers.
    for read in target.readers(streams):
        try:
            with saving_indexes():
                read()
        except (StokerError, ImportError) as error:
            log.warning("the files are written, but their index is not saved: %s", error)


def _chosen(table: Table, names: Sequence[str] | None) -> Table:
    return table if names is None else table.select(names)


def _checked(table: Table, target: Destination) -> Table:
    if table.faults:
        raise table.fault(min(table.faults))
    target.kind.check(table)
    return table


def _streams(table: Table, target: Destination) -> dict[str, Stream]:
    """Return the streams, with the number of classes where the format states it."""
    streams = table.streams
    for name, stream in streams.items():
        if target.kind.needs_classes and is_labels(stream) and not stream.classes:
            largest = (
                portion.frames(name)[0].max(initial=0)
                for portion in portions_of(table, np.arange(len(table)))
            )
            streams[name] = replace(stream, classes=min(int(max(largest)) + 1, 2**31 - 1))
    return streams


def _cuts(table: Table, order: Ints, count: int) -> Ints:
    """Return the bounds of parts of like size, none of them empty."""
    totals, numbers = offsets_of(sizes_of(table, order)), np.arange(count + 1)
    cuts = np.searchsorted(totals, numbers * (totals[-1] / count) - 0.5)
    return np.minimum(np.maximum.accumulate(cuts - numbers), len(order) - count) + numbers


@dataclass(frozen=True, eq=False)
class _Job:
    table: Table
    order: Ints
    cuts: Ints
    target: Destination
    streams: dict[str, Stream]

    def run(self, executor: Executor | None, *, repeatable: bool) -> None:
        lists = self.target.whole_lists(self.streams)
        files = [*map(paths_of, self.target.writers_by_part(self.streams))]
        version = Identity(self).digest if repeatable else None
        joining = Task(partial(_join, lists), list(lists), version) if lists else None
        executor = executor if len(files) > 1 else None
        with shipped(self, files[0][0] if executor else None) as parcel:
            tasks = [Task(partial(_write_part, parcel, part), own, version) for part, own in enumerate(files)]
            run_tasks("Converting", tasks, executor, joining)


def _join(lists: dict[str, list[str]]) -> None:
    with Outputs() as outputs:
        for whole, pieces in lists.items():
            joined = outputs.open(whole)
            for piece in pieces:
                with open(latest(piece), "rb") as lines:
                    shutil.copyfileobj(lines, joined)


def _write_part(parcel: Parcel[_Job], part: int) -> None:
    job = parcel.open()
    start, stop = job.cuts[part : part + 2].tolist()
    writers = job.target.writers(job.streams, part)
    with progress("Writing", stop - start) if job.target.count == 1 else nullcontext(int) as advance:
        _write(job.target, writers, portions_of(job.table, job.order[start:stop], start), advance)


def _convert_in_order(
    tables: Iterator[Table], target: Destination, inputs: Iterable[str], opened: list[Traits]
) -> list[str]:
    """Write a sequential source as it comes. `opened` grows by the sources that it opens on the way."""
    first = next((table for table in tables if len(table)), None)
    if first is None:
        raise StokerError("the source has no records")
    written = target.prepare(_checked(first, target).streams, inputs)
    target = target.surveyed(first, whole=False)
    count, seen = 0, set[str]()

    def portions() -> Iterator[Portion]:
        nonlocal count
        for table in itertools.chain([first], (_checked(table, target) for table in tables)):
            if target.kind.needs_distinct_ids:
                if repeated := seen.intersection(table.ids):
                    raise target.kind.repeated(min(repeated))
                seen.update(table.ids)
            yield from portions_of(table, np.arange(len(table)), count)
            count += len(table)
        refuse_overwriting(written, Traits.of(opened).paths())

    with progress("Writing", None) as advance:
        _write(target, target.writers(first.streams), portions(), advance)
    remove_drafts(written)
    _save_indexes(target, first.streams)
    return written


def _write(
    target: Destination, writers: list[Writer], portions: Iterable[Portion], advance: Callable[[int], Any]
) -> None:
    def encode(portion: Portion) -> tuple[int, list[Any]]:
        return len(portion), [writer.encode(portion) for writer in writers]

    threads = default_threads()
    results = map_on_threads(encode, portions, threads, ahead=threads + 1, name="stoker-convert")
    with target.opened(writers), closing(results):
        for count, encoded in results:
            for writer, own in zip(writers, encoded, strict=True):
                writer.write(own)
            advance(count)
