"""One pass over CTF files, in blocks and on all threads, that finds the sequences and surveys the fields."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from stoker.core.arrays import Array, Ints, first_true, offsets_of
from stoker.core.errors import FormatError
from stoker.core.strings import Strings, decode
from stoker.core.threads import map_threads
from stoker.formats.cbf.layout import MAGIC
from stoker.formats.ctf import grammar
from stoker.formats.ctf.grammar import FAULT, IDS, MARGIN, NO_IDS, RUN, SKIPPED_IDS, KnownField
from stoker.formats.text_blocks import TextBlock, scan_blocks
from stoker.io.files import Files
from stoker.io.lines import refuse_wide_text

BLOCK_BYTES = 1 << 22
MOST_FIELDS = 1000

_HEAD_BYTES = 1 << 12
_LINE_END = re.compile(b"\n")
_RUNS_AT_ONCE = 1 << 16
_COUNTS_AT_ONCE = 1 << 20
_NAMES = re.compile(r"\|([^ \t\r|#][^ \t\r|]*)")


class _LineRuns(NamedTuple):
    """The runs in some lines. The first two may belong to a sequence that began earlier."""

    file: int
    all_lines: int
    starts: Ints
    first_lines: Array
    data_lines: Array
    errors: Array
    ids: Strings | None
    counts: dict[str, Array]
    surveys: dict[str, Array]


@dataclass(frozen=True)
class ScannedSequences:
    """All that a scan has found. The arrays have an item for each sequence."""

    ids: Strings
    file: Array
    offsets: Ints
    sizes: Ints
    first_lines: Ints  # From 1.
    lines: Array  # Those with a field.
    errors: Array
    counts: dict[str, Array]  # The good samples of each field.
    surveys: dict[str, Array]  # A `FIELD` from each scan that has the field.
    modes: Ints  # For each file.


@dataclass(frozen=True)
class CtfScanner:
    files: Files
    fields: Mapping[str, KnownField]
    _: KW_ONLY
    discover: bool  # Whether all fields are wanted, rather than only `fields`.
    check: bool  # Whether every value is parsed.
    skip_ids: bool
    one_hot: bool  # Whether it matters which fields are one-hot.

    def run(self) -> ScannedSequences:
        modes = map_threads(self._mode, range(len(self.files)))
        blocks = scan_blocks(partial(self._scan_block, modes), self.files, len(self.files), BLOCK_BYTES)
        return self._sequences([lines for block in blocks for lines in block], np.array(modes))

    def _scan_block(self, modes: list[int], block: TextBlock) -> list[_LineRuns]:
        return list(self._runs(block, modes[block.file]))

    def _mode(self, file: int) -> int:
        """Return what the file's first line with data says about ids."""
        head, name = self.files.read_range(file, 0, 64), self.files.paths[file]
        if head.tobytes().startswith(MAGIC):
            raise FormatError("this is CNTK's binary format. Read it with read_cbf.", file=name)
        if head.tobytes().startswith(b"\x1f\x8b"):
            raise FormatError("this file is gzipped, but CTF is read in place. Unpack it first.", file=name)
        refuse_wide_text(head, name)
        start, size = 0, _HEAD_BYTES
        while start < self.files.sizes[file]:
            for lines in self._runs(TextBlock(file, start, start + size), IDS):
                if (run := first_true(lines.data_lines > 0)) is not None:
                    has_id = lines.ids is not None and lines.ids[run] != ""
                    return SKIPPED_IDS if self.skip_ids else IDS if has_id else NO_IDS
            start, size = start + size, min(8 * size, BLOCK_BYTES)
        found = "no line has a field" if len(head) else "the file is empty"
        raise FormatError(f"expected CTF, with lines such as '|x 1 2 |y 0:1', but {found}.", file=name)

    def _runs(self, block: TextBlock, mode: int) -> Iterator[_LineRuns]:
        from stoker.formats.ctf._kernels import line_end, scan

        file, (start, stop) = block.file, block.aligned(self.files, _LINE_END)
        text, _ = grammar.read_padded(self.files, *np.array([[file], [start], [stop - start]]))
        at, end, shift = MARGIN, MARGIN + stop - start, start - MARGIN
        discover, check = self.discover, self.check
        known = {} if discover else dict(self.fields)
        while at < end:
            names, fields = grammar.pack_fields(known)
            fields["one_hot"] = self.one_hot
            room = min(end - at, _RUNS_AT_ONCE, _COUNTS_AT_ONCE // max(len(known), 1))
            runs, counts = np.empty(room, RUN), np.empty((len(known), room), np.int32)
            fault = np.zeros(1, FAULT)
            after, found, all_lines, new = scan(
                text, at, end, mode, names, fields, runs, counts, fault, discover=discover, check=check
            )
            if new >= 0:
                for name in _NAMES.findall(decode(text[new - 1 : line_end(text, new, end)])):
                    known.setdefault(name, self.fields.get(name, KnownField()))
                self._check_number(len(known), file)
                continue
            runs, at = runs[:found], after
            ids = Strings(text, runs["id_start"].copy(), runs["id_end"].copy())
            yield _LineRuns(
                file,
                all_lines,
                runs["start"] + shift,
                _compact(runs["line"]),
                _compact(runs["lines"]),
                _compact(runs["errors"]),
                ids.compact() if mode == IDS else None,
                {name: _compact(row[:found]) for name, row in zip(known, counts, strict=True)},
                {name: fields[i : i + 1] for i, name in enumerate(known)},
            )

    def _check_number(self, fields: int, file: int) -> None:
        if fields > MOST_FIELDS:
            problem = f"there are more than {MOST_FIELDS} fields. Name the ones to read with streams=[...]."
            raise FormatError(problem, file=self.files.paths[file])

    def _sequences(self, scans: list[_LineRuns], modes: Ints) -> ScannedSequences:
        """Join the runs of all scans into sequences."""
        firsts = offsets_of(np.array([len(lines.starts) for lines in scans]))
        first_lines, surveys = np.empty(firsts[-1], np.int64), dict[str, list[Array]]()
        continuing, ids = list[int](), list[Strings]()
        file, line, last_id, numbered = -1, 1, None, 0
        numbers = Strings.numbers(np.arange(sum(len(lines.starts) for lines in scans if lines.ids is None)))
        for lines, first in zip(scans, firsts.tolist(), strict=False):
            if lines.file != file:
                file, line, last_id = lines.file, 1, None
            first_lines[first : first + len(lines.starts)] = lines.first_lines.astype(np.int64) + line
            line += lines.all_lines
            for name, survey in lines.surveys.items():
                surveys.setdefault(name, []).append(survey)
            self._check_number(len(surveys), file)
            if lines.ids is None:
                own = slice(numbered, numbered := numbered + len(lines.starts))
                ids.append(Strings(numbers.data, numbers.starts[own], numbers.ends[own]))
                continue
            ids.append(lines.ids)
            for run in range(min(len(lines.ids), 2)):
                if last_id is None or lines.ids[run] not in ("", last_id):
                    break
                continuing.append(first + run)
            last_id = lines.ids[-1] or last_id or ""
        heads = np.delete(np.arange(firsts[-1]), continuing) if continuing else None

        def first_of(values: Array) -> Array:
            return values if heads is None else values[heads]

        def sum_of(values: list[Array]) -> Array:
            joined = np.concatenate(values)
            return joined if heads is None else np.add.reduceat(joined, heads, dtype=np.int64)

        def counts_of(name: str) -> Array:
            return sum_of([lines.counts.get(name, np.zeros(len(lines.starts), np.uint8)) for lines in scans])

        files = first_of(np.repeat(_compact(np.array([lines.file for lines in scans])), np.diff(firsts)))
        offsets = first_of(np.concatenate([lines.starts for lines in scans]))
        ends = np.append(offsets[1:], 0)
        ends[np.searchsorted(files, np.arange(len(self.files)), "right") - 1] = self.files.sizes
        ends -= offsets
        all_ids = numbers if numbered == firsts[-1] else Strings.concat(ids)
        return ScannedSequences(
            all_ids if heads is None else all_ids.take(heads),
            files,
            offsets,
            ends,
            first_of(first_lines),
            sum_of([lines.data_lines for lines in scans]),
            sum_of([lines.errors for lines in scans]),
            {name: counts_of(name) for name in surveys},
            {name: np.concatenate(rows) for name, rows in surveys.items()},
            modes,
        )


def _compact(counts: Array) -> Array:
    return counts.astype(np.min_scalar_type(counts.max(initial=0)))
