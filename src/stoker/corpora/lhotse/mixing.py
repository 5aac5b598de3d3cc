"""Putting cuts together from their clips: channels, mixtures and padding, as Lhotse does."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Array, Ints, spread
from stoker.core.errors import FormatError
from stoker.core.stream import Stream
from stoker.corpora.lhotse.clips import CutRecipe
from stoker.formats.audio import codes as c
from stoker.io.index import Index
from stoker.source.column import Column, Memo
from stoker.source.combined import Chained, Taken
from stoker.source.places import Need, Places

_LOG_FLOOR = math.log(1e-10)  # Lhotse's, for filter banks.


def assembled(index: Index, clips: Callable[[Ints | None], Column], pick: int | None) -> Column:
    """Return the cuts of an index, given the column of some or all `clips`. `pick` is None for features."""
    if "recipes" not in index.arrays:
        return clips(None)
    plain, inner = index.arrays["plain_clips"], index.arrays["composite_clips"]
    simple, widths = clips(plain) if len(plain) else None, dict(index.facts["widths"])
    if pick is not None and pick != c.ALL_CHANNELS:
        if narrow := next((width for width in widths if width <= pick), None):
            problem = f"there is no channel {pick}: the cut has {narrow}, counted from 0."
            raise FormatError(problem, key=widths[narrow])
        widths = {}
    width = math.prod(simple.stream.frame_shape) if simple else max(widths, default=1)
    if other := next((other for other in widths if other != width), None):
        advice = "The features must agree." if pick is None else "Pass channel=0 or channel='mean'."
        raise FormatError(
            f"this cut's frames have {other} values, but others {width}. {advice}", key=widths[other]
        )
    mixed = _Composites(index, clips(inner) if len(inner) else None, width, pick)
    if simple is None:
        return mixed
    return Taken(Chained([simple, mixed], [len(plain), len(mixed.recipes)]), index.arrays["order"])


class _Composites(Column):
    """The composite cuts of an index. `base` has their clips, cut after cut."""

    def __init__(self, index: Index, base: Column | None, width: int, pick: int | None) -> None:
        arrays, (rate, *other_rates) = index.arrays, index.facts["rates"]
        self.base, self.pick, self._width = base, pick, width
        self.recipes = index.strings("recipes", "recipe offsets")
        self.bounds, self.lengths = arrays["composite_bounds"], arrays["composite_lengths"]
        self._rates = arrays["composite_rates"]
        rate = None if other_rates else rate if pick is None else int(rate)
        self.stream = Stream("dense", () if width == 1 and pick is not None else (width,), rate=rate)

    def _clips(self, records: Ints) -> Ints:
        return spread(self.bounds[records], self.bounds[records + 1] - self.bounds[records])

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        values = []
        for one in records[:, None]:
            clips = self.base.load(self._clips(one), memo) if self.base else []
            recipe = msgspec.json.decode(self.recipes[one[0]], type=CutRecipe)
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
        last = lazy.constant(self.bounds[-1] - 1, len(self.bounds) - 1)
        return places and places.take(lazy.rowwise(np.minimum, self.bounds[:-1], last))

    def rates(self) -> Array | None:
        return self._rates


def _powers(recipe: CutRecipe, energies: Iterable[Array]) -> list[float]:
    """Return the factor for each track's energy. The first to be heard stays as it is if it is the reference."""
    if all(track.snr is None for track in recipe.tracks):
        return [1.0] * len(recipe.tracks)
    means = [float(energy.sum() / max(energy.size, 1)) for energy in energies]
    wanted, first = means[recipe.reference], [track.audible for track in recipe.tracks].index(True)
    return [
        wanted * 10 ** (-track.snr / 10) / mean
        if track.snr is not None and wanted > 0 < mean and not i == first == recipe.reference
        else 1
        for i, (track, mean) in enumerate(zip(recipe.tracks, means, strict=True))
    ]


def _audio(recipe: CutRecipe, clips: Sequence[Array]) -> Array:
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
    end = max((track.offset + track.recipe.length for track in recipe.tracks if track.audible), default=0)
    if 0 < end < len(out):  # Rounding has left the last sample empty.
        return np.pad(out[:end], ((0, len(out) - end), (0, 0)), "reflect")
    return out


def _features(recipe: CutRecipe, clips: Sequence[Array], width: int) -> Array:
    """Return the features of a recipe. Tracks that overlap are logarithms of energies, which add up."""
    if recipe.clips:
        return clips[recipe.clips[0]]
    if not recipe.tracks:
        return np.full((recipe.length, width), recipe.padding, np.float32)
    tracks = [_features(track.recipe, clips, width) for track in recipe.tracks]
    mixed = zip(recipe.tracks, tracks, _powers(recipe, map(np.exp, tracks)), strict=True)
    (first, start, _), *rest = heard = [
        (track, frames, power) for track, frames, power in mixed if track.audible
    ]
    paddings = [track.recipe.padding for track, _, _ in rest]
    if paddings and None not in paddings and first.snr is None and not first.offset:
        out = np.full((recipe.length, width), paddings[0], np.float32)
        out[: len(start)] = start[: len(out)]
        return out
    out, end = np.full((recipe.length, width), -np.inf, np.float32), 0
    for track, frames, power in heard:
        target, end = out[track.offset : track.offset + len(frames)], max(end, track.offset + len(frames))
        np.logaddexp(target, frames[: len(target)] + np.float32(math.log(power)), out=target)
        if track is not first and len(frames):
            np.maximum(out, _LOG_FLOOR, out=out)
    if 0 < end < len(out):  # Rounding has left the last frame empty.
        out[end:] = out[end - 1]
    out[out == -np.inf] = _LOG_FLOOR
    return out
