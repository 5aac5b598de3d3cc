"""`Cmvn` and `SlidingCmvn`: cepstral mean and variance normalization."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from stoker.core.arrays import Array, Ints, first_true
from stoker.core.checks import check_count
from stoker.core.errors import FormatError, StokerError
from stoker.core.strings import Strings
from stoker.io.files import PathLike, open_lists
from stoker.io.lines import line_number, split_lines
from stoker.source.base import Source, table_of, traits_of
from stoker.source.column import Column, Memo, Pieces
from stoker.source.frames import InPlaceColumn, as_floats, frame_size
from stoker.source.table import Table
from stoker.source.traits import Reads, Traits
from stoker.source.transform import Scope, Transform
from stoker.transforms.features.statistics import statistics_of

LEAST_VARIANCE = 1e-20  # Kaldi's floor.
_LAYOUT = "Statistics are 2 x (dim + 1): the sums and the count, then the sums of squares."


class _Norms(NamedTuple):
    """A frame becomes `(frame - means[i]) * scales[i]`. `keys` names each `i`, unless one serves all."""

    keys: Strings | None
    means: Array
    scales: Array


class Cmvn(Transform):
    """Subtract the mean of each dimension and, with `variance`, divide by its standard deviation.

    With no arguments, each record is normalized by its own frames. `stats` are as Kaldi's
    `compute-cmvn-stats` writes them. One such matrix, or a source of one, is global. A mapping or source of
    many is looked up by the record's speaker, or by its id if there are no `speakers`. These are a mapping
    from id to speaker, a source of text, or the path of an `utt2spk`. A global `mean` and `std` can stand in
    for `stats`.

    >>> from stoker import from_arrays
    >>> from_arrays(x=[[[1.0], [5.0]]]).transform(x=Cmvn(variance=True))[0]["x"].tolist()
    [[-1.0], [1.0]]
    """

    random = False

    def __init__(
        self,
        stats: ArrayLike | Mapping[str, ArrayLike] | Source | None = None,
        speakers: Mapping[str, str] | Source | PathLike | None = None,
        *,
        variance: bool = False,
        mean: ArrayLike | None = None,
        std: ArrayLike | None = None,
    ) -> None:
        if isinstance(stats, str | os.PathLike):
            raise TypeError("stats cannot be a path; pass a source, such as read_kaldi('scp:cmvn.scp')")
        if speakers is not None and not isinstance(stats, Mapping | Source):
            raise ValueError("speakers needs stats for each speaker, such as read_kaldi('scp:cmvn.scp')")
        self._variance, self._norms = variance, None
        self._reads = Traits.of(
            traits_of(given) if isinstance(given, Source) else given
            for given in (stats, speakers)
            if isinstance(given, Source | str | os.PathLike)
        )
        self.stats: Array | None = None  # Global statistics, if they were given or fitted.
        self._speakers = None if speakers is None else _speaker_list(speakers)
        if mean is not None or std is not None:
            if stats is not None or mean is None or (variance and std is None):
                raise ValueError("expected either stats, or mean, with std to normalize the variance")
            self._norms = _given_norms(mean, std)
        elif stats is not None:
            keys, matrices = _matrices(stats)
            if keys is None or (isinstance(stats, Source) and len(matrices) == 1 and speakers is None):
                keys, self.stats = None, matrices[0]
            self._norms = _norms_from(keys, matrices, variance)

    @classmethod
    def fit(cls, source: Source, stream: str | None = None, *, variance: bool = False) -> Self:
        """Return the normalization by all the frames of a stream: by default the first of floats in time.

        Random transforms in `source` use seed 0 and epoch 0. The result's `stats` can be saved, and given
        to `Cmvn` later.
        """
        cmvn = cls(statistics_of(source, stream), variance=variance)
        cmvn._reads = Traits.of(traits_of(source))
        return cmvn

    @property
    def reads(self) -> Reads:
        return self._reads

    def wrap(self, column: Column, scope: Scope) -> Column:
        column = as_floats(self, column, scope)
        if self._norms is None:
            return _SelfNormalized(column, scope, self._variance)
        if (dim := self._norms.means.shape[1]) != frame_size(column):
            raise StokerError(
                f"the CMVN statistics are for {dim} dimensions, but {scope.name!r} is {column.stream}. "
                "Check that they come from these features, and that Cmvn stands before Deltas and Context."
            )
        return _Normalized(column, scope, self._norms, self._rows(self._norms, scope.table.ids))

    def _rows(self, norms: _Norms, ids: Strings) -> Ints:
        """Return the row of `norms` for each record."""
        if norms.keys is None:
            return np.broadcast_to(np.int64(0), (len(ids),))
        keys = ids
        if self._speakers is not None:
            listed, speakers = self._speakers
            found = listed.find(ids)
            if len(lost := np.flatnonzero(found < 0)):
                raise StokerError(
                    f"{len(lost):,} records have no speaker, such as {ids.take(lost[:3])}; speakers are "
                    f"given for {listed}. Add them, or leave them out with filter(ids=...) before Cmvn."
                )
            keys = speakers.take(found)
        rows = norms.keys.find(keys)
        if len(lost := np.flatnonzero(rows < 0)):
            advice = "Compute them again" if self._speakers else "If these are speakers, pass speakers="
            raise StokerError(
                f"{len(lost):,} records have no CMVN statistics: {ids[lost[0]]!r} needs those of "
                f"{keys[lost[0]]!r}, but there are only {norms.keys}. {advice}."
            )
        return rows


def _only_column(table: Table, name: str) -> Column:
    if len(table.columns) != 1:
        raise ValueError(f"{name} must be a source with one stream, but has {list(table.columns)}")
    if table.faults:
        raise table.fault(min(table.faults))
    return next(iter(table.columns.values()))


def _matrices(stats: Any) -> tuple[Strings | None, Array]:
    """Return the keys of `stats`, if it has any, and its matrices as one array."""
    keys = None
    if isinstance(stats, Source):
        table = table_of(stats)
        keys, values = table.ids, _only_column(table, "stats").load(np.arange(len(table)), Memo())
    elif isinstance(stats, Mapping):
        keys, values = Strings.of(map(str, stats)), list(stats.values())
    else:
        values = [stats]
    shapes = sorted({np.shape(value) for value in values})
    if len(shapes) != 1 or len(shapes[0]) != 2 or shapes[0][0] not in (1, 2) or shapes[0][1] < 2:
        error = StokerError if isinstance(stats, Source) else ValueError
        raise error(f"expected CMVN statistics of one shape, but found the shapes {shapes[:3]}. {_LAYOUT}")
    if keys is not None and len(repeats := keys.repeats()):
        raise StokerError(f"there are CMVN statistics for {keys[repeats[0]]!r} more than once. Remove one.")
    return keys, np.array(values, np.float64)


def _norms_from(keys: Strings | None, matrices: Array, variance: bool) -> _Norms:
    if variance and matrices.shape[1] < 2:
        raise StokerError(f"variance=True needs the sums of squares. {_LAYOUT}")
    counts = matrices[:, 0, -1]
    finite = np.abs(matrices) <= np.finfo(np.float32).max  # Larger ones would overflow in the features.
    if (i := first_true((counts < 1) | ~finite.all(axis=(1, 2)))) is not None:
        raise StokerError(
            f"the CMVN statistics{'' if keys is None else f' of {keys[i]!r}'} must be finite and count "
            f"at least one frame, but the count is {counts[i]:g}. Compute them again. {_LAYOUT}"
        )
    moments = matrices[:, :, :-1] / counts[:, None, None]
    means = moments[:, 0]
    scales = np.maximum(moments[:, 1] - means**2, LEAST_VARIANCE) ** -0.5 if variance else np.ones_like(means)
    return _Norms(keys, means, scales)


def _given_norms(mean: ArrayLike, std: ArrayLike | None) -> _Norms:
    means = np.array(mean, np.float64).reshape(1, -1)
    deviations = np.ones_like(means) if std is None else np.array(std, np.float64).reshape(1, -1)
    if deviations.shape != means.shape or not (np.isfinite(means + deviations) & (deviations > 0)).all():
        raise ValueError("mean and std must have one finite number for each dimension, and std be above 0")
    return _Norms(None, means, 1 / deviations)


def _speaker_list(given: Mapping[str, str] | Source | PathLike) -> tuple[Strings, Strings]:
    """Return ids, and the speaker of each."""
    if isinstance(given, Mapping):
        return Strings.of(map(str, given)), Strings.of(map(str, given.values()))
    if isinstance(given, Source):
        table = table_of(given)
        column = _only_column(table, "speakers")
        if column.stream.kind != "text":
            raise ValueError(f"speakers must be a source of text, but is {column.stream}")
        ids, speakers = table.ids, Strings.of(column.load(np.arange(len(table)), Memo()))
    else:
        ids, speakers = _read_utt2spk(os.path.expanduser(given))
    for i in ids.repeats().tolist():
        if (first := speakers[ids.position(ids[i])]) != speakers[i]:
            raise StokerError(f"{ids[i]!r} has two speakers, {first!r} and {speakers[i]!r}. Remove one.")
    return ids, speakers


def _read_utt2spk(path: str) -> tuple[Strings, Strings]:
    text = open_lists([path]).read_range(0)
    lines = split_lines(text, path)
    ids, rest = lines.split()
    speakers, more = rest.split()
    if (i := first_true((speakers.starts == speakers.ends) | (more.starts < more.ends))) is not None:
        raise FormatError(
            f"expected an id and its speaker, but found {lines[i][:80]!r}. Pass utt2spk, not spk2utt.",
            file=path,
            line=line_number(text, lines.starts[i]),
        )
    return ids, speakers


class _Normalized(InPlaceColumn):
    def __init__(self, base: Column, scope: Scope, norms: _Norms, chosen: Ints) -> None:
        super().__init__(base, scope, needs_whole=False)
        self.chosen = chosen
        self.means, self.scales = (array.astype(base.stream.dtype).reshape(-1) for array in norms[1:])

    def change(self, pieces: Pieces, values: Array, at: Ints) -> None:
        from stoker.transforms.features._cmvn_kernels import normalize

        rows = self.chosen[self.in_table(pieces.records)]
        normalize(values, frame_size(self), at, pieces.counts, rows, self.means, self.scales)


class _SelfNormalized(InPlaceColumn):
    def __init__(self, base: Column, scope: Scope, variance: bool) -> None:
        super().__init__(base, scope, needs_whole=True)
        self.variance = bool(variance)

    def change(self, pieces: Pieces, values: Array, at: Ints) -> None:
        from stoker.transforms.features._cmvn_kernels import normalize_each

        normalize_each(values, frame_size(self), at, pieces.counts, self.variance, LEAST_VARIANCE)


@dataclass(frozen=True)
class SlidingCmvn(Transform):
    """Normalize each frame by a window of its record, as Kaldi's `apply-cmvn-sliding` does.

    The window is the frame and the `window` frames before it, but reaches at least to frame `min_window`.
    With `center`, it is `window` frames around the frame, moved so that it lies inside the record.

    >>> from stoker import from_arrays
    >>> from_arrays(x=[[1.0, 3.0, 7.0]]).transform(x=SlidingCmvn(2, center=True))[0]["x"].tolist()
    [-1.0, 1.0, 2.0]
    """

    window: int = 600
    _: KW_ONLY
    center: bool = False
    variance: bool = False
    min_window: int = 100

    random = False

    def __post_init__(self) -> None:
        check_count("window", self.window, 1)
        check_count("min_window", self.min_window, 1)

    def wrap(self, column: Column, scope: Scope) -> Column:
        return _SlidingNormalized(as_floats(self, column, scope), scope, self)


class _SlidingNormalized(InPlaceColumn):
    def __init__(self, base: Column, scope: Scope, options: SlidingCmvn) -> None:
        super().__init__(base, scope, needs_whole=True)
        self.options = options

    def change(self, pieces: Pieces, values: Array, at: Ints) -> None:
        from stoker.transforms.features._cmvn_kernels import normalize_sliding

        normalize_sliding(
            values,
            frame_size(self),
            at,
            pieces.counts,
            window=int(self.options.window),
            min_window=int(self.options.min_window),
            center=bool(self.options.center),
            variance=bool(self.options.variance),
        )
