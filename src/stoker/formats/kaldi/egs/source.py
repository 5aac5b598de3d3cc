"""`read_egs`."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from stoker.core.arrays import Array
from stoker.core.errors import StokerError
from stoker.core.seeds import EpochSeed
from stoker.core.strings import Strings
from stoker.formats.kaldi.egs.columns import MatrixColumn, SupervisionColumn, columns_of
from stoker.formats.kaldi.egs.folders import EgsTables, find_tables
from stoker.formats.kaldi.egs.relabel import output_shift
from stoker.formats.kaldi.egs.scan import EgScan, index_archives, index_scripts
from stoker.formats.kaldi.egs.shapes import shapes_from
from stoker.formats.kaldi.egs.supervision import collate
from stoker.formats.kaldi.inputs import TableFiles, record_starts, spooled, stamped
from stoker.formats.kaldi.script import ScriptBlock, read_scripts
from stoker.io.files import Files, PathLike
from stoker.io.index import Index, Portable
from stoker.source.base import Derived, Source
from stoker.source.sequential import TABLE_BYTES
from stoker.source.table import Table, language_groups
from stoker.source.traits import Traits, Varies


def read_egs(
    egs: PathLike,
    *,
    subset: str | None = None,
    frame_shifts: Sequence[int] | None = None,
    allow_commands: bool = False,
) -> Source:
    """Return Kaldi's egs, plain or chain, with a stream for each of their inputs and outputs.

    `egs` is an rspecifier, a path or glob, or an egs directory, where `subset` may name a set such as
    `valid_diagnostic` or `heldout_subset`. Merged egs are taken apart. A batch holds egs of one shape and
    language. A chain output arrives as a `Supervision`.
    Multilingual egs have the stream `output`; its name in each row is in `batch.corpus`, and the language's
    weight in `batch.weights`.

    With `frame_shifts`, such as `(0, 1, 2)`, epoch after epoch takes the next shift of chain egs, as Kaldi's
    training does. The inputs then keep just the rows that all shifts have, so that each row keeps its
    place relative to the outputs. Commands inside an scp run only with `allow_commands`.
    """
    shifts = None if frame_shifts is None else tuple(map(operator.index, frame_shifts))
    if shifts == ():
        raise ValueError("frame_shifts needs at least one shift")
    tables = find_tables(egs, subset)
    inputs = stamped([*tables.names, *tables.outputs, *tables.weights])
    files = _EgFiles(
        tables.form, inputs, permissive=tables.permissive, allow_commands=allow_commands, tables=tables
    )
    source = files.source(tables.names[0])
    traits = Traits(Varies.VALUES if len({*(shifts or ())}) > 1 else Varies.NOTHING)
    return Derived(partial(_shifted, shifts), source, traits) if shifts else source


def _extents(index: Index) -> tuple[Array, Array]:
    fixed = np.array([shape.fixed_ends[-1] for shape in shapes_from(index.facts["shapes"])], np.int64)
    file, sizes = index.arrays["file"], index.arrays["sizes"].sum(axis=1) + fixed[index.arrays["shape"]]
    return file, record_starts(file, index.arrays["byte"], sizes)


def _check(index: Index) -> None:
    shapes, each = shapes_from(index.facts["shapes"]), (len(index.ids),)
    left, payloads = index.require_places("byte"), len(shapes[0].fixed_ends)
    index.require("shape", np.int64, each, 0, len(shapes) - 1)
    index.require("spooled", np.int64, each, -1, -1)
    index.require("sizes", np.int32, (*each, payloads), 0, left[:, None])
    if "language" in index.arrays:
        index.require("language", np.int64, each, 0, len(index.facts["languages"]) - 1)
    if "weight" in index.arrays:
        index.require("weight", np.float32, each)
    for shape in shapes:
        if not (type(shape.group) is int and type(shape.output) is str):
            raise ValueError("its shapes are damaged")
        if not all(0 <= stream.rows <= index.files.sizes.max() for stream in shape.streams.values()):
            raise ValueError("its egs have more rows than their files have bytes")
    _table(index)  # Its lookups fail on any other damage.


@dataclass(frozen=True, eq=False, kw_only=True)
class _EgFiles(TableFiles):
    """Tables of egs. Any tables of their names and weights follow them among the inputs."""

    portable = Portable("egs", 1, _check, _extents)

    tables: EgsTables

    def options(self) -> tuple[object, ...]:
        return len(self.tables.outputs), len(self.tables.weights)

    def listed(self) -> tuple[Strings, list[ScriptBlock]]:
        return read_scripts(spooled(stamped(self.tables.names)), self.allow_commands)

    def build_index(self) -> Index:
        if self.form == "ark":
            index = index_archives(self.inputs, self.permissive)
        else:
            index = index_scripts(*self.listed(), self.tables)
        if not len(index.ids):
            raise StokerError(f"{self.tables.names[0]} holds no egs that can be read")
        return index

    def table(self, index: Index) -> Table:
        return _table(index)

    def _block_indexes(self) -> Iterator[Index]:
        scan = EgScan(in_place=False)
        for file, name in enumerate(self.inputs.paths):
            egs = scan.walk(self.inputs, file, permissive=self.permissive, number=0)
            while True:
                block = bytearray()
                while len(block) < TABLE_BYTES and (eg := next(egs, None)):
                    block += eg
                if not block:
                    break
                yield scan.index(Files.in_memory(name, np.frombuffer(block, np.uint8)))
                scan.clear()

    def blocks(self) -> Iterator[Table]:
        streams = None
        for index in self._block_indexes():
            table = _table(index)
            if (streams := streams or table.streams) != table.streams:
                raise StokerError(
                    f"{index.files.paths[0]} has wider targets from the eg {table.ids[0]!r} on than "
                    "its first egs have. Write the egs to a file and read that."
                )
            yield table


def _table(index: Index) -> Table:
    shapes, arrays = shapes_from(index.facts["shapes"]), index.arrays
    groups = np.array([shape.group for shape in shapes], np.int64)[arrays["shape"]]
    corpus = None
    if "language" in arrays:
        languages = Strings.of(index.facts["languages"])
        corpus = languages.take(arrays["language"])
        groups ^= language_groups(languages)[arrays["language"]]
    elif any(shape.output != "output" for shape in shapes):
        corpus = Strings.of(shape.output for shape in shapes).take(arrays["shape"])
    return Table(
        index.ids,
        columns_of(index, shapes),
        groups=groups,
        corpus=corpus,
        weights=arrays.get("weight"),
        faults=index.faults,
        left_out={"unreadable": index.facts["left_out"]} if index.facts["left_out"] else {},
    )


def _shifted(shifts: tuple[int, ...], table: Table, seed: EpochSeed) -> Table:
    """Return the egs with this epoch's shift. Kaldi moves the inputs' t, which here moves their window."""
    outputs = [column for column in table.columns.values() if isinstance(column, SupervisionColumn)]
    if not outputs and any(stream.collate is collate for stream in table.streams.values()):
        raise StokerError("egs with frame_shifts differ in every epoch, so they cannot be cached")
    if not outputs:
        raise StokerError("frame_shifts is for chain egs: in plain egs, the targets move with the inputs")
    # How far the inputs move against the outputs, for each shape and shift.
    moves = np.array(
        [[shift - output_shift(shift, layout.step) for shift in shifts] for layout in outputs[0].layouts]
    )
    latest, earliest = moves.max(axis=1), moves.min(axis=1)
    columns = dict(table.columns)
    for name, column in table.columns.items():
        if isinstance(column, SupervisionColumn):
            columns[name] = column.with_less_context(latest.tolist())
        elif name != "ivector":
            if not isinstance(column, MatrixColumn) or any(
                layout.step != 1 or layout.rows <= lost
                for layout, lost in zip(column.layouts, latest - earliest, strict=True)
            ):
                raise StokerError(f"frame_shifts needs {name!r} to be dense, with a row for each frame")
            columns[name] = column.cropped(latest - moves[:, seed.epoch % len(shifts)], latest - earliest)
    return replace(table, columns=columns)
