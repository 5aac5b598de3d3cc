"""`read_audio`."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from stoker.core.urls import public_name
from stoker.corpora.fields import Missing, names_in, table_with_fields
from stoker.corpora.folders import files_in, folder_index
from stoker.corpora.lhotse.cuts import is_lhotse
from stoker.corpora.lhotse.source import read_cuts
from stoker.corpora.listing import ListOptions, audio_index, column_of, index_listing
from stoker.corpora.names import folder_of
from stoker.corpora.rows import RowReader
from stoker.corpora.scp import read_scp
from stoker.corpora.tarred import Tars, expand_ranges
from stoker.formats.audio.column import Channel, pick_of
from stoker.io.files import Files, PathLike, open_lists
from stoker.io.index import Index
from stoker.source.base import Indexed, Source, table_of, traits_of
from stoker.source.table import chain

_KINDS = {"scp": r"\.scp$", "json": r"\.jsonl?(\.(gz|bz2|xz))?$", "csv": r"\.[ct]sv(\.(gz|bz2|xz))?$"}
_NO_FIELDS = "only manifests have fields; read_kaldi_dir() reads the text that goes with a wav.scp"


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
    options = ListOptions(
        fields=fields,
        columns=dict(columns or {}),
        root=None if root is None else os.path.expanduser(root),
        pick=pick_of(channel),
        missing=missing,
        allow_commands=allow_commands,
        read_headers=read_headers,
    )
    if kinds == {"audio"}:
        return _read_files(names, options)
    if kinds == {"scp"}:
        sources = [_read_scp(name, segments, options) for name in names]
    else:
        shared = None if tars is None else Tars(tars)
        sources = [_read_manifest(name, shared, options) for name in names]
    if len(sources) == 1:
        return sources[0]
    table = chain([*map(table_of, sources)], [*map(public_name, names)])
    return Indexed(table, reads=[*map(traits_of, sources)])


def _kind(name: str) -> str:
    kinds = (kind for kind, ending in _KINDS.items() if re.search(ending, public_name(name), re.I))
    return next(kinds, "audio")


def _source(kind: object, options: ListOptions, inputs: Files, build: Callable[[], Index]) -> Source:
    index = audio_index(kind, options, inputs, build)
    table = table_with_fields(index, {"audio": column_of(index, options.pick)}, index.faults, options.missing)
    return Indexed(table, reads=[inputs, index.files], commands=index.facts["commands"])


def _read_files(names: Sequence[str], options: ListOptions) -> Source:
    audio, transcripts = files_in(names)
    if options.fields and not transcripts:
        raise ValueError(_NO_FIELDS)
    inputs = Files.open([*audio, *transcripts])
    return _source(len(audio), options, inputs, lambda: folder_index(inputs, len(audio), options.fields))


def _read_scp(name: str, segments: PathLike | bool, options: ListOptions) -> Source:
    if options.fields:
        raise ValueError(_NO_FIELDS)
    companion, segmented = _companion(name, segments)
    inputs = open_lists([name, *companion])

    def build() -> Index:
        listing = read_scp(inputs, segmented=segmented, allow_commands=options.allow_commands)
        return index_listing(listing, inputs, read_headers=options.read_headers)

    return _source(("scp", segmented), options, inputs, build)


def _read_manifest(name: str, tars: Tars | None, options: ListOptions) -> Source:
    inputs, is_table = open_lists([name]), _kind(name) == "csv"
    if not (is_table or tars or options.columns) and is_lhotse(inputs):
        return read_cuts(inputs, 1, ["audio"], options)
    kind = "rows", tars and list(tars.files.paths)
    return _source(kind, options, inputs, lambda: RowReader(inputs, options, tars, is_table=is_table).index())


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
