"""A second source of audio, from which a transform draws noises or impulse responses."""

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.errors import FormatError, StokerError
from stoker.source.column import Memo, Pieces
from stoker.source.table import Table
from stoker.transforms.audio.rates import is_waveform, known_rates


class Sounds:
    """The waveforms of a table, which errors call by `name`. `rates` has 0 where a rate is not known."""

    def __init__(self, table: Table, name: str) -> None:
        if table.faults:
            error = table.fault(min(table.faults))
            error.add_note(f"This is one of the {name}. Repair it, or leave it out with filter(ids=...).")
            raise error
        if not len(table):
            raise StokerError(f"the source of {name} has no records")
        streams = [key for key, stream in table.streams.items() if is_waveform(stream)]
        if "audio" not in streams and len(streams) != 1:
            found = ", ".join(f"{key}: {stream}" for key, stream in table.streams.items())
            raise ValueError(f"{name} needs one stream of float samples, or one named audio; found {found}")
        self._table, self._stream = table, "audio" if "audio" in streams else streams[0]
        self._column = column = table.columns[self._stream]
        self._lengths = column.lengths if column.exact else None
        self._usable = np.arange(len(table)) if self._lengths is None else np.flatnonzero(self._lengths)
        if not len(self._usable):
            raise StokerError(f"all the {name} are empty")
        self.rates = known_rates(column, len(table))

    def choose(self, draws: Array) -> Ints:
        """Return a record for each number from 0 to 1."""
        records: Ints = self._usable[(draws * len(self._usable)).astype(np.int64)]
        return records

    def whole(self, records: Ints) -> list[Array]:
        """Return the records as arrays of shape (samples, channels)."""
        return [_with_channels(self._table.value(self._stream, record)) for record in records.tolist()]

    def excerpts(self, records: Ints, counts: Ints, draws: Array) -> list[Array]:
        """Return `counts` samples of each record, or all if it has fewer, from where its draw points."""
        if self._lengths is not None:
            lengths = self._lengths[records]
            pieces = Pieces(records, _starts(lengths, counts, draws), np.minimum(counts, lengths), Memo())
            try:
                samples, bounds = pieces.gather(self._column)
            except FormatError:
                self.whole(records)  # Raises the same error, with the id of the record to blame.
                raise
            return np.split(_with_channels(samples), bounds[1:-1])
        sounds = self.whole(records)
        starts = _starts(np.array([len(sound) for sound in sounds]), counts, draws)
        return [sound[start:][:count] for sound, start, count in zip(sounds, starts, counts, strict=True)]

    def error(self, record: int, problem: str) -> FormatError:
        return FormatError(f"{problem}. Leave it out.", key=self._table.ids[record])


def _starts(lengths: Ints, counts: Ints, draws: Array) -> Ints:
    starts: Ints = (draws * (np.maximum(lengths - counts, 0) + 1)).astype(np.int64)
    return starts


def _with_channels(samples: Array) -> Array:
    return samples[:, None] if samples.ndim == 1 else samples
