"""`read_kaldi`: from the names of tables to their index, stream and column."""

import itertools
import logging
import operator
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from stoker.core.arrays import Array, first_true
from stoker.core.checks import check_choice
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.stream import TEXT, Stream
from stoker.core.strings import Strings
from stoker.formats.kaldi.grammar import EXPECTED
from stoker.formats.kaldi.inputs import TableFiles, cursor_in, inputs_named, record_starts, spooled, stamped
from stoker.formats.kaldi.model import TransitionModel, read_transition_model
from stoker.formats.kaldi.script import ScriptBlock, split_places
from stoker.formats.kaldi.specifiers import specifier_of
from stoker.formats.kaldi.tables import archive, columns
from stoker.formats.kaldi.tables import codes as c
from stoker.formats.kaldi.tables.listed import index_listed
from stoker.io.compressed import allowing_compression, for_keeping, for_reading
from stoker.io.files import PathLike
from stoker.io.index import Index, Portable, cached_index, is_saving, saved_index
from stoker.source.base import Source
from stoker.source.compose import concat
from stoker.source.table import Table

log = logging.getLogger("stoker")

_ALIKE_SHARE = 0.9  # If this many vectors have one size, the others are more likely faults than frames.


def read_kaldi(
    tables: PathLike | Iterable[PathLike],
    *,
    kind: c.Kind | None = None,
    pdfs_from: PathLike | None = None,
    classes: int | None = None,
    allow_commands: bool = False,
) -> Source:
    """Return the records of Kaldi tables as the stream `data`.

    A table is an rspecifier (`scp:feats.scp`, `ark:ali.*.gz`, `ark:command |`) or a path, with globs allowed.
    What it holds is told from its first records, unless `kind` says. `pdfs_from` names a model, and turns its
    transition ids into pdfs. `classes` is the number of classes of alignments or posteriors; without it, a
    posterior's dimension is its largest id plus 1. Commands inside an scp run only with `allow_commands`.
    """
    if kind is not None:
        check_choice("kind", kind, c.KINDS)
    if classes is not None and (pdfs_from is not None or operator.index(classes) < 1):
        raise ValueError("classes must be positive, and cannot be given with pdfs_from")
    specifiers = map(specifier_of, [tables] if isinstance(tables, str | os.PathLike) else tables)
    model = None if pdfs_from is None else read_transition_model(pdfs_from)
    sources: list[Source] = []
    for (form, permissive), group in itertools.groupby(specifiers, lambda s: (s.kind, s.permissive)):
        patterns = [specifier.name for specifier in group]
        inputs = stamped([name for pattern in patterns for name in inputs_named(pattern)])
        files = _ObjectFiles(
            form,
            inputs,
            permissive=permissive,
            allow_commands=allow_commands,
            kind=kind,
            model=model,
            classes=classes,
        )
        sources.append(files.source(patterns[0], [os.fspath(pdfs_from)] if pdfs_from else []))
    return sources[0] if len(sources) == 1 else concat(sources)


def index_places(places: Strings, ids: Strings, listed_in: str) -> Index:
    """Return the index of the matrices at places such as `feats.ark:123`. None is run."""
    split = split_places(places)
    if (i := first_true(split.commands) if split.bad is None else split.bad) is not None:
        raise FormatError(f"expected {EXPECTED}, not {places[i]!r}.", file=listed_in, key=ids[i])
    paths, numbers = split.paths.unique()
    return index_listed(
        paths, [ScriptBlock(0, ids, numbers, split.offsets, split.ranges)], c.MATRIX, permissive=False
    )


def matrix_table(index: Index) -> Table:
    """Return the records of an index from `index_places`."""
    return _ObjectFiles("scp", index.files, kind="matrix").table(index)


def _extents(index: Index) -> tuple[Array, Array]:
    file, offsets, sizes = (index.arrays[name] for name in ("file", "offsets", "sizes"))
    return file, record_starts(file, offsets, sizes)


@dataclass(frozen=True, eq=False)
class _ObjectFiles(TableFiles):
    """Tables of anything but egs, and how the user has asked for them to be read."""

    portable = Portable("kaldi", 1, archive.check_index, _extents)

    kind: c.Kind | None = None
    model: TransitionModel | None = None
    classes: int | None = None

    @property
    def _code(self) -> int | None:
        return None if self.kind is None else c.KINDS[self.kind]

    def options(self) -> tuple[object, ...]:
        return (self._code,)

    def build_index(self) -> Index:
        if self.form == "ark":
            files = spooled(self.inputs, permissive=self.permissive)
            return archive.index_archives(files, self._code, permissive=self.permissive)
        return index_listed(*self.listed(), self._code, permissive=self.permissive)

    def index_of_gzipped(self) -> Index | None:
        def build() -> Index:
            return for_keeping(self.build_index(), self.inputs)

        key, portable = (*self.key(), "gzipped"), allowing_compression(self.portable)
        index = saved_index(key, self.inputs, portable)
        if is_saving():
            index = cached_index(key, self.inputs, build, portable=portable)
        return index and for_reading(index, forgive=self.permissive)

    def _block_indexes(self) -> Iterator[Index]:
        kind = self._code
        for file, name in enumerate(self.inputs.paths):
            with cursor_in(self.inputs, file, permissive=self.permissive) as cursor:
                for index in archive.indexes_at(name, cursor, kind, permissive=self.permissive):
                    kind = index.facts["kind"]
                    yield index

    def blocks(self) -> Iterator[Table]:
        stream: Stream | None = None
        unsized: list[Index] = []
        for index in self._block_indexes():
            if index.facts["kind"] == c.POSTERIOR and not (self.model or self.classes):
                unsized.append(index)  # Their dimension is known only at the end.
            else:
                stream = stream or self._stream(index)
                yield self.table(index, stream)
        if unsized:
            stream = self._stream(max(unsized, key=lambda index: index.facts["most_columns"]))
            yield from (self.table(index, stream) for index in unsized)

    def table(self, index: Index, stream: Stream | None = None) -> Table:
        """Return the records of an index. By default their stream is the one that fits most of them."""
        kind, stream = index.facts["kind"], stream or self._stream(index)
        column: columns.TableColumn
        if stream.kind in ("integer", "sparse"):
            labels = columns.AlignmentColumn if stream.kind == "integer" else columns.PosteriorColumn
            column = labels(index, stream, self.model, self.classes)
        elif (self.model or self.classes) and len(index.ids):
            problem = "pdfs_from and classes are for alignments and posteriors, but this table holds neither."
            raise FormatError(problem, file=index.files.paths[0])
        else:
            column = (columns.LineColumn if kind == c.TEXT else columns.FloatColumn)(index, stream)
        table = Table(index.ids, {"data": column}, faults={**_misfits(index, column), **index.faults})
        for damage in archive.damage_of(index):
            archive.warn_of_damage(damage)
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


def _misfits(index: Index, column: columns.TableColumn) -> dict[int, FormatError]:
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
