"""From a destination's name to the writers of each part, and what must not be in their way."""

import itertools
import mmap
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from stoker.core.errors import StokerError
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
from stoker.formats.registry import Format, format_named, formats
from stoker.formats.writing import Part, Writer
from stoker.io.publishing import PLACEHOLDER, refuse_overwriting
from stoker.jobs.tasks import refuse_leftover
from stoker.source.table import Table

Streams = Mapping[str, Stream]

_PLAIN_ENDINGS = (".txt", ".bin")  # After a stated format, these also name a file. `corpus-17.0` is a folder.


@dataclass(frozen=True)
class Destination:
    row: Format
    kind: type[Writer]
    first: Part
    table: WriteSpecifier | None = None  # If a wspecifier names the files.

    @classmethod
    def parse(cls, name: str, form: str | None, parts: int, compress: bool) -> "Destination":
        if is_url(name):
            raise ValueError("stoker writes to local or mounted folders only; upload the result afterwards")
        if is_specifier(name):
            return cls._of_wspecifier(name, parts, compress)
        prefix, colon, rest = name.partition(":")
        form, name = (prefix, rest) if colon and format_named(prefix) else (form, name)
        stem, ending = os.path.splitext(os.path.expanduser(name))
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
        if (
            not row.ending
            or ending.lower() not in (row.ending, *_PLAIN_ENDINGS)
            or os.path.isdir(stem + ending)
        ):
            stem, ending = os.path.join(stem + ending, ""), row.ending or ""
        return cls(row, kind, Part(stem, ending, count=parts, compress=compress))

    @classmethod
    def _of_wspecifier(cls, name: str, parts: int, compress: bool) -> "Destination":
        table = parse_wspecifier(name)
        stem, ending = os.path.splitext(table.archive or "")
        target = cls(Format(), KaldiWriter, Part(stem, ending, count=parts, compress=compress), table)
        if table.archive is None or (parts > 1 and not target.writes_files):
            raise ValueError(
                f"cannot write {name!r}: name an archive, which for several parts must be a file"
            )
        if compress and table.text:
            raise ValueError("a text archive cannot be compressed")
        return target

    @property
    def parts(self) -> int:
        return self.first.count

    @property
    def writes_files(self) -> bool:
        names = (self.table.archive, self.table.script) if self.table else ()
        return all(parse_wxfilename(name).kind == "file" for name in names if name is not None)

    def surveyed(self, table: Table, *, whole: bool) -> "Destination":
        """Return the destination with what its writers must know about the `whole` source, or its start."""
        return replace(self, first=replace(self.first, facts=self.kind.survey(table), surveyed_all=whole))

    def writers(self, streams: Streams, number: int = 0, count: int | None = None) -> list[Writer]:
        """Return the writers of one part, by default of as many as were asked for."""
        part = replace(self.first, number=number, count=count or self.parts)
        if self.table:
            return [KaldiWriter.for_wspecifier(self.table, part, streams)]
        return self.kind.for_part(part, streams)

    def whole_lists(self, streams: Streams) -> dict[str, list[str]]:
        """Return the scps of all parts, by the name of the scp that joins them."""
        if self.parts == 1:
            return {}
        parts = [self.writers(streams, number) for number in range(self.parts)]
        return {
            whole.files["scp"]: [each[i].files["scp"] for each in parts]
            for i, whole in enumerate(self.writers(streams, count=1))
            if "scp" in whole.files
        }

    def corpora(self, streams: Streams) -> Iterator[list[str]]:
        """Yield each set of files that gets a saved index: an scp of all parts, or one file of each part."""
        parts = [self.writers(streams, number) for number in range(self.parts)]
        for i, whole in enumerate(self.writers(streams, count=1)):
            for role in filter(whole.files.__contains__, self.row.indexed):
                paths = [whole.files[role]] if role == "scp" else [each[i].files[role] for each in parts]
                if all(map(os.path.isfile, paths)):
                    yield paths

    def prepare(self, streams: Streams, inputs: Iterable[str]) -> list[str]:
        """Return the paths of all files, and make their folders. Raise if writing them would do harm."""
        writers = [writer for number in range(self.parts) for writer in self.writers(streams, number)]
        lists = self.whole_lists(streams)
        written = [*paths_of(writers), *lists]
        files = [path for path in written if not self.table or parse_wxfilename(path).kind == "file"]
        inputs, again = itertools.tee(inputs)
        refuse_overwriting(files, inputs)
        if self.first.in_folder and self.row.entry and os.path.isdir(self.first.stem):
            self._refuse_joining(again)
        if not self.table:
            for writer in self.writers(streams, count=1) if lists or self.parts == 1 else ():
                _refuse_foreign_lists(writer)
            for writer in writers if self.parts > 1 else ():
                if not os.path.exists(writer.files.get("data", "")) or "scp" not in writer.files:
                    _refuse_foreign_lists(writer)  # The scp of one part goes with its archive.
        if self.parts > 1 or not self.table:
            self._refuse_leftovers(streams, written)
        for folder in {*map(os.path.dirname, files)} - {""}:
            os.makedirs(folder, exist_ok=True)
        return written

    def _refuse_joining(self, inputs: Iterable[str]) -> None:
        """Raise if the folder holds the source's own files, so that reading it would give each record twice."""
        folder = Path(self.first.stem).resolve()
        for path in inputs:
            above = Path(path).resolve().parents if path.endswith(self.first.ending) else ()
            if folder in (above if self.row.nested else above[:1]):
                raise StokerError(f"{path} is read, and lies in the folder that is written. Write elsewhere.")

    def _refuse_leftovers(self, streams: Streams, written: Sequence[str]) -> None:
        """Raise if the files of a run with another number of parts are there."""
        single, first, second = (paths_of(self.writers(streams, *part)) for part in ((0, 1), (0, 2), (1, 2)))
        folder, names = os.path.dirname(first[0]), {*map(os.path.basename, written)}
        patterns = [*map(_any_number, [*single, *first], [*single, *second]), self.kind.shared_names]
        pattern = "|".join(filter(None, patterns))
        for name in sorted(os.listdir(folder or ".")) if os.path.isdir(folder or ".") else ():
            if name not in names and re.fullmatch(pattern, name):
                refuse_leftover(os.path.join(folder, name))

    @contextmanager
    def opened(self, writers: Sequence[Writer]) -> Iterator[None]:
        """Open the writers' files and pipes. The files appear when the block ends without error."""
        with TableOutputs(len(writers)) as outputs:
            for writer in writers:
                writer.open(
                    lambda name: outputs.open(parse_wxfilename(name) if self.table else Place("file", name))
                )
            yield
            for writer in writers:
                writer.finish()


def paths_of(writers: Iterable[Writer]) -> list[str]:
    return [path for writer in writers for path in writer.files.values()]


def _any_number(first: str, second: str) -> str:
    r"""Return a pattern for the name of a file in any part, from its paths in the first two.

    >>> _any_number("out/a7-000000.tar", "out/a7-000001.tar")
    'a7\\-\\d{6,}\\.tar'
    """
    pairs = zip(*(re.split(r"(\d+)", os.path.basename(path)) for path in (first, second)), strict=True)
    return "".join(re.escape(a) if a == b else rf"\d{{{len(a)},}}" for a, b in pairs)


def _refuse_foreign_lists(writer: Writer) -> None:
    for role, line in writer.own_lines().items():
        path = writer.files[role]
        if not (os.path.isfile(path) and os.path.getsize(path)):
            continue
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            foreign = bool(re.search(rb"(?m)^(?!(?:%s)?$)" % line, text))
            if foreign and text[: len(PLACEHOLDER)] != PLACEHOLDER:
                raise StokerError(
                    f"{path} lists other files or labels than an earlier run would, and would be replaced. "
                    "Remove it, or write elsewhere."
                )
