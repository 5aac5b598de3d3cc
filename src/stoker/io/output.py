"""Output files that appear whole or not at all."""

import errno
import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

from stoker.core.errors import StokerError
from stoker.io.publishing import draft_name, publish

_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")  # Open already, whatever they lead to.


def _failure(path: str, error: OSError) -> StokerError:
    advice = "; free some space or write elsewhere" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
    return StokerError(f"cannot write {path}: {error.strerror}{advice}")


class NamedOutput(io.FileIO):
    """An unbuffered file whose failures are `StokerError`s that call it `label`."""

    def __init__(self, file: str | int, mode: str, label: str, permissions: int = 0o666) -> None:
        self.label = label
        super().__init__(file, mode, isinstance(file, str), partial(os.open, mode=permissions))

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            raise _failure(self.label, error) from None

    def close(self) -> None:
        try:
            super().close()
        except OSError as error:  # Network file systems report a full disk only now.
            raise _failure(self.label, error) from None


class Outputs:
    """Files that are written beside their paths, and renamed together when the block ends without error.

    Devices and FIFOs are written directly. A symbolic link stays, and a replaced file keeps its
    permissions. A file may be closed early, to free its descriptor.
    """

    def __init__(self) -> None:
        self._files: list[io.BufferedWriter] = []
        self._drafts: dict[str, str] = {}  # By final path.

    def open(
        self, path: str | os.PathLike[str], *, buffer_bytes: int = 1 << 16, private: bool = False
    ) -> io.BufferedWriter:
        """Return a binary file for `path`, which can seek if that is a regular one.

        Only its owner can read a `private` file.
        """
        path = os.fspath(path)
        try:
            self._files.append(io.BufferedWriter(self._create(path, private=private), buffer_bytes))
        except OSError as error:
            raise _failure(path, error) from None
        return self._files[-1]

    def _create(self, path: str, *, private: bool) -> NamedOutput:
        try:
            mode = os.stat(path).st_mode
        except FileNotFoundError:
            mode = None
        if mode is not None and (not stat.S_ISREG(mode) or os.path.abspath(path).startswith(_DESCRIPTORS)):
            return NamedOutput(path, "a", path)
        if mode is not None and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        final = os.path.realpath(path)
        if final in self._drafts:
            raise StokerError(f"{path} is named as an output twice")
        self._drafts[final] = draft_name(final)
        file = NamedOutput(self._drafts[final], "x", path, 0o600 if private else 0o666)
        if mode is not None and not private:
            with suppress(OSError):  # Some file systems have no permissions.
                os.fchmod(file.fileno(), stat.S_IMODE(mode))
        return file

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._publish()
        finally:
            for file in self._files:
                with suppress(StokerError):
                    file.raw.close()  # Drops what is still buffered.
            for draft in self._drafts.values():
                with suppress(OSError):
                    os.unlink(draft)

    def _publish(self) -> None:
        for file in self._files:
            file.close()
        publish(self._drafts)
        self._drafts.clear()


def remove_drafts(paths: list[str]) -> None:
    """Delete what killed writers of these files have left beside them."""
    names: dict[str, set[str]] = {}
    for folder, name in map(os.path.split, map(os.path.realpath, paths)):
        names.setdefault(folder, set()).add(name)
    for folder, wanted in names.items():
        with suppress(OSError):
            for entry in os.listdir(folder):  # A name cut to fit may be another file's: leave those.
                if entry.startswith(".") and entry.endswith(".part") and entry[1:-18] in wanted:
                    os.unlink(os.path.join(folder, entry))


@contextmanager
def open_output(path: str | os.PathLike[str], *, private: bool = False) -> Iterator[io.BufferedWriter]:
    """Give a binary file, which appears when the block ends without error."""
    with Outputs() as outputs:
        yield outputs.open(path, private=private)


@contextmanager
def scratch_beside(path: str, data: bytes) -> Iterator[str]:
    """Give the path of a private file with `data`. It is gone after the block, or after `remove_drafts([path])`."""
    scratch = draft_name(os.path.realpath(path))
    try:
        with open_output(scratch, private=True) as file:
            file.write(data)
        yield scratch
    finally:
        with suppress(OSError):
            os.unlink(scratch)
