"""From the index of some row groups to a table."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from stoker.core.arrays import Array, Ints, spread
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.pixels import ColorMode
from stoker.core.stream import OBJECT, TEXT, Stream
from stoker.core.strings import Strings
from stoker.core.urls import is_url, redact
from stoker.formats.audio.column import Channel, audio_column
from stoker.formats.audio.headers import probe, require_headers
from stoker.formats.fields import Field, PictureColumn, RangeColumn, ValueColumn
from stoker.formats.parquet.groups import FileGroups, Groups
from stoker.formats.parquet.indexing import check_columns, unpack
from stoker.formats.parquet.runs import RunFiles
from stoker.formats.parquet.values import object_of
from stoker.io.checksums import CheckedFiles
from stoker.io.derived import remembered
from stoker.io.files import Files
from stoker.io.index import Index, Portable, cached_index, saved_or_built
from stoker.io.index_file import blank_ids
from stoker.io.ranges import Ranges
from stoker.io.unpacked import UnpackedFiles
from stoker.source.column import Column, Computed, DenseColumn, Memo, Pieces
from stoker.source.combined import Taken, scattered
from stoker.source.memory_columns import ArrayColumn, TextColumn
from stoker.source.places import Need
from stoker.source.table import Table


class _Lists(RangeColumn, DenseColumn):
    sliceable = True

    def __init__(self, field: Field, stream: Stream) -> None:
        super().__init__(field)
        self.stream = stream
        if stream.timed:
            self.lengths = remembered(np.floor_divide, self.sizes, stream.frame_bytes)

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        size = self.stream.frame_bytes
        offsets = self.offsets[pieces.records] + pieces.starts * size
        self.files.read_into(self.file[pieces.records], offsets, pieces.counts * size, out, at * size)


class _OrNone(Computed):
    """Text or numbers of which some are null. Nothing is made up for those."""

    stream, light = OBJECT, True

    def __init__(self, base: Column, missing: Array) -> None:
        self.base, self.missing, self.lengths = base, missing, base.lengths

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        values = (x.item() if isinstance(x, np.ndarray) else x for x in self.base.load(records, memo))
        return [None if null else value for value, null in zip(values, self.missing[records], strict=True)]


class _GroupRanges:
    """The ranges of each row group from which the index has its short values."""

    def __init__(self, index: Index) -> None:
        self.files, self.group, self.owners = index.files, index.arrays["group"], index.arrays["group_file"]
        self.spans, self.seen = index.arrays["spans"], np.zeros(len(self.owners), bool)

    def unseen(self, records: Ints) -> tuple[Ints, Ints, Ints]:
        groups = np.unique(self.group[records])
        groups = groups[~self.seen[groups]]
        first, stop = (np.searchsorted(self.spans[:, 0], groups, side) for side in ("left", "right"))
        group, offsets, sizes = self.spans[spread(first, stop - first)].T.copy()
        return self.owners[group], offsets, sizes

    def confirm(self, records: Ints) -> None:
        if not self.seen[self.group[records]].all():
            ranges = self.unseen(records)
            for some in np.array_split(np.arange(len(ranges[0])), int(ranges[2].sum() >> 25) + 1):
                self.files.read(*(array[some] for array in ranges))  # Reading is what checks them.
            self.seen[self.group[records]] = True


class _Confirmed(Computed):
    """Values from a saved index, which are given out once their row group is seen to be unchanged."""

    def __init__(self, base: Column, spans: _GroupRanges) -> None:
        self.base, self.spans = base, spans
        self.stream, self.lengths = base.stream, base.lengths
        self.light, self.sliceable = base.light, base.sliceable

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        self.spans.confirm(records)
        return self.base.load(records, memo)

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        self.spans.confirm(pieces.records)
        self.base.fill(pieces, out, at)

    def needs(self, records: Ints) -> list[Need]:
        return [Need(self.spans.files, *self.spans.unseen(records))]


@dataclass(eq=False)
class TableMaker:
    """Makes the columns of an index, and gathers their faults and the other files that they read."""

    index: Index
    groups: Groups
    channel: Channel
    color: ColorMode

    def __post_init__(self) -> None:
        self.faults, self.reads = Faults(self.index.ids), [self.index.files]
        self._spans = _GroupRanges(self.index)

    def table(self, names: Sequence[str]) -> Table:
        check_columns(names, list(self.index.facts["columns"]))
        columns = {name: self._column(name) for name in names}
        return Table(self.index.ids, columns, faults=self.faults.checked())

    def _column(self, name: str) -> Column:
        facts, own = self.index.facts["columns"][name], self.index.section(f"{name}/")
        kind, missing = facts["kind"], own.arrays.get("missing")
        problems = dict(facts["problems"])
        self.faults.add(problems, lambda record: self._error(record, f"in {name!r}, {problems[record]}"))
        column = self._decoded(Field(name, self._ranges(name, own.arrays)), own.arrays)
        if facts["place"] == "index" and isinstance(self.index.files, CheckedFiles):
            column = _Confirmed(column, self._spans)
        if missing is None:
            return column
        if kind in ("number", "text", "bytes") and "paths" not in own.arrays:
            return _OrNone(column, missing)
        rows = np.flatnonzero(missing)
        if "paths" in own.arrays:
            paths = own.strings("paths", "path_bounds")
            named = paths.ends > paths.starts
            if named.any():
                column = self._with_files(column, name, kind, rows[named], paths.take(np.flatnonzero(named)))
            rows = rows[~named]
        problem = f"{name!r} is null. Filter the record out, or leave the column out with columns=."
        self.faults.add(rows, lambda record: self._error(record, problem))
        return column

    def _channel(self, name: str) -> Channel:
        feature = self.index.facts["columns"][name]["feature"]
        is_mono = feature.get("mono") is True or feature.get("num_channels") == 1
        return "mean" if self.channel is None and is_mono else self.channel

    def _error(self, record: int, problem: str) -> FormatError:
        return FormatError(problem, file=self.groups.name(int(self.index.arrays["file"][record])))

    def _ranges(self, name: str, own: dict[str, Array]) -> Ranges:
        """Return where the values of a column lie, given its own arrays."""
        arrays, origin, facts = self.index.arrays, self.index.files, self.index.facts["columns"][name]
        if facts["place"] == "index":
            label = self.groups.name(0) + " or another" * (len(self.groups) > 1)
            first = np.broadcast_to(np.int64(0), len(self.index.ids))
            return Ranges(Files.in_memory(label, own["data"]), first, own["offsets"], own["sizes"])
        owners, numbers, sizes = arrays["group_file"], arrays["group_number"], own["group_sizes"]
        names = Strings.of(redact(self.groups.name(file)) for file in range(len(self.groups)))
        names = names.take(owners).numbered(", row group ", numbers)
        if facts["place"] == "file":
            runs = {key: own[key] for key in ("starts", "sources", "patches")}
            files: Files = RunFiles.named(names, sizes, origin=origin, owners=owners, **runs)
        else:
            read = partial(unpack, self.groups, name, facts["kind"], (owners, numbers, sizes))
            in_files = isinstance(self.groups, FileGroups)
            files = UnpackedFiles.of(origin if in_files else None, names, sizes, read)
        return Ranges(files, arrays["group"], own["offsets"], own["sizes"])

    def _decoded(self, field: Field, own: dict[str, Array]) -> Column:
        facts = self.index.facts["columns"][field.name]
        if (kind := facts["kind"]) == "audio":
            return audio_column(field.ranges, own["headers"], self._channel(field.name))
        if kind == "image":
            return PictureColumn(field, self.color)
        if kind == "number":
            return ArrayColumn(own["data"].view(facts["dtype"]), stream=stream_of(facts))
        if kind == "array":
            return _Lists(field, stream_of(facts))
        if kind == "text" and "data" in own:
            return TextColumn(
                Strings(own["data"], own["offsets"], remembered(np.add, own["offsets"], own["sizes"]))
            )
        if kind == "text":
            return ValueColumn(field, bytes.decode, TEXT, light=True)
        return ValueColumn(field, bytes if kind == "bytes" else object_of, OBJECT, light=kind == "object")

    def _with_files(self, embedded: Column, name: str, kind: str, rows: Ints, paths: Strings) -> Column:
        """Return a column in which these rows are the files that they name."""
        is_here = os.path.exists(paths[0]) and not is_url(self.groups.name(0))
        if not (is_here or is_url(paths[0]) or os.path.isabs(paths[0])):
            homes = [os.path.dirname(self.groups.name(file)) for file in range(len(self.groups))]
            owners = self.index.arrays["file"][rows]
            paths = Strings.of(
                os.path.join(homes[file], path) for file, path in zip(owners, paths, strict=True)
            )

        def build() -> Index:
            files = Files.open(paths)
            if len(rows) < len(self.index.ids) or not isinstance(self.groups, FileGroups):
                return _index_of_named(files, kind)
            # Files that hold nothing but paths are lists, which a saved index is compared with whole.
            places, check = Ranges.whole(files)[1:3], partial(_check_named, files)
            portable = Portable("named files", 1, check, lambda _: places, lambda: files)
            return saved_or_built(
                (name, kind), self.index.files, partial(_index_of_named, files, kind), portable
            )

        key = "parquet paths", kind, hashlib.sha256("\0".join(paths).encode(errors="replace")).hexdigest()
        listed = cached_index(key, self.index.files, build)
        self.reads.append(listed.files)
        self.faults.merge({int(rows[i]): error for i, error in listed.faults.items()})
        ranges = Ranges.whole(listed.files)._replace(sizes=np.maximum(listed.files.sizes, 0))
        own = self._decoded(Field(name, ranges), listed.arrays)
        others = np.delete(np.arange(len(self.index.ids)), rows)
        return scattered([Taken(embedded, others), own], [others, rows]) if len(others) else own


def _index_of_named(files: Files, kind: str) -> Index:
    faults = Faults(len(files)).add(np.flatnonzero(files.sizes < 0), lambda i: files.fault(i, 0, 0))
    headers, bad = probe(Ranges.whole(files), np.flatnonzero((files.sizes >= 0) & (kind == "audio")))
    return Index(blank_ids(len(files)), files, {"headers": headers}, faults=faults.merge(bad))


def _check_named(files: Files, index: Index) -> None:
    require_headers(index, "headers", files.sizes)


def stream_of(facts: dict[str, Any]) -> Stream:
    """Return the stream of a column of numbers or arrays."""
    feature, timed = facts["feature"], facts["kind"] == "array" and facts["size"] is None
    shape = (*([] if facts["size"] is None else [facts["size"]]), *facts["shape"])
    stream = replace(Stream.of_arrays(shape, facts["dtype"], timed=timed), rate=facts["rate"])
    inner = feature.get("feature")
    names = (inner if isinstance(inner, dict) else feature).get("names")
    if stream.kind == "integer" and isinstance(names, list):
        return replace(stream, classes=len(names), names=tuple(map(str, names)))
    return stream
