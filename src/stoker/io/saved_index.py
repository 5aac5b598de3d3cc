"""The index that is saved in a corpus's folder, for every copy of that folder. It is a stored format.

The file is gzipped, and laid out as `index_file` says. It names no path: the files are those that the program
and its lists name, and the index only has to agree with them. Lists are compared whole when it is opened;
data files by size and first bytes, and then extent by extent as they are read (see `checksums`).
"""

import hashlib
import itertools
import json
import operator
import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from isal import isal_zlib

from stoker.core import urls
from stoker.core.arrays import Array, Hashes, Ints
from stoker.core.errors import ChangedFileError, FormatError, StokerError
from stoker.core.strings import Strings, decode
from stoker.core.threads import map_on_threads
from stoker.io.checksums import MOST_EXTENT_BYTES, CheckedFiles, checksums_of, cut_extents, hash_extents
from stoker.io.files import Files, remote_client
from stoker.io.index_file import Index, index_arrays, index_of, laid_out, parse
from stoker.io.mapped import MOST_MAPPED_BYTES
from stoker.io.output import open_output
from stoker.io.sequential import GZIP, blocks_of_file, unpacked, unpacker_for
from stoker.io.spool import spool

VERSION = 1

_MOST_HEADS, _HEAD_BYTES, _HEAD_SHARE = 1024, 2048, 400  # What is read of the data at once: 0.25% at most.
_CHECKED_AT_ONCE = MOST_MAPPED_BYTES  # Smaller local corpora are compared whole, and then read unchecked.
_NOWHERE = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Portable:
    """What a format says so that its index can be saved. No path may be in its ids, arrays or facts."""

    name: str
    version: int  # Of the meaning of its arrays and facts.
    check: Callable[[Index], object]  # Raises `ValueError` unless the index is safe for the format's kernels.
    extents: Callable[[Index], tuple[Array, Array]]  # The file and the byte at which each record starts.
    data_files: Callable[[], Files] | None = None  # Makes `Index.files` from the inputs, if these are lists.
    prefix: str = ""  # For the file's name, ending in a dot, where other tools would stumble over it.


def place_of(options: object, inputs: Files, portable: Portable) -> str | None:
    """Return the path or URL of the saved index, if the inputs are files that have a folder in common."""
    paths = [
        path if urls.is_url(path) else os.path.join(decode(inputs.folder), path) for path in inputs.paths
    ]
    if len(set(map(urls.origin, paths))) != 1 or (inputs.stamps[:, 0] < 0).any():
        return None
    names = [urls.public_name(path) if urls.is_url(path) else os.path.normpath(path) for path in paths]
    shared = posixpath.commonprefix(names).rpartition("/")[0] + "/"
    if shared == "/":
        return None
    on_web = urls.protocol(paths[0]) in urls.WEB
    inside = [(unquote if on_web else str)(name.removeprefix(shared)) for name in names]
    key = hashlib.sha256(json.dumps([portable.name, repr(options), inside]).encode()).hexdigest()[:16]
    return urls.with_secrets_of(paths[0], f"{shared}{portable.prefix}stoker-{key}.index")


def _heads(files: Files) -> Hashes:
    file = np.flatnonzero(files.sizes >= _HEAD_SHARE)
    file = file[:: len(file) // _MOST_HEADS + 1]
    sizes = np.minimum(files.sizes[file] // _HEAD_SHARE, _HEAD_BYTES)
    return checksums_of(*files.read(file, np.zeros_like(file), sizes), sizes)


def _lists(inputs: Files, portable: Portable) -> Hashes:
    if portable.data_files is None:
        return np.zeros(0, np.uint64)
    return hash_extents(inputs, cut_extents(inputs, _NOWHERE, _NOWHERE))


def _names(inputs: Files, files: Files) -> list[str]:
    return [urls.redact(path) for group in (inputs, files) for path in group.paths]


def save(place: str, index: Index, inputs: Files, portable: Portable) -> None:
    """Write an index that has just been built. This reads all its files."""
    files, folder = index.files, urls.public_name(place).rpartition("/")[0] + "/"
    if (files.spooled_at >= 0).any() or (inputs.spooled_at >= 0).any():
        raise StokerError(
            f"{inputs.paths[0]}: no index can be saved for data that is piped or unpacked first"
        )
    numbers = {name: i for i, name in enumerate(_names(inputs, files))} if index.faults else {}
    faults = []
    for record, error in sorted(index.faults.items()):
        problem = error.problem.partition(" Relative paths start")[0].replace(folder, "")
        faults.append(
            [int(record), problem, numbers.get(error.file or ""), error.byte, error.line, error.key]
        )
    cuts = cut_extents(files, *portable.extents(index))
    arrays = index_arrays(index) | {
        "sizes": files.sizes,
        "cuts": cuts,
        "checksums": hash_extents(files, cuts),
    }
    arrays |= {"heads": _heads(files), "lists": _lists(inputs, portable)}
    if not (files.unchanged() and inputs.unchanged()):
        raise ChangedFileError("the corpus changed while its index was saved. Save it again.", file=place)
    header = {"version": [VERSION, portable.name, portable.version], "facts": index.facts, "faults": faults}
    packer = isal_zlib.compressobj(wbits=31)
    packed = [*map(packer.compress, laid_out(header, arrays)), packer.flush()]
    if urls.is_url(place):
        remote_client().put(place, b"".join(packed))
        return
    with open_output(place, private=True) as out:
        out.writelines(packed)
        with suppress(OSError):  # Some file systems have no permissions.
            os.fchmod(out.fileno(), _permissions(inputs))


def _permissions(inputs: Files) -> int:
    """Return a mode for those who can read every input, since an index holds ids and transcripts."""
    modes = (os.stat(os.path.join(decode(inputs.folder), path)).st_mode for path in inputs.paths)
    return reduce(operator.and_, modes, 0o666) | 0o600


def load(saved: Files, inputs: Files, portable: Portable, flags: Path) -> Index:
    """Return the index in the file `saved`, or raise a `FormatError` that says why it cannot be used.

    `flags` is a folder for the notes that an index was found to be stale while its records were read.
    """
    files = portable.data_files() if portable.data_files else inputs
    stamps = saved.stamps.tobytes() + files.stamps.tobytes()
    stale_flag = str(flags / f"{hashlib.sha256(stamps).hexdigest()[:32]}.stale")
    try:
        content = _content(saved, int(files.line[-1] + inputs.line[-1]))
        reads: list[Callable[[], Array]] = [partial(spool, content), partial(_heads, files)]
        data, heads = map_on_threads(lambda read: read(), reads, len(reads))  # Each may wait for a server.
        header, arrays = parse(data)
        if header.get("version") != [VERSION, portable.name, portable.version]:
            raise ValueError("another version of stoker has written it")
        same = Files.open([stale_flag]).sizes[0] < 0 and np.array_equal(arrays.get("sizes", ()), files.sizes)
        same = same and np.array_equal(arrays.get("lists", ()), _lists(inputs, portable))
        same = same and np.array_equal(arrays.get("heads", ()), heads)
        if not same:
            raise ValueError("the corpus has changed since it was saved")
        unchecked = Index(Strings.of([]), files, arrays)
        cuts, checksums = _extents(unchecked)
        if files.is_remote or files.line[-1] > _CHECKED_AT_ONCE:
            files = CheckedFiles.of(files, cuts, checksums, stale_flag)
        elif not np.array_equal(hash_extents(files, cuts), checksums):
            raise ValueError("the corpus has changed since it was saved")
        index = _index(header, replace(unchecked, files=files), inputs)
        portable.check(index)
        if index.faults:  # A bad record is never read, so it would not be seen to have been mended.
            file, offsets = portable.extents(index)
            files.confirm(file[list(index.faults)], offsets[list(index.faults)])
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        problem = f"this saved index is not used: {error}. Renew it with `stoker index --save`."
        raise FormatError(problem, file=saved.paths[0]) from None
    return index


def _content(saved: Files, corpus_bytes: int) -> Iterator[bytes]:
    blocks, room = blocks_of_file(saved, 0), (1 << 20) + 16 * corpus_bytes
    if unpacker_for(first := next(blocks, b"")) != GZIP:
        raise ValueError("it is no index")
    for block in unpacked(saved.paths[0], itertools.chain([first], blocks), GZIP, 1 << 22):
        if (room := room - len(block)) < 0:
            raise ValueError("it unpacks to far more than the size of the corpus")
        yield block


def _extents(unchecked: Index) -> tuple[Ints, Hashes]:
    files = unchecked.files
    cuts = unchecked.require("cuts", np.int64, (None,), 0, files.line[-1])
    sizes = np.diff(cuts)
    in_order = ((sizes > 0) & (sizes <= MOST_EXTENT_BYTES)).all()
    if not (in_order and np.array_equal(cuts[np.searchsorted(cuts, files.line)], files.line)):
        raise ValueError("its extents do not cover the files")
    return cuts, unchecked.require("checksums", np.uint64, (len(sizes),))


def _index(header: dict[str, Any], unchecked: Index, inputs: Files) -> Index:
    unchecked.require_strings("ids", "id_offsets", None)
    if not isinstance(header["facts"], dict):
        raise ValueError("its facts are damaged")
    names, faults = _names(inputs, unchecked.files) if header["faults"] else [], {}
    for record, problem, file, byte, line, key in header["faults"]:
        if type(record) is not int or not 0 <= record < len(unchecked.arrays["id_offsets"]) - 1:
            raise ValueError("it lists an error of a record that it does not have")
        name = None if file is None else names[file]
        faults[record] = FormatError(str(problem), file=name, byte=byte, line=line, key=key and str(key))
    return index_of(unchecked.arrays, unchecked.files, header["facts"], faults)
