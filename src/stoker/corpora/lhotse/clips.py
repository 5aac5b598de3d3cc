"""Taking cuts apart into clips, each of which lies in one file.

Most cuts are one clip. Mixed and padding cuts, and those with channels from several files, are composite: the
index has a record for each of their clips, and a recipe that puts these together.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar, cast

import msgspec
import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.strings import Strings
from stoker.corpora.fields import Growing, GrowingStrings
from stoker.corpora.lhotse.schema import Cut, MixTrack
from stoker.corpora.names import Locator
from stoker.io.index import Index

Clip = TypeVar("Clip")

# The columns of a composite's row: the number of its cut, the count of its clips, and what it adds up to.
CUT, CLIPS, LENGTH, WIDTH, RATE = range(5)
_MOST_SECONDS = 24 * 3600


class Recipe(msgspec.Struct, array_like=True):
    """Clips side by side as channels, or tracks added up, or with neither, padding."""

    length: int
    clips: list[int] = []  # Counted from the cut's first.
    tracks: "list[RecipeTrack]" = []
    reference: int = 0  # The track against which the others have their ratio of signal to noise.
    padding: float | None = None


class RecipeTrack(msgspec.Struct, array_like=True):
    recipe: Recipe
    offset: int
    snr: float | None
    audible: bool


@dataclass
class ClipBlock(Generic[Clip]):
    """The clips of some cuts, and for each composite among those its recipe and its row."""

    ids: list[str]
    clips: list[Clip]
    recipes: list[str]
    composites: list[tuple[int, int, int, int, float]]


class Clips(ABC, Generic[Clip]):
    """Gathers the clips of one stream. `find` raises `ValueError` and changes nothing; `add` keeps its result."""

    def __init__(self) -> None:
        self._ids, self._recipes, self._composites = GrowingStrings(), GrowingStrings(), Growing(float)
        self._count = 0

    @abstractmethod
    def whole(self, cut: Cut) -> Clip | None:
        """Return a cut as one clip, if it is."""

    @abstractmethod
    def channels(self, cut: Cut) -> list[Clip]:
        """Return the clips of a cut that has data."""

    @abstractmethod
    def frames(self, seconds: float, like: Cut) -> int:
        """Return a time in the frames of the cut `like`."""

    @abstractmethod
    def shape(self, cut: Cut) -> tuple[int, float]:
        """Return the width of a frame and the frames a second. Padding that fits any width has 0."""

    @abstractmethod
    def index_clips(self, ids: Strings, companions: Sequence[str]) -> Index:
        """Return the index of all clips, which have these ids."""

    def check_mix(self, cut: Cut) -> None:
        if cut.transforms:
            raise ValueError(f"a MixedCut with the transform {cut.transforms[0].name} cannot be read")

    def find(self, cuts: Sequence[Cut]) -> ClipBlock[Clip]:
        ids, wholes = [cut.id for cut in cuts], [*map(self.whole, cuts)]
        if None not in wholes:
            return ClipBlock(ids, cast(list[Clip], wholes), [], [])
        block = ClipBlock[Clip](ids, [], [], [])
        for i, (cut, whole) in enumerate(zip(cuts, wholes, strict=True)):
            clips = [whole] if whole else []
            if not whole:
                recipe = self._recipe(cut, cut.first(), clips)
                block.recipes.append(msgspec.json.encode(recipe).decode())
                block.composites.append((i, len(clips), recipe.length, *self.shape(cut)))
            block.clips += clips
        return block

    def _recipe(self, cut: Cut, like: Cut, clips: list[Clip]) -> Recipe:
        """Return the recipe of a cut, and append its clips."""
        if (seconds := cut.seconds()) > _MOST_SECONDS:
            raise ValueError(
                f"a mixed or padding cut can last {_MOST_SECONDS:,} s at most, not {seconds:,.0f} s"
            )
        length, first = self.frames(seconds, like), len(clips)
        if cut.is_padding():
            return Recipe(length, padding=cut.feat_value or 0.0)
        if not cut.tracks:
            clips += self.channels(cut)
            return Recipe(length, [*range(first, len(clips))])
        self.check_mix(cut)
        recipe, audible = Recipe(length), [*map(id, cut.audible())]
        tracks = [*cut.tracks, *filter(None, [cut.snr_reference])]
        for track in tracks:
            inner, offset = self._recipe(track.cut, like, clips), self.frames(track.offset, like)
            recipe.tracks.append(RecipeTrack(inner, offset, track.snr, audible=id(track) in audible))

        def rank(track: MixTrack) -> tuple[bool, ...]:
            is_marked = track.is_snr_reference or track is cut.snr_reference
            return not is_marked, track.cut.is_padding(), track.snr is not None

        recipe.reference = min(range(len(tracks)), key=lambda i: rank(tracks[i]))
        return recipe

    def add(self, block: ClipBlock[Clip], manifest: str, locate: Locator) -> None:
        self._ids.add(block.ids)
        self._recipes.add(block.recipes)
        self._composites.add([(self._count + i, *rest) for i, *rest in block.composites])
        self._count += len(block.ids)

    def index(self, companions: Sequence[str]) -> Index:
        """Return an index with the arrays and faults of the clips, and the ids and recipes of the cuts."""
        ids, composites = self._ids.strings(), self._composites.array().reshape(-1, RATE + 1)
        index = self.index_clips(clip_ids(ids, composites), companions)
        index.arrays["recipes"], index.arrays["recipe offsets"] = self._recipes.strings().pack()
        index.arrays["composites"] = composites
        return replace(index, ids=ids)


def clip_counts(cuts: int, composites: Array) -> Ints:
    counts = np.ones(cuts, np.int64)
    counts[composites[:, CUT].astype(np.int64)] = composites[:, CLIPS]
    return counts


def clip_ids(ids: Strings, composites: Array) -> Strings:
    """Return for each clip the id of its cut."""
    return ids.take(np.arange(len(ids)).repeat(clip_counts(len(ids), composites))) if len(composites) else ids
