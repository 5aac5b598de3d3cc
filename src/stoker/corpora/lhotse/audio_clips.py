"""The audio of cuts: which file and channel, and what the recording's transforms do to it."""

import math
from collections.abc import Sequence

import numpy as np

from stoker.core.errors import FormatError
from stoker.core.strings import Strings
from stoker.corpora import commands
from stoker.corpora.growing import Growing, GrowingPaths
from stoker.corpora.lhotse.clips import Clips
from stoker.corpora.lhotse.schema import AudioSource, Cut, Recording, count_samples
from stoker.corpora.lhotse.shar import shar_members, sibling
from stoker.corpora.listing import ListOptions, index_listing
from stoker.corpora.names import Locator
from stoker.corpora.recordings import Listing
from stoker.formats.audio import codes as c
from stoker.formats.kaldi.specifiers import command_refusal
from stoker.io.files import Files
from stoker.io.index import Index

_LOSSLESS = (".wav", ".flac", ".WAV", ".FLAC", "|")  # The length of other audio depends on its decoder.
_NO_RECORDING = "the {} has no recording with a sampling rate. For its stored features, use read_lhotse"

AudioClip = tuple[Cut, Recording, AudioSource, int]  # The last is the channel, counted within the source.


class AudioClips(Clips[AudioClip]):
    def __init__(self, inputs: Files, options: ListOptions) -> None:
        super().__init__()
        self.inputs, self.options = inputs, options
        self.paths, self.kinds = GrowingPaths(), set[str]()
        self.starts, self.durations, self.whole_ones = Growing(float), Growing(float), Growing(bool)
        self.stated, self.picks, self.changes = Growing(np.int64), Growing(np.int32), Growing(float)
        self.command_paths = set[str]()

    def whole(self, cut: Cut) -> AudioClip | None:
        if (recording := cut.recording) is None:
            return None
        channel, sources = cut.channel, recording.sources
        wanted = (channel,) if isinstance(channel, int) else channel
        for source in sources:
            if source.channels == wanted or (wanted is None and len(sources) == 1):
                return cut, recording, source, c.ALL_CHANNELS
        clips = self.channels(cut)
        return clips[0] if len(clips) == 1 else None

    def channels(self, cut: Cut) -> list[AudioClip]:
        if (recording := cut.recording) is None:
            raise ValueError(_NO_RECORDING.format(cut.type or "cut"))
        own = [channel for source in recording.sources for channel in source.channels]
        channel = own if cut.channel is None else cut.channel
        wanted = {channel} if isinstance(channel, int) else {*channel}
        if not wanted or not wanted <= {*own}:
            raise ValueError(f"the cut is of channel {cut.channel}, but its recording has {own}")
        return [
            (cut, recording, source, i)
            for source in recording.sources
            for i, channel in enumerate(source.channels)
            if channel in wanted
        ]

    def frames(self, seconds: float, like: Cut) -> int:
        return count_samples(seconds, _rate(like))

    def shape(self, cut: Cut) -> tuple[int, float]:
        if not cut.tracks:
            return 0 if cut.is_padding() else len(self.channels(cut)), _rate(cut)
        widths, rates = map(set, zip(*(self.shape(track.cut) for track in cut.tracks), strict=True))
        if len(rates) > 1 or len(widths - {0, 1}) > 1:
            raise ValueError(
                "the tracks of a MixedCut must have one sample rate, and one channel or equally many"
            )
        return max(widths), rates.pop()

    def _check(self, source: AudioSource) -> None:
        if source.type == "command" and not self.options.allow_commands:
            raise ValueError(command_refusal(source.source))
        if source.type not in ("file", "url", "command", "shar"):
            raise ValueError(
                f"audio can come from a file, URL, command or Shar, but not from {source.type!r:.60}"
            )

    def add_clips(self, clips: Sequence[AudioClip], manifest: str, locate: Locator) -> None:
        cuts, recordings, sources, picks = zip(*clips, strict=True)
        self.kinds |= (kinds := {source.type for source in sources})
        changed = any(recording.transforms for recording in recordings)
        starts = np.array([cut.start for cut in cuts], float)
        durations = np.array([cut.duration or cut.seconds() for cut in cuts], float)
        if kinds != {"file"}:
            for source in sources:
                self._check(source)
        paths = [source.source for source in sources]
        if "command" in kinds:
            paths = [self._command(one.source) if one.type == "command" else one.source for one in sources]
        if "shar" in kinds:
            self.paths.add([sibling(manifest, "recording", ".tar")] * len(paths))
        else:
            self.paths.add(paths, locate)
        if changed or len(self.changes):
            unchanged = self.starts.array()[len(self.changes) // 3 :].tolist()  # Before the first change.
            self.changes.add([(start, 1, 1) for start in unchanged])
            self.changes.add([*map(_changes, cuts, recordings)])
        self.starts.add(starts)
        self.durations.add(durations)
        self.whole_ones.add(
            (starts == 0) & (durations == np.array([one.duration for one in recordings], float))
        )
        self.picks.add(picks)
        frames = [
            recording.num_samples if path.endswith(_LOSSLESS) and not recording.transforms else 0
            for recording, path in zip(recordings, paths, strict=True)
        ]
        # Shar's writer resamples Opus to a rate that the codec has, and notes that only in the tar.
        rates = [0] * len(paths) if "shar" in kinds else [recording.sampling_rate for recording in recordings]
        self.stated.add(np.array([frames, rates, [len(source.channels) for source in sources]], np.int64).T)

    def _command(self, command: str) -> str:
        if (path := commands.simplified(f"{command} |")).endswith("|"):
            self.command_paths.add(path)
        return path

    def index_clips(self, ids: Strings, companions: Sequence[str]) -> Index:
        paths, file = self.paths.unique()
        listing = Listing(ids, paths, file, companions=companions, rounded=self.whole_ones.array())
        listing.stated = self.stated.array().reshape(-1, 3)
        listing.piped = Strings.of(self.command_paths).find(paths) >= 0 if self.command_paths else None
        listing.starts, listing.durations = self.starts.array(), self.durations.array()
        listing.channels = (
            picks.astype(np.int64) if ((picks := self.picks.array()) != c.ALL_CHANNELS).any() else None
        )
        listing.changes = self.changes.array().reshape(-1, 3) if len(self.changes) else None
        if "shar" in self.kinds:
            if len(self.kinds) > 1:
                problem = "some cuts have their audio in Shar's tars, and others elsewhere. Read them apart."
                raise FormatError(problem, file=self.inputs.paths[0])
            listing.members, listing.faults = shar_members(paths, file, listing.ids)
        return index_listing(listing, self.inputs, read_headers=self.options.read_headers)


def _rate(cut: Cut) -> int:
    if not (rate := cut.recording.sampling_rate if cut.recording else cut.sampling_rate):
        raise ValueError(_NO_RECORDING.format(cut.type or "cut"))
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
        lowest = -math.inf if transform.name == "Volume" else 0
        if not (isinstance(value, int | float) and lowest < value < math.inf):
            raise ValueError(f"the transform {transform.name} has {value!r:.60} for {key}")
        if transform.name == "Speed":
            first = round(count_samples(start, rate) * value, 8)  # Lhotse rounds a half toward where it was.
            start = (math.ceil(first - 0.5) if value > 1 else math.floor(first + 0.5)) / rate
            speed *= value
        elif transform.name == "Volume":
            gain *= value
        else:
            start = count_samples(start, value) / value
    if not 0.01 < speed < 100:
        raise ValueError(f"a speed of {speed} is out of range")
    return start, speed, gain
