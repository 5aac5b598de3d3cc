"""Which streams of a table run alongside each other, and at what ratio of frames."""

from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import partial

import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Array, Ints
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.io.derived import flagged
from stoker.source.table import Table

Streams = str | Sequence[str] | Mapping[str, float | Fraction] | None
"""Names of streams. A dict also gives each one's frame rate, in any unit that they have in common."""

_EDGE_FRAMES = 3  # What windows may cost a stream at the ends of a record.
_USUAL_RATE = 100  # Of features and labels; subsampled ones have a whole fraction of it.


def names_in(streams: str | Iterable[str] | None) -> list[str]:
    return [streams] if isinstance(streams, str) else list(streams or ())


class Alignment:
    """`ratios` has the streams that run alongside stream `by`, and their frames for each of its own.

    They are `streams`, or else those whose rates are known or whose lengths follow its own in `table`.
    """

    def __init__(self, table: Table, by: str, streams: Streams) -> None:
        self.by, self.ratios = by, {by: Fraction(1)}
        rates = {name: stream.rate for name, stream in table.streams.items()}
        given = streams if isinstance(streams, Mapping) else rates
        if given is streams and not (by in given and all(rate and rate > 0 for rate in given.values())):
            raise ValueError(f"streams={streams} must give a rate above 0 for each stream, and for {by!r}")
        known = [name for name, c in table.columns.items() if c.stream.timed and c.lengths is not None]
        for name in [by, *(names_in(streams) or known)]:
            stream = table.column(name).stream
            if not (stream.timed and (stream.is_array or stream.kind == "sparse")):
                raise ValueError(f"{name!r} has no frames to choose from: it is {stream}")
            if name == by:
                continue
            if (own := given[name]) and (rate := given[by]):
                self.ratios[name] = Fraction(own / rate).limit_denominator(1 << 16)
            elif ratio := self._inferred(table, name, rates[by] or rates[name], required=streams is not None):
                self.ratios[name] = ratio

    def _inferred(self, table: Table, name: str, rate: float | None, *, required: bool) -> Fraction | None:
        """Return the ratio that the lengths show, or `None` for a stream like a transcript's tokens."""
        records = table.spaced()
        fine, coarse = (table.counted(stream)[1][records] for stream in (self.by, name))
        if is_finer := coarse.sum() > fine.sum():
            fine, coarse = coarse, fine
        guess = max(round(fine.sum() / max(coarse.sum(), 1)), 1)
        steps = {guess - 1, guess, guess + 1} - {0}
        usual = round(rate / _USUAL_RATE) * round(guess * _USUAL_RATE / rate) if rate else 0
        fitting = [k for k in {*steps, usual} - {0} if 2 * _misfits(fine, coarse, k).sum() <= len(records)]
        alike = not len(records) or np.ptp(coarse) <= 2 * _EDGE_FRAMES  # Then anything is in proportion.
        if guess <= 3 and guess in fitting:
            fitting = [guess]
        elif not required and (not fitting or (coarse.max(initial=0) < 20 and alike)):
            return None
        elif usual in fitting and (required or not alike):
            fitting = [usual]
        elif len(fitting) != 1 or (alike and not required):
            raise ValueError(
                f"it is unclear how the frames of {name!r} line up with those of {self.by!r}. Name the streams "
                f"that do, with their rates, as in streams={{{self.by!r}: 16000, {name!r}: 100}}."
            )
        return Fraction(fitting[0]) if is_finer else Fraction(1, fitting[0])

    def faults(self, table: Table, *, exactly: bool = False) -> Faults:
        """Return the table's bad records, with those whose streams do not line up."""
        faults, frames = Faults(table.ids).merge(table.faults), table.counted(self.by)[1]
        for name, ratio in self.ratios.items():
            if name == self.by:
                continue
            counts = table.counted(name)[1]
            if exactly:
                wrong = lazy.rowwise(np.not_equal, counts, frames)
            else:
                fine, coarse = (counts, frames) if ratio > 1 else (frames, counts)
                wrong = lazy.rowwise(_misfits, fine, coarse, step=float(max(ratio, 1 / ratio)))
            faults.add(flagged(wrong), partial(self._explain, table, name))
        return faults

    def _explain(self, table: Table, name: str, record: int) -> FormatError:
        frames, counts = (table.counted(stream)[1][record] for stream in (self.by, name))
        return FormatError(
            f"{self.by!r} has {frames} frames and {name!r} has {counts}, so they do not line up. Correct the "
            "record, or name the streams that run alongside with streams=."
        )


def _misfits(fine: Ints, coarse: Ints, step: float) -> Array:
    """Tell for each record whether it is far from having a coarse frame for every `step` fine ones."""
    wrong: Array = np.abs(coarse - fine / step) >= 1 + np.minimum(coarse // 20, _EDGE_FRAMES)
    return wrong
