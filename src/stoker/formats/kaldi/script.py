"""Whole scps as arrays, for the sources that index them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stoker.core.arrays import Array, Bytes, Ints, first_true
from stoker.core.errors import FormatError
from stoker.core.strings import Strings
from stoker.formats.kaldi.grammar import EXPECTED
from stoker.formats.kaldi.reading import refuse_archive
from stoker.formats.kaldi.specifiers import command_refusal
from stoker.io.files import Files
from stoker.io.lines import line_number, split_lines
from stoker.io.scans import executor_of

_TEXT_BYTES = 1 << 22
_TASK_BYTES = 1 << 18  # Smaller blocks give more workers something to do.


class ScpPlaces(NamedTuple):
    """What stands after the keys of an scp. The path of a command is all of it, with its `|`."""

    paths: Strings
    offsets: Ints
    ranges: Ints | None  # Rows of first and last row, first and last column; -1 where not given.
    commands: Array
    bad: int | None  # The first that is malformed.


def commands_among(paths: Strings) -> list[int]:
    return [*np.flatnonzero(paths.data[paths.ends - 1] == ord("|")).tolist()]


def split_places(values: Strings) -> ScpPlaces:
    from stoker.formats.kaldi import _script

    fields = np.empty((6, len(values)), np.int64)
    _script.split_places(values.data, values.starts, values.ends, fields)
    paths = Strings(values.data, values.starts, np.maximum(fields[0], values.starts))
    ranges = fields[2:].copy() if fields[2:].max(initial=-1) >= 0 else None
    commands = values.data[paths.ends - 1] == ord("|")
    return ScpPlaces(paths, np.maximum(fields[1], 0), ranges, commands, first_true(fields[0] < 0))


@dataclass(eq=False)
class ScriptBlock:
    """Consecutive lines of the scp number `script`. `file` numbers their paths."""

    script: int
    ids: Strings
    file: Ints
    offsets: Ints
    ranges: Ints | None


def read_scripts(lists: Files, allow_commands: bool) -> tuple[Strings, list[ScriptBlock]]:
    """Return the distinct paths and commands that the scps name, and their lines."""
    parsed = [_parse(lists, *block, allow_commands) for block in _text_blocks(lists)]
    paths, numbers = Strings.concat([own for own, _ in parsed]).unique()
    for own, block in parsed:
        block.file, numbers = numbers[block.file], numbers[len(own) :]
    return paths, [block for _, block in parsed]


def _text_blocks(lists: Files) -> Iterator[tuple[int, int, Bytes]]:
    """Yield the file, the offset and the bytes of each block of whole lines."""
    for file, total in enumerate(lists.sizes.tolist()):
        offset = 0
        while offset < total:
            data = lists.read_range(file, offset, _TASK_BYTES if executor_of(lists) else _TEXT_BYTES)
            if offset + len(data) < total:
                text = data.tobytes()
                if not (size := max(text.rfind(b"\n"), text.rfind(b"\r")) + 1):
                    raise FormatError(
                        "expected lines of keys and places; this is no scp.", file=lists.paths[file]
                    )
                data = data[:size]
            yield file, offset, data
            offset += len(data)


def _parse(
    lists: Files, file: int, offset: int, data: Bytes, allow_commands: bool
) -> tuple[Strings, ScriptBlock]:
    def error(i: int, problem: str) -> FormatError:
        position = offset + int(lines.starts[i])
        line = line_number(lists.read_range(file, 0, position), position)
        return FormatError(problem, file=name, line=line, key=ids[i][:200])

    name = lists.paths[file]
    refuse_archive(data[:256].tobytes(), name)
    lines = split_lines(data, name)
    ids, values = lines.split()
    places = split_places(values)
    if places.bad is not None:
        raise error(places.bad, f"expected a key and {EXPECTED}, but found {lines[places.bad][:200]!r}.")
    if not allow_commands and (i := first_true(places.commands)) is not None:
        raise error(i, command_refusal(places.paths[i]))
    paths, numbers = places.paths.unique()
    return paths, ScriptBlock(file, ids.compact(), numbers, places.offsets, places.ranges)
