"""From a table's index to its stream and column."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from stoker.core.errors import FormatError
from stoker.core.stream import TEXT, Stream
from stoker.formats.kaldi.model import TransitionModel
from stoker.formats.kaldi.tables import codes as c
from stoker.formats.kaldi.tables.archive import warn_of_damage
from stoker.formats.kaldi.tables.columns import (
    FloatColumn,
    IntegerColumn,
    LineColumn,
    PosteriorColumn,
    TableColumn,
)
from stoker.io.index import MOST_FAULTS, Index
from stoker.source.table import Table

log = logging.getLogger("stoker")

_ALIKE_SHARE = 0.9  # If this many vectors have one size, the others are more likely faults than frames.


@dataclass(frozen=True, eq=False)
class Reading:
    """How the user asked for a table to be read."""

    kind: c.Kind | None
    model: TransitionModel | None
    classes: int | None
    permissive: bool
    allow_commands: bool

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
            column = (IntegerColumn if stream.kind == "integer" else PosteriorColumn)(
                index, stream, self.model, self.classes
            )
        else:
            column = (LineColumn if kind == c.TEXT else FloatColumn)(index, stream)
        table = Table(index.ids, {"data": column}, faults={**_misfits(index, column), **index.faults})
        for damage in index.facts.get("damage", ()):
            warn_of_damage(damage)
        if self.permissive and table.faults:
            first = min(table.faults)
            message = "%d unreadable records are left out, as the 'p' flag asks. The first is %r: %s"
            log.warning(message, len(table.faults), table.ids[first], table.faults[first])
            return table.take(np.setdiff1d(np.arange(len(table)), list(table.faults)), "unreadable")
        return table

    def _stream(self, index: Index) -> Stream:
        kind, rows, columns, forms = (
            index.facts["kind"],
            *(index.arrays[key] for key in ("rows", "columns", "forms")),
        )
        classes = self.model.pdf_count if self.model else self.classes
        if kind == c.TEXT:
            return TEXT
        if kind in (c.ALIGNMENT, c.INTEGER):
            return replace(Stream.of_arrays((), np.int64, timed=kind == c.ALIGNMENT), classes=classes)
        if kind == c.POSTERIOR:
            return Stream("sparse", (classes or max(int(columns.max(initial=0)), 1),))
        dtype = np.float64 if set(np.flatnonzero(np.bincount(forms))) - {0} == {c.DOUBLES} else np.float32
        sizes = columns[rows > 0] if kind == c.MATRIX else rows[forms > 0]
        if not len(sizes) or sizes.min() == sizes.max():
            usual, alike = int(sizes.max(initial=0)), True
        else:
            values, firsts, counts = np.unique(sizes, return_index=True, return_counts=True)
            usual = int(values[np.lexsort((firsts, -counts))[0]])
            alike = counts.max() > _ALIKE_SHARE * len(sizes)
        if kind == c.VECTOR and (self.kind == "frame_values" or not (alike or self.kind)):
            return Stream.of_arrays((), dtype)
        return Stream.of_arrays(() if kind == c.FLOAT else (usual,), dtype, timed=kind == c.MATRIX)


def _misfits(index: Index, column: TableColumn) -> dict[int, FormatError]:
    """Return an error for each matrix or vector whose dimension is not the stream's."""
    if column.stream.kind != "dense" or not column.stream.shape:
        return {}
    rows, wanted = index.arrays["rows"], column.stream.shape[0]
    sizes = index.arrays["columns"] if column.kind == c.MATRIX else rows
    misfits = np.flatnonzero((sizes != wanted) & ((rows if column.kind == c.MATRIX else column.forms) > 0))
    advice = "" if column.kind == c.MATRIX else " For a value on each frame, pass kind='frame_values'."
    faults = {
        record: column.error(
            record, f"this record has dimension {sizes[record]}, but the others have {wanted}.{advice}"
        )
        for record in misfits[: MOST_FAULTS + 1].tolist()
    }
    if len(faults) > MOST_FAULTS:
        faults[misfits[0]].key = index.ids[misfits[0]]
        raise faults[misfits[0]]
    return faults
