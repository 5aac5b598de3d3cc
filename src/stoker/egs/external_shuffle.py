"""Shuffling the egs of many archives into many others, in two passes that read and write in sequence.

Each eg draws a ticket: the number of its output, followed by random bits. The shuffle is an external sort by
ticket, so the result does not depend on the memory allowed.

1. A task for each input sorts as many egs as fit in memory, appends that run to its scratch file, and repeats.
2. A task for each output merges its slice of every run.

A run lists the byte at which each output's slice starts, and its own end. Each eg follows its ticket and size.
"""

import glob
import heapq
import itertools
import operator
import os
import random
import shutil
import struct
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from io import BufferedWriter

from stoker.core.errors import StokerError
from stoker.egs.array_jobs import Counts, check_outputs, numbered, outputs_of, stamps_of, total_of
from stoker.egs.runs import Run, Summary, log
from stoker.formats.kaldi.cursor import Cursor
from stoker.formats.kaldi.egs.outline import Kind
from stoker.formats.kaldi.egs.parse import EgParser
from stoker.formats.kaldi.egs.writer import EgsWriter
from stoker.formats.kaldi.reading import walk_archive
from stoker.formats.kaldi.specifiers import is_specifier, parse_rspecifier, parse_rxfilename, specifier_of
from stoker.formats.kaldi.writing import TableOutputs
from stoker.io.files import expand
from stoker.io.output import open_output
from stoker.jobs.executors import executor_for
from stoker.jobs.tasks import Task, digest_of, run_tasks

_RANDOM_BITS = 43
_MOST_PARTS = 1 << (63 - _RANDOM_BITS)
_EG_BYTES = 200  # What holding an eg costs besides its bytes.
_HEAD = struct.Struct("<qq")
_LEAST_READ_BYTES = 1 << 12

Runs = list[list[int]]  # For each input, the byte at which each of its runs starts.


def shuffle_all(
    sources: str | Sequence[str],
    destination: str,
    *,
    parts: int = 1,
    srand: int = 0,
    memory_mb: int = 128,
    jobs: int = 1,
    scheduler: str | None = None,
    executor: Executor | None = None,
    kind: Kind | None = None,
    allow_commands: bool = False,
) -> Summary:
    """Shuffle the egs of all `sources`, rspecifiers that may hold globs, into `parts` archives of like size.

    `JOB` in the wspecifier `destination` stands for an archive's number, from 1. A task holds at most
    `memory_mb` of egs, and a copy of all egs lies beside the outputs until the end. The bytes depend on the
    egs, `parts` and `srand` alone: not on the memory, nor on `jobs`, `scheduler` or `executor`.
    """
    if operator.index(memory_mb) < 1 or operator.index(parts) > _MOST_PARTS:
        raise ValueError(f"expected a memory of at least 1 MB, and at most {_MOST_PARTS:,} parts")
    tables = [
        table for text in ([sources] if isinstance(sources, str) else sources) for table in _tables(text)
    ]
    if not tables:
        raise ValueError("expected at least one source")
    stamps = [*map(stamps_of, tables)]
    check_outputs([destination], parts, stamps)
    settings, memory = (operator.index(srand), parts, kind, _HEAD.format), memory_mb << 20
    versions = [
        digest_of(table, number, read, settings) if all(read.values()) else None
        for number, (table, read) in enumerate(zip(tables, stamps, strict=True))
    ]
    version = digest_of(versions, destination) if all(versions) else None
    targets = [numbered(destination, part + 1) for part in range(parts)]
    folder = os.path.dirname(outputs_of(targets)[0])
    scratch = os.path.join(folder, f".shuffle.{digest_of(destination)[:12]}")

    def merges(found: Runs, skipped: dict[str, int]) -> list[Task]:
        merge = partial(_merge, scratch, found, memory)
        return [
            Task(partial(merge, part, target, {} if part else skipped), outputs_of([target]), version)
            for part, target in enumerate(targets)
        ]

    counts = [receipt.result for task in merges([], {}) if (receipt := task.earlier(published=True))]
    if len(counts) < parts:
        sort = partial(
            _sort, srand=srand, parts=parts, memory=memory, kind=kind, allow_commands=allow_commands
        )
        sorts = [
            Task(partial(sort, table, number, path), [path], versions[number])
            for number, table in enumerate(tables)
            for path in [os.path.join(scratch, str(number))]
        ]
        try:
            with executor_for(jobs, scheduler, executor) as runner:
                os.makedirs(scratch, exist_ok=True)
                found, kinds, skipped = zip(*run_tasks("Sorting egs", sorts, runner), strict=True)
                _one_kind(tables, kinds)
                lost = sum(map(Counter, skipped), Counter[str]())
                counts = run_tasks("Merging egs", merges(list(found), dict(lost)), runner)
        except BaseException:
            if any(task.earlier() for task in sorts):
                log.warning("%s is kept for the next run; remove it if there will be none", scratch)
            else:
                shutil.rmtree(scratch, ignore_errors=True)
            raise
    shutil.rmtree(scratch, ignore_errors=True)
    return total_of(counts)


def _tables(text: str) -> list[str]:
    """Return the rspecifiers that a path or rspecifier stands for, once a glob in it is expanded."""
    text = text if is_specifier(text := os.fspath(text)) else f"{specifier_of(text).kind}:{text}"
    name = parse_rspecifier(text).name
    if parse_rxfilename(name).kind != "file" or not glob.has_magic(name):
        return [text]
    return [text.removesuffix(name) + path for path in expand(name)]


def _one_kind(tables: Sequence[str], kinds: Sequence[str | None]) -> None:
    examples = dict(zip(kinds, tables, strict=True))
    if "plain" in examples and "chain" in examples:
        raise StokerError(
            f"{examples['plain']} has plain egs and {examples['chain']} chain egs; shuffle them apart"
        )


def _tickets(seed: str, parts: int) -> Iterator[int]:
    """Yield tickets. Every `parts` of them go to all outputs once, which keeps those equally long."""
    draw = random.Random(seed).random  # The one method whose numbers Python promises to keep.
    while True:
        for part in sorted(range(parts), key=lambda _: draw()):
            yield part << _RANDOM_BITS | int(draw() * 2**_RANDOM_BITS)


def _sort(
    table: str,
    number: int,
    path: str,
    *,
    srand: int,
    parts: int,
    memory: int,
    kind: Kind | None,
    allow_commands: bool,
) -> tuple[list[int], str | None, dict[str, int]]:
    """Write the runs of one input. Return where they start, the kind of its egs, and what was skipped."""
    starts, found = [], None
    tickets, waiting, size = _tickets(f"{srand} {number}", parts), list[bytes](), 0
    with open_output(path) as file, Run(allow_commands=allow_commands) as run:
        for key, (outline, payloads) in run.egs(table, kind):
            found = outline.kind
            waiting.append(b"".join([key, b" ", *outline.fill(payloads)]))
            size += len(waiting[-1]) + _EG_BYTES
            if size >= memory:
                starts.append(_write_run(file, waiting, tickets, parts))
                waiting, size = [], 0
        if waiting:
            starts.append(_write_run(file, waiting, tickets, parts))
    return starts, found, dict(run.summary.skipped)


def _write_run(file: BufferedWriter, egs: list[bytes], tickets: Iterator[int], parts: int) -> int:
    ticketed = sorted(((next(tickets), eg) for eg in egs), key=operator.itemgetter(0))
    start, sizes = file.tell(), [0] * parts
    for ticket, eg in ticketed:
        sizes[ticket >> _RANDOM_BITS] += _HEAD.size + len(eg)
    file.write(array("q", itertools.accumulate(sizes, initial=start + 8 * (parts + 1))))
    for ticket, eg in ticketed:
        file.writelines((_HEAD.pack(ticket, len(eg)), eg))
    return start


def _read(path: str, offset: int, size: int) -> bytes:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(offset)
        if len(data := file.read(size)) == size:
            return data
    raise StokerError(
        f"{path} is gone or cut short. Workers must share the file system, and one job write here."
    )


def _slice_of_run(path: str, start: int, part: int, read_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Yield the tickets and egs of one output. No file stays open, since there may be thousands."""
    first, stop = array("q", _read(path, start + 8 * part, 16))
    blocks = (_read(path, at, min(read_bytes, stop - at)) for at in range(first, stop, read_bytes))
    cursor = Cursor.of_blocks(path, blocks)
    while cursor.fill(1):
        ticket, size = _HEAD.unpack(cursor.take(_HEAD.size, "a ticket"))
        yield ticket, cursor.take(size, "an eg")


def _merge(scratch: str, found: Runs, memory: int, part: int, target: str, skipped: dict[str, int]) -> Counts:
    """Write one output. `skipped` is handed back, so that it is still reported when the task is not run again."""
    runs = [(os.path.join(scratch, str(number)), start) for number, own in enumerate(found) for start in own]
    read_bytes = max(memory // (2 * len(runs) + 2), _LEAST_READ_BYTES)
    slices = [_slice_of_run(path, start, part, read_bytes) for path, start in runs]
    count, parser = 0, EgParser()
    with TableOutputs() as outputs:
        writer = EgsWriter(target, outputs)
        archive = writer.verbatim
        for _, data in heapq.merge(*slices, key=operator.itemgetter(0)):
            if archive:
                archive.write(data)
            else:
                writer.write(*next(walk_archive(Cursor.of_blocks(scratch, [data]), parser)))
            count += 1
    return count, count, skipped
