"""`convert`: writing any source in any format."""

import io
import itertools
import operator
import os
import shutil
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from stoker.core.arrays import Ints, offsets_of
from stoker.core.errors import StokerError
from stoker.core.progress import progress
from stoker.core.seeds import EpochSeed
from stoker.core.stream import Stream
from stoker.core.threads import default_threads
from stoker.formats.ctf.writer import CtfWriter, has_numeric_ids
from stoker.formats.kaldi.specifiers import Place, parse_wxfilename
from stoker.formats.writing import Writer, is_labels
from stoker.io.files import PathLike
from stoker.io.output import NamedOutput, Outputs, remove_drafts
from stoker.io.pipes import write_command
from stoker.jobs.destinations import Destination
from stoker.jobs.executors import indexing
from stoker.jobs.shipping import Identity, Parcel, shipped
from stoker.jobs.tasks import Task, refuse_leftover, run_tasks
from stoker.plan.order import permutation
from stoker.reader.prefetch import prefetch
from stoker.source.base import Source, blocks_of, is_sequential, table_of
from stoker.source.blocks import Block, blocks_in, weights_of
from stoker.source.table import Table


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

    `destination` is a file ending in .ark, .htk, .ctf, .cbf or .tar, a Kaldi wspecifier, or a folder together
    with a `format`: kaldi, htk, ctf, cbf or webdataset. Each of the `parts` is a task. Tasks run here, on `jobs`
    processes, on the Dask cluster at `scheduler`, or on any `executor`, with the same bytes. Running the same
    job again writes only the parts that are missing. `compress` stores Kaldi matrices as `CM`, which rounds.
    """
    if operator.index(parts) < 1:
        raise ValueError(f"{parts=} must be at least 1")
    target, draw = (
        Destination.parse(os.fspath(destination), format, parts, compress),
        EpochSeed(operator.index(seed)),
    )
    with indexing(jobs=jobs, scheduler=scheduler, executor=executor) as runner:
        if isinstance(source, Source) and is_sequential(source) and parts == 1 and not shuffle:
            classes_known = all(stream.classes or not is_labels(stream) for stream in source.streams.values())
            if classes_known or not target.kind.needs_classes:
                return _convert_stream((_chosen(table, streams) for table in blocks_of(source, draw)), target)
        table = _checked(_chosen(table_of(source, draw), streams), target)
        if len(table) < parts:
            raise StokerError(f"{len(table)} records cannot make {parts} parts")
        order = permutation(len(table), draw.key("convert")) if shuffle else np.arange(len(table))
        job = _Job(
            table,
            order,
            _cuts(table, order, parts),
            target,
            _streams(table, target),
            has_numeric_ids(table.ids),
        )
        return job.run(runner)


def _chosen(table: Table, names: Sequence[str] | None) -> Table:
    return table if names is None else replace(table, columns={name: table.column(name) for name in names})


def _checked(table: Table, target: Destination) -> Table:
    for record in table.faults:
        raise table.fault(record)
    target.kind.check(table)
    return table


def _streams(table: Table, target: Destination) -> dict[str, Stream]:
    """Return the streams, with the number of classes where the format states it."""
    streams = table.streams
    for name, stream in streams.items():
        if target.kind.needs_classes and is_labels(stream) and not stream.classes:
            largest = (
                block.frames(name)[0].max(initial=0) for block in blocks_in(table, np.arange(len(table)))
            )
            streams[name] = replace(stream, classes=min(int(max(largest)) + 1, 2**31 - 1))
    return streams


def _cuts(table: Table, order: Ints, parts: int) -> Ints:
    """Return the bounds of parts of like size, none of them empty."""
    totals, numbers = offsets_of(weights_of(table, order)), np.arange(parts + 1)
    cuts = np.searchsorted(totals, numbers * (totals[-1] / parts) - 0.5)
    return np.minimum(np.maximum.accumulate(cuts - numbers), len(order) - parts) + numbers


@dataclass(frozen=True, eq=False)
class _Job:
    table: Table
    order: Ints
    cuts: Ints
    target: Destination
    streams: dict[str, Stream]
    numeric_ids: bool

    def files(self, part: int) -> list[str]:
        return _paths(self.target.writers(self.streams, part))

    def run(self, executor: Executor | None) -> list[str]:
        parts = self.target.parts
        files, lists = [self.files(part) for part in range(parts)], self.target.whole_lists(self.streams)
        written, identity = [*itertools.chain(*files), *lists], Identity(self)
        for path in filter(identity.reads, written):
            raise StokerError(f"{path} is both read and written. Write to another place.")
        if parts > 1:
            refuse_leftover(self.files(parts)[0])
        self.target.refuse_foreign_lists(self.streams)
        version = identity.digest if self.target.writes_files else None
        joining = Task(partial(_join, lists), list(lists), version)
        _make_folders(self.target, files[0])
        executor = executor if parts > 1 else None
        with shipped(self, files[0][0] if executor else None) as parcel:
            tasks = [Task(partial(_write_part, parcel, part), files[part], version) for part in range(parts)]
            if not all(task.earlier() for task in tasks):
                for whole in lists:  # If this run fails, an old list would point amiss in the new parts.
                    with suppress(FileNotFoundError):
                        os.unlink(os.path.realpath(whole))
            run_tasks("Converting", tasks, executor)
        run_tasks("Joining lists", [joining], None)
        return written


def _join(lists: dict[str, list[str]]) -> None:
    with Outputs() as outputs:
        for whole, pieces in lists.items():
            joined = outputs.open(whole)
            for piece in pieces:
                with open(piece, "rb") as lines:
                    shutil.copyfileobj(lines, joined)


def _write_part(parcel: Parcel[_Job], part: int) -> None:
    job = parcel.open()
    start, stop = job.cuts[part : part + 2].tolist()
    writers = job.target.writers(job.streams, part)
    for writer in writers:
        if isinstance(writer, CtfWriter):
            writer.keep_ids = job.numeric_ids
    with progress("Writing", stop - start) if job.target.parts == 1 else nullcontext(int) as advance:
        _write(job.target, writers, blocks_in(job.table, job.order[start:stop], start), advance)


def _convert_stream(tables: Iterator[Table], target: Destination) -> list[str]:
    first = next((table for table in tables if len(table)), None)
    if first is None:
        raise StokerError("the source has no records")
    writers, count, seen = target.writers(_checked(first, target).streams, 0), 0, set[str]()
    target.refuse_foreign_lists(first.streams)

    def blocks() -> Iterator[Block]:
        nonlocal count
        for table in itertools.chain([first], (_checked(table, target) for table in tables)):
            if target.kind.needs_distinct_ids:
                for key in sorted(seen.intersection(table.ids))[:1]:
                    raise StokerError(
                        f"ids in {target.kind.name} must differ, but {key!r} occurs more than once"
                    )
                seen.update(table.ids)
            yield from blocks_in(table, np.arange(len(table)), count)
            count += len(table)

    _make_folders(target, _paths(writers))
    with progress("Writing", None) as advance:
        _write(target, writers, blocks(), advance)
    remove_drafts(_paths(writers))
    return _paths(writers)


def _paths(writers: Iterable[Writer]) -> list[str]:
    return [path for writer in writers for path in writer.files.values()]


def _make_folders(target: Destination, paths: list[str]) -> None:
    if target.writes_files:
        os.makedirs(os.path.dirname(paths[0]) or ".", exist_ok=True)


def _write(
    target: Destination, writers: list[Writer], blocks: Iterable[Block], advance: Callable[[int], Any]
) -> None:
    def encode(block: Block) -> tuple[int, list[Any]]:
        return len(block), [writer.encode(block) for writer in writers]

    def tasks() -> Generator[Callable[[], tuple[int, list[Any]]], None, None]:
        yield from (partial(encode, block) for block in blocks)

    with Outputs() as outputs, ExitStack() as pipes:

        def create(name: str) -> io.BufferedWriter:
            place = parse_wxfilename(name) if target.specified else Place("file", name)
            if place.kind == "standard":
                sys.stdout.flush()
                return pipes.enter_context(
                    io.BufferedWriter(NamedOutput(sys.stdout.fileno(), "w", "standard output"))
                )
            return (
                outputs.open(name)
                if place.kind == "file"
                else pipes.enter_context(write_command(place.target))
            )

        for writer in writers:
            writer.open(create)
        with closing(prefetch(tasks(), default_threads())) as results:
            for count, encoded in results:
                for writer, part in zip(writers, encoded, strict=True):
                    writer.write(part)
                advance(count)
        for writer in writers:
            writer.finish()
