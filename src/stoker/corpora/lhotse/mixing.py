"""Cuts that are made of several parts: mixed and padding cuts, and channels from several files.

The index has a record for each part, and for each such cut a recipe that puts its parts together.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from stoker.core.arrays import Array, Ints, first_true, offsets_of, spread
from stoker.core.errors import FormatError
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.corpora.fields import Growing, GrowingStrings
from stoker.corpora.lhotse.schema import Cut
from stoker.corpora.names import Locator
from stoker.formats.audio import codes as c
from stoker.io.index import Index
from stoker.source.column import Column, Memo
from stoker.source.combined import Chained, Taken
from stoker.source.places import Need, Places
from stoker.source.table import Table

Row = tuple[Any, ...]

_LOG_FLOOR = math.log(1e-10)  # Lhotse's, for filter banks.
_MOST_SECONDS = 24 * 3600


class Recipe(msgspec.Struct, array_like=True):
    """Parts side by side as channels, or tracks added up, or with neither, padding."""

    length: int
    parts: list[int] = []  # Counted from the cut's first.
    tracks: "list[Track]" = []
    reference: int = 0  # The track against which the others have their ratio of signal to noise.
    padding: float | None = None


class Track(msgspec.Struct, array_like=True):
    recipe: Recipe
    offset: int
    snr: float | None
    audible: bool


class PartBlock(NamedTuple):
    """The parts of some cuts. A cut without a recipe is one part."""

    ids: list[str]
    rows: list[Row]
    recipes: list[
        tuple[int, str, int, int, int, float]
    ]  # The cut, its recipe, parts, length, width and rate.


class Parts(ABC):
    """Gathers the parts of one stream of cuts: `block` finds them, and `take` keeps them."""

    def __init__(self) -> None:
        self.ids, self._recipes, self._facts, self._count = (
            GrowingStrings(),
            GrowingStrings(),
            Growing(float),
            0,
        )

    @abstractmethod
    def whole(self, cut: Cut) -> Row | None:
        """Return a cut as one part, if it is."""

    @abstractmethod
    def channels(self, cut: Cut) -> list[Row]:
        """Return the parts of a cut that has data."""

    @abstractmethod
    def frames(self, seconds: float, like: Cut) -> int:
        """Return a time in the frames of the cut `like`."""

    @abstractmethod
    def shape(self, cut: Cut) -> tuple[int, float]:
        """Return the width of a frame and the frames a second. Padding that fits any width has 0."""

    def check_mix(self, cut: Cut) -> None:
        if cut.transforms:
            raise ValueError(f"a MixedCut with the transform {cut.transforms[0].name} cannot be read")

    def block(self, cuts: Sequence[Cut]) -> PartBlock:
        ids = [cut.id for cut in cuts]
        wholes = [*map(self.whole, cuts)]
        if None not in wholes:
            return PartBlock(ids, wholes, [])  # type: ignore[arg-type]
        block = PartBlock(ids, [], [])
        for i, (cut, whole) in enumerate(zip(cuts, wholes, strict=True)):
            rows = [whole] if whole else []
            if not whole:
                recipe = self._recipe(cut, cut.first(), rows)
                block.recipes.append(
                    (i, msgspec.json.encode(recipe).decode(), len(rows), recipe.length, *self.shape(cut))
                )
            block.rows.extend(rows)
        return block

    def _recipe(self, cut: Cut, like: Cut, rows: list[Row]) -> Recipe:
        if (seconds := cut.seconds()) > _MOST_SECONDS:
            raise ValueError(
                f"a mixed or padding cut can last {_MOST_SECONDS:,} s at most, not {seconds:,.0f} s"
            )
        length = self.frames(seconds, like)
        if cut.sampling_rate is not None:
            return Recipe(length, padding=cut.feat_value or 0.0)
        if not cut.tracks:
            first = len(rows)
            rows += self.channels(cut)
            return Recipe(length, [*range(first, len(rows))])
        self.check_mix(cut)
        audible = [*map(id, cut.audible())]
        tracks = [*cut.tracks, *filter(None, [cut.snr_reference])]
        ranks = [
            (
                not (track.is_snr_reference or track is cut.snr_reference),
                track.cut.sampling_rate is not None,
                track.snr is not None,
            )
            for track in tracks
        ]
        mixed = [
            Track(
                self._recipe(track.cut, like, rows),
                self.frames(track.offset, like),
                track.snr,
                id(track) in audible,
            )
            for track in tracks
        ]
        return Recipe(length, tracks=mixed, reference=ranks.index(min(ranks)))

    def take(self, block: PartBlock, manifest: str, locate: Locator) -> None:
        self.ids.add(block.ids)
        self._recipes.add([recipe for _, recipe, *_ in block.recipes])
        self._facts.add([(self._count + i, *facts) for i, _, *facts in block.recipes])
        self._count += len(block.ids)

    def part_ids(self) -> Strings:
        return part_ids(self.ids.strings(), self._facts.array().reshape(-1, 5))

    def with_recipes(self, index: Index) -> Index:
        """Return the index of the parts with the ids and the recipes of the cuts."""
        index.arrays["recipes"], index.arrays["recipe offsets"] = self._recipes.strings().pack()
        index.arrays["recipe facts"] = self._facts.array().reshape(-1, 5)
        return replace(index, ids=self.ids.strings())

    @abstractmethod
    def index(self, companions: Sequence[str]) -> Index:
        """Return the index of all that has been added."""


def _part_counts(cuts: int, facts: Array) -> Ints:
    counts = np.ones(cuts, np.int64)
    counts[facts[:, 0].astype(np.int64)] = facts[:, 1]
    return counts


def part_ids(ids: Strings, facts: Array) -> Strings:
    """Return for each part the id of its cut, given the facts of the recipes."""
    return ids.take(np.repeat(np.arange(len(ids)), _part_counts(len(ids), facts))) if len(facts) else ids


def assembled(
    index: Index,
    name: str,
    parts: Callable[[Ints | slice], Column],
    faults: dict[int, FormatError],
    pick: int | None,
) -> Table:
    """Return the cuts of an index, given the column of any of its `parts`. `pick` is None for features."""
    facts = index.arrays["recipe facts"]
    if not len(facts):
        return Table(index.ids, {name: parts(slice(None))}, faults=faults)
    composed, counts, lengths, widths = facts[:, :4].T.astype(np.int64)
    firsts = offsets_of(_part_counts(len(index.ids), facts))
    plain = np.delete(np.arange(len(index.ids)), composed)
    columns = [parts(firsts[plain])] if len(plain) else []
    if pick not in (None, c.ALL_CHANNELS):
        if (i := first_true((widths > 0) & (widths <= pick))) is not None:
            raise FormatError(
                f"there is no channel {pick}: the cut has {widths[i]}, counted from 0.",
                key=index.ids[composed[i]],
            )
        widths = np.ones_like(widths)
    width = math.prod(columns[0].stream.frame_shape) if columns else int(widths.max(initial=1))
    if (i := first_true((widths > 0) & (widths != width))) is not None:
        problem = "The features must agree." if pick is None else "Pass channel=0 or channel='mean'."
        raise FormatError(
            f"this cut's frames have {widths[i]} values, but others {width}. {problem}",
            key=index.ids[composed[i]],
        )
    recipes = Strings.packed(index.arrays["recipes"], index.arrays["recipe offsets"])
    base = parts(spread(firsts[composed], counts)) if counts.any() else None
    columns.append(_Mixed(base, offsets_of(counts), recipes, lengths, facts[:, 4], width, pick))
    column = columns[0]
    if len(plain):
        column = Taken(
            Chained(columns, [len(plain), len(composed)]), np.argsort(np.concatenate([plain, composed]))
        )
    owners = np.searchsorted(firsts, list(faults), "right") - 1
    return Table(index.ids, {name: column}, faults=dict(zip(owners.tolist(), faults.values(), strict=True)))


class _Mixed(Column):
    """Record `i` follows recipe `i`, with the records `bounds[i]:bounds[i + 1]` of `base` as its parts."""

    def __init__(
        self,
        base: Column | None,
        bounds: Ints,
        recipes: Strings,
        lengths: Ints,
        rates: Array,
        width: int,
        pick: int | None,
    ) -> None:
        self.base, self.bounds, self.recipes, self.lengths, self.pick = base, bounds, recipes, lengths, pick
        self._rates, self._width = rates if pick is None else rates.astype(np.int64), width
        rate = self._rates[0].item() if (rates == rates[0]).all() else None
        self.stream = Stream("dense", () if width == 1 and pick is not None else (width,), rate=rate)

    def _parts(self, records: Ints) -> Ints:
        return spread(self.bounds[records], self.bounds[records + 1] - self.bounds[records])

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        values = []
        for one in records[:, None]:
            parts = self.base.load(self._parts(one), memo) if self.base else []
            recipe = msgspec.json.decode(self.recipes[one[0]], type=Recipe)
            if self.pick is None:
                values.append(_features(recipe, parts, self._width))
                continue
            audio = _audio(recipe, parts)
            if self.pick == c.MEAN_CHANNEL:
                audio = audio.mean(axis=1, keepdims=True)
            elif self.pick != c.ALL_CHANNELS and audio.shape[1] > 1:
                audio = audio[:, self.pick, None]
            values.append(
                np.broadcast_to(audio, (len(audio), self._width))
                .reshape(len(audio), *self.stream.frame_shape)
                .copy()
            )
        return values

    def needs(self, records: Ints) -> list[Need]:
        return self.base.needs(self._parts(records)) if self.base else []

    def places(self) -> Places | None:
        places = self.base.places() if self.base else None
        return places and places.take(np.minimum(self.bounds[:-1], self.bounds[-1] - 1))

    def rates(self) -> Array | None:
        return self._rates


def _powers(recipe: Recipe, energies: Sequence[float]) -> list[float]:
    """Return the factor for each track's energy. The first is left as it is if it is the reference."""
    wanted = energies[recipe.reference]
    return [
        wanted * 10 ** (-track.snr / 10) / energy
        if track.snr is not None and wanted > 0 < energy and (i or recipe.reference)
        else 1
        for i, (track, energy) in enumerate(zip(recipe.tracks, energies, strict=True))
    ]


def _audio(recipe: Recipe, parts: Sequence[Array]) -> Array:
    """Return the samples of a recipe, of shape (samples, channels)."""
    tracks = [_audio(track.recipe, parts) for track in recipe.tracks]
    out = np.zeros(
        (recipe.length, max(1, len(recipe.parts), *(audio.shape[1] for audio in tracks))), np.float32
    )
    for channel, part in enumerate(recipe.parts):
        out[: len(parts[part]), channel] = parts[part][: len(out)]
    powers = (
        _powers(recipe, [float(np.square(audio).sum() / max(audio.size, 1)) for audio in tracks])
        if tracks
        else []
    )
    for track, audio, power in zip(recipe.tracks, tracks, powers, strict=True):
        if track.audible:
            target = out[track.offset : track.offset + len(audio)]
            target += audio[: len(target)] * np.float32(math.sqrt(power))
    return out


def _features(recipe: Recipe, parts: Sequence[Array], width: int) -> Array:
    """Return the features of a recipe. Tracks that overlap are logarithms of energies, which add up."""
    if recipe.parts:
        return parts[recipe.parts[0]]
    tracks = [_features(track.recipe, parts, width) for track in recipe.tracks]
    paddings = [track.recipe.padding for track in recipe.tracks[1:]] if tracks else [recipe.padding]
    if paddings and None not in paddings and not any(track.offset for track in recipe.tracks[:1]):
        out = np.full((recipe.length, width), paddings[0], np.float32)
        for frames in tracks[:1]:
            out[: len(frames)] = frames[: len(out)]
        return out
    powers = [1.0] * len(tracks)
    if any(track.snr is not None for track in recipe.tracks):
        powers = _powers(recipe, [float(np.exp(frames).mean()) for frames in tracks])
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
