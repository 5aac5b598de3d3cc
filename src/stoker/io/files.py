"""Fetching byte ranges from the files of a corpus, which are local or named by URLs."""

import glob
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING
from urllib.parse import unquote

import numpy as np

from stoker.core import memory, urls
from stoker.core.arrays import Array, Bytes, Ints, as_bytes, first_true, offsets_of
from stoker.core.errors import ChangedFileError, FormatError
from stoker.core.strings import Strings, decode, encode
from stoker.io.spool import spool

if TYPE_CHECKING:
    from stoker.io.remote import Remote

PathLike = str | os.PathLike[str]

SIZE, MODIFIED, CHANGED, INODE = range(4)  # The columns of a stamp. A remote file has the inode -1 or -2.
_CLOCK_TICK_NS = 11_000_000  # File times come from a clock that may tick only every 10 ms.


def expand(patterns: PathLike | Iterable[PathLike]) -> list[str]:
    """Return the paths that a path, a URL, a glob or a list of them names. `a.2` sorts before `a.10`."""

    def natural(path: str) -> tuple[list[str | int], str]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path))], path

    paths = []
    for given in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
        pattern = os.fspath(given)
        if local := re.match("file://(?:localhost)?(/.*)", pattern):
            pattern = unquote(local[1])
        pattern = os.path.expanduser(pattern)
        if urls.is_url(pattern):
            paths += sorted(_expand_url(pattern), key=natural)
        elif not glob.has_magic(pattern) or os.path.lexists(pattern):
            paths.append(pattern)
        elif matches := glob.glob(pattern, recursive=True):
            paths += sorted(matches, key=natural)
        else:
            raise FormatError(
                f"no file matches this pattern from {os.getcwd()}. Check the path.", file=pattern
            )
    if not paths:
        raise ValueError("expected at least one path")
    return paths


def _expand_url(url: str) -> list[str]:
    urls.trust([url])
    if not urls.is_glob(url):
        return [url]
    from stoker.io.remote_client import Client

    if matches := Client().glob(url):
        return matches
    raise FormatError("no file matches this pattern. Check the URL.", file=url)


@dataclass(frozen=True, eq=False)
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
    remote: "Remote | None" = field(default=None, repr=False)  # Reads the URLs, if there are any.

    def __post_init__(self) -> None:
        if self.remote is None and _is_remote(self.stamps).any():
            from stoker.io.remote import Remote

            object.__setattr__(self, "remote", Remote(self.paths, self.stamps))

    @classmethod
    def open(cls, paths: Iterable[str]) -> "Files":
        """Stamp the files. One that cannot be read gets the size -1; `require` says why."""
        names, folder = Strings.of(paths), encode(os.path.join(os.getcwd(), ""))
        stamps = _stamp(folder, names)
        age = time.time_ns() - int(stamps[~_is_remote(stamps), CHANGED].max(initial=0))
        if 0 <= age < _CLOCK_TICK_NS:  # A second write within this tick would leave the same stamp.
            time.sleep((_CLOCK_TICK_NS - age) / 1e9)
        return cls(names, folder, stamps, stamps[:, SIZE].copy(), encode(""), np.full(len(names), -1))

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
            at = at[: len(files)]  # It may end with a total.
            room = np.minimum(self.sizes[files] - offsets, out.nbytes - at)
            if (
                i := first_true((np.minimum(np.minimum(offsets, sizes), at) < 0) | (sizes > room))
            ) is not None:
                raise self.fault(int(files[i]), int(offsets[i]), int(sizes[i]))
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
        files, offsets, sizes, at = np.array([[file], [min(offset, self.sizes[file])], [size], [0]])
        if self.remote and size and offset >= 0 and self._fetched(files)[0]:
            self.remote.read_range(int(file), int(offset), data)
        else:
            self.read_into(files, offsets, sizes, data, at)
        return data

    def warm(self, files: Ints, offsets: Ints, sizes: Ints) -> None:
        """Read ranges in their order on disk, which leaves them in the page cache, or if remote in ours."""
        if self.remote:
            far = self._fetched(files)
            sound = far & (offsets >= 0) & (sizes <= self.sizes[files] - offsets)
            self.remote.warm(files[sound], offsets[sound], sizes[sound])
            files, offsets, sizes = files[~far], offsets[~far], sizes[~far]
        order = np.lexsort((offsets, files))
        order = order[(self.spooled_at[files[order]] < 0) & (sizes[order] <= self.sizes[files[order]])]
        scratch = memory.empty((int(sizes[order].max(initial=0)),))
        self.read_into(files[order], offsets[order], sizes[order], scratch, np.zeros_like(order))

    def _fetched(self, files: Ints) -> Array:
        """Tell which of these files are read over the network."""
        return _is_remote(self.stamps[files]) & (self.spooled_at[files] < 0)

    def fault(self, file: int, offset: int, size: int) -> FormatError:
        """Return the error that explains why a range cannot be read."""
        name = self.paths[file]
        if self.remote and urls.is_url(name):
            from stoker.io.remote_client import unreadable

            if self.sizes[file] < 0:
                return unreadable(name, self.stamps[file, MODIFIED])
        elif self.spooled_at[file] < 0:
            path = os.path.join(decode(self.folder), name)
            try:
                if not stat.S_ISREG(os.stat(path).st_mode):
                    return FormatError(
                        "expected a regular file, but found a folder, pipe or device.", file=name
                    )
                with open(path, "rb") as stream:
                    status = os.fstat(stream.fileno())
                    os.pread(stream.fileno(), 1, min(max(offset, 0), status.st_size))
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
        return FormatError(f"reading {size} bytes failed twice. Check the disk.", file=name, byte=offset)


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
        from stoker.io.remote_client import Client

        stamps[list(far)] = (remote.client if remote else Client()).stamps(list(far.values()))
    return stamps


def open_lists(paths: Sequence[str]) -> Files:
    """Return files that must all exist, such as scps. Named pipes and devices among them are spooled."""

    def drain(path: str) -> Iterator[bytes]:
        with open(path, "rb") as stream:
            yield from iter(lambda: stream.read(1 << 20), b"")

    urls.trust(paths)
    files = Files.open(paths)
    odd = {i: paths[i] for i in np.flatnonzero(files.sizes < 0).tolist()}
    pipes = {i: drain(path) for i, path in odd.items() if os.path.exists(path) and not os.path.isdir(path)}
    return files.spooling(pipes).require()
