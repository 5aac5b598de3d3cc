"""From a destination's name to the writers of each part."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from stoker.core.stream import Stream
from stoker.core.urls import is_url
from stoker.formats.kaldi.specifiers import (
    Place,
    WriteSpecifier,
    is_specifier,
    parse_wspecifier,
    parse_wxfilename,
)
from stoker.formats.kaldi.tables.writer import KaldiWriter
from stoker.formats.kaldi.writing import TableOutputs
from stoker.formats.registry import BUILT_IN, Format, format_named, formats
from stoker.formats.writing import Part, Writer
from stoker.io.publishing import refuse_overwriting
from stoker.jobs import guards
from stoker.source.table import Table

Streams = Mapping[str, Stream]

_PLAIN_ENDINGS = (".txt", ".bin")  # After a stated format, these also name a file. `corpus-17.0` is a folder.


@dataclass(frozen=True)
class Destination:
    """Files that are named after a stem: those of the `first` part, and their like for the others."""

    row: Format
    kind: type[Writer]
    first: Part

    @property
    def count(self) -> int:
        return self.first.count

    @property
    def writes_files(self) -> bool:
        return True

    def surveyed(self, table: Table, *, whole: bool) -> "Destination":
        """Return the destination with what its writers must know about the `whole` source, or its start."""
        return replace(self, first=replace(self.first, facts=self.kind.survey(table), surveyed_all=whole))

    def writers(self, streams: Streams, number: int = 0, count: int | None = None) -> list[Writer]:
        """Return the writers of one part, by default of as many as were asked for."""
        return self._writers_of(replace(self.first, number=number, count=count or self.count), streams)

    def writers_by_part(self, streams: Streams) -> list[list[Writer]]:
        return [self.writers(streams, number) for number in range(self.count)]

    def _writers_of(self, part: Part, streams: Streams) -> list[Writer]:
        return self.kind.for_part(part, streams)

    def _place(self, name: str) -> Place:
        return Place("file", name)

    def whole_lists(self, streams: Streams) -> dict[str, list[str]]:
        """Return the scps of all parts, by the name of the scp that joins them."""
        if self.count == 1:
            return {}
        by_part = self.writers_by_part(streams)
        return {
            whole.files["scp"]: [each[i].files["scp"] for each in by_part]
            for i, whole in enumerate(self.writers(streams, count=1))
            if "scp" in whole.files
        }

    def readers(self, streams: Streams) -> Iterator[Callable[[], object]]:
        """Yield what opens each set of files that gets a saved index: an scp of all parts, or a file of each."""
        by_part = self.writers_by_part(streams)
        for i, whole in enumerate(self.writers(streams, count=1)):
            row, first = BUILT_IN[whole.read_as] if whole.read_as else self.row, by_part[0][i].files
            for role in filter(first.__contains__, row.indexed):
                paths = [whole.files[role]] if role == "scp" else [each[i].files[role] for each in by_part]
                if all(map(os.path.isfile, paths)):
                    yield partial(
                        row.load("reader"), paths, **{key: first[key] for key in first.keys() & row.options}
                    )

    def prepare(self, streams: Streams, inputs: Iterable[str]) -> list[str]:
        """Return the paths of all files, and make their folders. Raise if writing them would do harm."""
        writers = [writer for own in self.writers_by_part(streams) for writer in own]
        written = [*paths_of(writers), *self.whole_lists(streams)]
        files = [path for path in written if self._place(path).kind == "file"]
        inputs, again = itertools.tee(inputs)
        refuse_overwriting(files, inputs)
        if self.first.in_folder and self.row.entry and os.path.isdir(self.first.stem):
            alike = (path for path in again if path.endswith(self.first.ending))
            guards.refuse_joining(self.first.stem, alike, nested=self.row.nested)
        self._refuse_others(streams, writers, set(written))
        for folder in {*map(os.path.dirname, files)} - {""}:
            os.makedirs(folder, exist_ok=True)
        return written

    def _refuse_others(self, streams: Streams, writers: list[Writer], written: set[str]) -> None:
        """Raise for lists that the user has not named and would lose, and for the files of other runs."""
        # The scp of one part goes with its archive.
        lone = [each for each in writers if not ("scp" in each.files and os.path.exists(each.files["data"]))]
        for writer in [*self.writers(streams, count=1), *lone]:
            for role, line in writer.own_lines().items():
                if writer.files[role] in written:
                    guards.refuse_foreign_list(writer.files[role], line)
        self._refuse_leftovers(streams, written)

    def _refuse_leftovers(self, streams: Streams, written: set[str]) -> None:
        """Raise if the files of a run with another number of parts are there."""
        single = paths_of(self.writers(streams, count=1))
        first, second = (paths_of(self.writers(streams, number, count=2)) for number in (0, 1))
        patterns = [*map(guards.any_number, [*single, *first], [*single, *second]), self.kind.shared_names]
        guards.refuse_leftovers(os.path.dirname(first[0]) or os.curdir, filter(None, patterns), written)

    @contextmanager
    def opened(self, writers: Sequence[Writer]) -> Iterator[None]:
        """Open the writers' files and pipes. The files appear when the block ends without error."""
        with TableOutputs(len(writers)) as outputs:
            for writer in writers:
                writer.open(lambda name: outputs.open(self._place(name)))
            yield
            for writer in writers:
                writer.finish()


@dataclass(frozen=True)
class _Specified(Destination):
    """What a Kaldi wspecifier names: files, commands or standard output. As from `copy-feats`, nothing else."""

    table: WriteSpecifier

    @property
    def writes_files(self) -> bool:
        return all(place.kind == "file" for place in self.table.places)

    def _writers_of(self, part: Part, streams: Streams) -> list[Writer]:
        return [KaldiWriter.for_wspecifier(self.table, part, streams)]

    def _place(self, name: str) -> Place:
        return parse_wxfilename(name)

    def _refuse_others(self, streams: Streams, writers: list[Writer], written: set[str]) -> None:
        if self.count > 1:
            self._refuse_leftovers(streams, written)


def parse_destination(name: str, form: str | None, *, count: int, compress: bool) -> Destination:
    """Return what a path, `FORMAT:PATH` or a wspecifier names."""
    if is_url(name):
        raise ValueError("stoker writes to local or mounted folders only; upload the result afterwards")
    if is_specifier(name):
        return _specified(name, count=count, compress=compress)
    prefix, colon, rest = name.partition(":")
    form, name = (prefix, rest) if colon and format_named(prefix) else (form, name)
    stem, ending = os.path.splitext(path := os.path.expanduser(name))
    if ending.lower() in (".scp", ".gz", ".tgz", ".mlf", ".states"):
        raise ValueError(
            f"name the archive, not {name!r}: its lists are written beside it, and none is zipped"
        )
    form = form or next((key for key, row in formats() if row.ending == ending.lower()), "")
    if not ((row := format_named(form)) and row.writer):
        written = {key: row.ending for key, row in formats() if row.writer}
        endings = ", ".join(filter(None, written.values()))
        raise ValueError(
            f"cannot tell the format of {name!r}: end it in one of {endings}, or name one of {list(written)}"
        )
    kind = row.load("writer")
    if compress and not kind.compresses:
        raise ValueError("compress is for Kaldi matrices")
    if not row.ending or ending.lower() not in (row.ending, *_PLAIN_ENDINGS) or os.path.isdir(path):
        stem, ending = os.path.join(path, ""), row.ending or ""
    return Destination(row, kind, Part(stem, ending, count=count, compress=compress))


def _specified(name: str, *, count: int, compress: bool) -> Destination:
    table = parse_wspecifier(name)
    stem, ending = os.path.splitext(table.archive or "")
    target = _Specified(Format(), KaldiWriter, Part(stem, ending, count=count, compress=compress), table)
    if table.archive is None or (count > 1 and not target.writes_files):
        raise ValueError(f"cannot write {name!r}: name an archive, which for several parts must be a file")
    if compress and table.text:
        raise ValueError("a text archive cannot be compressed")
    return target


def paths_of(writers: Iterable[Writer]) -> list[str]:
    return [path for writer in writers for path in writer.files.values()]
