"""Audio files and folders of them, with LibriSpeech's transcripts if they are there."""

import os
from collections.abc import Sequence

import numpy as np

from stoker.core.errors import FormatError
from stoker.core.strings import Strings
from stoker.core.urls import public_name
from stoker.corpora.fields import GrowingFields
from stoker.corpora.listing import index_listing
from stoker.corpora.names import ids_of, stems_of
from stoker.corpora.recordings import Listing
from stoker.formats.audio.containers import AUDIO_EXTENSIONS, ending_of
from stoker.io.files import Files, is_folder, list_folder
from stoker.io.index import Index
from stoker.io.lines import split_lines

_TRANSCRIPTS = ".trans.txt"
_NOT_AUDIO = {"txt", "json", "jsonl", "csv", "tsv", "lab", "textgrid", "phn", "wrd", "npy", "jpg", "png"}
_HEADERLESS = {"raw", "pcm", "sln", "ulaw", "alaw", "gsm", "g722", "g729", "shn"}
_HEAD_BYTES = 64


def _split(path: str) -> tuple[str, str]:
    stem, ending = os.path.splitext(public_name(path))
    return stem, ending[1:].lower()


def files_in(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the audio files that these paths are or hold, and LibriSpeech's transcripts among them."""
    audio, transcripts = [], []
    for name in names:
        if _split(name)[1] in AUDIO_EXTENSIONS or not is_folder(name):
            audio.append(name)
            continue
        paths = list_folder(name)
        if not (found := _audio_among(paths)):
            problem = (
                "this folder has no audio files. Use read_kaldi_dir() for Kaldi's, or read_lhotse() for Shar."
            )
            raise FormatError(problem, file=name)
        audio += found
        transcripts += [path for path in paths if path.endswith(_TRANSCRIPTS)]
    return audio, transcripts


def _audio_among(paths: Sequence[str]) -> list[str]:
    """Return the files that are audio by their ending or, if that tells nothing, by their first bytes.

    Samples without a header cannot be read. They count too, and so are reported, unless there is a copy that can.
    """
    names = {path: _split(path) for path in paths}
    audio = {path for path, (_, ending) in names.items() if ending in AUDIO_EXTENSIONS}
    others = Files.open(
        path for path, (_, ending) in names.items() if path not in audio and ending not in _NOT_AUDIO
    )
    file = np.flatnonzero(others.sizes > 0)
    data, bounds = others.read(file, np.zeros_like(file), np.minimum(others.sizes[file], _HEAD_BYTES))
    stems = {names[path][0] for path in audio}
    for path, head in zip(others.paths.take(file), np.split(data, bounds[1:-1]), strict=False):
        stem, ending = names[path]
        if stem not in stems and (ending in _HEADERLESS or ending_of(head.tobytes())):
            audio.add(path)
    return [path for path in paths if path in audio]


def folder_index(inputs: Files, count: int, fields: Sequence[str] | None) -> Index:
    """Return the index of the first `count` files. Any others are transcripts."""
    paths, file = inputs.paths[:count].unique()
    index = index_listing(Listing(ids_of(paths).take(file), paths, file), None, read_headers=True)
    if count == len(inputs):
        return index
    lists = [split_lines(inputs.read_range(i), inputs.paths[i]) for i in range(count, len(inputs))]
    keys, texts = Strings.concat(lists).split()
    stems = stems_of(paths).take(file)
    columns: dict[str, Sequence[str | None]] = {
        "text": [texts[line] if line >= 0 else None for line in keys.find(stems).tolist()],
        "speaker": list(stems.split(b"-")[0]),
    }
    (values := GrowingFields()).add(count, columns)
    return values.store(index, inputs.paths[count], fields)
