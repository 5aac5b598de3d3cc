"""From members to records: an index of their fields, and the table over it."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stoker.core.arrays import Array, Ints, runs
from stoker.core.errors import FormatError
from stoker.core.faults import MOST_FAULTS, Faults
from stoker.core.pixels import ColorMode
from stoker.core.stream import OBJECT, TEXT, Stream
from stoker.core.strings import Strings
from stoker.formats.audio.column import Channel, audio_column
from stoker.formats.audio.headers import probe
from stoker.formats.fields import Decoder, Field, IntegerColumn, PictureColumn, ValueColumn
from stoker.formats.webdataset import codes as c
from stoker.formats.webdataset import npy
from stoker.formats.webdataset.decoders import DECODERS, UNPICKLED, kind_of
from stoker.formats.webdataset.scanning import Members, resolve_links
from stoker.io.compressed import for_reading
from stoker.io.files import Files
from stoker.io.index import Index
from stoker.io.index_file import prefixed
from stoker.source.column import Column
from stoker.source.table import Table

log = logging.getLogger("stoker")

MOST_FIELDS = 256
_NOTES = re.compile(r"(?i)(.*/)?(README|LICEN[CS]E|COPYING|NOTICE|CHANGELOG)")
_LIGHT = ("text", "json", "msgpack", "cbor")
_DOTS = "If ids hold dots, pass split='last'."


class WantedStream(NamedTuple):
    """A stream: the fields that can serve for it, of which a record's first counts, and their decoding."""

    name: str
    fields: Sequence[str]
    kind: str
    gzipped: bool


@dataclass(frozen=True)
class ShardOptions:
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

    def wanted(self, found: Sequence[str]) -> list[WantedStream]:
        fields = self.fields or {name: [name] for name in found}
        if unknown := self.decode.keys() - fields.keys():
            raise ValueError(f"decode names {sorted(unknown)}, but the streams are {list(fields)}")
        return [self._wanted(name, choices) for name, choices in fields.items()]

    def _wanted(self, name: str, fields: Sequence[str]) -> WantedStream:
        given = self.decode.get(name)
        way = given if given is None or isinstance(given, str) else "bytes"
        forms = {(way or kind_of(field), field.endswith(".gz")) for field in fields}
        if len(forms) > 1:
            raise ValueError(f"the fields {fields} are decoded differently, so they cannot be one stream")
        [(kind, gzipped)] = forms
        if (kind in UNPICKLED and not (self.allow_pickle or given)) or (kind == "audio" and gzipped):
            kind = "bytes"
        return WantedStream(name, fields, kind, gzipped)


def record_bounds(members: Members) -> Ints:
    """Return the first member of each record, followed by their number."""
    keys = members.strings(c.NAME, c.DOT).hashes(np.uint64(0))
    return runs(keys + members.rows[:, c.SHARD].astype(np.uint64))


def in_records(members: Members) -> Members:
    """Return the members that belong to a record. A hard link stands for its target, if that is here."""
    resolve_links(members)
    ignored = members.rows[:, c.DOT] == c.IGNORED
    return members.take(np.flatnonzero(~ignored)) if ignored.any() else members


class _RecordMembers:
    """The members of each record, by field."""

    def __init__(self, files: Files, members: Members) -> None:
        self.files, self.members, self.bounds = files, members, record_bounds(members)
        self.firsts = members.take(self.bounds[:-1])
        self.record = np.repeat(np.arange(len(self.firsts.rows)), np.diff(self.bounds))
        spellings, spelling = members.strings(c.DOT, c.NAME_END, 1).unique()
        self.numbers: dict[str, int] = {}
        numbers = [self.numbers.setdefault(field.lower(), len(self.numbers)) for field in spellings]
        self.field = np.array(numbers, np.int64)[spelling]

    def __len__(self) -> int:
        return len(self.firsts.rows)

    def usual_fields(self) -> list[str]:
        """Return the fields that at least half of the records have or, if there is none, all."""
        counts = np.bincount(self.field, minlength=len(self.numbers))
        usual = [name for name, number in self.numbers.items() if 2 * counts[number] >= len(self)]
        return usual or [*self.numbers]

    def choose(self, fields: Sequence[str], faults: Faults) -> Ints:
        """Return the member that each record has for these fields. Where that is -1, there is a fault."""
        chosen, repeated = np.full(len(self), -1), np.zeros(len(self), bool)
        for field in reversed(fields):
            found = np.flatnonzero(self.field == self.numbers.get(field, -1))
            records = self.record[found]
            chosen[records] = found
            repeated[records[1:][records[1:] == records[:-1]]] = True
        dangling = (chosen >= 0) & (self.members.rows[chosen, c.SIZE] == c.LINK)
        bad, named = repeated | dangling | (chosen < 0), repr(";".join(fields))

        def explain(record: int) -> FormatError:
            if repeated[record]:
                problem = f"the field {named} occurs twice in this record. Give each record its own key."
            elif dangling[record]:
                problem = f"the field {named} is a hard link to a member that is not at hand. "
                problem += "Unpack a compressed shard, or write it again with tar --hard-dereference."
            else:
                problem = (
                    f"this record has no field {named}, only {self._fields_of(record)}. A record's members must "
                    f"be adjacent in the tar (tar --sort=name). {_DOTS} To read fewer fields, pass fields=; to "
                    "leave such records out, on_error='skip'."
                )
            return self._error(record, problem)

        faults.add(np.flatnonzero(bad), explain)
        chosen[bad] = -1
        return chosen

    def pass_over(self, read: Sequence[str], told: list[str], faults: Faults) -> Ints:
        """Warn of the fields that are neither `read` nor `told` yet.

        Return the records in which such a field may be the rest of a dotted id.
        """
        others = [name for name in self.numbers if name not in read]
        endings = tuple(f".{name}" for name in read)
        if rare := [name for name in others if not name.endswith(endings) and name not in told]:
            told += rare
            log.warning(
                "few records have the fields %s, so they are not read unless fields= names them", rare[:5]
            )
        dotted = [self.numbers[name] for name in others if name.endswith(endings)]
        records = np.unique(self.record[np.isin(self.field, dotted)])
        problem = "this record has the fields {}, unlike the others. " + _DOTS + " Or pass fields=."
        faults.add(records, lambda record: self._error(record, problem.format(self._fields_of(record))))
        return records

    def notes(self, fields: Sequence[str]) -> Ints:
        """Return the members, such as README.md, that are about the shard and lack the `fields` of a record."""
        lone = np.flatnonzero(np.diff(self.bounds) == 1)
        usual = [self.numbers.get(name, -1) for name in fields]
        odd = lone if len(usual) > 1 else lone[~np.isin(self.field[self.bounds[lone]], usual)]
        keys = self.firsts.take(odd[:MOST_FAULTS]).strings(c.NAME, c.DOT)
        return self.bounds[odd[[i for i, key in enumerate(keys) if _NOTES.fullmatch(key)]]]

    def _fields_of(self, record: int) -> Strings:
        return self.members.take(slice(*self.bounds[record : record + 2])).strings(c.DOT, c.NAME_END, 1)

    def _error(self, record: int, problem: str) -> FormatError:
        shard, start = self.firsts.rows[record, [c.SHARD, c.START]]
        return FormatError(problem, file=self.files.paths[shard], byte=start)


def index_records(
    files: Files,
    members: Members,
    damage: Sequence[FormatError],
    options: ShardOptions,
    earlier: Mapping[str, Any] | None = None,
) -> Index:
    """Return the index of the records in `members`. `earlier` has the facts of a sequential source's first table."""
    if damage and not options.skip:
        raise damage[0]
    for error in damage:
        log.warning("skipped the rest of a shard: %s", error)
    records = _RecordMembers(files, members)
    usual = [wanted.fields[0] for wanted in earlier["streams"]] if earlier else records.usual_fields()
    if len(notes := records.notes(usual)):
        records = _RecordMembers(files, members.take(np.delete(np.arange(len(members.rows)), notes)))
    ids = records.firsts.strings(c.NAME, c.DOT).compact()
    if earlier:
        streams = earlier["streams"]
    elif options.fields is None and len(records.numbers) > MOST_FIELDS:
        problem = f"there are {len(records.numbers)} fields, such as {list(records.numbers)[:3]}. {_DOTS}"
        raise FormatError(problem, file=files.paths[0])
    else:
        streams = options.wanted(records.usual_fields()) if len(ids) or options.fields else []
    arrays: dict[str, Array] = {
        name: records.firsts.rows[:, column].copy()
        for name, column in (("file", c.SHARD), ("starts", c.START))
    }
    facts: dict[str, Any] = {"streams": streams, "rare": earlier["rare"] if earlier else []}
    faults, bad = Faults(ids, lenient=options.skip), np.zeros(len(ids), bool)
    for i, wanted in enumerate(streams):
        chosen = records.choose(wanted.fields, faults)
        mine, present = records.members.take(chosen), np.flatnonzero(chosen >= 0)
        sizes, heads, sound = mine.rows[:, c.SIZE] * (chosen >= 0), mine.heads(), chosen >= 0
        own: dict[str, Array] = {"sizes": sizes, "offsets": mine.rows[:, c.DATA].copy()}
        if heads and wanted.kind != "audio" and (heads.ends - heads.starts == sizes)[present].all():
            own["kept"], own["kept_at"] = heads.pack()  # Spares a request for each label.
        field = Field.of(wanted.name, Index(ids, files, arrays | own), gzipped=wanted.gzipped)
        found: Mapping[int, FormatError] = {}
        if wanted.kind == "npy":
            stream = npy.npy_stream(earlier[str(i)]) if earlier else None
            own["headers"], facts[str(i)], found = npy.read_headers(field, present, heads, stream)
            sound = own["headers"][:, npy.VALUES] > 0
        elif wanted.kind == "audio":
            own["headers"], found = probe(field.ranges, present, heads=heads)
            sound = np.count_nonzero(own["headers"], axis=1) > 0
        arrays |= prefixed(f"{i}.", own)
        faults.merge(found)
        if not options.skip:  # Past the cap, there is no error to merge.
            faults.add(np.flatnonzero(~sound), partial(field.error, problem="cannot be read."))
        bad |= ~sound
    if options.fields is None:
        bad[records.pass_over([wanted.name for wanted in streams], facts["rare"], faults)] = True
    if faults and bad.all() and not earlier:
        raise faults[min(faults)]
    facts["left_out"] = +Counter({"damaged shard ends": len(damage), "bad": int(bad.sum()) * options.skip})
    if options.skip and faults:
        log.warning("skipped %d bad records, the first at %s", bad.sum(), faults[min(faults)])
        return Index(ids, files, arrays | {"sound": np.flatnonzero(~bad)}, facts)
    return Index(ids, files, arrays, facts, dict(sorted(faults.items())))


def table_of_index(
    index: Index, options: ShardOptions, streams: Sequence[tuple[int, WantedStream]] | None = None
) -> Table:
    """Return the index's own streams, or others, each with the number of the one whose members it reads."""
    index = for_reading(index, forgive=options.skip)
    if streams is None:
        indexed = [WantedStream(*stream) for stream in index.facts["streams"]]
        streams = list(enumerate(options.wanted([each.name for each in indexed]))) if indexed else []
    columns = {wanted.name: _column(index, i, wanted, options) for i, wanted in streams}
    table = Table(index.ids, columns, faults=index.faults, left_out=index.facts["left_out"])
    return table.take(index.arrays["sound"]) if "sound" in index.arrays else table


def _column(index: Index, i: int, wanted: WantedStream, options: ShardOptions) -> Column:
    own = index.section(f"{i}.", file=index.arrays["file"])
    field, kind = Field.of(wanted.name, own, gzipped=wanted.gzipped), wanted.kind
    if callable(function := options.decode.get(wanted.name)):
        return ValueColumn(field, function, OBJECT)
    if kind == "audio":
        return audio_column(field.ranges, own.arrays["headers"], options.channel)
    if kind == "image":
        return PictureColumn(field, options.color)
    if kind == "integer":
        return IntegerColumn(field, DECODERS[kind])
    if kind != "npy":
        return ValueColumn(field, DECODERS[kind], TEXT if kind == "text" else OBJECT, light=kind in _LIGHT)
    stream: Stream = npy.npy_stream(index.facts[str(i)])
    if stream.shape is None:
        return ValueColumn(field, DECODERS["npy_object"], stream)
    return npy.NpyColumn(field, own.arrays["headers"], index.facts[str(i)])
