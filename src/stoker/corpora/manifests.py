"""Manifests in JSON Lines: NeMo's, and Lhotse's of cuts or recordings."""

import gzip
import io
import json
import logging
import math
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stoker.core.errors import FormatError
from stoker.core.strings import Strings
from stoker.corpora import commands
from stoker.corpora.listing import MOST_SECONDS, Listing, Recordings, ids_of
from stoker.formats.audio import codes as c
from stoker.formats.audio.headers import blank_headers
from stoker.formats.audio.ranges import Ranges
from stoker.io.files import Files
from stoker.io.lines import refuse_wide_text

log = logging.getLogger("stoker")

FIELDS = ("text", "speaker", "language", "gender", "label")
_ALIASES = {"speaker": "speaker_id", "language": "lang"}
_MOST_LINE_CHARACTERS = 1 << 26
_LOSSLESS = (".wav", ".flac")  # The length of other audio depends on the decoder that measured it.


class _Entry(NamedTuple):
    """One line."""

    id: str | None
    path: str
    start: float
    duration: float
    values: list[str | None]  # One for each field.
    rounded: bool = False
    channel: int = c.ALL_CHANNELS
    piped: bool = False
    stated: tuple[int, int, int] = (0, 0, 0)  # Frames, rate and channels of the recording.


def read_manifest(inputs: Files, fields: Sequence[str] | None, allow_commands: bool) -> Listing:
    """Read the one file in `inputs`. `fields` are the values wanted as text; by default, those it has."""
    name, wanted = inputs.paths[0], FIELDS if fields is None else fields
    entries, nemo = [], False
    for number, line in _lines(inputs):
        try:
            item = _get(json.loads(line), dict, "each line")
            nemo = "audio_filepath" in item
            entries.append(_nemo(item, wanted) if nemo else _lhotse(item, wanted, allow_commands))
        except json.JSONDecodeError as error:
            problem = f"expected one JSON object on each line: {error.msg} at column {error.colno}."
            raise FormatError(problem, file=name, line=number) from None
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{str(error).rstrip('.')}.", file=name, line=number) from None
    if not entries:
        raise FormatError("the manifest is empty.", file=name)
    ids, paths, starts, durations, values, rounded, channels, piped, stated = zip(*entries, strict=True)
    distinct, recording = Strings.of(paths).unique()
    last = np.empty(len(distinct), np.int64)
    last[recording] = np.arange(len(entries))
    recordings = Recordings(distinct, np.array(piped)[last])
    recordings.paths = _located(distinct, name, prefer_beside=nemo)
    if nemo:
        whole = np.array(rounded) & np.isfinite(durations) & (np.bincount(recording)[recording] == 1)
        recordings.seconds = np.where(whole, durations, np.nan)[last]
    else:
        recordings.stated = blank_headers(len(last))
        recordings.stated[:, [c.FRAMES, c.RATE, c.CHANNELS]] = np.array(stated)[last]
    return Listing(
        _ids(ids, distinct, recording, starts),
        recordings,
        recording,
        np.array(starts),
        durations=np.array(durations),
        rounded=np.array(rounded),
        channels=np.array(channels),
        texts=_texts(dict(zip(wanted, zip(*values, strict=True), strict=True)), name, fields is not None),
    )


def _lines(inputs: Files) -> Iterator[tuple[int, str]]:
    name = inputs.paths[0]
    with Ranges.whole(inputs).opened(0, 1 << 20) as stored:
        try:
            stream = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(b"\x1f\x8b") else stored
            refuse_wide_text(np.frombuffer(stream.peek(64), np.uint8), name)
            text = io.TextIOWrapper(stream, "utf-8")
            for number, line in enumerate(iter(lambda: text.readline(_MOST_LINE_CHARACTERS), ""), 1):
                if len(line) == _MOST_LINE_CHARACTERS:
                    raise FormatError(
                        f"a line must have under {len(line):,} characters.", file=name, line=number
                    )
                if line := line.lstrip("\ufeff").strip():
                    yield number, line
        except UnicodeDecodeError:
            raise FormatError("this is not UTF-8, as JSON must be. Save it as UTF-8.", file=name) from None
        except (OSError, EOFError, zlib.error) as error:
            raise FormatError(f"the gzip data is damaged or cut short ({error}).", file=name) from None


def _get(value: Any, kind: Any, what: str) -> Any:
    if not isinstance(value, kind):
        expected = {dict: "an object", list: "a list", str: "a string"}.get(kind, "a number")
        raise ValueError(f"expected {expected} for {what}, but found {json.dumps(value)[:60]}")
    return value


def _number(
    item: Mapping[str, Any], key: str, default: float | None = None, most: float = MOST_SECONDS
) -> float:
    if item.get(key) is None and default is not None:
        return default
    value = _get(item.get(key), int | float, repr(key))
    if not 0 <= value < most:
        raise ValueError(f"{key!r} is {value}, which is out of range")
    return float(value)


def _text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        if value and not value.isascii():
            value.encode("utf-8", "surrogateescape")  # JSON can spell half a character, which UTF-8 cannot.
        return value
    return json.dumps(value)


def _path(item: Mapping[str, Any], key: str) -> str:
    return _text(_get(item.get(key), str, repr(key))) or ""


def _nemo(item: Mapping[str, Any], fields: Sequence[str]) -> _Entry:
    values = [_text(item.get(field, item.get(_ALIASES.get(field, field)))) for field in fields]
    start, duration = _number(item, "offset", 0.0), _number(item, "duration", 0.0) or math.inf
    path = os.path.expanduser(_path(item, "audio_filepath"))
    return _Entry(_text(item.get("id")), path, start, duration, values, item.get("offset") is None)


def _lhotse(item: Mapping[str, Any], fields: Sequence[str], allow_commands: bool) -> _Entry:
    if "sources" not in item and "recording" not in item:
        found = item.get("type") or f"an object with {list(item)[:8]}"
        raise ValueError(
            f"expected NeMo's 'audio_filepath', or a Lhotse recording or cut of one, but found {found}"
        )
    recording = _get(item.get("recording", item), dict, "'recording'")
    if recording.get("transforms"):
        raise ValueError(
            "the recording has transforms, such as speed perturbation. Use the manifest from before they "
            "were added, and stoker.transforms"
        )
    source, channel = _source(recording, item.get("channel"))
    path, piped = _path(source, "source"), source.get("type") == "command"
    if piped and not allow_commands:
        raise ValueError(commands.refusal(path))
    if piped:
        path, piped = commands.simplified(f"{path} |")
    elif source.get("type") not in ("file", "url"):
        raise ValueError(
            f"audio can come from a file, URL or command, but not from {source.get('type')!r:.60}"
        )
    start, duration = _number(item, "start", None if "recording" in item else 0.0), _number(item, "duration")
    whole = start == 0 and duration == recording.get("duration")
    stated = 0, 0, 0
    if piped or path.lower().endswith(_LOSSLESS):
        frames, rate = (int(_number(recording, key, 0, 2**40)) for key in ("num_samples", "sampling_rate"))
        stated = frames, rate if frames else 0, len(source["channels"])
    supervisions = [
        _get(one, dict, "a supervision") for one in _get(item.get("supervisions", []), list, "'supervisions'")
    ]
    supervisions.sort(key=lambda one: _get(one.get("start", 0), int | float, "'start'"))
    values = [_supervised(field, item, supervisions) for field in fields]
    return _Entry(_path(item, "id"), path, start, duration, values, whole, channel, piped, stated)


def _source(recording: Mapping[str, Any], channel: Any) -> tuple[Mapping[str, Any], int]:
    """Return the file of a Lhotse recording that has these channels (by default all), and the one to pick."""
    sources = [_get(source, dict, "a source") for source in _get(recording.get("sources"), list, "'sources'")]
    wanted = channel if isinstance(channel, list) else [channel]
    for source in sources:
        channels = _get(source.get("channels"), list, "'channels'")
        if channels and (channels == wanted or (channel is None and len(sources) == 1)):
            return source, c.ALL_CHANNELS
        if len(wanted) == 1 and wanted[0] in channels:
            return source, channels.index(wanted[0])
    raise ValueError("a record must be one channel of its recording, or all the channels of one file")


def _supervised(field: str, cut: Mapping[str, Any], supervisions: Sequence[Mapping[str, Any]]) -> str | None:
    """Return a field of all supervisions: the texts one after another, or the distinct other values."""
    for items in (supervisions, [cut]):
        values = [
            item.get(field, _get(item.get("custom") or {}, dict, "'custom'").get(field)) for item in items
        ]
        if texts := [text for text in map(_text, values) if text is not None]:
            return " ".join(texts if field == "text" else dict.fromkeys(texts))
    return None


def _located(paths: Strings, manifest: str, *, prefer_beside: bool) -> Strings:
    """Return the paths, with relative ones starting beside the manifest if that is where the files are."""
    names, folder = list(paths), os.path.dirname(manifest)
    relative = [
        i for i, name in enumerate(names) if not (name.startswith("/") or "://" in name or name.endswith("|"))
    ]
    if not folder or not relative:
        return paths
    some = [names[i] for i in relative[:16]]
    here, beside = (
        int((Files.open(tried).sizes >= 0).sum())
        for tried in (some, [os.path.join(folder, name) for name in some])
    )
    if beside > here or (beside == here and prefer_beside):
        for i in relative:
            names[i] = os.path.join(folder, names[i])
    return Strings.of(names)


def _ids(given: Sequence[str | None], paths: Strings, recording: Any, starts: Sequence[float]) -> Strings:
    """Return the ids. The default is the name of the file and, if records share it, the millisecond."""
    if None not in given:
        return Strings.of(map(str, given))
    names, shared = ids_of(paths).take(recording), (np.bincount(recording)[recording] > 1).tolist()
    return Strings.of(
        own or (f"{name}-{round(start * 1000)}" if among_others else name)
        for own, name, among_others, start in zip(given, names, shared, starts, strict=True)
    )


def _texts(values: Mapping[str, Sequence[str | None]], name: str, required: bool) -> dict[str, Strings]:
    texts = {}
    for field, column in values.items():
        if (missing := column.count(None)) < len(column):
            texts[field] = Strings.of(value or "" for value in column)
            if missing:
                log.warning("%s: %d of %d records have no %r, and get ''.", name, missing, len(column), field)
        elif required:
            raise FormatError(f"no record has the field {field!r}. Check `fields`.", file=name)
    return texts
