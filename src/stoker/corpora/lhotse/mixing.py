"""Putting cuts together from their clips: channels, mixtures and padding, as Lhotse does."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import numpy as np

from stoker.core.arrays import Array, Ints, first_true, offsets_of, spread
from stoker.core.errors import FormatError
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.corpora.lhotse.clips import CLIPS, LENGTH, RATE, Recipe, clip_counts
from stoker.formats.audio import codes as c
from stoker.io.index import Index
from stoker.source.column import Column, Memo
from stoker.source.combined import scattered
from stoker.source.places import Need, Places
from stoker.source.table import Table

_LOG_FLOOR = math.log(1e-10)  # Lhotse's, for filter banks.


def assembled(
    index: Index,
    name: str,
    clips: Callable[[Ints | slice], Column],
    faults: dict[int, FormatError],
    pick: int | None,
) -> Table:
    """Return the cuts of an index, given the column of any of its `clips`. `pick` is None for features."""
    composites = index.arrays["composites"]
    if not len(composites):
        return Table(index.ids, {name: clips(slice(None))}, faults=faults)
    composed, counts, _, widths = composites[:, :RATE].T.astype(np.int64)
    firsts = offsets_of(clip_counts(len(index.ids), composites))
    plain = np.delete(np.arange(len(index.ids)), composed)
    simple = clips(firsts[plain]) if len(plain) else None
    if pick not in (None, c.ALL_CHANNELS):
        if (i := first_true((widths > 0) & (widths <= pick))) is not None:
            problem = f"there is no channel {pick}: the cut has {widths[i]}, counted from 0."
            raise FormatError(problem, key=index.ids[composed[i]])
        widths = np.ones_like(widths)
    width = math.prod(simple.stream.frame_shape) if simple else int(widths.max(initial=1))
    if (i := first_true((widths > 0) & (widths != width))) is not None:
        advice = "The features must agree." if pick is None else "Pass channel=0 or channel='mean'."
        problem = f"this cut's frames have {widths[i]} values, but others {width}. {advice}"
        raise FormatError(problem, key=index.ids[composed[i]])
    base = clips(spread(firsts[composed], counts)) if counts.any() else None
    mixed = _Composites(index, base, width, pick)
    column = scattered([simple, mixed], [plain, composed]) if simple else mixed
    owners = np.searchsorted(firsts, list(faults), "right") - 1
    return Table(index.ids, {name: column}, faults=dict(zip(owners.tolist(), faults.values(), strict=True)))


class _Composites(Column):
    """The composite cuts of an index. `base` has their clips, cut after cut."""

    def __init__(self, index: Index, base: Column | None, width: int, pick: int | None) -> None:
        composites = index.arrays["composites"]
        self.base, self.pick, self._width = base, pick, width
        self.recipes = Strings.packed(index.arrays["recipes"], index.arrays["recipe offsets"])
        self.bounds = offsets_of(composites[:, CLIPS].astype(np.int64))
        self.lengths = composites[:, LENGTH].astype(np.int64)
        self._rates = composites[:, RATE].astype(np.float64 if pick is None else np.int64)
        rate = self._rates[0].item() if (self._rates == self._rates[0]).all() else None
        self.stream = Stream("dense", () if width == 1 and pick is not None else (width,), rate=rate)

    def _clips(self, records: Ints) -> Ints:
        return spread(self.bounds[records], self.bounds[records + 1] - self.bounds[records])

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        values = []
        for one in records[:, None]:
            clips = self.base.load(self._clips(one), memo) if self.base else []
            recipe = msgspec.json.decode(self.recipes[one[0]], type=Recipe)
            if self.pick is None:
                values.append(_features(recipe, clips, self._width))
                continue
            audio = _audio(recipe, clips)
            if self.pick == c.MEAN_CHANNEL:
                audio = audio.mean(axis=1, keepdims=True)
            elif self.pick != c.ALL_CHANNELS and audio.shape[1] > 1:
                audio = audio[:, self.pick, None]
            audio = np.broadcast_to(audio, (len(audio), self._width)).copy()  # Padding has one channel.
            values.append(audio.reshape(len(audio), *self.stream.frame_shape))
        return values

    def needs(self, records: Ints) -> list[Need]:
        return self.base.needs(self._clips(records)) if self.base else []

    def places(self) -> Places | None:
        places = self.base.places() if self.base else None
        return places and places.take(np.minimum(self.bounds[:-1], self.bounds[-1] - 1))

    def rates(self) -> Array | None:
        return self._rates


def _powers(recipe: Recipe, energies: Iterable[Array]) -> list[float]:
    """Return the factor for each track's energy. The first is left as it is if it is the reference."""
    if all(track.snr is None for track in recipe.tracks):
        return [1.0] * len(recipe.tracks)
    means = [float(energy.sum() / max(energy.size, 1)) for energy in energies]
    wanted = means[recipe.reference]
    return [
        wanted * 10 ** (-track.snr / 10) / mean
        if track.snr is not None and wanted > 0 < mean and (i or recipe.reference)
        else 1
        for i, (track, mean) in enumerate(zip(recipe.tracks, means, strict=True))
    ]


def _audio(recipe: Recipe, clips: Sequence[Array]) -> Array:
    """Return the samples of a recipe, of shape (samples, channels)."""
    tracks = [_audio(track.recipe, clips) for track in recipe.tracks]
    channels = max(1, len(recipe.clips), *(audio.shape[1] for audio in tracks))
    out = np.zeros((recipe.length, channels), np.float32)
    for channel, clip in enumerate(recipe.clips):
        out[: len(clips[clip]), channel] = clips[clip][: len(out)]
    powers = _powers(recipe, map(np.square, tracks))
    for track, audio, power in zip(recipe.tracks, tracks, powers, strict=True):
        if track.audible:
            target = out[track.offset : track.offset + len(audio)]
            target += audio[: len(target)] * np.float32(math.sqrt(power))
    return out


def _features(recipe: Recipe, clips: Sequence[Array], width: int) -> Array:
    """Return the features of a recipe. Tracks that overlap are logarithms of energies, which add up."""
    if recipe.clips:
        return clips[recipe.clips[0]]
    tracks = [_features(track.recipe, clips, width) for track in recipe.tracks]
    paddings = [track.recipe.padding for track in recipe.tracks[1:]] if tracks else [recipe.padding]
    if paddings and None not in paddings and not (tracks and recipe.tracks[0].offset):
        out = np.full((recipe.length, width), paddings[0], np.float32)
        if tracks:
            out[: len(tracks[0])] = tracks[0][: len(out)]
        return out
    powers = _powers(recipe, map(np.exp, tracks))
    out, end = np.full((recipe.length, width), -np.inf, np.float32), 0
    for i, (track, frames, power) in enumerate(zip(recipe.tracks, tracks, powers, strict=True)):
        if track.audible:
            target, end = out[track.offset : track.offset + len(frames)], max(end, track.offset + len(frames))
            np.logaddexp(target, frames[: len(target)] + np.float32(math.log(power)), out=target)
        if i or len(tracks) == 1:
            out[out == -np.inf] = _LOG_FLOOR
    if 0 < end < len(out):  # Rounding has left the last frame empty.
        out[end:] = out[end - 1]
    return out
