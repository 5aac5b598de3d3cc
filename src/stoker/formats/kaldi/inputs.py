"""The inputs of a source, as the index cache needs them: which are pipes, and their stamps."""

from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from stoker.formats.kaldi.cursor import Cursor, blocks_at, open_cursor
from stoker.formats.kaldi.specifiers import Place, parse_rxfilename
from stoker.io import sequential
from stoker.io.files import Files, expand


def is_command(name: str) -> bool:
    return name.endswith("|")


def is_single_use(name: str) -> bool:
    """Tell whether the content can be read only once. To Kaldi, no name means standard input."""
    return sequential.is_single_use(name or "-")


def is_sequential(name: str) -> bool:
    """Tell whether the content can be read only from front to back."""
    return is_command(name) or name.endswith(".gz") or is_single_use(name)


def inputs_named(name: str) -> list[str]:
    """Return the inputs that the name in a specifier stands for. Unless it is a command, it may be a glob."""
    return [name] if is_command(name) or not name else expand(name)


def place_of(name: str) -> Place:
    """Return the place of a whole input. It has no offset, so a file may have any name."""
    return parse_rxfilename(name) if is_command(name) or name in ("", "-") else Place("file", name)


def blocks_from(name: str) -> Generator[bytes, None, None]:
    """Yield the content of any input."""
    with open_cursor(place_of(name)) as cursor:
        yield from blocks_at(cursor)


def cursor_in(files: Files, file: int) -> AbstractContextManager[Cursor]:
    """Give a cursor in one of `files`, which notices if a regular file has changed."""
    name = files.paths[file]
    return open_cursor(place_of(name)) if is_sequential(name) else nullcontext(Cursor.of_file(files, file))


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
