"""Lists with a row for each record: NeMo's, SpeechBrain's, Common Voice's, and any with named columns."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from stoker.core.arrays import Array, first_true
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.urls import redact
from stoker.corpora.fields import FIELDS, GrowingFields, as_text, as_texts
from stoker.corpora.growing import Growing, GrowingPaths, GrowingStrings
from stoker.corpora.listing import ListOptions, index_listing
from stoker.corpora.manifests import ItemBlock, json_items
from stoker.corpora.names import Locator, folder_of, ids_of, replaced, segment_ids
from stoker.corpora.recordings import MOST_SECONDS, Listing
from stoker.corpora.spreadsheets import Spreadsheet, plain_name
from stoker.corpora.tarred import Tars
from stoker.io.files import Files
from stoker.io.index import Index
from stoker.io.lines import decode_text
from stoker.io.ranges import Ranges

log = logging.getLogger("stoker")

Columns = dict[str, list[Any]]  # The values of some rows, by key. None where a row has none.

_OTHER_TEXTS = ("sentence", "wrd", "words", "transcript", "transcription")
# The columns that can play each role, the preferred one first.
ROLES = {
    "audio": (
        *("audio_filepath", "wav", "path", "audio", "file", "audio_file", "audio_path", "wav_path"),
        *("file_name", "filename", "wav_filename", "file_path", "filepath"),
    ),
    "id": ("id",),
    "text": ("text", "text_filepath", "normalized_text", *_OTHER_TEXTS),
    "speaker": ("speaker", "speaker_id", "spk_id", "client_id"),
    "language": ("language", "lang", "locale"),
    "offset": ("offset",),
    "duration": ("duration",),
    "start": ("start",),
    "stop": ("stop",),
    "end": ("end",),
}
# In NeMo's lines these are only notes, such as where a clip was cut from.
_NOT_NEMOS = {"start", "stop", "end", *_OTHER_TEXTS}
_NO_STREAMS = ("audio", "id", "text", "offset", "start", "stop", "end")
_ROOT = re.compile(r"^(?:\$?\{data_(?:root|folder)\}|\$data_(?:root|folder)\b)/*")
_LIKE_A_START = re.compile(r"(?i)(start|begin|onset|offset)([ _-]?(time|sec\w*|s|ms|samples?))?")


def _names(options: ListOptions, role: str) -> Sequence[str]:
    return [options.columns[role]] if role in options.columns else ROLES.get(role, [role])


def _columns_of(rows: Sequence[dict[str, Any]]) -> Columns:
    keys = dict.fromkeys([*rows[0], *sorted(set[str]().union(*rows))])
    return {key: [row.get(key) for row in rows] for key in keys}


class _Rows:
    """Some rows of a list, whose columns are looked up by role. Those with `_skipme` are left out."""

    def __init__(self, columns: Columns, count: int, options: ListOptions, *, is_table: bool) -> None:
        if any(skipped := columns.get("_skipme", ())):
            kept = [i for i, skip in enumerate(skipped) if not skip]
            columns, count = {key: [values[i] for i in kept] for key, values in columns.items()}, len(kept)
        self.columns, self.count, self.options = columns, count, options
        self.nemo = "audio_filepath" in columns and not is_table
        self._learn_spellings()

    def _learn_spellings(self) -> None:
        self._spellings = {plain_name(key): key for key in sorted(self.columns)}
        self._spellings.update((key, key) for key in self.columns)

    def paths(self) -> list[str]:
        """Return the audio. SpeechBrain's `{"file": ..., "start": ...}` adds its keys to the columns."""
        paths = self.values("audio") or [None] * self.count
        if dict in (types := set(map(type, paths))):
            for key, inner in _columns_of([path if isinstance(path, dict) else {} for path in paths]).items():
                self.columns[key] = _first_of(inner, self.columns.get(key))
            self._learn_spellings()
            paths = [path.get("file", path.get("path")) if isinstance(path, dict) else path for path in paths]
            types = set(map(type, paths))
        if types != {str}:
            key = (self.keys_of("audio") or _names(self.options, "audio"))[0]
            found = "nothing" if paths[0] is None else json.dumps(paths[0])[:60]
            raise ValueError(f"expected the path of the audio as a string for {key!r}, but found {found}")
        return paths

    def keys_of(self, role: str) -> list[str]:
        names = _names(self.options, role)
        if self.nemo and role not in self.options.columns:
            names = [name for name in names if name not in _NOT_NEMOS]
        return [self._spellings[name] for name in names if name in self._spellings]

    def values(self, role: str, *, as_field: bool = False) -> list[Any] | None:
        """Return for each row its first column of this role that has a value."""
        values = None
        for key in self.keys_of(role) or [role] * (as_field and role in self.columns):
            more = self.columns[key]
            if key == "text_filepath":
                more = [path and _TextFile(as_text(path)) for path in more]
            values = more if values is None else _first_of(values, more)
        return values

    def numbers(self, role: str, most: float = MOST_SECONDS) -> Array:
        if (values := self.values(role)) is None:
            return np.full(self.count, np.nan)
        try:
            numbers = np.array(values, float).reshape(len(values))
        except (ValueError, TypeError):
            found = json.dumps(values[0])[:60]
            raise ValueError(f"expected a number for {role!r}, but found {found}") from None
        if (i := first_true((numbers < 0) | (numbers >= most))) is not None:
            raise ValueError(f"{role!r} is {values[i]}, which is out of range")
        return numbers


def _first_of(values: list[Any], others: list[Any] | None) -> list[Any]:
    return [b if a is None else a for a, b in zip(values, others, strict=True)] if others else values


class _TextFile(str):
    """A path, in place of the text that the file holds."""


class RowReader:
    """Makes the index of one list. NeMo's keys give the default fields, and in other lists all columns do."""

    def __init__(self, inputs: Files, options: ListOptions, tars: Tars | None, *, is_table: bool) -> None:
        self.inputs, self.name = inputs, inputs.paths[0]
        self.options, self.tars, self.is_table = options, tars, is_table
        folder = folder_of(self.name)
        homes = [folder, ""] if options.root is None else [options.root]
        self.locate = Locator([*homes, os.path.join(homes[0], "clips")])
        self.locate_texts = Locator([folder, ""])
        self.ids, self.paths, self.shards = GrowingStrings(), GrowingPaths(), GrowingStrings()
        self.starts, self.durations = Growing(float), Growing(float)
        self.fields, self.companions = GrowingFields(is_table=is_table), list[str]()
        self.units = set[bool]()  # For each block with times, whether they count samples.

    def index(self) -> Index:
        listed, units = 0, self.units
        blocks, columns_of = self._blocks()
        for block in blocks:
            listed += block.converted(partial(self._add, columns_of))
        skipped = listed - len(self.starts)
        if not len(self.starts):
            raise FormatError("every line has _skipme." if skipped else "the list is empty.", file=self.name)
        if len(units) > 1:
            raise FormatError("some rows count samples, and others seconds.", file=self.name)
        listing = self._listing(in_samples=True in units)
        index = index_listing(listing, self.inputs, read_headers=self.options.read_headers)
        index.facts["left_out"] = {"_skipme": skipped} if skipped else {}
        self.fields.store(index, self.name, self.options.fields)
        starts = [name for name in index.facts["fields"] if _LIKE_A_START.fullmatch(name)]
        if starts and not units and not self.tars and len(listing.paths) < len(listing.ids):
            problem = f"rows share a file, and each gets all of it. If {starts[0]!r} is where they start"
            advice = f"pass columns={{'start': {starts[0]!r}, 'end': ...}}"
            log.warning("%s: %s, %s.", redact(self.name), problem, advice)
        return index

    def _blocks(self) -> tuple[Iterator[ItemBlock], Callable[[Sequence[Any]], Columns]]:
        """Return the list's rows, and what turns some of them into columns."""
        if not self.is_table:
            return json_items(self.inputs, 0), _columns_of
        texts = [*_names(self.options, "text"), *_names(self.options, "id")]
        sheet = Spreadsheet(self.inputs, 0, _names(self.options, "audio"), texts)
        return sheet.blocks(), sheet.columns

    def _add(self, columns_of: Callable[[Sequence[Any]], Columns], items: Sequence[Any]) -> int:
        """Keep some rows and return their number, or raise `ValueError`."""
        rows = _Rows(columns_of(items), len(items), self.options, is_table=self.is_table)
        if not rows.count:
            return len(items)
        for role, name in self.options.columns.items():
            if not rows.keys_of(role) and self.is_table:
                raise ValueError(f"there is no column {name!r}, only {sorted(rows.columns)}")
        if any(rows.values("wav_opts") or ()):
            raise ValueError("the column wav_opts is from before SpeechBrain 0.5. Give start and stop")
        self.paths.add(rows.paths(), list if self.tars else self._located)
        self.ids.add(as_texts(rows.values("id") or [""] * rows.count))
        if self.tars:
            self.shards.add(as_texts(rows.values("shard_id") or [""] * rows.count))
        starts, durations, in_samples = _times(rows)
        self.starts.add(starts)
        self.durations.add(durations)
        if not np.isnan(starts).all():
            self.units.add(in_samples)
        self.fields.add(rows.count, self._with_texts(self._fields(rows)))
        return len(items)

    def _listing(self, *, in_samples: bool) -> Listing:
        (names, recording), ids = self.paths.unique(), self.ids.strings()
        starts, durations = self.starts.array(), self.durations.array()
        rounded, backwards = np.isnan(starts), np.flatnonzero(durations < 0)
        starts[rounded], durations[~(durations > 0)] = 0, np.inf
        if len(unnamed := np.flatnonzero(ids.starts == ids.ends)):
            marks = np.rint(starts * (1 if in_samples else 1000)).astype(np.int64)
            made = segment_ids(ids_of(names), recording, marks)
            ids = made if len(unnamed) == len(made) else replaced(ids, unnamed, made.take(unnamed))
        listing = Listing(ids, names, recording, companions=self.companions, rounded=rounded)
        listing.starts, listing.durations, listing.in_samples = starts, durations, in_samples
        if self.tars:
            self.tars.place(listing, names.take(recording), self.shards.strings())
        elif (whole := rounded & np.isfinite(durations) & (np.bincount(recording) == 1)[recording]).any():
            listing.seconds = np.where(whole, durations, np.nan)
        problem = "a segment must end after its start, which is {:g}."
        faults = Faults(ids).add(backwards, lambda i: FormatError(problem.format(starts[i]), file=self.name))
        listing.faults = faults.merge(listing.faults)
        return listing

    def _located(self, paths: list[str]) -> list[str]:
        if "data_" in "".join(paths):  # Without `$data_root` they are relative: to `root`, or to the list.
            paths = [_ROOT.sub("", path) for path in paths]
        return self.locate(paths)

    def _fields(self, rows: _Rows) -> Columns:
        names = self.options.fields
        if names is None:
            names = [*FIELDS, *(name for name in self.options.columns if name not in _NO_STREAMS)]
            if not rows.nemo:
                taken = {key for role in _NO_STREAMS for key in rows.keys_of(role)[:1]} | {"audio", "file"}
                names += [key for key in rows.columns if key not in taken]
        found = {name: rows.values(name, as_field=True) for name in dict.fromkeys(names)}
        return {name: values for name, values in found.items() if values is not None}

    def _with_texts(self, fields: Columns) -> Columns:
        """Return the fields, with the content of each `text_filepath` in its place."""
        texts = fields.get("text", [])
        if _TextFile in set(map(type, texts)):
            which = [i for i, text in enumerate(texts) if isinstance(text, _TextFile)]
            files = Files.open(self.locate_texts([texts[i] for i in which])).require()
            data, bounds = Ranges.whole(files).read()
            for i, path, content in zip(which, files.paths, np.split(data, bounds[1:-1]), strict=True):
                texts[i] = decode_text(content.tobytes(), path).strip().replace("\n", " ")
                self.companions.append(path)
        return fields


def _times(rows: _Rows) -> tuple[Array, Array, bool]:
    """Return the starts and durations of some rows, and whether they count samples.

    A duration of 0 or NaN stands for all that follows, and a negative one for a segment that cannot be.
    """
    durations = rows.numbers("duration")
    if role := next(filter(rows.keys_of, ("stop", "end")), None):
        starts, ends = np.nan_to_num(rows.numbers("start", 2**40)), rows.numbers(role, 2**40)
        # SpeechBrain counts samples. Fractions, or a duration that equals the difference, mean seconds.
        seconds = (starts % 1 > 0) | (ends % 1 > 0) | (abs(ends - starts - durations) < 0.02)
        in_samples = role == "stop" and not (seconds & (ends > starts)).any()
        empty = (ends == starts) & (starts > 0) & (not in_samples)  # SpeechBrain reads on to the file's end.
        return starts, np.where(empty, -1, ends - starts), in_samples
    starts = rows.numbers("offset" if rows.keys_of("offset") else "start")
    if not rows.nemo:  # Only NeMo cuts a file to a duration that has no offset.
        durations[np.isnan(starts)] = np.nan
    return starts, durations, False
