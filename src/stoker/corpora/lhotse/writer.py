"""Writing Shar: a folder with cuts, a tar of recordings and a tar of features for each part."""

import gzip
import io
import json
import posixpath
import tarfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from stoker.core.errors import StokerError
from stoker.core.stream import Stream
from stoker.corpora.lhotse.schema import count_frames
from stoker.corpora.lhotse.shar import sibling
from stoker.formats.audio.column import coded_audio
from stoker.formats.webdataset.writer import tar_member
from stoker.formats.writing import Part, Writer, refuse_empty
from stoker.source.column import Memo
from stoker.source.portions import Portion
from stoker.source.table import Table

_LOWEST_AUDIO_RATE = 1000
_FRAME_RATE, _SAMPLE_RATE = 100, 16000  # For features that do not tell theirs, and that have no audio.
_MONO_CUT = {"start": 0, "channel": 0, "type": "MonoCut"}
_SUPERVISED = ("text", "speaker", "language", "gender")

CutFields = dict[str, Any]


def _role(name: str, stream: Stream) -> str | None:
    """Return the tar that a stream goes to. Audio at several rates has no rate of its own."""
    if not stream.timed:
        return None
    is_audio = stream.rate >= _LOWEST_AUDIO_RATE if stream.rate else name == "audio" or not stream.shape
    return "recording" if is_audio else "features"


class SharWriter(Writer):
    """Audio becomes the recordings, and a matrix the features. Text and numbers go into the cuts."""

    name = "Shar"
    needs_distinct_ids = needs_frames = True
    shared_names = r".*\.\d{6}\.(tar|jsonl(\.gz)?)(\.idx)?|cuts\.jsonl(\.gz)?"

    @classmethod
    def for_part(cls, part: Part, streams: Mapping[str, Stream]) -> list[Writer]:
        roles = [role for name, stream in streams.items() if (role := _role(name, stream))]
        if not roles or len(set(roles)) < len(roles):
            raise StokerError(
                f"Shar takes one stream of audio, one of features, or both; but there are {list(streams)}"
            )
        cuts = f"{part.stem}cuts.{part.number:06}.jsonl.gz"
        return [cls(streams, {"cuts": cuts} | {role: sibling(cuts, role, ".tar") for role in roles})]

    @classmethod
    def holds(cls, stream: Stream) -> bool:
        if stream.timed:
            return stream.kind == "dense" and stream.shape is not None and len(stream.shape) <= 1
        return stream.kind == "text" or (stream.is_array and stream.shape == ())

    @classmethod
    def check(cls, table: Table) -> None:
        super().check(table)
        for key in table.ids:
            if posixpath.normpath(f"/{key}") != f"/{key}" or not key or key.startswith("/") or "\0" in key:
                raise StokerError(
                    f"Shar names its members after the ids, and {key!r} is no plain relative path"
                )

    def encode(self, portion: Portion) -> dict[str, bytes]:
        cuts: list[CutFields] = [{"id": key, **_MONO_CUT, "supervisions": []} for key in portion.ids]
        roles = {_role(name, stream): name for name, stream in self.streams.items()}
        encoded = {
            role: b"".join(members(portion, roles[role], cuts))
            for role, members in (("recording", _recordings), ("features", _features))
            if role in roles
        }
        _add_fields(portion, [name for name, stream in self.streams.items() if not stream.timed], cuts)
        lines = "".join(json.dumps(cut) + "\n" for cut in cuts)
        return encoded | {"cuts": gzip.compress(lines.encode(), 6, mtime=0)}

    def write(self, encoded: dict[str, bytes]) -> None:
        for role, data in encoded.items():
            self.out[role].write(data)

    def finish(self) -> None:
        for role, out in self.out.items():
            out.write(gzip.compress(b"", mtime=0) if role == "cuts" else bytes(2 * tarfile.BLOCKSIZE))


def _members(key: str, ending: str, data: bytes, manifest: Mapping[str, Any]) -> list[bytes]:
    return tar_member(f"{key}.{ending}", data) + tar_member(f"{key}.json", json.dumps(manifest).encode())


def _recordings(portion: Portion, name: str, cuts: list[CutFields]) -> Iterator[bytes]:
    column = portion.table.columns[name]
    coded = portion.named(name, lambda some: coded_audio(column, some.records, Memo()))
    for cut, audio in zip(cuts, coded, strict=True):
        channels = list(range(audio.channels))
        cut["duration"] = audio.frames / audio.rate
        cut["recording"] = {
            "id": cut["id"],
            "sources": [{"type": "shar", "channels": channels, "source": ""}],
            "sampling_rate": audio.rate,
            "num_samples": audio.frames,
            "duration": cut["duration"],
            "channel_ids": channels,
        }
        if audio.channels > 1:
            cut.update(channel=channels, type="MultiCut")
        yield from _members(cut["id"], audio.ending, audio.data, cut["recording"])


def _features(portion: Portion, name: str, cuts: list[CutFields]) -> Iterator[bytes]:
    shift, values = 1 / (portion.table.columns[name].stream.rate or _FRAME_RATE), portion.values(name)
    refuse_empty("Shar", name, portion.ids, np.array([*map(len, values)]))
    for cut, frames in zip(cuts, values, strict=True):
        rate = cut["recording"]["sampling_rate"] if "recording" in cut else _SAMPLE_RATE
        duration = cut.setdefault("duration", len(frames) * max(round(shift * rate), 1) / rate)
        if (expected := count_frames(duration, shift, rate)) != len(frames):
            raise StokerError(
                f"record {cut['id']!r} has {len(frames)} frames of {name!r}, but for its {duration} s of audio Lhotse "
                f"would load {expected}. Compute them with snip_edges=False, or write them without the audio."
            )
        frames = frames.reshape(len(frames), -1)
        cut["features"] = {
            "type": "kaldi-fbank",
            "num_frames": len(frames),
            "num_features": frames.shape[1],
            "frame_shift": shift,
            "sampling_rate": rate,
            "start": 0,
            "duration": duration,
            "storage_type": "shar",
            "storage_path": "",
            "storage_key": "",
            "channels": 0,
        }
        np.save(content := io.BytesIO(), frames)
        yield from _members(cut["id"], "npy", content.getvalue(), cut["features"])


def _add_fields(portion: Portion, names: list[str], cuts: list[CutFields]) -> None:
    for name in names:
        for cut, value in zip(cuts, portion.values(name), strict=True):
            if name in _SUPERVISED and not cut["supervisions"]:
                whole = {key: cut[key] for key in ("id", "start", "duration", "channel")}
                cut["supervisions"].append(whole | {"recording_id": cut["id"]})
            holder = cut["supervisions"][0] if name in _SUPERVISED else cut.setdefault("custom", {})
            holder[name] = value if isinstance(value, str) else value.item()
