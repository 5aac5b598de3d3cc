"""Writing CTF."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from stoker.core.arrays import offsets_of, spread
from stoker.core.errors import StokerError
from stoker.core.printing import print_rows
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.formats.writing import Part, Writer, glued, is_labels, narrowed, refuse_empty, sparse_frames
from stoker.source.portions import Portion
from stoker.source.table import Table


def _has_numeric_ids(ids: Strings) -> bool:
    """Tell whether the ids can be CNTK's keys: distinct numbers, written in one way only."""
    sizes = ids.ends - ids.starts
    if not len(ids) or sizes.min() < 1 or sizes.max() > 18:
        return False
    digits, _ = ids.split(bytes(set(range(256)) - set(b"0123456789")))
    padded = (ids.data[ids.starts] == ord("0")) & (sizes > 1)
    return np.array_equal(digits.ends, ids.ends) and not padded.any() and not len(ids.repeats())


class CtfWriter(Writer):
    """CNTK takes only numbers as keys. Unless `keep_ids`, records are numbered, and a comment has the id."""

    name = "CTF"
    needs_frames = True
    keep_ids = False

    @classmethod
    def survey(cls, table: Table) -> dict[str, Any]:
        return {"numeric ids": _has_numeric_ids(table.ids)}

    @classmethod
    def for_part(cls, part: Part, streams: Mapping[str, Stream]) -> list[Writer]:
        writer = cls(streams, {"data": part.base() + part.ending})
        writer.keep_ids = part.surveyed_all and part.facts.get("numeric ids", False)
        return [writer]

    @classmethod
    def holds(cls, stream: Stream) -> bool:
        return stream.kind == "sparse" or (stream.is_array and stream.frame_bytes > 0)

    @classmethod
    def check(cls, table: Table) -> None:
        super().check(table)
        for name in table.columns:
            if not re.fullmatch(r"[^\s|#][^\s|]*", name):
                raise StokerError(f"a CTF field cannot be called {name!r}; rename the stream")

    def encode(self, portion: Portion) -> memoryview:
        fields = []
        for name, stream in self.streams.items():
            sparse = stream.kind == "sparse" or is_labels(stream)
            frames, counts = (
                sparse_frames(portion, name, stream) if sparse else narrowed(portion, name, np.float32)
            )
            refuse_empty(self.name, name, portion.ids, counts)
            fields.append((glued(f" |{name}".encode(), print_rows(frames)), counts))
        if not self.keep_ids:
            comments = (" |# " + " ".join(key.replace("|", "|#").splitlines()) for key in portion.ids)
            fields.append((Strings.of(comments), np.ones(len(portion), np.int64)))
        lines_each = np.max([counts for _, counts in fields], axis=0)
        firsts, cells = offsets_of(lines_each), []
        for texts, counts in fields:  # A stream that is shorter than others is absent from the last lines.
            starts, ends = np.zeros((2, firsts[-1]), np.int64)
            present = spread(firsts[:-1], counts)
            starts[present], ends[present] = texts.starts, texts.ends
            cells.append(Strings(texts.data, starts, ends))
        keys = portion.ids if self.keep_ids else Strings.numbers(portion.first + np.arange(len(portion)))
        return glued(keys.take(np.arange(len(portion)).repeat(lines_each)), *cells, b"\n").data.data
