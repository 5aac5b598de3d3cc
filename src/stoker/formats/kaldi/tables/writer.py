"""Writing one stream as a Kaldi archive, and its scp."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.errors import ItemError, StokerError
from stoker.core.printing import print_rows
from stoker.core.sparse import SparseRows
from stoker.core.stream import Stream
from stoker.core.strings import Strings, encode
from stoker.formats.kaldi import compression
from stoker.formats.kaldi.specifiers import WriteSpecifier
from stoker.formats.writing import Part, Paths, Writer, glued, is_labels, merged, narrowed, raw
from stoker.source.portions import Portion

# By kind of compression; first, an empty matrix.
_TOKENS = Strings.of(["\0BFM \4\0\0\0\0\4\0\0\0\0", "\0BCM ", "\0BCM2 ", "\0BCM3 "])


def _tagged(values: Array, dtype: str = "<i4") -> Array:
    """Return each number after its size byte."""
    tagged = np.empty(values.shape, [("size", "u1"), ("value", dtype)])
    tagged["size"], tagged["value"] = np.dtype(dtype).itemsize, values
    return tagged


class KaldiWriter(Writer):
    """`files` has the archive as "data", and may have an "scp". `listed_as` is the archive's name in that."""

    name = "a Kaldi table"
    forbidden_in_ids = b""
    compresses = True

    def __init__(
        self, streams: Mapping[str, Stream], files: Paths, listed_as: str, *, text: bool, compress: bool
    ) -> None:
        super().__init__(streams, files)
        [self.stream_name] = streams
        self.listed_as, self.text, self.compress, self.offset = listed_as, text, compress, 0

    @classmethod
    def for_part(cls, part: Part, streams: Mapping[str, Stream]) -> list[Writer]:
        writers: list[Writer] = []
        for name, base in part.bases(streams).items():
            files = {"data": base + part.ending, "scp": base + ".scp"}
            listed_as = os.path.abspath(files["data"])
            writers.append(cls({name: streams[name]}, files, listed_as, text=False, compress=part.compress))
        return writers

    @classmethod
    def for_wspecifier(cls, table: WriteSpecifier, part: Part, streams: Mapping[str, Stream]) -> Writer:
        """Return the writer of the files that `table` names. `part` has the name of its archive."""
        if len(streams) > 1:
            raise StokerError(
                f"a wspecifier names one table, but there are the streams {list(streams)}; give a folder"
            )
        files = {"data": part.base() + part.ending}
        if table.script is not None:
            stem, ending = os.path.splitext(table.script)
            files["scp"] = replace(part, stem=stem).base() + ending
        return cls(streams, files, files["data"], text=table.text, compress=part.compress)

    def own_lines(self) -> dict[str, bytes]:
        stem, ending = os.path.splitext(self.listed_as)
        stems = b"|".join(re.escape(os.fsencode(each)) for each in (stem, os.path.realpath(stem)))
        return {"scp": rb"\S+ (%s)(\.\d+)?%s:\d+" % (stems, re.escape(os.fsencode(ending)))}

    @classmethod
    def holds(cls, stream: Stream) -> bool:
        return stream.kind in ("text", "sparse") or (
            stream.is_array and len(stream.frame_shape) <= 2 - stream.timed
        )

    def encode(self, portion: Portion) -> tuple[Strings, Strings]:
        name = self.stream_name
        stream = portion.table.columns[name].stream
        if stream.kind == "text":
            pieces = self._lines(portion)
        elif stream.kind == "sparse":
            pieces = self._posteriors(*portion.rows(name))
        elif is_labels(stream) or (
            stream.kind == "integer" and not stream.timed and len(stream.frame_shape) == 1
        ):
            pieces = self._integers(stream, *narrowed(portion, name, np.int32))
        else:
            double = stream.dtype == np.float64 and not self.text
            pieces = self._floats(
                portion, stream, *narrowed(portion, name, np.float64 if double else np.float32)
            )
        return portion.ids, glued(portion.ids, b" ", *pieces)

    def write(self, encoded: tuple[Strings, Strings]) -> None:
        ids, records = encoded
        self.out["data"].write(records.data.data)
        if "scp" in self.out:
            offsets = Strings.numbers(self.offset + records.starts + (ids.ends - ids.starts) + 1)
            self.out["scp"].write(
                glued(ids, encode(f" {self.listed_as}:").tobytes(), offsets, b"\n").data.data
            )
        self.offset += len(records.data)

    def _lines(self, portion: Portion) -> list[Strings | bytes]:
        texts = portion.values(self.stream_name)
        for i, text in enumerate(texts):
            if "\n" in text or "\0" in text or text != text.strip(" \t\r"):
                raise StokerError(
                    f"{self.name} cannot hold the line break or outer blanks in record {portion.ids[i]!r}"
                )
        return [Strings.of(texts), b"\n"]

    def _posteriors(self, frames: SparseRows, counts: Ints) -> list[Strings | bytes]:
        if self.text:
            return [merged(glued(b"[", print_rows(frames, glue=" "), b" ] "), counts), b"\n"]
        sizes = np.diff(frames.indptr)
        pairs = _tagged(np.stack([frames.indices, frames.values.view(np.int32)], axis=1))
        return [b"\0B", raw(_tagged(counts)), merged(glued(raw(_tagged(sizes)), raw(pairs, sizes)), counts)]

    def _integers(self, stream: Stream, frames: Array, counts: Ints) -> list[Strings | bytes]:
        if self.text:
            numbers = merged(print_rows(frames), counts)
            return [Strings(numbers.data, np.minimum(numbers.starts + 1, numbers.ends), numbers.ends), b" \n"]
        single = not stream.timed and not stream.shape
        return [
            b"\0B",
            b"" if single else raw(_tagged(counts * frames.shape[1])),
            raw(_tagged(frames), counts),
        ]

    def _floats(self, portion: Portion, stream: Stream, frames: Array, counts: Ints) -> list[Strings | bytes]:
        shape, letter = stream.frame_shape, b"D" if frames.dtype == np.float64 else b"F"
        axes = len(shape) + stream.timed
        if not stream.timed and axes:  # A record's one frame is the whole vector or matrix.
            frames, counts = frames.reshape(len(counts) * shape[0], -1), counts * shape[0]
        if self.text:
            rows = merged(glued(b"\n " * (axes == 2), print_rows(frames), b" " * (axes == 2)), counts)
            return [b" [", rows, b"]\n" if axes == 2 else b" ]\n"] if axes else [rows, b"\n"]
        if axes == 0:
            return [b"\0B", raw(_tagged(frames, frames.dtype.str))]
        if axes == 1:
            return [b"\0B" + letter + b"V ", raw(_tagged(counts)), raw(frames, counts)]
        if self.compress:
            return self._compressed(portion, frames, counts)
        sizes = np.stack([counts, (counts > 0) * frames.shape[1]], axis=1)
        return [b"\0B" + letter + b"M ", raw(_tagged(sizes)), raw(frames, counts)]

    def _compressed(self, portion: Portion, frames: Array, counts: Ints) -> list[Strings | bytes]:
        filled = np.flatnonzero(counts)
        kinds, sizes, data = np.zeros_like(counts), np.zeros_like(counts), np.zeros(0, np.uint8)
        try:
            if len(filled):
                kinds[filled], data, offsets = compression.encode_all(frames, counts[filled])
                sizes[filled] = np.diff(offsets)
        except ItemError as error:
            raise StokerError(f"record {portion.ids[filled[error.item]]!r}: {error.problem}") from None
        return [_TOKENS.take(kinds), raw(data, sizes)]
