"""Taking cuts apart into clips, each of which lies in one file.

Most cuts are one clip. Mixed and padding cuts, and those with channels from several files, are composite: the
index has a record for each of their clips, and a recipe that puts these together.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Generic, TypeVar, cast

import msgspec
import numpy as np

from stoker.core.arrays import offsets_of, spread
from stoker.core.strings import Strings
from stoker.corpora.growing import Growing, GrowingStrings
from stoker.corpora.lhotse.schema import Cut, MixTrack
from stoker.corpora.names import Locator
from stoker.io.index import Index

Clip = TypeVar("Clip")

_MOST_SECONDS = 24 * 3600


class CutRecipe(msgspec.Struct, array_like=True):
    """Clips side by side as channels, or tracks added up, or with neither, padding."""

    length: int
    clips: list[int] = []  # Counted from the cut's first.
    tracks: "list[RecipeTrack]" = []
    reference: int = 0  # The track against which the others have their ratio of signal to noise.
    padding: float | None = None


class RecipeTrack(msgspec.Struct, array_like=True):
    recipe: CutRecipe
    offset: int
    snr: float | None
    audible: bool


class Clips(ABC, Generic[Clip]):
    """Gathers the clips of one stream."""

    def __init__(self) -> None:
        self._ids, self._recipes, self._count = GrowingStrings(), GrowingStrings(), 0
        self._composites = Growing(
            float
        )  # For each: the number of its cut, its clips, length, width and rate.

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
    def add_clips(self, clips: Sequence[Clip], manifest: str, locate: Locator) -> None:
        """Keep some clips of a manifest, or raise `ValueError`."""

    @abstractmethod
    def index_clips(self, ids: Strings, companions: Sequence[str]) -> Index:
        """Return the index of all clips, which have these ids."""

    def padding_frames(self, cut: Cut, like: Cut) -> int:
        return self.frames(cut.seconds(), like)

    def check_mix(self, cut: Cut) -> None:
        if cut.transforms:
            raise ValueError(f"a MixedCut with the transform {cut.transforms[0].name} cannot be read")

    def add(self, manifest: str, locate: Locator, cuts: Sequence[Cut]) -> None:
        """Keep some cuts of a manifest, or raise `ValueError`."""
        wholes = [*map(self.whole, cuts)]
        clips = cast(list[Clip], wholes) if all(wholes) else self._taken_apart(cuts, wholes)
        if clips:
            self.add_clips(clips, manifest, locate)
        self._ids.add([cut.id for cut in cuts])
        self._count += len(cuts)

    def _taken_apart(self, cuts: Sequence[Cut], wholes: Sequence[Clip | None]) -> list[Clip]:
        """Return the clips of cuts, and keep the recipes of those that are not whole."""
        clips, recipes, composites = list[Clip](), [], []
        for number, (cut, whole) in enumerate(zip(cuts, wholes, strict=True), self._count):
            own = [whole] if whole else []
            if not whole:
                recipe = self._recipe(cut, cut.first(), own)
                recipes.append(msgspec.json.encode(recipe).decode())
                composites.append((number, len(own), recipe.length, *self.shape(cut)))
            clips += own
        self._recipes.add(recipes)
        self._composites.add(composites)
        return clips

    def _recipe(self, cut: Cut, like: Cut, clips: list[Clip]) -> CutRecipe:
        """Return the recipe of a cut, and append its clips."""
        if (seconds := cut.seconds()) > _MOST_SECONDS:
            raise ValueError(
                f"a mixed or padding cut can last {_MOST_SECONDS:,} s at most, not {seconds:,.0f} s"
            )
        length, first = self.frames(seconds, like), len(clips)
        if cut.is_padding():
            return CutRecipe(self.padding_frames(cut, like), padding=cut.feat_value or 0.0)
        if not cut.tracks:
            clips += self.channels(cut)
            return CutRecipe(length, [*range(first, len(clips))])
        self.check_mix(cut)
        recipe, audible = CutRecipe(length), [*map(id, cut.audible())]
        tracks = [*cut.tracks, *filter(None, [cut.snr_reference])]
        for track in tracks:
            inner, offset = self._recipe(track.cut, like, clips), self.frames(track.offset, like)
            recipe.tracks.append(RecipeTrack(inner, offset, track.snr, audible=id(track) in audible))

        def rank(track: MixTrack) -> tuple[bool, ...]:
            is_marked = track.is_snr_reference or track is cut.snr_reference
            return not is_marked, track.cut.is_padding(), track.snr is not None

        recipe.reference = min(range(len(tracks)), key=lambda i: rank(tracks[i]))
        return recipe

    def index(self, companions: Sequence[str]) -> Index:
        """Return an index with the arrays of the clips, and the ids, faults and recipes of the cuts."""
        ids, composites = self._ids.strings(), self._composites.array().reshape(-1, 5)
        if not len(composites):
            return self.index_clips(ids, companions)
        composed, counts, lengths, widths = composites[:, :4].T.astype(np.int64)
        plain, clips_each = np.delete(np.arange(len(ids)), composed), np.ones(len(ids), np.int64)
        clips_each[composed] = counts
        firsts, owners = offsets_of(clips_each), np.arange(len(ids)).repeat(clips_each)
        index = self.index_clips(ids.take(owners), companions)
        index.arrays["recipes"], index.arrays["recipe offsets"] = self._recipes.packed()
        index.arrays.update(
            plain_clips=firsts[plain],
            composite_clips=spread(firsts[composed], counts),
            composite_bounds=offsets_of(counts),
            composite_lengths=lengths,
            composite_rates=composites[:, 4].copy(),
            order=np.argsort(np.concatenate([plain, composed])),
        )
        _, examples = np.unique(widths, return_index=True)
        index.facts["widths"] = [(int(widths[i]), ids[composed[i]]) for i in np.sort(examples) if widths[i]]
        index.facts["rates"] = np.unique(composites[:, 4]).tolist()
        return replace(index, ids=ids, faults={int(owners[clip]): e for clip, e in index.faults.items()})
