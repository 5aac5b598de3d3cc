"""`read_audio`."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

from stoker.core.checks import check_choice
from stoker.core.urls import public_name
from stoker.corpora.fields import Missing, names_in, table_with_fields
from stoker.corpora.folders import files_in, folder_index
from stoker.corpora.lhotse.cuts import is_lhotse
from stoker.corpora.lhotse.source import LhotseOptions, read_cuts
from stoker.corpora.listing import audio_index, column_of, index_of
from stoker.corpora.manifests import json_items
from stoker.corpora.names import folder_of
from stoker.corpora.rows import RowOptions, RowReader
from stoker.corpora.scp import read_scp
from stoker.corpora.spreadsheets import csv_items
from stoker.corpora.tarred import Tars, expand_ranges
from stoker.formats.audio.column import Channel, pick_of
from stoker.io.files import Files, PathLike, open_lists
from stoker.io.index import Index
from stoker.source.base import Indexed, Source, table_of, traits_of
from stoker.source.table import chain

_KINDS = {"scp": r"\.scp$", "json": r"\.jsonl?(\.(gz|bz2|xz))?$", "csv": r"\.[ct]sv(\.(gz|bz2|xz))?$"}


def read_audio(
    paths: PathLike | Iterable[PathLike],
    *,
    segments: PathLike | bool = True,
    channel: Channel = None,
    fields: Sequence[str] | None = None,
    columns: Mapping[str, str] | None = None,
    root: PathLike | None = None,
    tars: PathLike | Iterable[PathLike] | None = None,
    missing: Missing = "raise",
    allow_commands: bool = False,
    read_headers: bool = False,
) -> Source:
    """Return the stream `audio`, as float32 with full scale at 1, of shape (samples,) or (samples, channels).

    `paths` are audio files, folders or globs; or Kaldi lists (`.scp`); or manifests (`.jsonl`, `.json`, `.csv`,
    `.tsv`) such as NeMo's, Lhotse's, SpeechBrain's and Common Voice's. A `wav.scp` is cut by the `segments`
    beside it, unless `segments` is another path or False. `channel` is a number from 0, "mean", or None for all.

    A manifest's `fields` become streams of text or numbers. `columns` says which column is the "audio", "text",
    "id" and so on, where its name does not. `root` is where relative paths and `$data_root` start. `tars` hold
    the audio of a tarred NeMo set. Records without a text are left out; losing over 10% is an error unless
    `missing="drop"`. Commands in lists run only with `allow_commands`. `read_headers` takes no length on trust.
    """
    check_choice("missing", missing, get_args(Missing))
    if "audio" in ((fields := names_in(fields)) or ()):
        raise ValueError("fields cannot have 'audio', which is the name of the samples")
    given = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    names = expand_ranges(path.removeprefix("scp:") for path in given)
    kinds = {"scp"} if any(path.startswith("scp:") for path in given) else set(map(_kind, names))
    if len(kinds) > 1 and kinds != {"json", "csv"}:
        raise ValueError(
            "expected only audio files, only scp files or only manifests; concat() can add them up"
        )
    if not isinstance(segments, bool) and (kinds != {"scp"} or len(names) > 1):
        raise ValueError("a segments file goes with one scp file")
    if kinds & {"scp", "audio"} and (columns or root or tars):
        raise ValueError("columns, root and tars go with a manifest: a .json, .jsonl, .csv or .tsv file")
    rows = RowOptions(fields, dict(columns or {}), None if root is None else os.path.expanduser(root))
    opener = _Opener(rows, pick_of(channel), missing, allow_commands, read_headers)
    if kinds == {"audio"}:
        return opener.files(names)
    if kinds == {"scp"}:
        parts = [opener.scp(name, segments) for name in names]
    else:
        shared = None if tars is None else Tars(tars)
        parts = [opener.manifest(name, shared) for name in names]
    if len(parts) == 1:
        return parts[0]
    return Indexed(chain([*map(table_of, parts)], [*map(public_name, names)]), reads=[*map(traits_of, parts)])


def _kind(name: str) -> str:
    return next(
        (kind for kind, ending in _KINDS.items() if re.search(ending, public_name(name), re.I)), "audio"
    )


@dataclass(frozen=True)
class _Opener:
    rows: RowOptions
    pick: int
    missing: Missing
    allow_commands: bool
    read_headers: bool

    def _source(self, options: object, inputs: Files, build: Callable[[], Index]) -> Source:
        index = audio_index((options, self.rows, self.allow_commands), inputs, build, self.read_headers)
        audio = {"audio": column_of(index, self.pick)}
        table = table_with_fields(index, index.ids, audio, index.faults, self.missing)
        return Indexed(table, reads=[inputs, index.files], commands=index.facts["commands"])

    def _lhotse(self) -> LhotseOptions:
        options = self.pick, self.missing, self.allow_commands, self.read_headers
        return LhotseOptions(["audio"], self.rows.fields, *options, root=self.rows.root)

    def _refuse_fields(self) -> None:
        if self.rows.fields:
            raise ValueError(
                "only manifests have fields; read_kaldi_dir() reads the text that goes with a wav.scp"
            )

    def files(self, names: Sequence[str]) -> Source:
        audio, transcripts = files_in(names)
        if not transcripts:
            self._refuse_fields()
        inputs = Files.open([*audio, *transcripts])
        return self._source(len(audio), inputs, lambda: folder_index(inputs, len(audio), self.rows.fields))

    def scp(self, name: str, segments: PathLike | bool) -> Source:
        self._refuse_fields()
        companion, segmented = _companion(name, segments)
        inputs = open_lists([name, *companion])

        def build() -> Index:
            return index_of(read_scp(inputs, segmented, self.allow_commands), self.read_headers)

        return self._source(("scp", segmented), inputs, build)

    def manifest(self, name: str, tars: Tars | None) -> Source:
        inputs, untyped = open_lists([name]), _kind(name) == "csv"
        if not (untyped or tars or self.rows.columns) and is_lhotse(inputs):
            return read_cuts(inputs, 1, self._lhotse())

        def build() -> Index:
            texts = [*self.rows.names("text"), *self.rows.names("id")]
            items = (
                csv_items(inputs, 0, self.rows.names("audio"), texts) if untyped else json_items(inputs, 0)
            )
            return RowReader(name, self.rows, tars, untyped=untyped).index(items, self.read_headers)

        return self._source(("rows", tars and list(tars.files.paths)), inputs, build)


def _companion(scp: str, segments: PathLike | bool) -> tuple[list[str], bool]:
    """Return the file, if any, that goes with an scp, and whether it is `segments` rather than `utt2dur`."""
    if not isinstance(segments, bool):
        return [os.path.expanduser(segments)], True
    if os.path.basename(scp).lower() != "wav.scp":
        return [], False
    paths = [os.path.join(folder_of(scp), other) for other in ("segments", "utt2dur")]
    has_segments, has_durations = Files.open(paths).sizes >= 0
    if has_segments:
        return paths[: int(segments)], segments
    return paths[1:] if has_durations else [], False
