"""Lists with a row for each record: NeMo's, SpeechBrain's, Common Voice's, and any with named columns."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stoker.core.arrays import Array, Ints, first_true
from stoker.core.errors import FormatError
from stoker.core.strings import Strings
from stoker.corpora.fields import FIELDS, Fields, Growing, GrowingPaths, GrowingStrings, as_text
from stoker.corpora.listing import MOST_SECONDS, Listing, index_of
from stoker.corpora.manifests import Items
from stoker.corpora.names import Locator, folder_of, ids_of, replaced, segment_ids
from stoker.corpora.spreadsheets import plain_name
from stoker.corpora.tarred import Tars
from stoker.formats.audio.ranges import Ranges
from stoker.io.files import Files
from stoker.io.index import Index
from stoker.io.lines import decode_text

Row = dict[str, Any]

# The columns that can play each role, the preferred one first.
ROLES = {
    "audio": (
        *("audio_filepath", "wav", "path", "audio", "file", "audio_file", "audio_path", "wav_path"),
        *("file_name", "filename", "wav_filename", "file_path", "filepath"),
    ),
    "id": ("id",),
    "text": (
        "text",
        "text_filepath",
        "normalized_text",
        "sentence",
        "wrd",
        "words",
        "transcript",
        "transcription",
    ),
    "speaker": ("speaker", "speaker_id", "spk_id", "client_id"),
    "language": ("language", "lang", "locale"),
    "offset": ("offset",),
    "duration": ("duration",),
    "start": ("start",),
    "stop": ("stop",),
    "end": ("end",),
}
# In NeMo's lines these are only notes, such as where a clip was cut from.
_NOT_NEMOS = {"start", "stop", "end", "sentence", "wrd", "words", "transcript", "transcription"}
_NO_STREAMS = ("audio", "id", "text", "offset", "start", "stop", "end")
_ROOT = re.compile(r"\$?\{(?:data_root|data_folder)\}|\$data_(?:root|folder)\b")


@dataclass(frozen=True)
class RowOptions:
    fields: Sequence[str] | None = None
    columns: Mapping[str, str] = field(
        default_factory=dict
    )  # The user's choice of a column, by role or stream.
    root: str | None = None

    def names(self, role: str) -> Sequence[str]:
        return [self.columns[role]] if role in self.columns else ROLES.get(role, [role])


class _Block(NamedTuple):
    """Some rows as columns. Times are in seconds, or if `in_samples` in samples; NaN if not stated."""

    ids: list[str] | None
    paths: list[str]
    starts: Array
    durations: Array
    in_samples: bool
    fields: dict[str, list[Any]]
    shards: list[Any] | None


class _Columns:
    """The columns of some rows, by role."""

    def __init__(self, rows: Sequence[Row], options: RowOptions, untyped: bool) -> None:
        self.rows, self.options, self.keys = rows, options, set[str]().union(*rows)
        self.nemo = "audio_filepath" in self.keys and not untyped
        self._spellings = {plain_name(key): key for key in sorted(self.keys)} | {
            key: key for key in self.keys
        }

    def keys_of(self, role: str) -> list[str]:
        names = self.options.names(role)
        if self.nemo and role not in self.options.columns:
            names = [name for name in names if name not in _NOT_NEMOS]
        return [self._spellings[name] for name in names if name in self._spellings]

    def values(self, role: str, *, as_field: bool = False) -> list[Any] | None:
        """Return for each row its first column of this role that has a value."""
        values = None
        for key in self.keys_of(role) or [role] * (as_field and role in self.keys):
            more = [row.get(key) for row in self.rows]
            if key == "text_filepath":
                more = [path and _TextFile(as_text(path)) for path in more]
            values = (
                more if values is None else [b if a is None else a for a, b in zip(values, more, strict=True)]
            )
        return values

    def numbers(self, role: str, most: float = MOST_SECONDS) -> Array:
        if (values := self.values(role)) is None:
            return np.full(len(self.rows), np.nan)
        try:
            numbers = np.array(values, float).reshape(len(values))
        except (ValueError, TypeError):
            raise ValueError(
                f"expected a number for {role!r}, but found {json.dumps(values[0])[:60]}"
            ) from None
        if (i := first_true((numbers < 0) | (numbers >= most))) is not None:
            raise ValueError(f"{role!r} is {values[i]}, which is out of range")
        return numbers


class _TextFile(str):
    """A path, in place of the text that the file holds."""


class RowReader:
    """Makes the index of one list. NeMo's keys give the default fields, and in other lists all columns do."""

    def __init__(self, name: str, options: RowOptions, tars: Tars | None, *, untyped: bool) -> None:
        self.name, self.options, self.tars, self.untyped = name, options, tars, untyped
        folder, self.companions = folder_of(name), list[str]()
        folders = [folder, "", os.path.join(folder, "clips")]
        self.locate = Locator(
            folders if options.root is None else [options.root, os.path.join(options.root, "clips")]
        )
        self.locate_texts = Locator([folder, ""])

    def index(self, blocks: Iterable[Items], read_headers: bool) -> Index:
        ids, paths, shards = GrowingStrings(), GrowingPaths(), GrowingStrings()
        starts, durations, fields = Growing(float), Growing(float), Fields(untyped=self.untyped)
        skipped, units = 0, set[bool]()
        for items in blocks:
            block = items.converted(self._block)
            skipped += len(items.items) - len(block.paths)
            ids.add(block.ids or [""] * len(block.paths))
            paths.add(block.paths, list if self.tars else self._located)
            shards.add([*map(as_text, block.shards or [None] * len(block.paths))] if self.tars else [])
            starts.add(block.starts)
            durations.add(block.durations)
            fields.add(len(block.paths), self._with_texts(block.fields))
            units |= set() if np.isnan(block.starts).all() else {block.in_samples}
        if not len(starts):
            raise FormatError("every line has _skipme." if skipped else "the list is empty.", file=self.name)
        if len(units) > 1:
            raise FormatError("some rows count samples, and others seconds.", file=self.name)
        listing = self._listing(
            ids.strings(), *paths.unique(), shards.strings(), starts.array(), durations.array(), True in units
        )
        del ids
        index = index_of(listing, read_headers)
        index.facts["left_out"] = {"_skipme": skipped} if skipped else {}
        return fields.store(index, self.name, self.options.fields)

    def _listing(
        self,
        given: Strings,
        names: Strings,
        recording: Ints,
        shards: Strings,
        starts: Array,
        durations: Array,
        in_samples: bool,
    ) -> Listing:
        rounded = np.isnan(starts)
        starts[rounded], durations[~(durations > 0)] = 0, np.inf
        ids = given
        if len(unnamed := np.flatnonzero(given.starts == given.ends)):
            marks = np.rint(starts * (1 if in_samples else 1000)).astype(np.int64)
            made = segment_ids(ids_of(names), recording, marks)
            ids = made if len(unnamed) == len(made) else replaced(given, unnamed, made.take(unnamed))
        listing = Listing(
            ids, names, recording, starts=starts, durations=durations, in_samples=in_samples, rounded=rounded
        )
        listing.companions = self.companions
        if self.tars:
            self.tars.place(listing, names.take(recording), shards)
        elif (whole := rounded & np.isfinite(durations) & (np.bincount(recording) == 1)[recording]).any():
            listing.seconds = np.where(whole, durations, np.nan)
        return listing

    def _located(self, paths: list[str]) -> list[str]:
        if "data_" in "".join(
            paths
        ):  # With `root`, this makes them relative to it, and otherwise to the list.
            paths = [
                _ROOT.sub("", path, count=1).lstrip("/") if _ROOT.match(path) else path for path in paths
            ]
        return self.locate(paths)

    def _block(self, rows: Sequence[Row]) -> _Block:
        columns = _Columns(rows, self.options, self.untyped)
        if "_skipme" in columns.keys:
            columns = _Columns([row for row in rows if not row.get("_skipme")], self.options, self.untyped)
        for role, name in self.options.columns.items():
            if columns.rows and not columns.keys_of(role) and self.untyped:
                raise ValueError(f"there is no column {name!r}, only {sorted(columns.keys)}")
        if any(columns.values("wav_opts") or ()):
            raise ValueError(
                "the column wav_opts is from before SpeechBrain 0.5. Give start and stop columns"
            )
        paths = columns.values("audio") or [None] * len(columns.rows)
        if dict in set(map(type, paths)):  # SpeechBrain's {"file": ..., "start": ..., "stop": ...}.
            key = columns.keys_of("audio")[0]
            spread = [
                row | path | {key: path.get("file", path.get("path"))} if isinstance(path, dict) else row
                for row, path in zip(columns.rows, paths, strict=True)
            ]
            columns = _Columns(spread, self.options, self.untyped)
            paths = [row.get(key) for row in spread]
        if not set(map(type, paths)) <= {str}:
            key = (columns.keys_of("audio") or self.options.names("audio"))[0]
            found = "nothing" if paths[0] is None else json.dumps(paths[0])[:60]
            raise ValueError(f"expected the path of the audio as a string for {key!r}, but found {found}")
        ids = columns.values("id")
        return _Block(
            ids and [*map(as_text, ids)],
            paths,
            *_times(columns),
            self._fields(columns),
            columns.values("shard_id") if self.tars else None,
        )

    def _fields(self, columns: _Columns) -> dict[str, list[Any]]:
        names = self.options.fields
        if names is None:
            names = [*FIELDS, *(name for name in self.options.columns if name not in _NO_STREAMS)]
            if columns.rows and not columns.nemo:
                taken = {key for role in _NO_STREAMS for key in columns.keys_of(role)[:1]} | {"audio", "file"}
                names += [key for key in columns.rows[0] if key not in taken]
        return {name: values for name in names if (values := columns.values(name, as_field=True)) is not None}

    def _with_texts(self, fields: dict[str, list[Any]]) -> dict[str, list[Any]]:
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


def _times(columns: _Columns) -> tuple[Array, Array, bool]:
    """Return the starts and durations of some rows, and whether they count samples."""
    if columns.keys_of("stop") or columns.keys_of("end"):
        role = "stop" if columns.keys_of("stop") else "end"
        starts, ends = np.nan_to_num(columns.numbers("start", 2**40)), columns.numbers(role, 2**40)
        if (ends < starts).any():
            raise ValueError(f"a segment cannot run from {starts[0]:g} to {ends[0]:g}")
        # SpeechBrain counts samples. Fractions, or a duration that equals the difference, mean seconds.
        seconds = (
            (starts % 1 > 0) | (ends % 1 > 0) | (abs(ends - starts - columns.numbers("duration")) < 0.02)
        )
        return starts, ends - starts, role == "stop" and not (seconds & (ends > starts)).any()
    starts, durations = (
        columns.numbers("offset" if columns.keys_of("offset") else "start"),
        columns.numbers("duration"),
    )
    if not columns.nemo:  # Only NeMo cuts a file to a duration that has no offset.
        durations[np.isnan(starts)] = np.nan
    return starts, durations, False
