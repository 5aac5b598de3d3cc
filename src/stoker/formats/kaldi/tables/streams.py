"""From a table's index to its stream and column."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.stream import TEXT, Stream
from stoker.formats.kaldi.model import TransitionModel
from stoker.formats.kaldi.tables import codes as c
from stoker.formats.kaldi.tables.archive import warn_of_damage
from stoker.formats.kaldi.tables.columns import (
    AlignmentColumn,
    FloatColumn,
    LineColumn,
    PosteriorColumn,
    TableColumn,
)
from stoker.io.index import Index
from stoker.source.table import Table

log = logging.getLogger("stoker")

_ALIKE_SHARE = 0.9  # If this many vectors have one size, the others are more likely faults than frames.


@dataclass(frozen=True, eq=False)
class Reading:
    """How the user asked for a table to be read."""

    kind: c.Kind | None
    model: TransitionModel | None = None
    classes: int | None = None
    permissive: bool = False
    allow_commands: bool = False

    @property
    def code(self) -> int | None:
        return None if self.kind is None else c.KINDS[self.kind]

    def table(self, index: Index, stream: Stream | None = None) -> Table:
        """Return the records of an index. By default their stream is the one that fits most of them."""
        kind = index.facts["kind"]
        if (
            (self.model or self.classes)
            and kind not in (c.ALIGNMENT, c.POSTERIOR, c.INTEGER)
            and len(index.ids)
        ):
            problem = "pdfs_from and classes are for alignments and posteriors, but this table holds neither."
            raise FormatError(problem, file=index.files.paths[0])
        stream = stream or self._stream(index)
        column: TableColumn
        if stream.kind in ("integer", "sparse"):
            column = (AlignmentColumn if stream.kind == "integer" else PosteriorColumn)(
                index, stream, self.model, self.classes
            )
        else:
            column = (LineColumn if kind == c.TEXT else FloatColumn)(index, stream)
        table = Table(index.ids, {"data": column}, faults={**_misfits(index, column), **index.faults})
        for damage in index.facts["damage"]:
            warn_of_damage(damage)
        if self.permissive and table.faults:
            first = min(table.faults)
            message = "%d unreadable records are left out, as the 'p' flag asks. The first is %r: %s"
            readable = column.forms > 0
            readable[list(table.faults)] = False
            log.warning(message, np.count_nonzero(~readable), table.ids[first], table.faults[first])
            return table.take(np.flatnonzero(readable), "unreadable")
        return table

    def _stream(self, index: Index) -> Stream:
        kind, usual = index.facts["kind"], index.facts["usual_size"]
        classes = self.model.pdf_count if self.model else self.classes
        if kind == c.TEXT:
            return TEXT
        if kind in (c.ALIGNMENT, c.INTEGER):
            return replace(Stream.of_arrays((), np.int64, timed=kind == c.ALIGNMENT), classes=classes)
        if kind == c.POSTERIOR:
            return Stream("sparse", (classes or max(index.facts["most_columns"], 1),))
        dtype = np.float64 if index.facts["forms"] == [c.DOUBLES] else np.float32
        alike = index.facts["usual_share"] > _ALIKE_SHARE
        if kind == c.VECTOR and (self.kind == "frame_values" or not (alike or self.kind)):
            return Stream.of_arrays((), dtype)
        return Stream.of_arrays(() if kind == c.FLOAT else (usual,), dtype, timed=kind == c.MATRIX)


def _misfits(index: Index, column: TableColumn) -> dict[int, FormatError]:
    """Return an error for each matrix or vector whose dimension is not the stream's."""
    if column.stream.kind != "dense" or not column.stream.shape:
        return {}
    rows, wanted = index.arrays["rows"], column.stream.shape[0]
    if (index.facts["usual_size"], index.facts["usual_share"]) == (wanted, 1):
        return {}
    sizes = index.arrays["columns"] if column.kind == c.MATRIX else rows
    misfits = np.flatnonzero((sizes != wanted) & ((rows if column.kind == c.MATRIX else column.forms) > 0))
    advice = "" if column.kind == c.MATRIX else " For a value on each frame, pass kind='frame_values'."
    problem = "this record has dimension {}, but the others have " + f"{wanted}.{advice}"
    return Faults(index.ids).add(misfits, lambda record: column.error(record, problem.format(sizes[record])))
