"""`read_audio`."""

import functools
import glob
import os
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from stoker.core.errors import FormatError
from stoker.core.strings import Strings
from stoker.corpora.listed_audio import ListedAudio
from stoker.corpora.listing import Listing, Recordings, ids_of, index_of
from stoker.corpora.manifests import read_manifest
from stoker.corpora.scp import read_scp
from stoker.formats.audio import AUDIO_EXTENSIONS
from stoker.formats.audio import codes as c
from stoker.formats.audio.column import Channel, Cuts, pick_of
from stoker.formats.audio.ranges import Ranges
from stoker.io.files import Files, PathLike, expand, open_lists
from stoker.io.index import cached_index
from stoker.source.base import Indexed, Source
from stoker.source.column import Column
from stoker.source.memory_columns import TextColumn
from stoker.source.table import Table, chain

MANIFEST_ENDINGS = (".json", ".jsonl", ".json.gz", ".jsonl.gz")


def read_audio(
    paths: PathLike | Iterable[PathLike],
    *,
    segments: PathLike | bool = True,
    channel: Channel = None,
    fields: Sequence[str] | None = None,
    allow_commands: bool = False,
    read_headers: bool = False,
) -> Source:
    """Return the stream `audio`, as float32 with full scale at 1, of shape (samples,) or (samples, channels).

    `paths` are audio files, folders or globs; or Kaldi lists (`.scp`); or Lhotse or NeMo manifests (`.jsonl`,
    `.json`, also gzipped). A `wav.scp` is cut by the `segments` file beside it, unless `segments` is another
    path or False. `channel` is a number from 0, "mean", or None for all. A manifest's `fields` become text
    streams; by default text, speaker, language, gender and label, where it has them. Commands in lists run
    only with `allow_commands`. `read_headers` takes no length on trust from a manifest or `utt2dur`.
    """
    pick = pick_of(channel)
    fields = [fields] if isinstance(fields, str) else None if fields is None else list(dict.fromkeys(fields))
    if "audio" in (fields or ()):
        raise ValueError("fields cannot have 'audio', which is the name of the samples")
    given = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    named = [(path.removeprefix("scp:"), path.startswith("scp:")) for path in given]
    names = expand(path for path, _ in named)
    kinds = {"scp" if any(scp for _, scp in named) else _kind(name) for name in names}
    if len(kinds) > 1:
        raise ValueError(
            "expected only audio files, only scp files or only manifests; concat() can add them up"
        )
    if not isinstance(segments, bool) and (kinds != {"scp"} or len(names) > 1):
        raise ValueError("a segments file goes with one scp file")
    if fields and kinds != {"manifest"}:
        raise ValueError(
            "only manifests have fields; read_kaldi_dir() reads the text that goes with a wav.scp"
        )

    def table(inputs: Files, options: object, read: Callable[[], Listing]) -> Table:
        return _table(inputs, (options, allow_commands), read, pick, read_headers)

    def scp_table(name: str) -> Table:
        companion, segmented = _companion(name, segments)
        inputs = open_lists([name, *companion])
        return table(inputs, ("scp", segmented), lambda: read_scp(inputs, segmented, allow_commands))

    def manifest_table(name: str) -> Table:
        inputs = open_lists([name])
        return table(inputs, ("manifest", fields), lambda: read_manifest(inputs, fields, allow_commands))

    if kinds == {"audio"}:
        files = Files.open([path for name in names for path in _audio_files(name)])
        return Indexed(table(files, "files", lambda: Listing(ids_of(files.paths), Recordings(files.paths))))
    return Indexed(chain([*map(scp_table if kinds == {"scp"} else manifest_table, names)], names))


def _kind(name: str) -> str:
    return "scp" if name.endswith(".scp") else "manifest" if name.endswith(MANIFEST_ENDINGS) else "audio"


def _is_audio(name: str) -> bool:
    return name.rpartition(".")[2].lower() in AUDIO_EXTENSIONS


def _audio_files(name: str) -> list[str]:
    if _is_audio(name) or not os.path.isdir(name):
        return [name]
    found = [path for path in expand(os.path.join(glob.escape(name), "**")) if _is_audio(path)]
    if not found:
        raise FormatError(
            "this folder has no audio files. For a Kaldi folder, use read_kaldi_dir().", file=name
        )
    return found


def _companion(scp: str, segments: PathLike | bool) -> tuple[list[str], bool]:
    """Return the file, if any, that goes with an scp, and whether it is `segments` rather than `utt2dur`."""
    if not isinstance(segments, bool):
        return [os.path.expanduser(segments)], True
    folder, name = os.path.split(scp)
    if name != "wav.scp":
        return [], False
    paths = [os.path.join(folder, other) for other in ("segments", "utt2dur")]
    has_segments, has_durations = Files.open(paths).sizes >= 0
    if has_segments:
        return paths[: int(segments)], segments
    return paths[1:] if has_durations else [], False


def _table(
    inputs: Files, options: object, read: Callable[[], Listing], pick: int, read_headers: bool
) -> Table:
    build = functools.cache(lambda: index_of(read(), read_headers))
    index = cached_index(("audio", options, read_headers), inputs, build)
    if index.arrays["piped"].any() and (index.faults or read_headers):
        index = build()  # No stamp tells that a command's output has changed, or that it now works.
    arrays = index.arrays
    ranges = Ranges(index.files, arrays["file"], arrays["offsets"], arrays["sizes"])
    picks = np.where(arrays["channels"] == c.ALL_CHANNELS, pick, arrays["channels"])
    cuts = Cuts(arrays["starts"], arrays["lengths"], picks)
    columns: dict[str, Column] = {"audio": ListedAudio(ranges, arrays["headers"], cuts, arrays["piped"])}
    for i, field in enumerate(index.facts["fields"]):
        columns[field] = TextColumn(Strings.packed(arrays[f"text {i}"], arrays[f"text offsets {i}"]))
    return Table(index.ids, columns, faults=index.faults)
