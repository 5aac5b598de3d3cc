"""The 12 bytes that start a feature file, for any number of files at once.

After them come float32 frames. A compressed file has float32 vectors A and B, then int16 frames, whose values
are `(x + B) / A`; its frame count includes 4 for the two vectors.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stoker.core.arrays import Array, Bytes, Ints
from stoker.core.errors import FormatError
from stoker.core.progress import progress
from stoker.core.threads import map_threads
from stoker.io.files import Files

HEADER = np.dtype([("frames", ">i4"), ("period", ">u4"), ("frame_bytes", ">u2"), ("kind", ">u2")])
TICKS = 10_000_000  # HTK's units of time in a second.
BASE_KIND, COMPRESSED, CHECKSUM, QUANTIZED = 0o77, 0o2000, 0o10000, 0o40000
VECTOR_FRAMES = 4  # The room that A and B take, in compressed frames.

_INTEGER_KINDS = {0: "WAVEFORM", 5: "IREFC", 10: "DISCRETE"}
_FLOAT_KINDS = [kind for kind in range(13) if kind not in _INTEGER_KINDS]
_FILES_PER_TASK = 1024


@dataclass(frozen=True, eq=False)
class HtkHeaders:
    """The header of each file, and the file's size."""

    fields: Array
    big_endian: NDArray[np.bool_]
    sizes: Ints

    @classmethod
    def parse(cls, raw: Bytes, sizes: Ints) -> "HtkHeaders":
        """Read each in the byte order that suits its file's size or, if both do, has the shorter period."""
        big = cls(raw.view(HEADER), np.ones(len(sizes), bool), sizes)
        little = cls(raw.view(HEADER.newbyteorder()), ~big.big_endian, sizes)
        lead = big._credibility() - little._credibility()
        is_big = np.where(lead, lead > 0, big.fields["period"] <= little.fields["period"])
        return cls(np.where(is_big, big.fields, little.fields.astype(HEADER)), is_big, sizes)

    @cached_property
    def compressed(self) -> NDArray[np.bool_]:
        return np.asarray(self.fields["kind"] & COMPRESSED > 0)

    @cached_property
    def frame_bytes(self) -> Ints:
        return self.fields["frame_bytes"].astype(np.int64)

    @cached_property
    def dims(self) -> Ints:
        return self.frame_bytes // np.where(self.compressed, 2, 4)

    @cached_property
    def frames(self) -> Ints:
        return self.fields["frames"].astype(np.int64) - VECTOR_FRAMES * self.compressed

    @cached_property
    def first_bytes(self) -> Ints:
        """Where the frames start."""
        return np.where(self.compressed, VECTOR_FRAMES * self.frame_bytes, 0) + HEADER.itemsize

    @cached_property
    def readable(self) -> NDArray[np.bool_]:
        kinds = self.fields["kind"]
        floats = np.isin(kinds & BASE_KIND, _FLOAT_KINDS) & (kinds & QUANTIZED == 0)
        whole = (self.dims > 0) & (self.frame_bytes % np.where(self.compressed, 2, 4) == 0)
        return np.asarray(floats & whole & (self.frames >= 0) & (self.sizes >= HEADER.itemsize))

    @cached_property
    def contents(self) -> Ints:
        """A number that is the same for files with the same period, dimension and kind of features."""
        kinds = self.fields["kind"].astype(np.int64) & ~(COMPRESSED | CHECKSUM)
        return self.fields["period"].astype(np.int64) << 31 | self.dims << 16 | kinds

    def spare_bytes(self) -> Ints:
        """Return how much longer each file is than its header says."""
        checksums = np.where(self.fields["kind"] & CHECKSUM, 2, 0)
        return self.sizes - self.first_bytes - self.frames * self.frame_bytes - checksums

    def _credibility(self) -> Ints:
        spare = self.spare_bytes()
        return np.asarray(2 * (spare == 0) + 2 * self.readable + (self.readable & (spare >= 0)), np.int64)

    def describe(self, file: int) -> str:
        _, period, _, kind = self.fields[file].tolist()
        return f"dimension {self.dims[file]}, period {period} and kind {kind & ~(COMPRESSED | CHECKSUM):#o}"

    def problem(self, file: int) -> str:
        """Return why a file is not readable."""
        frames, _, frame_bytes, kind = self.fields[file].tolist()
        if self.sizes[file] < HEADER.itemsize:
            return f"an HTK header has 12 bytes, but the file only {self.sizes[file]}. Copy it again."
        fits = self.sizes[file] - HEADER.itemsize - frames * frame_bytes in (0, 2)
        if fits and kind & QUANTIZED:
            return "the frames hold vector quantizer indices (_V). Write the features without them."
        if fits and kind & BASE_KIND in _INTEGER_KINDS:
            return f"expected float features, but the kind {_INTEGER_KINDS[kind & BASE_KIND]} holds integers."
        return (
            f"this is not an HTK feature file: its header would mean {frames} frames of {frame_bytes} "
            f"bytes and kind {kind:#o}. Check the path."
        )


def read_headers(files: Files) -> tuple[HtkHeaders, dict[int, FormatError]]:
    """Return the headers, with zeros for absent ones, and the errors of files that would not open."""
    size, errors = HEADER.itemsize, {}
    raw = np.zeros(len(files) * size, np.uint8)

    def read(some: Ints) -> None:
        try:
            files.read_into(some, np.zeros_like(some), np.full_like(some, size), raw, some * size)
        except FormatError as error:
            if len(some) == 1:
                errors[int(some[0])], raw[some[0] * size :][:size] = error.with_traceback(None), 0
            else:
                for half in np.array_split(some, 2):
                    read(half)
        else:
            advance(len(some))

    present = np.flatnonzero(files.sizes >= size)
    with progress("Indexing HTK files", len(present)) as advance:
        map_threads(read, [present[i : i + _FILES_PER_TASK] for i in range(0, len(present), _FILES_PER_TASK)])
    return HtkHeaders.parse(raw, files.sizes), errors
