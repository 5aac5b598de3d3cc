"""Kaldi's data directories."""

import os
from collections.abc import Sequence

import numpy as np

from stoker.core.errors import FormatError
from stoker.core.strings import Strings
from stoker.corpora.audio import read_audio
from stoker.corpora.fields import Missing
from stoker.formats.audio.column import Channel
from stoker.formats.kaldi.tables.source import read_kaldi
from stoker.io.files import Files, PathLike
from stoker.source.base import Source, table_of
from stoker.source.column import Memo
from stoker.source.compose import join
from stoker.transforms.features.cmvn import Cmvn

_FILES = {
    "feats": "feats.scp",
    "audio": "wav.scp",
    "text": "text",
    "speaker": "utt2spk",
    "language": "utt2lang",
}


def read_kaldi_dir(
    folder: PathLike,
    streams: Sequence[str] | None = None,
    *,
    cmvn: bool | PathLike = False,
    variance: bool = False,
    channel: Channel = None,
    missing: Missing = "raise",
    allow_commands: bool = False,
    read_headers: bool = False,
) -> Source:
    """Return the utterances of a data directory, with the `streams` named, in the order of the first.

    They can be `feats`, `audio`, `text`, `speaker` and `language`. The default is `feats`, or else `audio`,
    and all of the others that the folder has. `cmvn=True` subtracts the means in `cmvn.scp` from `feats`,
    and with `variance` divides by the deviations; a path names other statistics. `missing` is as in `join`,
    and the other options are as in `read_audio`.
    """
    folder = os.path.expanduser(folder)
    paths = {name: os.path.join(folder, file) for name, file in _FILES.items()}
    present = [name for name, size in zip(paths, Files.open(paths.values()).sizes, strict=True) if size >= 0]
    if streams is None:
        if "feats" not in present and "audio" not in present:
            raise FormatError(
                "expected a Kaldi data directory, but found no feats.scp or wav.scp.", file=folder
            )
        streams = [name for name in present if name != "audio" or "feats" not in present]
    streams = [streams] if isinstance(streams, str) else list(streams)
    if not streams or not set(streams) <= set(_FILES):
        raise ValueError(f"{streams=} must be some of {list(_FILES)}")
    if variance and not cmvn:
        raise ValueError("variance=True needs cmvn=True")
    if cmvn and "feats" not in streams:
        raise ValueError(
            f"cmvn normalizes 'feats', but the streams are {streams}; see stoker.transforms.Cmvn"
        )

    def read(name: str) -> Source:
        if name == "audio":
            return read_audio(
                paths[name], channel=channel, allow_commands=allow_commands, read_headers=read_headers
            )
        if name == "feats":
            return read_kaldi(f"scp:{paths[name]}", allow_commands=allow_commands)
        return read_kaldi(f"ark:{paths[name]}", kind="text")

    sources = {name: read(name) for name in streams}
    corpus = join(missing=missing, broadcast=(), **sources)
    if not cmvn:
        return corpus
    statistics = os.path.join(folder, "cmvn.scp") if cmvn is True else cmvn
    stats = read_kaldi(statistics, allow_commands=allow_commands)
    speakers = None
    if "speaker" in present:
        speakers = sources["speaker"] if "speaker" in sources else read("speaker")
    by_speaker = speakers is not None and (cmvn is True or _has_any(stats, speakers))
    return corpus.transform(feats=Cmvn(stats, speakers if by_speaker else None, variance=variance))


def _has_any(stats: Source, speakers: Source) -> bool:
    """Tell statistics by speaker from global ones and from those by utterance."""
    table = table_of(speakers)
    names = Strings.of(table.column("data").load(np.arange(len(table)), Memo()))
    return bool((table_of(stats).ids.find(names) >= 0).any())
