"""`read_kaldi`."""

import hashlib
import itertools
import operator
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from stoker.core.arrays import first_true
from stoker.core.checks import check_choice
from stoker.core.errors import FormatError
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.formats.kaldi.grammar import EXPECTED
from stoker.formats.kaldi.inputs import (
    blocks_from,
    inputs_named,
    is_command,
    is_sequential,
    is_single_use,
    spooled,
    stamped,
)
from stoker.formats.kaldi.model import read_transition_model
from stoker.formats.kaldi.script import ScriptBlock, read_scripts, split_places
from stoker.formats.kaldi.specifiers import specifier_of
from stoker.formats.kaldi.tables import codes as c
from stoker.formats.kaldi.tables.archive import index_archives, stream_archive
from stoker.formats.kaldi.tables.listed import index_listed
from stoker.formats.kaldi.tables.streams import Reading
from stoker.io.files import Files, PathLike
from stoker.io.index import Index, cached_index
from stoker.source.base import Indexed, Source
from stoker.source.compose import concat
from stoker.source.sequential import SequentialSource
from stoker.source.table import Table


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
    specifiers = [
        specifier_of(table) for table in ([tables] if isinstance(tables, str | os.PathLike) else tables)
    ]
    model = None if pdfs_from is None else read_transition_model(pdfs_from)
    sources: list[Source] = []
    for (form, permissive), group in itertools.groupby(specifiers, lambda s: (s.kind, s.permissive)):
        patterns = [specifier.name for specifier in group]
        names = [name for pattern in patterns for name in inputs_named(pattern)]
        reading = Reading(kind, model, classes, permissive=permissive, allow_commands=allow_commands)
        opened = _KaldiTables(form, names, stamped(names), reading)
        reads, commands = (
            [opened.inputs, pdfs_from],
            any(map(is_command, [*names, os.fspath(pdfs_from or "")])),
        )
        if form == "ark" and any(map(is_sequential, names)):
            once = any(map(is_single_use, names))
            sources.append(
                SequentialSource(
                    patterns[0], opened.blocks, opened.whole, once=once, reads=reads, commands=commands
                )
            )
        else:
            index = opened.index()
            commands |= allow_commands and any(map(is_command, index.files.paths))
            sources.append(Indexed(reading.table(index), reads=[reads, index.files], commands=commands))
    return sources[0] if len(sources) == 1 else concat(sources)


def read_places(places: Strings, ids: Strings, inputs: Files) -> Table:
    """Return the matrices at places such as `feats.ark:123`, which the files `inputs` list. None is run."""

    def index() -> Index:
        split = split_places(places)
        if (i := first_true(split.commands) if split.bad is None else split.bad) is not None:
            raise FormatError(f"expected {EXPECTED}, not {places[i]!r}.", file=inputs.paths[0], key=ids[i])
        paths, numbers = split.paths.unique()
        block = ScriptBlock(0, ids, numbers, split.offsets, split.ranges)
        return index_listed(paths, [block], c.MATRIX, permissive=False)

    content = [
        hashlib.sha256(array.data).hexdigest() for strings in (places, ids) for array in strings.pack()
    ]
    return Reading("matrix").table(cached_index(("kaldi places", *content), inputs, index))


@dataclass(frozen=True, eq=False)
class _KaldiTables:
    """Archives, or lists, that are read as one table."""

    form: str
    names: list[str]
    inputs: Files
    reading: Reading

    def whole(self) -> Table:
        return self.reading.table(self.index())

    def index(self) -> Index:
        reading = self.reading
        options = ("kaldi", self.form, reading.code, reading.permissive, reading.allow_commands)
        return cached_index(options, self.inputs, self._index)

    def _index(self) -> Index:
        files, reading = spooled(self.inputs), self.reading
        if self.form == "ark":
            return index_archives(files, reading.code, reading.permissive)
        return index_listed(*read_scripts(files, reading.allow_commands), reading.code, reading.permissive)

    def blocks(self) -> Iterator[Table]:
        reading, kind = self.reading, self.reading.code
        stream: Stream | None = None
        unsized: list[Index] = []
        for name in self.names:
            for index in stream_archive(name, blocks_from(name), kind, reading.permissive):
                kind = index.facts["kind"]
                if kind == c.POSTERIOR and not (reading.model or reading.classes):
                    unsized.append(index)  # Their dimension is known only at the end.
                    continue
                table = reading.table(index, stream)
                stream = table.streams["data"]
                yield table
        if unsized:
            classes = max(index.facts["most_columns"] for index in unsized)
            stream = replace(reading.table(unsized[0]).streams["data"], shape=(classes,))
            yield from (reading.table(index, stream) for index in unsized)
