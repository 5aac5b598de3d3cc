"""The rows of CSV and TSV lists, as programs and spreadsheets save them."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from stoker.core.errors import FormatError
from stoker.corpora.manifests import ItemBlock, list_content
from stoker.io.files import Files
from stoker.io.lines import line_blocks

_DELIMITERS = "\t,;|"
_MOST_TITLE_LINES, _MOST_ROW_LINES = 20, 100
_BLOCK_ROWS = 512  # Their objects stay in the processor's cache.
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_OPENED = re.compile(r'"(?:[^"]|"")*')
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")


class Spreadsheet:
    """A list whose header is the first line with an audio column. `text_names` are never numbers."""

    def __init__(
        self, files: Files, file: int, audio_names: Collection[str], text_names: Collection[str]
    ) -> None:
        self.name, lines = files.paths[file], _lines(files, file)
        skipped, self.delimiter, header, quoted = _header(lines, self.name, audio_names)
        if repeated := [key for i, key in enumerate(header) if key and key in header[:i]]:
            problem = f"two columns are called {repeated[0]!r}. Rename one."
            raise FormatError(problem, file=self.name, line=skipped)
        if self.delimiter == "\t" and not quoted:
            self._rows = _tabbed(lines, skipped, header)
        else:
            self._rows = _quoted(lines, skipped, self.delimiter, self.name)
        self.header, self.text_names = header, {*text_names}

    def blocks(self) -> Iterator[ItemBlock]:
        """Yield the rows that are not blank, as lists of cells."""
        while block := list(itertools.islice(self._rows, _BLOCK_ROWS)):
            if filled := [row for row in block if row[1] and (row[1][0].strip() or "".join(row[1]).strip())]:
                numbers, rows = zip(*filled, strict=True)
                yield ItemBlock(rows, self.name, partial(_place, numbers))

    def columns(self, rows: Sequence[list[str]]) -> dict[str, list[Any]]:
        """Return the columns of some rows, with None for an empty cell."""
        width = len(self.header)
        for cells in rows if set(map(len, rows)) != {width} else ():
            # Editors strip the tabs at the end of a line.
            if (len(cells) < width and self.delimiter != "\t") or any(cells[width:]):
                raise ValueError(
                    f"expected {width} cells as in the header, but found {len(cells)}. "
                    f"A cell that holds {self.delimiter!r} must be in quotes"
                )
        columns = {}
        for key, *cells in itertools.zip_longest(self.header, *rows, fillvalue=""):
            cells = [*map(str.strip, cells)]
            # Where commas do not separate the cells, they may be decimal points.
            if self.delimiter == ";" and not {key, plain_name(key)} & self.text_names:
                cells = [cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell for cell in cells]
            columns[key] = [cell or None for cell in cells]
        columns.pop("", None)
        return columns


def plain_name(column: str) -> str:
    """Return a column's name as programs spell it: `Spk Id` is `spk_id`."""
    return re.sub(r"[ -]", "_", column.lower())


def _place(numbers: Sequence[int], i: int) -> dict[str, Any]:
    return {"line": numbers[i]}


def _lines(files: Files, file: int) -> Iterator[str]:
    for first, lines in line_blocks(list_content(files, file), files.paths[file]):
        try:
            yield from (line + "\n" for line in lines.decode().split("\n")[:-1])
        except UnicodeDecodeError as error:
            problem = "this is not UTF-8. In a spreadsheet, save it as 'CSV UTF-8'."
            line = first + lines.count(b"\n", 0, error.start)
            raise FormatError(problem, file=files.paths[file], line=line) from None


def _header(
    lines: Iterator[str], name: str, audio_names: Collection[str]
) -> tuple[int, str, list[str], bool]:
    """Consume the lines up to the header. Return its number, delimiter and names, and whether it has quotes."""
    seen = ""
    for number, line in enumerate(itertools.islice(lines, _MOST_TITLE_LINES), 1):
        seen = seen or line.strip()
        delimiter = max(_DELIMITERS, key=line.count) if any(map(line.count, _DELIMITERS)) else ","
        cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
        header = [cell.strip() for cell in cells]
        if any(key in audio_names or plain_name(key) in audio_names for key in header):
            return number, delimiter, header, line.startswith('"')
    raise FormatError(
        f"expected a header with a column for the audio, such as {' or '.join(map(repr, list(audio_names)[:3]))}, but "
        f"the list starts with {seen[:100]!r}. Add a header, or name the column with columns={{'audio': ...}}.",
        file=name,
    )


def _tabbed(lines: Iterator[str], skipped: int, header: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows. A quote need never close, so only a cell that is all in quotes loses them.

    In Common Voice it does so only if quotes within it are doubled, as spreadsheets do.
    """
    literal, numbered = "client_id" in map(plain_name, header), enumerate(lines, skipped + 1)
    ahead = deque[tuple[int, str]]()
    while row := ahead.popleft() if ahead else next(numbered, None):
        number, line = row
        cells = line[:-1].split("\t")
        for i, cell in enumerate(cells) if '"' in line else ():
            if _QUOTED.fullmatch(cell):
                cells[i] = cell if literal and '""' not in cell else cell[1:-1].replace('""', '"')
            elif _OPENED.fullmatch(cell):
                ahead.extend(itertools.islice(numbered, _MOST_ROW_LINES - len(ahead)))
                if whole := _across_breaks(line, ahead, len(header)):
                    cells = whole
                    break
        yield number, cells


def _across_breaks(line: str, ahead: deque[tuple[int, str]], width: int) -> list[str] | None:
    """Return a row with tabs or line breaks in quotes, if its lines are no rows as they stand. It takes those."""
    lines = [line, *(later for _, later in ahead)]
    reader = csv.reader(lines, delimiter="\t", strict=True)
    with suppress(csv.Error):
        cells = next(reader)
        if len(cells) == width and any(own.count("\t") != width - 1 for own in lines[: reader.line_num]):
            for _ in range(reader.line_num - 1):
                ahead.popleft()
            return cells
    return None


def _quoted(lines: Iterator[str], skipped: int, delimiter: str, name: str) -> Iterator[tuple[int, list[str]]]:
    reader, number = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), skipped + 1
    try:
        for cells in reader:
            yield number, cells
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        problem = f"a cell that starts with a quote must end with one, and double those within it ({error})."
        raise FormatError(problem, file=name, line=number) from None
