"""Getting a format's index: from this machine's cache, from the corpus's folder, or by building it."""

import functools
import logging
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

from stoker.core import urls
from stoker.core.arrays import Array
from stoker.core.errors import FormatError, OutageError, StokerError
from stoker.core.strings import Strings
from stoker.io import index_cache
from stoker.io import saved_index as saved
from stoker.io.checksums import CheckedFiles
from stoker.io.digests import digest
from stoker.io.files import SIZE, Files, is_passing, reading_lists
from stoker.io.index_cache import cache_folder
from stoker.io.index_file import Index as Index
from stoker.io.index_file import index_arrays, index_of
from stoker.io.saved_index import Portable as Portable

log = logging.getLogger("stoker")

_FILE_ARRAYS = ("folder", "stamps", "sizes", "spool", "spooled_at")

_written = ContextVar[list[str] | None]("written", default=None)


@contextmanager
def saving_indexes() -> Iterator[list[str]]:
    """Build anew each index that this thread asks for in the block, and save it in its corpus's folder.

    It gives the list of the files written.
    """
    token = _written.set(written := list[str]())
    try:
        yield written
    finally:
        _written.reset(token)


def is_saving() -> bool:
    """Tell whether this thread is inside `saving_indexes`."""
    return _written.get() is not None


def cached_index(
    options: object, inputs: Files, build: Callable[[], Index], *, portable: Portable | None = None
) -> Index:
    """Return `build()`, from the cache if no file that it has opened or looked for has changed.

    `options` names the format and all else that the index depends on; its `repr` is part of the key. With
    `portable`, a saved index takes the place of `build`. Of several processes that want one index, one gets it
    while the others wait.
    """
    entry = _Entry(options, inputs)

    def make() -> tuple[Index, bool]:
        return _saved_or_built(options, inputs, build, portable) if portable else (build(), False)

    # While saving, an index that cannot be saved is built anew too: it may come from one that can.
    index = entry.renew(make) if is_saving() else entry.get(make, only_saved=False)
    assert index is not None
    return index


def saved_or_built(options: object, inputs: Files, build: Callable[[], Index], portable: Portable) -> Index:
    """Return the saved index if one fits, or else `build()`. This is for the costly step of a cached index."""
    return _saved_or_built(options, inputs, build, portable)[0]


def _saved_or_built(
    options: object, inputs: Files, build: Callable[[], Index], portable: Portable
) -> tuple[Index, bool]:
    written = _written.get()
    if written is not None and (inputs.stamps[:, SIZE] >= 0).all():  # A pipe lies in no folder.
        if (place := saved.place_of(options, inputs, portable)) is None:
            raise StokerError(f"no index can be saved for {inputs.paths}, which have no folder in common")
        saved.save(place, index := build(), inputs, portable)
        written.append(urls.redact(place))
        Files.open([place])  # So that the cache's entry goes with it.
        return index, True
    found = _load_saved(options, inputs, portable)
    return (found, True) if found else (build(), False)


def saved_index(options: object, inputs: Files, portable: Portable) -> Index | None:
    """Return what `cached_index` does if there is a saved index that fits. Nothing is built."""
    if _written.get() is not None:
        return None
    return _Entry(options, inputs).get(
        lambda: (_load_saved(options, inputs, portable), True), only_saved=True
    )


def _load_saved(options: object, inputs: Files, portable: Portable) -> Index | None:
    if (place := saved.place_of(options, inputs, portable)) is None:
        return None
    try:
        file = Files.open([place])
    except OutageError:
        raise
    except StokerError:  # Some servers have odd answers for a missing file.
        return None
    try:
        return saved.load(file, inputs, portable, cache_folder()) if file.sizes[0] >= 0 else None
    except FormatError as error:
        log.warning("%s", error)
        return None


@functools.cache
def code_version(*layers: str) -> bytes:
    """Return a value that changes with the code of these packages of stoker."""
    package = Path(__file__).parents[1]
    sources = sorted(path for layer in layers for path in (package / layer).rglob("*.py"))
    return str([zlib.crc32(path.read_bytes()) for path in sources]).encode()


Make = Callable[[], tuple[Index | None, bool]]  # Gives an index, and whether it is the saved one.


class _Entry:
    """The place of one index in the cache."""

    def __init__(self, options: object, inputs: Files) -> None:
        self._inputs = inputs
        self._path = index_cache.entry_path(repr(options).encode(), inputs.folder, *inputs.paths.pack())
        self._version = digest(code_version("core", "io", "formats", "corpora"), inputs.stamps)

    def get(self, make: Make, *, only_saved: bool) -> Index | None:
        if not self._inputs.repeatable():
            return self.renew(make)
        if index := self._load(only_saved=only_saved):
            return index
        with index_cache.building(self._path):
            return self._load(only_saved=only_saved) or self.renew(make)

    def renew(self, make: Make) -> Index | None:
        with reading_lists(self._inputs) as opened:
            index, is_saved = make()
        if index is None:
            return None
        looked_at = [files for files in opened if files.stamps is not index.files.stamps]
        everything = (self._inputs, index.files, *looked_at)
        if any(files.mishaps or not files.repeatable() for files in everything):
            return index
        if any(map(is_passing, index.faults.values())):
            return index
        large = self._write(index, looked_at, is_saved=is_saved) >= index_cache.SMALLEST_MAPPED
        # A mapped index shares its memory with the other ranks.
        cached = index_cache.read_entry(self._path, self._version) if large else None
        return index_of(cached[1], _files(*cached), index.facts, index.faults) if cached else index

    def _write(self, index: Index, looked_at: Sequence[Files], *, is_saved: bool) -> int:
        files = index.files
        arrays = index_arrays(index) | {name: getattr(files, name) for name in _FILE_ARRAYS}
        arrays["paths"], arrays["path_offsets"] = files.paths.pack()
        arrays["others"], arrays["other_offsets"] = Strings.concat([one.paths for one in looked_at]).pack()
        arrays["other_stamps"] = np.concatenate([files.stamps[:0], *(one.stamps for one in looked_at)])
        faults = [(int(record), vars(error)) for record, error in index.faults.items()]
        header = {"version": self._version, "saved": is_saved, "facts": index.facts, "faults": faults}
        if isinstance(files, CheckedFiles):
            arrays |= {"cuts": files.cuts, "checksums": files.checksums}
            header["stale_flag"] = files.stale_flag
        return index_cache.write_entry(self._path, header, arrays)

    def _load(self, *, only_saved: bool) -> Index | None:
        cached = index_cache.read_entry(self._path, self._version)
        if cached is None or (only_saved and not cached[0]["saved"]):
            return None
        header, arrays = cached
        files, others = _files(header, arrays), Strings.packed(arrays["others"], arrays["other_offsets"])
        same = _identity(files) == _identity(self._inputs)  # These have just been stamped.
        with reading_lists(self._inputs):
            if not (same or files.unchanged()):
                return None
            if len(others) and not np.array_equal(Files.open(others).stamps, arrays["other_stamps"]):
                return None
        faults = {record: FormatError(**fields) for record, fields in header["faults"]}
        return index_of(arrays, files, header["facts"], faults)


def _identity(files: Files) -> list[bytes]:
    return [part.tobytes() for part in (files.stamps, *files.paths.pack())]


def _files(header: dict[str, Any], arrays: dict[str, Array]) -> Files:
    own: list[Any] = [arrays[name] for name in _FILE_ARRAYS]
    files = Files(Strings.packed(arrays["paths"], arrays["path_offsets"]), *own)
    if "cuts" in arrays:
        return CheckedFiles.of(files, arrays["cuts"], arrays["checksums"], header["stale_flag"])
    return files
