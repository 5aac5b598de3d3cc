"""The rows of CSV and TSV lists, as programs and spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

from stoker.core.errors import FormatError
from stoker.corpora.manifests import BLOCK_ITEMS, ItemBlock, content_of
from stoker.io.files import Files
from stoker.io.lines import line_blocks

_DELIMITERS = "\t,;|"
_MOST_TITLE_LINES = 20
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")


def csv_items(
    files: Files, file: int, audio_names: Collection[str], text_names: Collection[str]
) -> Iterator[ItemBlock]:
    """Yield the rows as dicts, in which an empty cell is None. The header is the first line with an audio column."""
    name, lines = files.paths[file], _lines(files, file)
    skipped, delimiter, header, quoted = _header(lines, name, audio_names)
    if repeated := [key for i, key in enumerate(header) if key and key in header[:i]]:
        raise FormatError(f"two columns are called {repeated[0]!r}. Rename one.", file=name, line=skipped)
    if delimiter == "\t" and not quoted:
        rows = _tabbed(lines, skipped, literal="client_id" in map(plain_name, header))
    else:
        rows = _quoted(lines, skipped, delimiter, name)
    # Where commas do not separate the cells, they may be decimal points.
    numeric = [key for key in header if delimiter == ";" and not {key, plain_name(key)} & {*text_names}]
    filled = ((number, cells) for number, cells in rows if any(map(str.strip, cells)))
    while block := list(itertools.islice(filled, BLOCK_ITEMS)):
        items = ItemBlock(
            [cells for _, cells in block], name, partial(_place, [number for number, _ in block])
        )
        yield items._replace(items=items.converted(partial(_as_dicts, header, numeric, delimiter)))


def plain_name(column: str) -> str:
    """Return a column's name as programs spell it: `Spk Id` is `spk_id`."""
    return re.sub(r"[ -]", "_", column.lower())


def _place(numbers: Sequence[int], i: int) -> dict[str, Any]:
    return {"line": numbers[i]}


def _lines(files: Files, file: int) -> Iterator[str]:
    for first, lines in line_blocks(content_of(files, file), files.paths[file]):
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


def _tabbed(lines: Iterator[str], skipped: int, *, literal: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield a row for each line. A quote need never close, so only a cell that is all in quotes loses them.

    If `literal`, as in Common Voice, it does so only if quotes within it are doubled, as spreadsheets do.
    """
    for number, line in enumerate(lines, skipped + 1):
        cells = line[:-1].split("\t")
        for i, cell in enumerate(cells) if '"' in line else ():
            if _QUOTED.fullmatch(cell) and (not literal or '""' in cell):
                cells[i] = cell[1:-1].replace('""', '"')
        yield number, cells


def _quoted(lines: Iterator[str], skipped: int, delimiter: str, name: str) -> Iterator[tuple[int, list[str]]]:
    reader, number = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), skipped + 1
    try:
        for cells in reader:
            yield number, cells
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        problem = f"a cell that starts with a quote must end with one, and double those within it ({error})."
        raise FormatError(problem, file=name, line=number) from None


def _as_dicts(
    header: Sequence[str], numeric: Sequence[str], delimiter: str, rows: Sequence[list[str]]
) -> list[dict[str, str | None]]:
    items = []
    for cells in rows:
        # Editors strip the tabs at the end of a line.
        if (len(cells) < len(header) and delimiter != "\t") or any(cells[len(header) :]):
            raise ValueError(
                f"expected {len(header)} cells as in the header, but found {len(cells)}. "
                f"A cell that holds {delimiter!r} must be in quotes"
            )
        pairs = itertools.zip_longest(header, cells, fillvalue="")
        item = {key: cell.strip() or None for key, cell in pairs if key}
        for key in numeric:
            if (cell := item.get(key)) and _DECIMAL_COMMA.fullmatch(cell):
                item[key] = cell.replace(",", ".")
        items.append(item)
    return items
