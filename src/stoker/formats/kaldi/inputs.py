"""What `read_kaldi` and `read_egs` share: telling pipes from files, and choosing the kind of source."""

import os
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.strings import Strings
from stoker.formats.kaldi.cursor import Cursor, blocks_at, open_cursor
from stoker.formats.kaldi.script import ScriptBlock, read_scripts
from stoker.formats.kaldi.specifiers import Place, parse_rxfilename
from stoker.io import sequential
from stoker.io.files import Files, expand
from stoker.io.index import Index, Portable, cached_index
from stoker.source.base import Indexed, Source
from stoker.source.sequential import SequentialSource
from stoker.source.table import Table

_MOST_HEAD_BYTES = 4200  # A record's key and header.


def is_command(name: str) -> bool:
    return name.endswith("|")


def is_single_use(name: str) -> bool:
    """Tell whether the content can be read only once. To Kaldi, no name means standard input."""
    return sequential.is_single_use(name or "-")


def is_sequential(name: str) -> bool:
    """Tell whether the content can be read only from front to back."""
    return is_command(name) or name.lower().endswith(".gz") or is_single_use(name)


def inputs_named(name: str) -> list[str]:
    """Return the inputs that the name in a specifier stands for. Unless it is a command, it may be a glob."""
    return [name] if is_command(name) or not name else expand(name)


def place_of(name: str) -> Place:
    """Return the place of a whole input. It has no offset, so a file may have any name."""
    return parse_rxfilename(name) if is_command(name) or name in ("", "-") else Place("file", name)


def blocks_from(name: str, *, permissive: bool = False) -> Generator[bytes, None, None]:
    """Yield the content of any input."""
    with open_cursor(place_of(name), permissive=permissive) as cursor:
        yield from blocks_at(cursor)


def cursor_in(files: Files, file: int, *, permissive: bool = False) -> AbstractContextManager[Cursor]:
    """Give a cursor in one of `files`, which notices if a regular file has changed."""
    if is_sequential(name := files.paths[file]):
        return open_cursor(place_of(name), permissive=permissive)
    return nullcontext(Cursor.of_file(files, file))


def stamped(names: Sequence[str]) -> Files:
    """Return the inputs as the index cache needs them. Pipes get a size but no stamp, so they are never cached."""
    files = Files.open(names)
    absent = np.flatnonzero(files.sizes < 0).tolist()
    pipes = [i for i in absent if is_command(names[i]) or is_single_use(names[i])]
    return files.spooling(dict.fromkeys(pipes, ())).require()


def spooled(files: Files, *, permissive: bool = False) -> Files:
    """Return the inputs with all that is sequential read into the spool."""
    names = {i: name for i, name in enumerate(files.paths) if is_sequential(name)}
    return files.spooling({i: blocks_from(name, permissive=permissive) for i, name in names.items()})


def record_starts(file: Array, offsets: Ints, sizes: Ints) -> Ints:
    """Return a byte at or before the key of each object: the end of the one before it, if that is near."""
    order, starts = np.lexsort((offsets, file)), np.empty_like(offsets)
    ends_before = np.append(0, (offsets + sizes)[order[:-1]] * (np.diff(file[order]) == 0))
    starts[order] = ends_before.clip(offsets[order] - _MOST_HEAD_BYTES, offsets[order])
    return starts


@dataclass(frozen=True, eq=False)
class TableFiles(ABC):
    """Archives, or scps, that are read as one source. A subclass knows the objects in them."""

    portable: ClassVar[Portable]

    form: str  # "ark" or "scp".
    inputs: Files  # As `stamped` gives them.
    permissive: bool = False
    allow_commands: bool = False

    @abstractmethod
    def options(self) -> tuple[object, ...]:
        """Return what else the index depends on. It holds no path."""

    @abstractmethod
    def build_index(self) -> Index: ...

    @abstractmethod
    def table(self, index: Index) -> Table: ...

    @abstractmethod
    def blocks(self) -> Iterator[Table]:
        """Yield the records of the archives from front to back, without an index."""

    def listed(self) -> tuple[Strings, list[ScriptBlock]]:
        """Return the distinct paths and commands that the scps name, and their lines."""
        return read_scripts(spooled(self.inputs), self.allow_commands)

    @property
    def _is_sequential(self) -> bool:
        return self.form == "ark" and any(map(is_sequential, self.inputs.paths))

    def index(self) -> Index:
        """Return the cached, saved or new index. One that took a command to build is never kept."""
        portable = None if self._is_sequential else self.portable
        if self.form == "scp":
            portable = replace(self.portable, data_files=self._listed_files)
        return cached_index(self.key(), self.inputs, self.build_index, portable=portable)

    def _listed_files(self) -> Files:
        """Return the archives for a saved index. Its checksums vouch for any that have moved with their scp."""
        files = Files.open(self.listed()[0])
        if (files.sizes >= 0).all():
            return files
        folder, lost = os.path.dirname(self.inputs.paths[0]), np.flatnonzero(files.sizes < 0)
        beside = Files.open(os.path.join(folder, os.path.basename(path)) for path in files.paths.take(lost))
        moved = {
            i: path
            for i, path, size in zip(lost.tolist(), beside.paths, beside.sizes, strict=True)
            if size >= 0
        }
        return Files.open(moved.get(i, path) for i, path in enumerate(files.paths))

    def key(self) -> tuple[object, ...]:
        return self.portable.name, self.form, self.permissive, *self.options()

    def index_of_gzipped(self) -> Index | None:
        """Return the saved index of gzipped archives, if there is one. Without it they are sequential."""
        return None

    def whole(self) -> Table:
        return self.table(self.index())

    def source(self, name: str, others: Sequence[str] = ()) -> Source:
        """Return the source, which errors call `name`. It also reads the files or commands `others`."""
        names, reads = list(self.inputs.paths), (self.inputs, others)
        commands = any(map(is_command, [*names, *others]))
        once = any(map(is_single_use, names))
        is_gzipped = self._is_sequential and not (once or any(map(is_command, names)))
        saved = self.index_of_gzipped() if is_gzipped else None
        if self._is_sequential and saved is None:
            return SequentialSource(name, self.blocks, self.whole, once=once, reads=reads, commands=commands)
        index = saved or self.index()
        commands |= self.allow_commands and any(map(is_command, index.files.paths))
        return Indexed(self.table(index), reads=(reads, None if saved else index.files), commands=commands)
