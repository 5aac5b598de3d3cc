"""Indexing the columns of row groups, each of which is read once.

The values of a column end up in one of three places, which its facts call `place`:

- "index": short values, such as numbers and transcripts, are kept in the index;
- "file": values that compression has left as they are, such as coded audio, are read by their `runs`;
- "group": all others are byte ranges of their row group, once that is unpacked.
"""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core import memory
from stoker.core.arrays import Array, Bytes, Ints, offsets_of
from stoker.core.errors import FormatError
from stoker.core.faults import MOST_FAULTS
from stoker.core.progress import progress
from stoker.core.strings import Strings
from stoker.core.threads import REMOTE_THREADS, default_threads, map_on_threads
from stoker.core.urls import public_name
from stoker.formats.audio.containers import AUDIO_EXTENSIONS, ending_of
from stoker.formats.audio.headers import blank_headers, probe
from stoker.formats.parquet.groups import Groups, RecentReads, RowGroup, TableGroups, features_of, naming
from stoker.formats.parquet.runs import ValueRuns, find_runs, one_run, run_arrays
from stoker.formats.parquet.values import (
    Kind,
    RowValues,
    UnevenError,
    innermost,
    kind_of,
    plain,
    plain_type,
    values_of,
)
from stoker.io.files import Files
from stoker.io.index import Index
from stoker.io.index_file import prefixed
from stoker.io.ranges import Ranges
from stoker.io.spool import spool
from stoker.io.unpacked import UnpackedFiles

_KEPT_BYTES = 1024  # A row, on average.
_MOST_PATCHED = 0.03  # The share of a row group that the index may keep so that it can be read by runs.
_MOST_THREADS = 8  # Each holds a row group.
_MOST_ROWS_PER_BYTE = 1 << 12
_LARGEST_IN_MEMORY = 1 << 28
_FILE_KINDS = ("audio", "image", "bytes")
_IMAGE = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP", re.S)
# Other bytes seldom start like this. An MP3's first frame is not among them.
_SURELY_AUDIO = re.compile(rb"RIFF....WAVE|fLaC|OggS|ID3[\2-\4]", re.S)


@dataclass
class WantedColumn:
    """A column as the first file has it."""

    name: str
    type: Any
    kind: Kind
    feature: dict[str, Any]


@dataclass
class _ColumnScan:
    """One column of one row group. The lists have an item for each batch."""

    sizes: list[Ints] = field(default_factory=list)
    missing: list[Array] = field(default_factory=list)
    paths: list[Strings] = field(default_factory=list)
    headers: list[Ints] = field(default_factory=list)
    kept: list[Bytes] | None = field(default_factory=list)
    runs: list[ValueRuns] | None = field(default_factory=list)
    spans: dict[int, int] = field(default_factory=dict)  # The size of each range of the file that it is from.
    forms: list[Any] = field(default_factory=list)
    problems: dict[int, str] = field(default_factory=dict)  # By row.

    def locate(self, values: Bytes, reads: RecentReads, group: RowGroup, kind: Kind) -> bool:
        """Note where the next values lie in their file. Tell whether they can be had from there again."""
        spans = {offset: len(data) for offset, data in reads.by_offset.items()}
        if not group.repeatable:  # It is one batch.
            self.runs = [run := one_run(values, reads)]
            self.spans = spans if run.sources[0] < 0 else {int(run.sources[0]): len(values)}
            return bool(run.sources[0] >= 0)
        self.spans |= spans
        if self.runs is not None:
            after = max((runs.end for runs in self.runs), default=0)
            runs = find_runs(values, reads, after) if kind in _FILE_KINDS else None
            self.runs = runs and [*self.runs, runs]
        return True


def check_columns(names: Sequence[str], known: list[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"there is no column {unknown[0]!r}; the columns are {known}")


def build_index(
    groups: Groups, files: Files, columns: Sequence[str] | None, rows: Ints | None = None
) -> Index:
    """Return the index of these columns, by default of all. Without an `id` column, any `rows` are the ids."""
    schema, _ = groups.open(0)
    if len({*schema.names}) < len(schema.names):
        raise FormatError(f"two columns have one name: {schema.names}. Rename one.", file=groups.name(0))
    names = schema.names if columns is None else columns
    check_columns(names, schema.names)
    features, wanted = features_of(schema), []
    for name in dict.fromkeys([*names, *{"id"}.intersection(schema.names)]):
        given, feature = plain_type(schema.field(name).type), features.get(name, {})
        wanted.append(WantedColumn(name, given, kind_of(given, feature), feature))
    for column in wanted:
        is_untold = column.kind == "bytes" and column.feature.get("_type") != "Video"
        if is_untold and (first := next((group for group in groups.open(0)[1] if group.rows), None)):
            with naming(groups.name(0)):
                column.kind = _kind_of_bytes(column.name, plain(next(first.read(column.name))[0]))
    while True:
        try:
            return _index(groups, files, wanted, rows)
        except UnevenError as error:
            next(column for column in wanted if column.name == error.args[0]).kind = "object"


def _kind_of_bytes(name: str, first_rows: Any) -> Kind:
    """Tell audio and images among columns of bytes or paths that have no note on what they are."""
    values = values_of(first_rows, "bytes")
    start = values.data[:4096].tobytes()
    if _IMAGE.match(start):
        return "image"
    has_audio_path = values.paths and values.paths[0].rpartition(".")[2].lower() in AUDIO_EXTENSIONS
    is_called_audio = ("audio" in name.lower() or name.lower() in AUDIO_EXTENSIONS) and ending_of(start)
    return "audio" if _SURELY_AUDIO.match(start) or has_audio_path or is_called_audio else "bytes"


def _all_groups(groups: Groups, wanted: Sequence[WantedColumn], threads: int) -> Iterator[RowGroup]:
    with closing(map_on_threads(groups.open, range(len(groups)), threads, ahead=threads)) as opened:
        for file, (schema, own) in enumerate(opened):
            features = features_of(schema)
            for column in wanted:
                if schema.names.count(column.name) != 1:
                    problem = f"the column {column.name!r} of the first file is missing. Pass columns=."
                    raise FormatError(problem, file=groups.name(file))
                if features.get(column.name, {}).get("names") != column.feature.get("names"):
                    problem = f"the classes of {column.name!r} are not the first file's. Read it apart."
                    raise FormatError(problem, file=groups.name(file))
            yield from (group for group in own if group.rows)


def _index(groups: Groups, files: Files, wanted: Sequence[WantedColumn], numbers: Ints | None) -> Index:
    threads = REMOTE_THREADS if files.is_remote else min(default_threads(), _MOST_THREADS)

    def scan(group: RowGroup) -> tuple[tuple[int, int, int, bool], list[_ColumnScan]]:
        name, in_memory = groups.name(group.file), isinstance(groups, TableGroups)
        if not (in_memory or 0 < group.rows <= _MOST_ROWS_PER_BYTE * files.sizes[group.file]):
            raise FormatError(f"a row group claims {group.rows:,} rows. The file looks damaged.", file=name)
        with naming(name):
            scans = [_scan(group, column, name, in_memory=in_memory) for column in wanted]
        advance(group.rows)
        return (group.file, group.number, group.rows, group.repeatable), scans

    with progress("Indexing rows", None) as advance:
        found = list(map_on_threads(scan, _all_groups(groups, wanted, threads), threads, ahead=threads))
    memory.release()  # These pools would keep some 60 MB for each thread, beneath all that the epoch takes.
    pa.default_memory_pool().release_unused()
    pa.system_memory_pool().release_unused()
    file, number, rows, repeatable = np.array([place for place, _ in found], np.int64).reshape(-1, 4).T.copy()
    group = np.repeat(np.arange(len(rows)), rows)
    arrays = {"group": group, "file": file[group], "group_file": file, "group_number": number}
    facts: dict[str, Any] = {"columns": {}, "streams": [column.name for column in wanted]}
    ids, spans = None, set[tuple[int, int, int]]()
    for i, column in enumerate(wanted):
        scans = [of_group[i] for _, of_group in found]
        own, facts["columns"][column.name] = _joined(column, scans, rows)
        place = facts["columns"][column.name]["place"]
        if place == "group" and not repeatable.all():
            problem = f"the column {column.name!r} is compressed in only some files. Read them apart."
            raise FormatError(problem, file=groups.name(0))
        if place == "index":
            spans.update((g, *span) for g, each in enumerate(scans) for span in each.spans.items())
        if column.name == "id" and "missing" not in own and (ids := _given_ids(column, own)) is not None:
            facts["streams"].remove("id")
        arrays |= prefixed(f"{column.name}/", own)
    arrays["spans"] = np.array(sorted(spans), np.int64).reshape(-1, 3)
    if ids is None:
        ids = _row_ids(groups, arrays["file"]) if numbers is None else Strings.numbers(numbers)
    return Index(ids, files, arrays, facts)


def _batches(group: RowGroup, name: str, given: Any, kind: Kind) -> Iterator[tuple[RowValues, Any]]:
    for array, reads in group.read(name):
        array = plain(array)
        try:
            array = array if kind == "object" or array.type == given else array.cast(given)
        except pa.ArrowException as error:
            raise pa.ArrowTypeError(str(error)) from None
        yield values_of(array, kind), reads


def _scan(group: RowGroup, column: WantedColumn, file: str, *, in_memory: bool) -> _ColumnScan:
    scan, row, size = _ColumnScan(), 0, 0
    always_kept = column.kind == "number" or column.name == "id"
    try:
        for values, reads in _batches(group, column.name, column.type, column.kind):
            sizes, size = np.diff(values.bounds), size + len(values.data)
            scan.sizes.append(sizes)
            scan.missing.append(values.missing)
            scan.paths += [values.paths] if values.paths else []
            scan.forms += [values.form] if values.form else []
            long = size > _KEPT_BYTES * group.rows or column.kind == "audio" or in_memory
            can_be_read = reads is None or scan.locate(values.data, reads, group, column.kind)
            scan.runs = scan.runs if reads else None
            if scan.kept is not None and (always_kept or not (long and can_be_read)):
                scan.kept.append(values.data.copy())
            else:
                scan.kept = None
            if column.kind == "audio":
                scan.headers.append(_audio_headers(values, file, row, scan.problems))
            row += len(sizes)
    except UnevenError:
        raise UnevenError(column.name) from None
    except (pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        problem = f"the column {column.name!r} cannot be read as {column.type} ({error!s:.200})."
        raise FormatError(f"{problem} Pass columns=.", file=file) from None
    if group.repeatable and sum(len(runs.patches) for runs in scan.runs or ()) > size * _MOST_PATCHED:
        scan.runs = None
    if row != group.rows:
        raise ValueError(f"a row group has {row} rows of {column.name!r}, not {group.rows}")
    return scan


def _audio_headers(values: RowValues, file: str, first: int, problems: dict[int, str]) -> Ints:
    content = UnpackedFiles.of(None, Strings.of([file]), np.array([len(values.data)]), lambda _: values.data)
    ranges = Ranges(
        content, np.zeros(len(values.missing), np.int64), values.bounds[:-1], np.diff(values.bounds)
    )
    headers, faults = probe(ranges, np.flatnonzero(~values.missing))
    problems.update({first + row: error.problem for row, error in faults.items()})
    return headers


def _joined(
    column: WantedColumn, scans: list[_ColumnScan], rows: Ints
) -> tuple[dict[str, Array], dict[str, Any]]:
    """Return the arrays and the facts of a column."""

    def whole(name: str, dtype: Any) -> Array:
        batches = [array for scan in scans for array in getattr(scan, name)]
        return np.concatenate(batches) if batches else np.zeros(0, dtype)

    sizes, missing, firsts = whole("sizes", np.int64), whole("missing", bool), offsets_of(rows)
    arrays, bounds = {"sizes": sizes}, offsets_of(sizes)
    if all(scan.kept is not None for scan in scans):
        place, arrays = "index", arrays | {"data": whole("kept", np.uint8), "offsets": bounds[:-1]}
    else:
        place, arrays["offsets"] = "group", bounds[:-1] - bounds[firsts[:-1]].repeat(rows)
        arrays["group_sizes"] = np.diff(bounds[firsts])
        if all(scan.runs is not None for scan in scans):
            place, arrays = "file", arrays | run_arrays([runs for scan in scans for runs in scan.runs or ()])
    if missing.any():
        arrays["missing"] = missing
    if paths := [batch for scan in scans for batch in scan.paths]:
        arrays["paths"], arrays["path_bounds"] = Strings.concat(paths).pack()
    if column.kind == "audio":
        arrays["headers"] = whole("headers", np.int64) if scans else blank_headers(0)
    problems = (
        (first + row, text)
        for first, scan in zip(firsts.tolist(), scans, strict=False)
        for row, text in scan.problems.items()
    )
    facts: dict[str, Any] = {"kind": column.kind, "place": place, "feature": column.feature}
    facts["problems"] = list(itertools.islice(problems, MOST_FAULTS + 1))
    if column.kind in ("number", "array"):
        forms = [form for scan in scans for form in scan.forms] or [([], None)]
        if any(form != forms[0] for form in forms):
            raise UnevenError(column.name)
        dtype = _dtype_of(innermost(column.type)).str
        facts |= {"dtype": dtype, "shape": forms[0][0], "rate": forms[0][1]}
        facts["size"] = getattr(column.type, "list_size", None)
    return arrays, facts


def _row_ids(groups: Groups, file: Ints) -> Strings:
    """Return ids such as `train-00003-17`: the file's path below those of all, and the row."""
    rows = np.arange(len(file)) - np.searchsorted(file, file)
    paths = [os.path.splitext(public_name(groups.name(i)))[0] for i in range(len(groups))]
    start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 - these may be URLs
    return Strings.of(path[start:] for path in paths).take(file).numbered("-", rows)


def _dtype_of(number: Any) -> np.dtype[Any]:
    """Return NumPy's type for one of Arrow's. `to_pandas_dtype` would need pandas before pyarrow 26."""
    dtype: np.dtype[Any] = pa.nulls(0, number).to_numpy(zero_copy_only=False).dtype
    return dtype


def _given_ids(column: WantedColumn, arrays: dict[str, Array]) -> Strings | None:
    if column.kind == "text":
        return Strings.packed(arrays["data"], offsets_of(arrays["sizes"]))
    if not pa.types.is_integer(column.type):
        return None
    return Strings.of(map(str, arrays["data"].view(_dtype_of(column.type)).tolist()))


def unpack(groups: Groups, name: str, kind: Kind, index: tuple[Ints, Ints, Ints], unit: int) -> Bytes:
    """Return the values of a column in a row group, end to end. `index` has each group's file, number and size."""
    file, number, size = (int(array[unit]) for array in index)
    with naming(groups.name(file)):
        given = plain_type(groups.open(0)[0].field(name).type)
        batches = (values.data for values, _ in _batches(groups.group(file, number), name, given, kind))
        if isinstance(groups, TableGroups):
            return next(batches)
        if size > _LARGEST_IN_MEMORY:
            return spool(batch.tobytes() for batch in batches)
        data, at = memory.empty((size,)), 0
        for batch in batches:
            data[at : at + len(batch)] = batch
            at += len(batch)
        return data[:at]
