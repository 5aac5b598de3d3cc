"""The audio of cuts: which file and channel, and what the recording's transforms do to it."""

import math
from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from stoker.core.strings import Strings
from stoker.corpora import commands
from stoker.corpora.fields import Growing, GrowingPaths
from stoker.corpora.lhotse.mixing import PartBlock, Parts, Row
from stoker.corpora.lhotse.schema import AudioSource, Cut, Recording, count_samples
from stoker.corpora.lhotse.shar import shar_members, sibling
from stoker.corpora.listing import Listing, index_of
from stoker.corpora.names import Locator
from stoker.formats.audio import codes as c
from stoker.formats.kaldi.specifiers import command_refusal
from stoker.io.index import Index

_LOSSLESS = (".wav", ".flac", ".WAV", ".FLAC", "|")  # The length of other audio depends on its decoder.


class AudioParts(Parts):
    """A part is a cut, its recording, the source in that, and the channel of the source."""

    def __init__(self, allow_commands: bool, read_headers: bool) -> None:
        super().__init__()
        self.allow_commands, self.read_headers = allow_commands, read_headers
        self.paths, self.kinds = GrowingPaths(), set[str]()
        self.starts, self.durations, self.whole_ones = Growing(float), Growing(float), Growing(bool)
        self.stated, self.picks, self.changes = Growing(np.int64), Growing(np.int32), Growing(float)
        self.command_paths = set[str]()

    def whole(self, cut: Cut) -> Row | None:
        if (recording := cut.recording) is None:
            return None
        channel, sources = cut.channel, recording.sources
        wanted = (channel,) if isinstance(channel, int) else channel
        for source in sources:
            if source.channels == wanted or (wanted is None and len(sources) == 1):
                return cut, recording, source, c.ALL_CHANNELS
        rows = self.channels(cut)
        return rows[0] if len(rows) == 1 else None

    def channels(self, cut: Cut) -> list[Row]:
        if (recording := cut.recording) is None:
            raise ValueError(
                f"the {cut.type or 'cut'} has no recording. For its stored features, use read_lhotse"
            )
        wanted = (
            {cut.channel} if isinstance(cut.channel, int) else None if cut.channel is None else {*cut.channel}
        )
        places = [
            (source, i, channel) for source in recording.sources for i, channel in enumerate(source.channels)
        ]
        rows = [
            (cut, recording, source, i)
            for source, i, channel in places
            if wanted is None or channel in wanted
        ]
        if not rows or len(rows) < len(wanted or ()):
            raise ValueError(
                f"the cut is of channel {cut.channel}, but its recording has {[place[2] for place in places]}"
            )
        return rows

    def frames(self, seconds: float, like: Cut) -> int:
        return count_samples(seconds, _rate(like))

    def shape(self, cut: Cut) -> tuple[int, float]:
        if not cut.tracks:
            return 0 if cut.sampling_rate is not None else len(self.channels(cut)), _rate(cut)
        widths, rates = map(set, zip(*(self.shape(track.cut) for track in cut.tracks), strict=True))
        if len(rates) > 1 or len(widths - {0, 1}) > 1:
            raise ValueError(
                "the tracks of a MixedCut must have one sample rate, and one channel or equally many"
            )
        return max(widths), rates.pop()

    def block(self, cuts: Sequence[Cut]) -> PartBlock:
        block = super().block(cuts)
        for cut, recording, source, _ in block.rows:
            if source.type != "file" or recording.transforms or cut.duration is None:
                self._check(cut, recording, source)
        return block

    def _check(self, cut: Cut, recording: Recording, source: AudioSource) -> None:
        if source.type == "command" and not self.allow_commands:
            raise ValueError(command_refusal(source.source))
        if source.type not in ("file", "url", "command", "shar"):
            raise ValueError(
                f"audio can come from a file, URL, command or Shar, but not from {source.type!r:.60}"
            )
        cut.seconds()
        _changes(cut, recording)

    def take(self, block: PartBlock, manifest: str, locate: Locator) -> None:
        super().take(block, manifest, locate)
        if not block.rows:
            return
        cuts, recordings, sources, picks = zip(*block.rows, strict=True)
        self.kinds |= (kinds := {source.type for source in sources})
        paths = [source.source for source in sources]
        if "command" in kinds:
            paths = [
                self._command(source.source) if source.type == "command" else source.source
                for source in sources
            ]
        if "shar" in kinds:
            self.paths.add([sibling(manifest, "recording", ".tar")] * len(paths))
        else:
            self.paths.add(paths, locate)
        starts, durations = np.array([cut.start for cut in cuts]), np.array([cut.duration for cut in cuts])
        changed = any(map(attrgetter("transforms"), recordings))
        if changed or len(self.changes):
            self.changes.add(
                [(start, 1, 1) for start in self.starts.array()[len(self.changes) // 3 :].tolist()]
            )
            self.changes.add([*map(_changes, cuts, recordings)])
        self.starts.add(starts)
        self.durations.add(durations)
        self.whole_ones.add((starts == 0) & (durations == [recording.duration for recording in recordings]))
        self.picks.add(picks)
        frames = [
            recording.num_samples if path.endswith(_LOSSLESS) and not recording.transforms else 0
            for recording, path in zip(recordings, paths, strict=True)
        ]
        # Shar's writer resamples Opus to a rate that the codec has, and notes that only in the tar.
        rates = [0] * len(paths) if "shar" in kinds else [recording.sampling_rate for recording in recordings]
        self.stated.add(np.array([frames, rates, [len(source.channels) for source in sources]]).T)

    def _command(self, command: str) -> str:
        if (path := commands.simplified(f"{command} |")).endswith("|"):
            self.command_paths.add(path)
        return path

    def index(self, companions: Sequence[str]) -> Index:
        paths, file = self.paths.unique()
        listing = Listing(
            self.part_ids(), paths, file, companions=companions, stated=self.stated.array().reshape(-1, 3)
        )
        listing.piped = Strings.of(self.command_paths).find(paths) >= 0 if self.command_paths else None
        listing.starts, listing.durations, listing.rounded = (
            self.starts.array(),
            self.durations.array(),
            self.whole_ones.array(),
        )
        listing.channels = picks if ((picks := self.picks.array()) != c.ALL_CHANNELS).any() else None
        listing.changes = self.changes.array().reshape(-1, 3) if len(self.changes) else None
        if "shar" in self.kinds:
            if len(self.kinds) > 1:
                raise ValueError(
                    "some cuts have their audio in Shar's tars and others elsewhere; concat() can add them up"
                )
            listing.members, listing.faults = shar_members(paths, file, listing.ids)
        return self.with_recipes(index_of(listing, self.read_headers))


def _rate(cut: Cut) -> int:
    if not (rate := cut.recording.sampling_rate if cut.recording else cut.sampling_rate):
        raise ValueError(
            f"the {cut.type or 'cut'} has no recording with a sampling rate. For its stored features, use read_lhotse"
        )
    return rate


def _changes(cut: Cut, recording: Recording) -> tuple[float, float, float]:
    """Return the second at which a cut starts in its file, and its factors of speed and volume."""
    start, speed, gain = cut.start, 1.0, 1.0
    for transform in reversed(recording.transforms or ()):
        if transform.name not in ("Speed", "Volume", "Resample"):
            raise ValueError(
                f"the recording has the transform {transform.name}; only Speed, Volume and Resample can be read. "
                "Use the manifest from before it was added, and stoker.transforms"
            )
        key = "source_sampling_rate" if transform.name == "Resample" else "factor"
        value, rate = transform.kwargs.get(key), _rate(cut)
        if (
            not isinstance(value, int | float)
            or not math.isfinite(value)
            or (value <= 0 and transform.name != "Volume")
        ):
            raise ValueError(f"the transform {transform.name} has {value!r:.60} for {key}")
        if transform.name == "Speed":
            start, speed = count_samples(count_samples(start, rate), value) / rate, speed * value
        elif transform.name == "Volume":
            gain *= value
        else:
            start = count_samples(start, value) / value
    if not 0.01 < speed < 100:
        raise ValueError(f"a speed of {speed} is out of range")
    return start, speed, gain
