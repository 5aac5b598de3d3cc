"""Recordings that are the output of a command. Their path is the command, followed by `|`."""

import re
from collections.abc import Iterator

import numpy as np

from stoker.core.arrays import Ints
from stoker.core.errors import FormatError, StokerError
from stoker.formats.audio.headers import probe
from stoker.io.files import Files
from stoker.io.pipes import read_command
from stoker.io.ranges import Ranges
from stoker.io.sequential import blocks_of_pipe

_PLAIN_FLAC = re.compile(r"flac +(?:-c +-d +-s|-cds|-dcs) +([\w./][\w./+@=,-]*\.flac) *\|")


def simplified(path: str) -> str:
    """Return the path to read for a command: a file, if that gives the same samples with no process."""
    plain = _PLAIN_FLAC.fullmatch(path)
    return plain[1] if plain else path


def output_of(path: str) -> Iterator[bytes]:
    try:
        with read_command(path[:-1].strip()) as output:
            yield from blocks_of_pipe(output)
    except StokerError as error:
        raise FormatError(f"{error}.") from None


def run(path: str) -> tuple[Ranges, Ints]:
    """Return the output of a command as one range, and its header as one row."""
    content = np.frombuffer(bytearray().join(output_of(path)), np.uint8)
    ranges = Ranges.whole(Files.in_memory(path, content))
    headers, faults = probe(ranges, piped=True)
    if faults:
        raise faults[0]
    return ranges, headers
