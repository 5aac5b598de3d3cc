"""Writing a stream as an HTK archive with its SCP, or as an MLF with its state list."""

import io
import math
import os
import re
import struct
from abc import abstractmethod
from collections.abc import Callable, Mapping

import numpy as np

from stoker.core.arrays import Array, Ints, offsets_of
from stoker.core.errors import StokerError
from stoker.core.stream import Stream
from stoker.core.strings import Strings, encode
from stoker.formats.writing import (
    Part,
    Writer,
    class_numbers,
    glued,
    is_labels,
    merged,
    narrowed,
    refuse_empty,
)
from stoker.source.portions import Portion

_TICKS = 100_000  # 10 ms, in HTK's units of 100 ns.
_USER_KIND = 9
_MOST_COLUMNS = 8191  # The header holds a frame's bytes in a signed short.


class HtkFormat(Writer):
    """What features and labels share."""

    name = "HTK"
    forbidden_in_ids = b'="*[]'
    needs_distinct_ids = needs_frames = needs_classes = True

    @classmethod
    def for_part(cls, part: Part, streams: Mapping[str, Stream]) -> list[Writer]:
        return [
            MlfWriter({name: streams[name]}, {"data": base + ".mlf", "states": base + ".states"})
            if is_labels(streams[name])
            else HtkWriter({name: streams[name]}, {"data": base + part.ending, "scp": base + ".scp"})
            for name, base in part.bases(streams).items()
        ]

    @classmethod
    def holds(cls, stream: Stream) -> bool:
        shape = stream.frame_shape if stream.is_array else (0,)
        return len(shape) <= 1 and 0 < math.prod(shape) <= _MOST_COLUMNS

    def open(self, create: Callable[[str], io.BufferedWriter]) -> None:
        super().open(create)
        self.out["data"].write(self._header())

    @abstractmethod
    def _header(self) -> bytes: ...


class HtkWriter(HtkFormat):
    """`files` has the archive as "data", and its "scp"."""

    frames = 0

    def own_lines(self) -> dict[str, bytes]:
        name = os.fsencode(os.path.basename(self.files["data"]))
        stem, ending = map(re.escape, os.path.splitext(name))
        return {"scp": rb"\S+=\.\.\./%s(\.\d+)?%s\[\d+,\d+\]" % (stem, ending)}

    def _header(self) -> bytes:
        [stream] = self.streams.values()
        period = round(1e7 / stream.rate) if stream.rate else _TICKS
        return struct.pack(">iihh", self.frames, period, 4 * math.prod(stream.frame_shape), _USER_KIND)

    def encode(self, portion: Portion) -> tuple[Strings, Array, Ints]:
        [name] = self.streams
        frames, counts = narrowed(portion, name, ">f4")
        refuse_empty(self.name, name, portion.ids, counts)
        return portion.ids, frames, counts

    def write(self, encoded: tuple[Strings, Array, Ints]) -> None:
        ids, frames, counts = encoded
        bounds = self.frames + offsets_of(counts)
        self.frames = int(bounds[-1])
        if self.frames >= 2**31:
            raise StokerError("an HTK archive holds at most 2,147,483,647 frames; write more parts")
        # Readers strip one extension from a name, and "..." stands for the list's folder.
        place = encode(f".fea=.../{os.path.basename(self.files['data'])}[").tobytes()
        lines = glued(ids, place, Strings.numbers(bounds[:-1]), b",", Strings.numbers(bounds[1:] - 1), b"]\n")
        self.out["data"].write(frames.data)
        self.out["scp"].write(lines.data.data)

    def finish(self) -> None:
        self.out["data"].seek(0)
        self.out["data"].write(self._header())


class MlfWriter(HtkFormat):
    """`files` has the MLF as "data", and its "states"."""

    read_as = "mlf"

    def own_lines(self) -> dict[str, bytes]:
        return {"data": rb'\d+ \d+ s\d+|".*\.lab"|\.|#!MLF!#', "states": rb"s\d+"}

    def _header(self) -> bytes:
        return b"#!MLF!#\n"

    def encode(self, portion: Portion) -> memoryview:
        [(name, stream)] = self.streams.items()
        labels, counts = class_numbers(portion, name, stream.classes)
        refuse_empty(self.name, name, portion.ids, counts)
        firsts = offsets_of(counts)
        bounds = np.union1d(np.flatnonzero(labels[1:] != labels[:-1]) + 1, firsts)
        lines_each = np.diff(np.searchsorted(bounds, firsts))
        origins = firsts[:-1].repeat(lines_each)
        starts, ends = (Strings.numbers((times - origins) * _TICKS) for times in (bounds[:-1], bounds[1:]))
        lines = glued(starts, b" ", ends, b" s", Strings.numbers(labels[bounds[:-1]].astype(np.int64)), b"\n")
        return glued(b'"', portion.ids, b'.lab"\n', merged(lines, lines_each), b".\n").data.data

    def finish(self) -> None:
        [stream] = self.streams.values()
        states = glued(b"s", Strings.numbers(np.arange(stream.classes or 1)), b"\n")
        self.out["states"].write(states.data.data)
