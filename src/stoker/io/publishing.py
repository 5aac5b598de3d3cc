"""Putting finished files in their places, so that a destination is the old corpus, the new one, or unreadable."""

import os
import signal
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import NoReturn

from stoker.core.errors import StokerError

# No reader of any format takes this for records.
PLACEHOLDER = b"\0 \0B<Unfinished> The job that writes this file was interrupted. Run it again.\n"

_staging = ContextVar("staging", default=frozenset[str]())


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Let SIGTERM and SIGHUP raise `SystemExit`, which removes unfinished files, unless the program handles them."""

    def leave(number: int, _: object) -> NoReturn:
        raise SystemExit(128 + number)

    can_handle = threading.current_thread() is threading.main_thread()
    numbers = [
        n for n in (signal.SIGTERM, signal.SIGHUP) if can_handle and signal.getsignal(n) == signal.SIG_DFL
    ]
    for number in numbers:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in numbers:
            if signal.getsignal(number) is leave:
                signal.signal(number, signal.SIG_DFL)


def refuse_overwriting(outputs: Iterable[str], inputs: Iterable[str]) -> None:
    """Raise if an output is one of the inputs, under any name. `inputs` is read only if some output exists."""
    existing = {identity: path for path in outputs if (identity := _identity(path))}
    if not existing:
        return
    for path in inputs:
        if (identity := _identity(path)) and identity in existing:
            raise StokerError(f"{existing[identity]} is both read and written. Write to another place.")


def _identity(path: str) -> tuple[int, int] | None:
    if not os.path.isfile(path):  # Many may share a device, such as /dev/null.
        return None
    status = os.stat(path)
    return status.st_dev, status.st_ino


def draft_name(final: str) -> str:
    """Return a new hidden name beside a file."""
    folder, name = os.path.split(final)
    return os.path.join(folder, f".{name[:50]}.{os.urandom(6).hex()}.part")


def staged_name(path: str) -> str:
    """Return the hidden name under which a finished file waits for the rest of its job."""
    folder, name = os.path.split(os.path.realpath(path))
    return os.path.join(folder, f".{name[:50]}.{zlib.crc32(os.fsencode(name)):08x}.ready")


def latest(path: str) -> str:
    """Return where the newest finished version of a file lies."""
    return staged if os.path.isfile(staged := staged_name(path)) else path


@contextmanager
def staging(paths: Iterable[str]) -> Iterator[None]:
    """If this thread finishes any of the files in the block, keep it under its `staged_name` until `publish_staged`."""
    token = _staging.set(frozenset(map(os.path.realpath, paths)))
    try:
        yield
    finally:
        _staging.reset(token)


def publish_staged(paths: Iterable[str]) -> None:
    """Publish those of the files that are staged."""
    publish({os.path.realpath(path): staged for path in paths if os.path.isfile(staged := staged_name(path))})


def discard_staged(paths: Iterable[str]) -> None:
    """Delete those of the files that are staged."""
    for path in paths:
        with suppress(OSError):
            os.unlink(staged_name(path))


def publish(drafts: Mapping[str, str]) -> None:
    """Rename each draft to its key.

    Several renames cannot be one step. So all places first get a placeholder, and at no moment do old files
    lie beside new ones, or only some of the new ones by themselves.
    """
    staged, path = _staging.get(), ""
    shown = [final for final in drafts if final not in staged]
    try:
        if len(shown) > 1:
            for path in shown:
                with open(marker := draft_name(path), "xb") as file:
                    file.write(PLACEHOLDER)
                os.replace(marker, path)
        for path, draft in drafts.items():
            os.replace(draft, staged_name(path) if path in staged else path)
    except OSError as error:
        raise StokerError(f"cannot write {path}: {error.strerror}") from None
