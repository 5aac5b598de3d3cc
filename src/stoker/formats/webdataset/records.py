"""From members to records: an index of their fields, and the table over it."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stoker.core.arrays import Array, Ints, runs
from stoker.core.errors import FormatError, amended
from stoker.core.pixels import ColorMode
from stoker.core.stream import OBJECT, TEXT, Stream
from stoker.core.strings import Strings
from stoker.formats.audio import audio_column, probe
from stoker.formats.audio.column import Channel
from stoker.formats.webdataset import codes as c
from stoker.formats.webdataset import npy
from stoker.formats.webdataset.columns import Field, IntegerColumn, PictureColumn, ValueColumn
from stoker.formats.webdataset.decoders import DECODERS, UNPICKLED, Decoder, kind_of
from stoker.formats.webdataset.scanning import Members
from stoker.io.files import Files
from stoker.io.index import MOST_FAULTS, Index
from stoker.source.column import Column
from stoker.source.table import Table

log = logging.getLogger("stoker")

MOST_FIELDS = 256
_DOTS = "If ids hold dots, pass split='last'."


class Wanted(NamedTuple):
    """A stream: the fields that can serve for it, of which a record's first counts, and their decoding."""

    name: str
    fields: Sequence[str]
    kind: str
    gzipped: bool


@dataclass(frozen=True)
class Options:
    fields: Mapping[str, Sequence[str]] | None
    decode: Mapping[str, str | Decoder]
    last_dot: bool
    channel: Channel
    color: ColorMode
    allow_pickle: bool
    skip: bool

    def key(self) -> object:
        """Return all that an index depends on."""
        ways = {name: way if isinstance(way, str) else None for name, way in self.decode.items()}
        return "webdataset", self.fields, ways, self.last_dot, self.allow_pickle, self.skip

    def wanted(self, found: Sequence[str]) -> list[Wanted]:
        fields = self.fields or {name: [name] for name in found}
        if unknown := self.decode.keys() - fields.keys():
            raise ValueError(f"decode names {sorted(unknown)}, but the streams are {list(fields)}")
        return [self._wanted(name, choices) for name, choices in fields.items()]

    def _wanted(self, name: str, fields: Sequence[str]) -> Wanted:
        given = self.decode.get(name)
        way = given if given is None or isinstance(given, str) else "bytes"
        forms = {(way or kind_of(field), field.endswith(".gz")) for field in fields}
        if len(forms) > 1:
            raise ValueError(f"the fields {fields} are decoded differently, so they cannot be one stream")
        [(kind, gzipped)] = forms
        if (kind in UNPICKLED and not (self.allow_pickle or given)) or (kind == "audio" and gzipped):
            kind = "bytes"
        return Wanted(name, fields, kind, gzipped)


def record_bounds(members: Members) -> Ints:
    """Return the first member of each record, followed by their number."""
    keys = members.strings(c.NAME, c.DOT).hashes(np.uint64(0))
    return runs(keys + members.rows[:, c.SHARD].astype(np.uint64))


def in_records(members: Members) -> Members:
    """Return the members that belong to a record. A hard link stands for its target, if that is here."""
    rows = members.rows
    for shard in np.unique(rows[rows[:, c.SIZE] == c.LINK, c.SHARD]).tolist():
        mine = members.take(slice(*np.searchsorted(rows[:, c.SHARD], [shard, shard + 1])))
        latest: dict[str, Ints] = {}
        for row, name, target in zip(
            mine.rows, mine.strings(c.NAME, c.NAME_END), mine.strings(c.NAME_END, c.TEXT_END), strict=True
        ):
            if row[c.SIZE] == c.LINK and target in latest:
                row[[c.DATA, c.SIZE]] = latest[target][[c.DATA, c.SIZE]]
                row[c.TEXT_END] = row[c.NAME_END]  # None of its bytes are kept here.
            latest[name] = row
    ignored = rows[:, c.DOT] == c.IGNORED
    return members.take(np.flatnonzero(~ignored)) if ignored.any() else members


class _Records:
    """The members of each record, by field."""

    def __init__(self, files: Files, members: Members) -> None:
        self.files, self.members, self.bounds = files, members, record_bounds(members)
        self.firsts = members.take(self.bounds[:-1])
        self.record = np.repeat(np.arange(len(self.firsts.rows)), np.diff(self.bounds))
        spellings, spelling = members.strings(c.DOT, c.NAME_END, 1).unique()
        self.numbers: dict[str, int] = {}
        numbers = [self.numbers.setdefault(field.lower(), len(self.numbers)) for field in spellings]
        self.field = np.array(numbers, np.int64)[spelling]

    def choose(self, fields: Sequence[str], faults: dict[int, FormatError]) -> Ints:
        """Return the member that each record has for these fields. Where that is -1, there is a fault."""
        chosen, repeated = np.full(len(self.firsts.rows), -1), np.zeros(len(self.firsts.rows), bool)
        for field in reversed(fields):
            found = np.flatnonzero(self.field == self.numbers.get(field, -1))
            records = self.record[found]
            chosen[records] = found
            repeated[records[1:][records[1:] == records[:-1]]] = True
        dangling = (chosen >= 0) & (self.members.rows[chosen, c.SIZE] == c.LINK)
        bad, named = repeated | dangling | (chosen < 0), repr(";".join(fields))
        for record in np.flatnonzero(bad)[: MOST_FAULTS + 1].tolist():
            if record in faults:
                continue
            if repeated[record]:
                problem = f"the field {named} occurs twice in this record. Give each record its own key."
            elif dangling[record]:
                problem = f"the field {named} is a hard link to a member that is not at hand. "
                problem += "Unpack a compressed shard, or write it again with tar --hard-dereference."
            else:
                present = self.members.take(slice(*self.bounds[record : record + 2])).strings(
                    c.DOT, c.NAME_END, 1
                )
                problem = (
                    f"this record has no field {named}, only {present}. A record's members must be adjacent "
                )
                problem += f"in the tar (tar --sort=name). {_DOTS} To read fewer fields, pass fields=."
            faults[record] = self._error(record, problem)
        chosen[bad] = -1
        return chosen

    def with_other_fields(self, known: Sequence[str], faults: dict[int, FormatError]) -> Ints:
        """Return the records that have a field which is not `known`. Each gets a fault."""
        others = np.flatnonzero(~np.isin(self.field, [self.numbers.get(name, -1) for name in known]))
        fields = self.members.take(others).strings(c.DOT, c.NAME_END, 1)
        for record, field in zip(self.record[others].tolist(), fields, strict=True):
            problem = (
                f"the field {field!r} is not in the first records. {_DOTS} To leave it out, pass fields=."
            )
            faults.setdefault(record, self._error(record, problem))
        return self.record[others]

    def _error(self, record: int, problem: str) -> FormatError:
        shard, start = self.firsts.rows[record, [c.SHARD, c.START]]
        return FormatError(problem, file=self.files.paths[shard], byte=start)


def index_of(
    files: Files,
    members: Members,
    damage: Sequence[FormatError],
    options: Options,
    earlier: Mapping[str, Any] | None = None,
) -> Index:
    """Return the index of the records in `members`. `earlier` has the facts of a stream's first block."""
    if damage and not options.skip:
        raise damage[0]
    for error in damage:
        log.warning("skipped the rest of a shard: %s", error)
    records = _Records(files, members)
    ids = records.firsts.strings(c.NAME, c.DOT).compact()
    if earlier:
        streams = earlier["streams"]
    elif options.fields is None and len(records.numbers) > MOST_FIELDS:
        problem = f"there are {len(records.numbers)} fields, such as {list(records.numbers)[:3]}. {_DOTS}"
        raise FormatError(problem, file=files.paths[0])
    else:
        streams = options.wanted(list(records.numbers)) if len(ids) or options.fields else []
    arrays: dict[str, Array] = {"file": records.firsts.rows[:, c.SHARD].copy()}
    facts: dict[str, Any] = {"streams": streams}
    faults: dict[int, FormatError] = {}
    bad = np.zeros(len(ids), bool)
    for i, wanted in enumerate(streams):
        chosen = records.choose(wanted.fields, faults)
        mine, present = members.take(chosen), np.flatnonzero(chosen >= 0)
        sizes = arrays[f"{i}.sizes"] = mine.rows[:, c.SIZE] * (chosen >= 0)
        arrays[f"{i}.offsets"] = mine.rows[:, c.DATA].copy()
        heads = mine.strings(c.NAME_END, c.TEXT_END) if members.kept else None
        if (
            heads is not None
            and wanted.kind != "audio"
            and (heads.ends - heads.starts == sizes)[present].all()
        ):
            arrays[f"{i}.kept"], arrays[f"{i}.kept_at"] = heads.pack()  # Spares a request for each label.
        field, sound = _field(files, arrays, i, wanted), chosen >= 0
        found: dict[int, FormatError] = {}
        if wanted.kind == "npy":
            stream = npy.npy_stream(earlier[str(i)]) if earlier else None
            arrays[f"{i}.headers"], facts[str(i)], found = npy.read_headers(field, present, heads, stream)
            sound = arrays[f"{i}.headers"][:, npy.VALUES] > 0
        elif wanted.kind == "audio":
            arrays[f"{i}.headers"], found = _audio_headers(field, present, heads)
            sound = np.count_nonzero(arrays[f"{i}.headers"], axis=1) > 0
        faults, bad = {**found, **faults}, bad | ~sound
    if earlier and options.fields is None:
        bad[records.with_other_fields([wanted.name for wanted in streams], faults)] = True
    faults = {record: amended(faults[record], key=ids[record]) for record in sorted(faults)}
    if faults and ((bad.all() and not earlier) or (bad.sum() > MOST_FAULTS and not options.skip)):
        raise next(iter(faults.values()))
    facts["left_out"] = +Counter({"damaged shard ends": len(damage), "bad": int(bad.sum()) * options.skip})
    if options.skip and faults:
        log.warning("skipped %d bad records, the first at %s", bad.sum(), next(iter(faults.values())))
        arrays["sound"], faults = np.flatnonzero(~bad), {}
    return Index(ids, files, arrays, facts, faults)


def _audio_headers(field: Field, present: Ints, heads: Strings | None) -> tuple[Ints, dict[int, FormatError]]:
    given = (
        None if heads is None else (heads.data, heads.starts[present], (heads.ends - heads.starts)[present])
    )
    found, faults = probe(
        field.files, field.file[present], field.offsets[present], field.sizes[present], heads=given
    )
    headers = np.zeros((len(field.file), found.shape[1]), np.int64)
    headers[present] = found
    return headers, {int(present[i]): error for i, error in faults.items()}


def _field(files: Files, arrays: Mapping[str, Array], i: int, wanted: Wanted) -> Field:
    kept = Strings.packed(arrays[f"{i}.kept"], arrays[f"{i}.kept_at"]) if f"{i}.kept" in arrays else None
    places = arrays["file"], arrays[f"{i}.offsets"], arrays[f"{i}.sizes"]
    return Field(wanted.name, files, *places, wanted.gzipped, kept)


def table_of_index(index: Index, options: Options) -> Table:
    streams = [Wanted(*stream) for stream in index.facts["streams"]]
    columns = {wanted.name: _column(index, i, wanted, options) for i, wanted in enumerate(streams)}
    table = Table(index.ids, columns, faults=index.faults, left_out=index.facts["left_out"])
    return table.take(index.arrays["sound"]) if "sound" in index.arrays else table


def _column(index: Index, i: int, wanted: Wanted, options: Options) -> Column:
    field, kind = _field(index.files, index.arrays, i, wanted), wanted.kind
    if callable(function := options.decode.get(wanted.name)):
        return ValueColumn(field, function, OBJECT)
    if kind == "audio":
        headers = index.arrays[f"{i}.headers"]
        return audio_column(field.files, field.file, field.offsets, field.sizes, headers, options.channel)
    if kind == "image":
        return PictureColumn(field, options.color)
    if kind == "integer":
        return IntegerColumn(field, DECODERS[kind])
    if kind != "npy":
        return ValueColumn(field, DECODERS[kind], TEXT if kind == "text" else OBJECT)
    stream: Stream = npy.npy_stream(index.facts[str(i)])
    if stream.shape is None:
        return ValueColumn(field, DECODERS["npy_object"], stream)
    return npy.NpyColumn(field, index.arrays[f"{i}.headers"], index.facts[str(i)])
