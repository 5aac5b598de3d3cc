"""Fetching byte ranges from the files of a corpus, which are local or named by URLs."""

import errno
import glob
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import unquote

import numpy as np

from stoker.core import memory, urls
from stoker.core.arrays import Array, Bytes, Ints, as_bytes, first_true, offsets_of
from stoker.core.errors import ChangedFileError, FormatError
from stoker.core.strings import Strings, decode, encode
from stoker.io.spool import spool

if TYPE_CHECKING:
    from stoker.io.remote.client import Client
    from stoker.io.remote.ranges import Remote

PathLike = str | os.PathLike[str]

SIZE, MODIFIED, CHANGED, INODE = range(4)  # The columns of a stamp. A remote file has the inode -1 or -2.
_CLOCK_TICK_NS = 11_000_000  # File times come from a clock that may tick only every 10 ms.
_SAVED_INDEX = re.compile(r"(^|[/.])stoker-[0-9a-f]{16}\.index$")  # No glob or folder names one.
_READ_FAILED = "failed twice. Check the disk."
_PASSING = [
    f"cannot be read: {os.strerror(n)}."
    for n in (errno.EACCES, errno.EPERM, errno.EIO, errno.EMFILE, errno.ESTALE)
]

# While lists are indexed: their paths, and all that has been opened or looked for.
_lists = ContextVar[tuple[Strings, list["Files"]] | None]("lists", default=None)


def expand(patterns: PathLike | Iterable[PathLike]) -> list[str]:
    """Return the paths that a path, a URL, a glob or a list of them names. `a.2` sorts before `a.10`."""
    paths = []
    for given in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
        pattern = os.fspath(given)
        if local := re.match("file://(?:localhost)?(/.*)", pattern):
            pattern = unquote(local[1])
        pattern = os.path.expanduser(pattern)
        if urls.is_url(pattern):
            if not (matches := remote_client().glob(pattern) if urls.is_glob(pattern) else [pattern]):
                raise FormatError("no file matches this pattern. Check the URL.", file=pattern)
            paths += _in_order(matches)
        elif not glob.has_magic(pattern) or os.path.lexists(pattern):
            paths.append(pattern)
        elif matches := glob.glob(pattern, recursive=True):
            paths += _in_order(matches)
        else:
            raise FormatError(
                f"no file matches this pattern from {os.getcwd()}. Check the path.", file=pattern
            )
    if not paths:
        raise ValueError("expected at least one path")
    return paths


def _in_order(paths: Iterable[str]) -> list[str]:
    def natural(path: str) -> tuple[list[str | int], str]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path))], path

    return sorted((path for path in paths if not _SAVED_INDEX.search(urls.public_name(path))), key=natural)


def is_folder(path: str) -> bool:
    """Tell whether a path or URL is a folder. On the web, only a URL whose path ends in a slash is one."""
    if not urls.is_url(path):
        return os.path.isdir(path)
    if urls.protocol(path) in urls.WEB or urls.is_glob(path):
        return urls.public_name(path).endswith("/")
    return path.endswith("/") or remote_client().is_folder(path)


def list_folder(folder: str, *, recursive: bool = True) -> list[str]:
    """Return the files in a local or remote folder, in the order of `expand`. Hidden ones are left out."""
    if urls.is_url(folder):
        top = folder.rstrip("/") + "/"
        found = remote_client().list_folder(top, recursive=recursive)
        return _in_order(url for url in found if "/." not in "/" + url.removeprefix(top))
    pattern = os.path.join(glob.escape(folder), "**" if recursive else "*")
    return _in_order(path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path))


def remote_client() -> "Client":
    """Return a client with the settings as they stand now. This loads fsspec."""
    from stoker.io.remote.client import Client

    return Client()


@contextmanager
def reading_lists(lists: "Files") -> Iterator[list["Files"]]:
    """Say that these lists, and not the program, name what this thread opens in the block. It gives all that."""
    token = _lists.set((lists.paths, opened := list[Files]()))
    try:
        yield opened
    finally:
        _lists.reset(token)
        if outer := _lists.get():  # An index that is built from another depends on all that this one does.
            outer[1].extend(opened)


def is_passing(error: FormatError) -> bool:
    """Tell whether an error may be gone tomorrow, or for another user, with no change to the file."""
    return any(words in error.problem for words in (_READ_FAILED, *_PASSING))


@dataclass(frozen=True, eq=False, repr=False)  # A URL may hold a secret.
class Files:
    """Numbered files, stamped so that any later change to them is noticed.

    No file stays open between calls, so there can be any number of them, and processes can share the object.
    """

    paths: Strings
    folder: Bytes  # Where relative paths start, with a final slash.
    stamps: Ints  # (files, 4). The size is -1 for a path that is not a regular file.
    sizes: Ints  # The bytes that can be read from each, or -1.
    spool: Bytes
    spooled_at: Ints  # Where a file's content starts in the spool, or -1 if it is read in place.
    remote: "Remote | None" = None  # Reads the URLs, if there are any.
    mishaps: set[int] = field(default_factory=set)  # The files that have had a passing error.

    read_whole = False  # Whether any part of a file costs as much as all of it.

    def __post_init__(self) -> None:
        if self.remote is None and _is_remote(self.stamps).any():
            from stoker.io.remote.ranges import Remote

            object.__setattr__(self, "remote", Remote(self.paths, self.stamps))

    @classmethod
    def open(cls, paths: Iterable[str]) -> "Files":
        """Stamp the files. One that cannot be read gets the size -1; `require` says why."""
        names, folder = Strings.of(paths), encode(os.path.join(os.getcwd(), ""))
        stamps = _stamp(folder, names)
        age = time.time_ns() - int(stamps[~_is_remote(stamps), CHANGED].max(initial=0))
        if 0 <= age < _CLOCK_TICK_NS:  # A second write within this tick would leave the same stamp.
            time.sleep((_CLOCK_TICK_NS - age) / 1e9)
        files = cls(names, folder, stamps, stamps[:, SIZE].copy(), encode(""), np.full(len(names), -1))
        if lists := _lists.get():
            lists[1].append(files)
        return files

    @classmethod
    def in_memory(cls, name: str, data: Bytes) -> "Files":
        """Return one file with this content. Errors call it `name`."""
        stamps = np.array([[-1, 0, 0, 0]])
        return cls(Strings.of([name]), encode(""), stamps, np.array([len(data)]), data, np.array([0]))

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def is_remote(self) -> bool:
        """Tell whether any of the files is read over the network."""
        return self.remote is not None and bool(self._fetched(np.arange(len(self))).any())

    @cached_property
    def line(self) -> Ints:
        """Return where each file starts if all are laid end to end, followed by their total."""
        return offsets_of(np.maximum(self.sizes, 0))

    def holds(self, files: Array, offsets: Array, sizes: Array) -> Array:
        """Tell which ranges lie within their files."""
        return (offsets >= 0) & (sizes >= 0) & (sizes <= self.sizes[files] - offsets)

    def spooling(self, contents: Mapping[int, Iterable[bytes]]) -> "Files":
        """Return the same files, but with these blocks as the content of some: a pipe's, or a gzip's."""
        sizes, spooled_at = self.sizes.copy(), np.full(len(self), -1)

        def blocks() -> Iterator[bytes]:
            total = 0
            for file, content in contents.items():
                spooled_at[file] = total
                for block in content:
                    total += len(block)
                    yield block
                sizes[file] = total - spooled_at[file]

        return replace(self, spool=spool(blocks()), sizes=sizes, spooled_at=spooled_at)

    def current_stamps(self) -> Ints:
        return _stamp(self.folder, self.paths, self.remote)

    def unchanged(self) -> bool:
        """Tell whether every file is still as it was when stamped."""
        return np.array_equal(self.stamps, self.current_stamps())

    def repeatable(self) -> bool:
        """Tell whether unchanged stamps will prove unchanged content, and the paths may be stored."""
        if self.remote and any(urls.redact(path) != path for path in self.paths):
            return False
        changed = self.stamps[:, CHANGED]
        # Some file systems keep whole seconds, or only every second one.
        too_new = (changed % 10**9 == 0) & (changed > time.time_ns() - 3 * 10**9)
        return not (too_new.any() or ((self.stamps[:, SIZE] < 0) & (self.sizes >= 0)).any())

    def require(self) -> "Files":
        """Return `self` if every file can be read, and raise for the first one that cannot."""
        if (file := first_true(self.sizes < 0)) is not None:
            raise self.fault(int(file), 0, 0)
        return self

    def read_into(self, files: Ints, offsets: Ints, sizes: Ints, out: Array, at: Ints) -> None:
        """Copy byte ranges to the byte positions `at` of the contiguous array `out`."""
        from stoker.io._file_kernels import read_ranges

        if self.remote and (far := self._fetched(files)).any():
            at = self._checked_targets(files, offsets, sizes, out, at)
            self.remote.read_into(files[far], offsets[far], sizes[far], as_bytes(out), at[far])
            if far.all():
                return
            files, offsets, sizes, at = files[~far], offsets[~far], sizes[~far], at[~far]
        order = np.argsort(files, kind="stable") if len(self) > 1 else np.arange(len(files))
        names = (self.folder, self.paths.data, self.paths.starts, self.paths.ends)
        state = (self.stamps, self.sizes, self.spool, self.spooled_at)
        for _ in range(2):  # A signal or a network file system can fail a read once.
            failed = read_ranges(*names, *state, order, files, offsets, sizes, as_bytes(out), at)
            if failed < 0:
                return
        raise self.fault(int(files[failed]), int(offsets[failed]), int(sizes[failed]))

    def _checked_targets(self, files: Ints, offsets: Ints, sizes: Ints, out: Array, at: Ints) -> Ints:
        """Return `at` without any total at its end. Raise unless each range lies in its file and fits `out`."""
        at = at[: len(files)]
        sound = self.holds(files, offsets, sizes) & (at >= 0) & (sizes <= out.nbytes - at)
        if (i := first_true(~sound)) is not None:
            raise self.fault(int(files[i]), int(offsets[i]), int(sizes[i]))
        return at

    def read(self, files: Ints, offsets: Ints, sizes: Ints) -> tuple[Bytes, Ints]:
        """Return byte ranges end to end, and where each starts, followed by their total."""
        if (i := first_true((sizes < 0) | (sizes > self.sizes[files]))) is not None:  # Before allocating.
            raise self.fault(int(files[i]), int(offsets[i]), int(sizes[i]))
        at = offsets_of(sizes)
        data = memory.empty((int(at[-1]),))
        self.read_into(files, offsets, sizes, data, at)
        return data, at

    def read_range(self, file: int, offset: int = 0, size: int | None = None) -> Bytes:
        """Return up to `size` bytes from `offset`: fewer at the end of the file, and by default all."""
        left = max(int(self.sizes[file]) - offset, 0)
        size = left if size is None else min(size, left)
        data = memory.empty((size,))
        if not (size and offset >= 0 and self._read_on(int(file), int(offset), data)):
            files, offsets, sizes, at = np.array([[file], [min(offset, self.sizes[file])], [size], [0]])
            self.read_into(files, offsets, sizes, data, at)
        return data

    def _read_on(self, file: int, offset: int, out: Bytes) -> bool:
        """Fill `out` as one step of a scan, if reading ahead helps with this file."""
        if self.remote is None or not self._fetched(np.array([file]))[0]:
            return False
        self.remote.read_on(file, offset, out)
        return True

    def warm(self, files: Ints, offsets: Ints, sizes: Ints) -> None:
        """Read the local ones among these ranges in their order on disk, which leaves them in the page cache."""
        order = np.lexsort((offsets, files))
        on_disk = ~_is_remote(self.stamps[files]) & (self.spooled_at[files] < 0)
        order = order[(on_disk & self.holds(files, offsets, sizes))[order]]
        scratch = memory.empty((int(sizes[order].max(initial=0)),))
        Files.read_into(self, files[order], offsets[order], sizes[order], scratch, np.zeros_like(order))

    def keep(
        self, files: Ints, offsets: Ints, sizes: Ints, /, *, shared: bool = False
    ) -> AbstractContextManager[object]:
        """Have ranges nearby during a block: local ones in the page cache, and remote ones in memory."""
        far = self._fetched(files)
        if not far.all():
            self.warm(files, offsets, sizes)
        far &= self.holds(files, offsets, sizes)
        return (
            self.remote.keep(files[far], offsets[far], sizes[far], shared=shared)
            if self.remote
            else nullcontext()
        )

    def confirm(self, files: Array, offsets: Array) -> None:
        """Raise if what an index has taken from these places may be outdated. Only a saved index can be."""

    def _fetched(self, files: Ints) -> Array:
        """Tell which of these files are read over the network."""
        return _is_remote(self.stamps[files]) & (self.spooled_at[files] < 0)

    def fault(self, file: int, offset: int, size: int) -> FormatError:
        """Return the error that explains why a range cannot be read."""
        if is_passing(error := self._explain(file, offset, size)):
            self.mishaps.add(file)
        return error

    def _explain(self, file: int, offset: int, size: int) -> FormatError:
        name = self.paths[file]
        if self.remote and urls.is_url(name):
            from stoker.io.remote.client import unreadable

            if self.sizes[file] < 0:
                return unreadable(name, self.stamps[file, MODIFIED])
        elif self.spooled_at[file] < 0:
            path = os.path.join(decode(self.folder), name)
            try:
                if not stat.S_ISREG(os.stat(path).st_mode):
                    return FormatError(
                        "expected a regular file, but found a folder, pipe or device.", file=name
                    )
                with open(path, "rb") as opened:
                    status = os.fstat(opened.fileno())
                    os.pread(opened.fileno(), 1, min(max(offset, 0), status.st_size))
            except ValueError:
                return FormatError(
                    "a path cannot hold a zero byte. Check the list that names it.", file=repr(name)
                )
            except OSError as error:
                hint = "" if os.path.isabs(name) else f" Relative paths start from {decode(self.folder)}"
                return FormatError(f"cannot be read: {error.strerror}.{hint}", file=name)
            if [status.st_size, status.st_mtime_ns] != self.stamps[file, [SIZE, MODIFIED]].tolist():
                return ChangedFileError(
                    f"the file changed after it was indexed ({self.stamps[file, SIZE]} bytes then, "
                    f"{status.st_size} now). Open the source again.",
                    file=name,
                )
        if offset < 0 or size < 0 or offset + size > self.sizes[file]:
            return FormatError(
                f"{size} bytes are needed here, but only {max(self.sizes[file] - offset, 0)} remain. "
                "The file looks cut short; copy or write it again.",
                file=name,
                byte=offset,
            )
        return FormatError(f"reading {size} bytes {_READ_FAILED}", file=name, byte=offset)


def _is_remote(stamps: Ints) -> Array:
    return (stamps[:, INODE] < 0) & (stamps[:, INODE] >= -2)


def _stamp(folder: Bytes, paths: Strings, remote: "Remote | None" = None) -> Ints:
    from stoker.io._file_kernels import stamp_files

    stamps = np.empty((len(paths), 4), np.int64)
    stamp_files(folder, paths.data, paths.starts, paths.ends, stamps)
    absent = np.flatnonzero(stamps[:, SIZE] < 0)
    if far := {
        i: path for i, path in zip(absent.tolist(), paths.take(absent), strict=True) if urls.is_url(path)
    }:
        lists = _lists.get()
        client = remote.client if remote else remote_client()
        stamps[list(far)] = client.stamps(list(far.values()), named_by=lists[0] if lists else None)
    return stamps


def open_lists(paths: Sequence[str]) -> Files:
    """Return files that must all exist, such as scps. Named pipes and devices among them are spooled."""

    def drain(path: str) -> Iterator[bytes]:
        with open(path, "rb") as pipe:
            yield from iter(lambda: pipe.read(1 << 20), b"")

    files = Files.open(paths)
    odd = {i: paths[i] for i in np.flatnonzero(files.sizes < 0).tolist()}
    pipes = {i: drain(path) for i, path in odd.items() if os.path.exists(path) and not os.path.isdir(path)}
    return files.spooling(pipes).require()
