"""`read_egs`."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from stoker.core.errors import StokerError
from stoker.core.seeds import EpochSeed
from stoker.core.strings import Strings
from stoker.formats.kaldi.egs.columns import MatrixColumn, SupervisionColumn, columns_of
from stoker.formats.kaldi.egs.folders import EgsTables, find_tables
from stoker.formats.kaldi.egs.parse import EgParser
from stoker.formats.kaldi.egs.relabel import output_shift
from stoker.formats.kaldi.egs.scan import Scan, index_archives, index_scripts, walk
from stoker.formats.kaldi.egs.shapes import Shapes, shapes_from
from stoker.formats.kaldi.inputs import is_command, is_sequential, is_single_use, stamped
from stoker.io.files import Files, PathLike
from stoker.io.index import Index, cached_index
from stoker.source.base import Derived, Indexed, Source
from stoker.source.sequential import TABLE_BYTES, SequentialSource
from stoker.source.table import Table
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
    names = [*tables.names, *tables.outputs, *tables.weights]
    opened = _Egs(tables, stamped([*names, names[0]]), allow_commands)  # The last is a spare, for the spool.
    source: Source
    if tables.form == "ark" and any(map(is_sequential, names)):
        once, commands = any(map(is_single_use, names)), any(map(is_command, names))
        source = SequentialSource(
            names[0], opened.blocks, opened.whole, once=once, reads=opened.inputs, commands=commands
        )
    else:
        index = opened.index()
        commands = any(map(is_command, [*names, *(index.files.paths if allow_commands else ())]))
        source = Indexed(_table(index), reads=(opened.inputs, index.files), commands=commands)
    traits = Traits(Varies.VALUES if len({*(shifts or ())}) > 1 else Varies.NOTHING)
    return Derived(partial(_shifted, shifts), source, traits) if shifts else source


@dataclass(frozen=True, eq=False)
class _Egs:
    tables: EgsTables
    inputs: Files
    allow_commands: bool

    def whole(self) -> Table:
        return _table(self.index())

    def index(self) -> Index:
        if self.tables.form == "ark":
            build = partial(index_archives, self.inputs, self.tables.permissive)
        else:
            build = partial(index_scripts, self.tables, self.allow_commands)
        index = cached_index(("egs", self.tables, self.allow_commands), self.inputs, build)
        if not len(index.ids):
            raise StokerError(f"{self.tables.names[0]} holds no egs that can be read")
        return index

    def blocks(self) -> Iterator[Table]:
        shapes, parser, streams = Shapes(), EgParser(), None
        for file in range(len(self.tables.names)):
            for index in _indexed_blocks(self.inputs, file, self.tables.permissive, shapes, parser):
                table = _table(index)
                if (streams := streams or table.streams) != table.streams:
                    raise StokerError(
                        f"{self.tables.names[file]} has wider targets from the eg {table.ids[0]!r} on than "
                        "its first egs have. Write the egs to a file and read that."
                    )
                yield table


def _indexed_blocks(
    inputs: Files, file: int, permissive: bool, shapes: Shapes, parser: EgParser
) -> Iterator[Index]:
    """Yield the egs of one archive in blocks, each kept in memory."""
    scan, kept = Scan(shapes, parser, in_place=False), bytearray()

    def block() -> Index:
        return scan.index(Files.in_memory(inputs.paths[file], np.frombuffer(kept, np.uint8)))

    for key, eg, cursor in walk(inputs, file, parser, scan.forgive if permissive else None):
        kept += scan.add(key, eg, cursor, 0)
        if len(kept) >= TABLE_BYTES:
            yield block()
            scan, kept = Scan(shapes, parser, in_place=False), bytearray()
    if kept:
        yield block()


def _table(index: Index) -> Table:
    shapes, arrays = shapes_from(index.facts["shapes"]), index.arrays
    groups = np.array([shape.group for shape in shapes], np.int64)[arrays["shape"]]
    corpus = None
    if "language" in arrays:
        languages = Strings.of(index.facts["languages"])
        corpus = languages.take(arrays["language"])
        groups ^= languages.hashes(EpochSeed().key("language")).view(np.int64)[arrays["language"]]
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


def _shifted(shifts: tuple[int, ...], table: Table, draw: EpochSeed) -> Table:
    """Return the egs with this epoch's shift. Kaldi moves the inputs' t, which here moves their window."""
    outputs = [column for column in table.columns.values() if isinstance(column, SupervisionColumn)]
    if not outputs:
        raise StokerError("frame_shifts is for chain egs: in plain egs, the targets move with the inputs")
    # How far the inputs move against the outputs, for each shape and shift.
    moves = np.array(
        [[shift - output_shift(shift, part.step) for shift in shifts] for part in outputs[0].parts]
    )
    latest, earliest = moves.max(axis=1), moves.min(axis=1)
    columns = dict(table.columns)
    for name, column in table.columns.items():
        if isinstance(column, SupervisionColumn):
            columns[name] = column.with_less_context(latest.tolist())
        elif name != "ivector":
            if not isinstance(column, MatrixColumn) or any(
                part.step != 1 or part.rows <= lost
                for part, lost in zip(column.parts, latest - earliest, strict=True)
            ):
                raise StokerError(f"frame_shifts needs {name!r} to be dense, with a row for each frame")
            columns[name] = column.cropped(latest - moves[:, draw.epoch % len(shifts)], latest - earliest)
    return replace(table, columns=columns)
