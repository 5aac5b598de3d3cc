"""The bytes behind Kaldi's file names: files, gzipped files, pipes and standard input."""

import os
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from stoker.core.files import Files, open_lists
from stoker.core.pipes import read_command
from stoker.core.sequential import BLOCK_BYTES, blocks_of_file, inflated
from stoker.formats.kaldi.specifiers import parse_rxfilename


def is_command(name: str) -> bool:
    return name.endswith("|")


def is_single_use(name: str) -> bool:
    """Tell whether this is standard input, a named pipe or a device."""
    return name in ("", "-") or (os.path.exists(name) and not (os.path.isfile(name) or os.path.isdir(name)))


def is_sequential(name: str) -> bool:
    """Tell whether the content can be read only from front to back."""
    return is_command(name) or name.endswith(".gz") or is_single_use(name)


def blocks_from(name: str) -> Iterator[bytes]:
    """Yield the content of any input, in blocks that do not depend on timing."""
    if is_command(name):
        with read_command(parse_rxfilename(name).target) as output:
            yield from iter(lambda: output.read(BLOCK_BYTES), b"")
    elif name in ("", "-"):
        yield from iter(lambda: sys.stdin.buffer.read(BLOCK_BYTES), b"")
    elif is_single_use(name):
        with open(name, "rb") as stream:
            yield from iter(lambda: stream.read(BLOCK_BYTES), b"")
    else:
        yield from (inflated if name.endswith(".gz") else blocks_of_file)(open_lists([name]), 0)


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
