"""The text of CTF records: reading it once for all streams, and saying what is wrong with it."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Bytes, Ints, offsets_of
from stoker.core.errors import FormatError
from stoker.core.strings import Strings, decode
from stoker.formats.ctf import grammar
from stoker.io.files import Files
from stoker.source.column import Memo


class Located(NamedTuple):
    """Sample `j` of field `f` in the `i`th record is the text within `spans[firsts[f, i] + j]`."""

    text: Bytes
    firsts: Ints
    spans: Ints


@dataclass(frozen=True, eq=False)
class CtfText:
    """The arrays have an item for each record, except for `names`, `fields` and `modes`."""

    files: Files
    ids: Strings
    file: Array
    offsets: Ints
    sizes: Ints
    first_lines: Ints
    damaged: Bytes  # Whether some samples are to be left out.
    modes: Ints
    names: Bytes
    fields: Array
    lengths: list[Ints]  # For each field.

    def located(self, records: Ints, memo: Memo) -> Located:
        """Return the samples of these records. Streams that ask for the same ones share the work."""
        return memo.shared((self, records.tobytes()), lambda: self._locate(records))

    def _locate(self, records: Ints) -> Located:
        from stoker.formats.ctf._kernels import locate

        text, bounds = self._read(records)
        counts = offsets_of(np.concatenate([lengths[records] for lengths in self.lengths]))
        firsts = np.array([counts[f * len(records) :][: len(records) + 1] for f in range(len(self.fields))])
        spans = memory.empty((int(counts[-1]), 2), np.int64)
        failed = locate(text, bounds, self.names, self.fields.copy(), self.damaged[records], firsts, spans)
        if failed >= 0:
            raise self.fault(int(records[failed]))
        return Located(text, firsts, spans)

    def _read(self, records: Ints) -> tuple[Bytes, Ints]:
        files = self.file[records].astype(np.int64)
        return grammar.read_padded(self.files, files, self.offsets[records], self.sizes[records])

    def fault(self, record: int) -> FormatError:
        """Return the first thing that is wrong with a record."""
        from stoker.formats.ctf._kernels import scan

        text, (at, end) = self._read(np.array([record]))
        runs, counts = np.zeros(1, grammar.RUN), np.zeros((len(self.fields), 1), np.int32)
        found, mode = np.zeros(1, grammar.FAULT), self.modes[self.file[record]]
        fields = self.fields.copy()  # A scan adds to them.
        scan(text, at, end, mode, self.names, fields, runs, counts, found, discover=False, check=True)
        problem, position, line, field = found[0].item()
        if problem:
            words = self._in_words(problem, field, decode(text[position:end]))
        else:
            words = self._miscounted(counts[:, 0], int(runs["lines"][0]))
        if re.search(rb"\r[^\r\n]", text[at:end].data):
            words += " Lines here end in a bare carriage return: save the file with LF or CRLF."
        file, key = self.files.paths[self.file[record]], self.ids[record] or None
        return FormatError(words, file=file, line=self.first_lines[record] + line, key=key)

    def _name(self, field: int) -> str:
        return decode(self.names[self.fields["name_start"][field] : self.fields["name_end"][field]])

    def _in_words(self, problem: int, field: int, rest: str) -> str:
        line = rest.partition("\n")[0].strip()
        if problem == grammar.STRAY_TEXT:
            stray = line.partition("|")[0].strip()[:40]
            return f"the text {stray!r} is outside any field. Fields start with '|name', comments with '|#'."
        if problem == grammar.NO_NAME:
            return f"a field's name must follow its bar directly, but found {line[:40]!r}."
        name, dim = self._name(field), self.fields["dim"][field]
        tokens = re.split(r"[ \t\r]+", rest.partition("\n")[0].partition("|")[0].strip(" \t\r"))
        if problem == grammar.TOO_MANY:
            return f"field {name!r} has {len(tokens)} values, but its dimension is {dim}."
        if problem == grammar.BAD_INDEX:
            return f"field {name!r} has the entry {tokens[0][:40]!r}, but its indices go from 0 to {dim - 1}."
        if problem == grammar.BAD_PAIR:
            return f"field {name!r} is sparse, so expected index:value, but found {tokens[0][:40]!r}."
        return f"field {name!r} is dense, so expected a number, but found {tokens[0][:40]!r}."

    def _miscounted(self, counts: Array, lines: int) -> str:
        if counts.max() > lines:
            name, where = self._name(int(counts.argmax())), "1 line" if lines == 1 else f"{lines} lines"
            return f"field {name!r} occurs {counts.max()} times in {where}. A line holds one sample of each."
        if counts.min() == 0:
            return (
                f"this sequence has no field {self._name(int(counts.argmin()))!r}, but every sequence "
                "needs a sample of every stream. Add one, or choose the streams to read."
            )
        return "this sequence is no longer as it was when the file was indexed. Open the source again."
