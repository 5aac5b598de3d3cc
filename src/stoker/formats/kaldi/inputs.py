"""The bytes behind Kaldi's file names: files, gzipped files, pipes and standard input."""

import os
import sys
from collections.abc import Generator, Sequence

import numpy as np

from stoker.formats.kaldi.specifiers import ReadSpecifier, is_specifier, parse_rspecifier, parse_rxfilename
from stoker.io import sequential
from stoker.io.files import Files, PathLike, expand, open_lists
from stoker.io.pipes import read_command
from stoker.io.sequential import BLOCK_BYTES, GZIP, blocks_of_file, blocks_of_stream, unpacked


def is_command(name: str) -> bool:
    return name.endswith("|")


def is_single_use(name: str) -> bool:
    """Tell whether the content can be read only once. To Kaldi, no name means standard input."""
    return sequential.is_single_use(name or "-")


def is_sequential(name: str) -> bool:
    """Tell whether the content can be read only from front to back."""
    return is_command(name) or name.endswith(".gz") or is_single_use(name)


def specifier_of(table: PathLike) -> ReadSpecifier:
    """Return the table that an rspecifier or a path names. A path's ending tells a list from an archive."""
    name = os.fspath(table)
    if isinstance(table, str) and is_specifier(name):
        return parse_rspecifier(name)
    return ReadSpecifier("scp" if name.removesuffix(".gz").endswith(".scp") else "ark", name)


def inputs_named(name: str) -> list[str]:
    """Return the inputs that the name in a specifier stands for. Unless it is a command, it may be a glob."""
    return [name] if is_command(name) or not name else expand(name)


def blocks_from(name: str) -> Generator[bytes, None, None]:
    """Yield the content of any input, in blocks that do not depend on timing."""
    if is_command(name):
        with read_command(parse_rxfilename(name).target) as output:
            yield from blocks_of_stream(output)
    elif name in ("", "-"):
        yield from blocks_of_stream(sys.stdin.buffer)
    elif is_single_use(name):
        with open(name, "rb") as stream:
            yield from blocks_of_stream(stream)
    elif name.endswith(".gz"):
        yield from unpacked(
            name, blocks_of_file(open_lists([name]), 0, BLOCK_BYTES // 4), GZIP, 4 * BLOCK_BYTES
        )
    else:
        yield from blocks_of_file(open_lists([name]), 0)


def stamped(names: Sequence[str]) -> Files:
    """Return the inputs as the index cache needs them. Pipes get a size but no stamp, so they are never cached."""
    files = Files.open(names)
    pipes = [
        i for i in np.flatnonzero(files.sizes < 0).tolist() if is_command(names[i]) or is_single_use(names[i])
    ]
    return files.spooling(dict.fromkeys(pipes, ())).require()


def spooled(files: Files) -> Files:
    """Return the inputs with all that is sequential read into the spool."""
    return files.spooling({i: blocks_from(name) for i, name in enumerate(files.paths) if is_sequential(name)})
