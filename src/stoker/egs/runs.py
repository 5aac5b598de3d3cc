"""One run of a command: the tables that it reads and writes, and its account of what it left out."""

import logging
import os
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self, TypeVar

from stoker.egs.lookup import Lookup
from stoker.formats.kaldi.cursor import Cursor
from stoker.formats.kaldi.egs.outline import Eg, Kind
from stoker.formats.kaldi.egs.parse import EgParser
from stoker.formats.kaldi.egs.writer import EgsWriter
from stoker.formats.kaldi.reading import TableReader
from stoker.formats.kaldi.specifiers import (
    Range,
    ReadSpecifier,
    parse_rxfilename,
)
from stoker.formats.kaldi.writing import TableOutputs
from stoker.io.publishing import refuse_overwriting

T = TypeVar("T")
log = logging.getLogger("stoker")

_MOST_NAMED = 10


class Summary:
    """The numbers of records `read` and `written`, and of those `skipped` for each reason."""

    def __init__(self) -> None:
        self.read = self.written = 0
        self.skipped: Counter[str] = Counter()

    def __repr__(self) -> str:
        return f"Summary(read={self.read}, written={self.written}, skipped={dict(self.skipped)})"

    def skip(self, key: bytes, reason: str) -> None:
        """Count a record as skipped, and name the first few for each reason."""
        self.skipped[reason] += 1
        if self.skipped[reason] <= _MOST_NAMED:
            log.warning("skipping %s: %s", key.decode(errors="replace"), reason)

    def finish(self) -> Self:
        """Warn of what was skipped, and return the summary."""
        if reasons := "; ".join(f"{count} {reason}" for reason, count in self.skipped.items() if count):
            log.warning("skipped %d (read %d): %s", self.skipped.total(), self.read, reasons)
        return self


class Run(ExitStack):
    """Opens a command's tables. Its outputs appear when the block ends well, unless they would destroy an input.

    Only a table of egs may be written over, and only as a whole: its archives and its scp.
    """

    def __init__(self, *destinations: str, allow_commands: bool = False) -> None:
        super().__init__()
        self.summary, self._allow_commands = Summary(), allow_commands
        self._tables: list[TableReader[Any]] = []
        self._files: list[str] = []
        with ExitStack() as opening:  # If one cannot be opened, the others are dropped.
            outputs = opening.enter_context(TableOutputs(len(destinations)))
            self.writers = [
                EgsWriter(name, outputs, allow_commands=allow_commands, skipped=self.summary.skipped)
                for name in destinations
            ]
            self.push(opening.pop_all())
        self.push(lambda kind, *_: None if kind else self._guard())

    def _guard(self) -> None:
        places = [place for writer in self.writers for place in writer.specifier.places]
        outputs = [place.target for place in places if place.kind == "file"]
        replaced = {*map(os.path.realpath, outputs)}
        refuse_overwriting(outputs, self._files)
        for table in self._tables:
            whole = isinstance(table.parse, EgParser) and {*map(os.path.realpath, table.paths)} <= replaced
            refuse_overwriting(outputs, () if whole else table.paths)

    def file(self, name: str) -> str:
        """Note and return the name of another input, such as a model."""
        self._files.append(parse_rxfilename(name := os.fspath(name)).target)
        return name

    def read(
        self,
        table: str | ReadSpecifier,
        parse: Callable[[Cursor], T],
        crop: Callable[[T, Range], T] | None = None,
    ) -> TableReader[T]:
        """Return a table to read in order. The faults that it forgives count as skipped."""
        reader = TableReader(
            table, parse, allow_commands=self._allow_commands, skipped=self.summary.skipped, crop=crop
        )
        self._tables.append(self.enter_context(reader))
        return reader

    def look_up(
        self, table: str, parse: Callable[[Cursor], T], crop: Callable[[T, Range], T] | None = None
    ) -> Lookup[T]:
        reader = self.read(table, parse, crop)
        reader.skipped = Counter()  # A record that needs what is unreadable is counted itself.
        return self.enter_context(Lookup(reader))

    def egs(self, table: str | ReadSpecifier, kind: Kind | None) -> TableReader[Eg]:
        if kind not in (None, "plain", "chain"):
            raise ValueError(f"kind must be 'plain', 'chain' or None, not {kind!r}")
        reader = self.read(table, EgParser(kind))
        for writer in self.writers:
            writer.origin = reader.name
        return reader
