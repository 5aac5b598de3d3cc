"""The items of a JSON file, a block at a time: JSON Lines, one array, or one object of objects by id."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import GenericAlias
from typing import Any, NamedTuple, TypeVar

import msgspec

from stoker.core.errors import FormatError
from stoker.io.files import Files
from stoker.io.lines import decode_text, line_blocks, mark_size
from stoker.io.sequential import blocks_of_file, content_of

T = TypeVar("T")

_BLOCK_ITEMS = 2048
_BLOCK_BYTES = 1 << 18  # The objects of a block then stay in the processor's cache.
_DOCUMENT = re.compile(rb'\s*(\[|\{\s*[\r\n]|\{\s*"[^"]*"\s*:\s*\{)')
_BEFORE_FIRST = re.compile(r'\s*(\[\s*|\{\s*"(?!recording"|custom"|features")[^"]*"\s*:\s*)?(?=\{)')


class ItemBlock(NamedTuple):
    """Some items of a file. `place(i)` gives the keywords of a `FormatError` about item `i`."""

    items: Sequence[Any]
    file: str
    place: Callable[[int], dict[str, Any]]

    def converted(self, convert: Callable[[Sequence[Any]], T]) -> T:
        """Return `convert` of all items at once. If it raises `ValueError`, find the item to blame."""
        try:
            return convert(self.items)
        except (ValueError, OverflowError, RecursionError) as whole:
            for i, item in enumerate(self.items):
                try:
                    convert([item])
                except (ValueError, OverflowError, RecursionError) as error:
                    raise _error(error, self.file, self.place(i)) from None
            raise _error(whole, self.file, self.place(0)) from None


def _error(error: Exception, file: str, place: dict[str, Any]) -> FormatError:
    return FormatError(f"{str(error).rstrip('.')}.", file=file, **place)


def list_content(files: Files, file: int) -> Iterator[bytes]:
    """Yield the blocks of a list, which may be compressed."""
    blocks = blocks_of_file(files, file, 1 << 22 if files.is_remote else _BLOCK_BYTES)
    return content_of(files.paths[file], blocks, _BLOCK_BYTES)


def json_items(files: Files, file: int, kind: Any = dict) -> Iterator[ItemBlock]:
    """Yield the items of a manifest as `kind`, which is `dict` or a msgspec type. A block lasts until the next."""
    name, blocks = files.paths[file], list_content(files, file)
    head = b"".join(itertools.islice(blocks, 1))
    found: Iterator[ItemBlock] | None = None
    if _DOCUMENT.match(head, mark_size(head, name)):
        head += b"".join(blocks)
        found = _in_document(head, name, kind)
    return (items for items in found or _in_lines(itertools.chain([head], blocks), name, kind) if items.items)


def first_item(files: Files, file: int) -> dict[str, Any]:
    """Return the first item of a manifest, or an empty one. Usually this decodes no other."""
    head = decode_text(b"".join(itertools.islice(list_content(files, file), 1)), files.paths[file])
    if start := _BEFORE_FIRST.match(head):
        with suppress(ValueError, RecursionError):
            return dict(json.JSONDecoder().raw_decode(head, start.end())[0])
    return next((dict(items.items[0]) for items in json_items(files, file)), {})


def _loads(text: str) -> Any:
    value = json.loads(text)
    if re.search(r"\\u[dD]", text):  # JSON can spell half a character, which UTF-8 cannot.
        json.dumps(value, ensure_ascii=False).encode("utf-8", "surrogateescape")
    return value


def _in_document(content: bytes, name: str, kind: Any) -> Iterator[ItemBlock] | None:
    """Return the items of one JSON value, or None if this is JSON Lines."""
    try:
        document = _loads(decode_text(content, name, "strict"))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return None
        raise FormatError(f"this is not JSON: {error.msg}.", file=name, line=error.lineno) from None
    except (ValueError, RecursionError) as error:
        raise _unreadable(error, name, None) from None
    if isinstance(document, dict):
        by_id = "recording" not in document and all(isinstance(item, dict) for item in document.values())
        if not by_id and b"\n" not in content.strip():
            return None
        document = [{**item, "id": key} for key, item in document.items()] if by_id else [document]

    def block(first: int) -> ItemBlock:
        items = ItemBlock(
            document[first : first + _BLOCK_ITEMS], name, lambda i: {"key": f"item {first + i + 1}"}
        )
        return items._replace(items=items.converted(partial(_typed, kind)))

    return map(block, range(0, len(document), _BLOCK_ITEMS))


def _typed(kind: Any, values: Sequence[Any]) -> Any:
    return msgspec.convert(values, GenericAlias(list, (kind,)), strict=False)


def _in_lines(blocks: Iterator[bytes], name: str, kind: Any) -> Iterator[ItemBlock]:
    decoder = msgspec.json.Decoder(kind, strict=False)
    for first, lines in line_blocks(blocks, name):
        place = partial(_place, first, lines)
        try:
            items = decoder.decode_lines(lines)
        except (ValueError, RecursionError):  # To tell the line, and to take the NaN that Python writes.
            items = [_parsed(line, name, number, kind) for number, line in _numbered(first, lines)]
        yield ItemBlock(items, name, place)
        items.clear()  # The next block takes their memory, while that is in the processor's cache.


def _numbered(first: int, lines: bytes) -> list[tuple[int, bytes]]:
    return [(number, line) for number, line in enumerate(lines.split(b"\n"), first) if line.strip()]


def _place(first: int, lines: bytes, i: int) -> dict[str, Any]:
    numbered = _numbered(first, lines)
    return {"line": numbered[min(i, len(numbered) - 1)][0]}


def _parsed(line: bytes, name: str, number: int, kind: Any) -> Any:
    try:
        return msgspec.convert(_loads(line.decode()), kind, strict=False)
    except (ValueError, RecursionError) as error:
        raise _unreadable(error, name, number) from None


def _unreadable(error: Exception, name: str, line: int | None) -> FormatError:
    if isinstance(error, UnicodeDecodeError):
        error = ValueError("this is not UTF-8, as JSON must be. Save it as UTF-8")
    elif isinstance(error, json.JSONDecodeError):
        error = ValueError(f"expected one JSON object on each line: {error.msg} at column {error.colno}")
    return _error(error, name, {"line": line})
