"""Fields of which each record has one byte range: a tar's members, or the values in a Parquet column.

In an index, a field is a section with `file`, `offsets` and `sizes`. Audio also has `headers`, and short
values may be `kept`.
"""

import gzip
import io
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.errors import FormatError
from stoker.core.pixels import ColorMode
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.formats.audio.headers import require_headers
from stoker.io.index import Index
from stoker.io.ranges import Ranges
from stoker.source.column import DenseColumn, Memo, Pieces, ones
from stoker.source.file_columns import InFiles
from stoker.source.images import ImageColumn
from stoker.source.places import Need

Decoder = Callable[[bytes], Any]

MOST_INFLATED_BYTES = 1 << 30


@dataclass(frozen=True, eq=False)
class Field:
    """Where a field lies, for each record. `kept` holds all their bytes, if the index has them."""

    name: str
    ranges: Ranges
    gzipped: bool = False
    kept: Strings | None = None

    @classmethod
    def of(cls, name: str, section: Index, *, gzipped: bool = False) -> "Field":
        return cls(
            name,
            section.ranges(),
            gzipped,
            section.strings("kept", "kept_at") if "kept" in section.arrays else None,
        )

    def read(self, records: Ints, most: int | None = None) -> Strings:
        """Return the bytes as they lie in the file, or the first `most` of them."""
        files, file, offsets, sizes = self.ranges.take(records)
        if self.kept is not None:
            files.confirm(file, offsets)
            return self.kept.take(records)
        return Strings.packed(*files.read(file, offsets, sizes if most is None else np.minimum(sizes, most)))

    def contents(self, records: Ints) -> list[bytes]:
        found = self.read(records)
        data = found.data.data
        values = [bytes(data[a:b]) for a, b in zip(found.starts.tolist(), found.ends.tolist(), strict=True)]
        return list(map(self._inflate, records.tolist(), values)) if self.gzipped else values

    def _inflate(self, record: int, data: bytes) -> bytes:
        inflated = bytearray()
        try:
            with gzip.open(io.BytesIO(data)) as file:
                while len(inflated) <= MOST_INFLATED_BYTES and (block := file.read(1 << 20)):
                    inflated += block
        except (OSError, EOFError, zlib.error) as error:
            raise self.error(record, f"is not sound gzip data ({error}).") from None
        if len(inflated) > MOST_INFLATED_BYTES:
            raise self.error(record, f"inflates to more than the limit of {MOST_INFLATED_BYTES:,} bytes.")
        return bytes(inflated)

    def decoded(self, records: Ints, decoder: Decoder) -> list[Any]:
        values: list[Any] = []
        for data in self.contents(records):
            try:
                values.append(decoder(data))
            except ImportError:
                raise
            except Exception as error:  # Each library has errors of its own.
                problem = f"cannot be decoded ({error!s:.200}). Write it again, or choose a way with decode=."
                raise self.error(records[len(values)], problem) from error
        return values

    def error(self, record: int, problem: str) -> FormatError:
        return self.ranges.error(record, f"the field {self.name!r} {problem}")


def check_field(section: Index, room: int | Array, *, is_audio: bool) -> Ints:
    """Return the sizes of a saved field, or raise `ValueError` unless each value fits the `room` of its file."""
    offsets = section.require("offsets", np.int64, (len(section.ids),), 0)
    sizes = section.require("sizes", np.int64, offsets.shape, 0, np.maximum(room - offsets, 0))
    if "kept" in section.arrays:
        section.require_strings("kept", "kept_at", len(sizes))
    if is_audio:
        require_headers(section, "headers", sizes)
    return sizes


class RangeColumn(InFiles):
    def __init__(self, field: Field) -> None:
        self.files, self.file, self.offsets, self.sizes = field.ranges
        self.field, self.lengths = field, ones(len(self.file))

    def needs(self, records: Ints) -> list[Need]:
        return super().needs(records) if self.field.kept is None else []


class ValueColumn(RangeColumn):
    """Text, or any other value that one call makes of a record's bytes."""

    def __init__(self, field: Field, decoder: Decoder, stream: Stream, *, light: bool = False) -> None:
        super().__init__(field)
        self.decoder, self.stream, self.light = decoder, stream, light

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        return self.field.decoded(records, self.decoder)


class IntegerColumn(RangeColumn, DenseColumn):
    stream = Stream.of_arrays((), np.int64, timed=False)
    light = True

    def __init__(self, field: Field, decoder: Decoder) -> None:
        super().__init__(field)
        self.decoder = decoder

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        out[at[: len(pieces.records)]] = self.field.decoded(pieces.records, self.decoder)


class PictureColumn(ImageColumn, RangeColumn):
    def __init__(self, field: Field, color: ColorMode) -> None:
        super().__init__(field)
        self.color = color

    def contents(self, records: Ints) -> Strings:
        in_place = self.field.kept is None and not self.field.gzipped
        return self.field.read(records) if in_place else Strings.of_bytes(self.field.contents(records))

    def error(self, record: int, problem: str) -> FormatError:
        return self.field.ranges.error(record, problem)
