"""Indexing the columns of row groups, each of which is read once.

The values of a column end up in one of three places, which its facts call `place`:

- "index": short values, such as numbers and transcripts, are kept in the index;
- "file": values that compression has left as they are, such as coded audio, are read by their `runs`;
- "group": all others are byte ranges of their row group, once that is unpacked.
"""

import itertools
import os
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
from stoker.formats.audio import probe
from stoker.formats.audio.containers import ending_of
from stoker.formats.parquet.groups import Groups, RowGroup, TableGroups, features_of, naming
from stoker.formats.parquet.runs import Runs, find_runs, run_arrays
from stoker.formats.parquet.values import (
    Kind,
    UnevenError,
    Values,
    innermost,
    kind_of,
    plain,
    plain_type,
    values_of,
)
from stoker.io.files import Files
from stoker.io.index import Index
from stoker.io.spool import spool
from stoker.io.unpacked import UnpackedFiles

_KEPT_BYTES = 1024  # A row, on average.
_MOST_PATCHED = 0.03  # The share of a row group that the index may keep so that it can be read by runs.
_MOST_THREADS = 8  # Each holds a row group.
_MOST_ROWS_PER_BYTE = 1 << 12
_LARGEST_IN_MEMORY = 1 << 28
_FILE_KINDS = ("audio", "image", "bytes")
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG")


@dataclass
class Wanted:
    """A column as the first file has it."""

    name: str
    type: Any
    kind: Kind
    feature: dict[str, Any]


@dataclass
class _Scan:
    """One column of one row group. The lists have an item for each batch."""

    sizes: list[Ints] = field(default_factory=list)
    missing: list[Array] = field(default_factory=list)
    paths: list[Strings] = field(default_factory=list)
    headers: list[Ints] = field(default_factory=list)
    kept: list[Bytes] | None = field(default_factory=list)
    runs: list[Runs] | None = field(default_factory=list)
    spans: dict[int, int] = field(default_factory=dict)  # The size of each range of the file that it is from.
    forms: list[Any] = field(default_factory=list)
    problems: dict[int, str] = field(default_factory=dict)  # By row.


def build_index(
    groups: Groups, files: Files, columns: Sequence[str] | None, rows: Ints | None = None
) -> Index:
    """Return the index of these columns, by default of all. Without an `id` column, any `rows` are the ids."""
    schema, _ = groups.open(0)
    if len({*schema.names}) < len(schema.names):
        raise FormatError(f"two columns have one name: {schema.names}. Rename one.", file=groups.name(0))
    names = schema.names if columns is None else columns
    if unknown := [name for name in names if name not in schema.names]:
        raise ValueError(f"there is no column {unknown[0]!r}; the columns are {schema.names}")
    features, wanted = features_of(schema), []
    for name in dict.fromkeys([*names, *{"id"}.intersection(schema.names)]):
        given, feature = plain_type(schema.field(name).type), features.get(name, {})
        wanted.append(Wanted(name, given, kind_of(given, feature), feature))
    _tell_contents(
        groups,
        [column for column in wanted if column.kind == "bytes" and column.feature.get("_type") != "Video"],
    )
    while True:
        try:
            return _index(groups, files, wanted, rows)
        except UnevenError as error:
            next(column for column in wanted if column.name == error.args[0]).kind = "object"


def _tell_contents(groups: Groups, columns: list[Wanted]) -> None:
    """Find the audio and images among columns of bytes that have no note on what they are."""
    group = next((group for group in groups.open(0)[1] if group.rows), None) if columns else None
    for column in columns if group else ():
        assert group
        with naming(groups.name(0)):
            values = values_of(plain(next(group.read(column.name))[0]), "bytes")
        start = values.data[:4096].tobytes()
        if start.startswith(_IMAGE_STARTS) or (start.startswith(b"RIFF") and start[8:12] == b"WEBP"):
            column.kind = "image"
        elif start.startswith((b"RIFF", b"fLaC", b"OggS", b"ID3")) and ending_of(start):
            column.kind = "audio"


def _all_groups(groups: Groups, wanted: Sequence[Wanted], threads: int) -> Iterator[RowGroup]:
    with closing(map_on_threads(groups.open, range(len(groups)), threads, ahead=threads)) as opened:
        for file, (schema, own) in enumerate(opened):
            features = features_of(schema)
            for column in wanted:
                if schema.names.count(column.name) != 1:
                    problem = f"the column {column.name!r} of the first file is missing. Pass columns=."
                    raise FormatError(problem, file=groups.name(file))
                if features.get(column.name, {}).get("names") != column.feature.get("names"):
                    problem = (
                        f"the classes of {column.name!r} are not those of the first file. Read it apart."
                    )
                    raise FormatError(problem, file=groups.name(file))
            yield from (group for group in own if group.rows)


def _index(groups: Groups, files: Files, wanted: Sequence[Wanted], numbers: Ints | None) -> Index:
    threads = REMOTE_THREADS if files.is_remote else min(default_threads(), _MOST_THREADS)

    def scan(group: RowGroup) -> tuple[tuple[int, int, int, bool], list[_Scan]]:
        name = groups.name(group.file)
        if isinstance(groups, TableGroups) or 0 < group.rows <= _MOST_ROWS_PER_BYTE * files.sizes[group.file]:
            with naming(name):
                scans = [_scan(group, column, name, isinstance(groups, TableGroups)) for column in wanted]
            advance(group.rows)
            return (group.file, group.number, group.rows, group.repeatable), scans
        raise FormatError(f"a row group claims {group.rows:,} rows. The file looks damaged.", file=name)

    with progress("Indexing rows", None) as advance:
        found = list(map_on_threads(scan, _all_groups(groups, wanted, threads), threads, ahead=threads))
    pa.default_memory_pool().release_unused()  # It would keep some 40 MB for each thread.
    file, number, rows, repeatable = np.array([place for place, _ in found], np.int64).reshape(-1, 4).T.copy()
    group = np.repeat(np.arange(len(rows)), rows)
    arrays: dict[str, Array] = {
        "group": group,
        "file": file[group],
        "group_file": file,
        "group_number": number,
    }
    facts: dict[str, Any] = {"columns": {}, "streams": [column.name for column in wanted]}
    ids, spans = None, list[tuple[int, int, int]]()
    for i, column in enumerate(wanted):
        own, facts["columns"][column.name] = _joined(column, [scans[i] for _, scans in found], rows)
        if facts["columns"][column.name]["place"] == "group" and not repeatable.all():
            problem = f"the column {column.name!r} is compressed in only some files. Read them apart."
            raise FormatError(problem, file=groups.name(0))
        if facts["columns"][column.name]["place"] == "index":
            spans += [
                (g, *span)
                for g, (_, scans) in enumerate(found)
                for span in scans[i].spans.items()
                if span[0] >= 0
            ]
        if column.name == "id" and "missing" not in own and (ids := _given_ids(column, own)) is not None:
            facts["streams"].remove("id")
        arrays |= {f"{column.name}/{key}": array for key, array in own.items()}
    arrays["spans"] = np.array(sorted({*spans}), np.int64).reshape(-1, 3)
    if ids is None:
        ids = _row_ids(groups, arrays["file"]) if numbers is None else Strings.numbers(numbers)
    return Index(ids, files, arrays, facts)


def _batches(group: RowGroup, name: str, given: Any, kind: Kind) -> Iterator[tuple[Values, Any]]:
    for array, stored in group.read(name):
        array = plain(array)
        try:
            array = array if kind == "object" or array.type == given else array.cast(given)
        except pa.ArrowException as error:
            raise pa.ArrowTypeError(str(error)) from None
        yield values_of(array, kind), stored


def _scan(group: RowGroup, column: Wanted, file: str, in_memory: bool) -> _Scan:
    scan, row, size, after = _Scan(), 0, 0, 0
    always_kept = column.kind == "number" or column.name == "id"
    try:
        for values, stored in _batches(group, column.name, column.type, column.kind):
            sizes, size = np.diff(values.bounds), size + len(values.data)
            scan.sizes.append(sizes)
            scan.missing.append(values.missing)
            scan.paths += [values.paths] if values.paths else []
            scan.forms += [values.form] if values.form else []
            long = size > _KEPT_BYTES * group.rows or column.kind == "audio" or in_memory
            searched = scan.runs is not None and (column.kind in _FILE_KINDS or not group.repeatable)
            runs = find_runs(values.data, stored, after) if stored and searched else None
            if runs and scan.runs is not None:
                scan.runs.append(runs)
                after = runs.end or after
            else:
                scan.runs = None
            if runs and not group.repeatable:
                scan.spans |= dict(zip(runs.sources.tolist(), runs.sizes.tolist(), strict=True))
            elif stored:
                scan.spans |= {offset: len(data) for offset, data in stored.reads.items()}
            can_be_read = group.repeatable or runs is not None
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
        problem = (
            f"the column {column.name!r} cannot be read as {column.type} ({error!s:.200}). Pass columns=."
        )
        raise FormatError(problem, file=file) from None
    if sum(len(runs.patches) for runs in scan.runs or ()) > size * _MOST_PATCHED:
        scan.runs = None
    if row != group.rows:
        raise ValueError(f"a row group has {row} rows of {column.name!r}, not {group.rows}")
    return scan


def _audio_headers(values: Values, file: str, first: int, problems: dict[int, str]) -> Ints:
    rows, size = np.flatnonzero(~values.missing), np.array([len(values.data)])
    content = UnpackedFiles.of(None, Strings.of([file]), size, lambda _: values.data)
    found, faults = probe(content, np.zeros_like(rows), values.bounds[rows], np.diff(values.bounds)[rows])
    problems.update({first + int(rows[i]): error.problem for i, error in faults.items()})
    headers = np.zeros((len(values.missing), found.shape[1]), np.int64)
    headers[rows] = found
    return headers


def _joined(column: Wanted, scans: list[_Scan], rows: Ints) -> tuple[dict[str, Array], dict[str, Any]]:
    """Return the arrays and the facts of a column."""

    def whole(part: str, dtype: Any) -> Array:
        parts = [array for scan in scans for array in getattr(scan, part)]
        return np.concatenate(parts) if parts else np.zeros(0, dtype)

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
    if paths := [part for scan in scans for part in scan.paths]:
        arrays["paths"], arrays["path_bounds"] = Strings.concat(paths).pack()
    if column.kind == "audio":
        arrays["headers"] = whole("headers", np.int64) if scans else np.zeros((0, 5), np.int64)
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
        dtype = np.dtype(innermost(column.type).to_pandas_dtype()).str
        facts |= {"dtype": dtype, "shape": forms[0][0], "rate": forms[0][1]}
        facts["size"] = getattr(column.type, "list_size", None)
    return arrays, facts


def _row_ids(groups: Groups, file: Ints) -> Strings:
    """Return ids such as `train-00003-17`: the file's path below those of all, and the row."""
    rows = np.arange(len(file)) - np.searchsorted(file, file)
    paths = [os.path.splitext(public_name(groups.name(i)))[0] for i in range(len(groups))]
    start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 - these may be URLs
    return Strings.of(path[start:] for path in paths).take(file).numbered("-", rows)


def _given_ids(column: Wanted, arrays: dict[str, Array]) -> Strings | None:
    if column.kind == "text":
        return Strings.packed(arrays["data"], offsets_of(arrays["sizes"]))
    if not pa.types.is_integer(column.type):
        return None
    return Strings.of(map(str, arrays["data"].view(column.type.to_pandas_dtype()).tolist()))


def unpack(groups: Groups, name: str, kind: Kind, index: tuple[Ints, Ints, Ints], unit: int) -> Bytes:
    """Return the values of a column in a row group, end to end. `index` has each group's file, number and size."""
    file, number, size = (int(array[unit]) for array in index)
    with naming(groups.name(file)):
        given = plain_type(groups.open(0)[0].field(name).type)
        parts = (values.data for values, _ in _batches(groups.group(file, number), name, given, kind))
        if isinstance(groups, TableGroups):
            return next(parts)
        if size > _LARGEST_IN_MEMORY:
            return spool(part.tobytes() for part in parts)
        data, at = memory.empty((size,)), 0
        for part in parts:
            data[at : at + len(part)] = part
            at += len(part)
        return data[:at]
