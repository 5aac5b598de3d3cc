"""What a store must do, and the ways in which one request can fail."""

import hashlib
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from stoker.core import urls

MOST_REQUESTS = 64  # At one time, in one process.
RANGED, WHOLE = -1, -2  # Whether a server sends parts of a file. No local file has these inode numbers.
UNKNOWN_TIME = 2**32 * 10**9  # Never old enough to show that a file is unchanged.
MISSING, FORBIDDEN = 404, 403


Sink = Callable[[bytes | memoryview], None]


class Stamp(NamedTuple):
    """A row of `Files.stamps`. If the file cannot be read, `size` is -1 and `version` is an HTTP status."""

    size: int
    version: int
    changed: int = 0
    kind: int = RANGED


class ChangedError(Exception):
    """The file is not the one that was stamped."""


class RefusedError(Exception):
    """Asking again will not help."""


class BusyError(Exception):
    """The server is there, but cannot answer now. It asks for a pause of `seconds`, or 0."""

    def __init__(self, status: int, retry_after: str) -> None:
        self.seconds = 0.0
        with suppress(ValueError, OverflowError):
            in_seconds = re.fullmatch(r"[\d.]+", retry_after.strip())
            wait = (
                float(retry_after)
                if in_seconds
                else parsedate_to_datetime(retry_after).timestamp() - time.time()
            )
            self.seconds = max(wait, 0)
        pause = f" and asks for a pause of {self.seconds:.0f} s" if self.seconds else ""
        super().__init__(f"the server answers {status}{pause}")


def failure_of(status: int, headers: Mapping[str, str], detail: str = "") -> Exception:
    """Return what an HTTP status that is no success means."""
    if status in (404, 410):
        return FileNotFoundError()
    if status in (401, 403):
        return PermissionError()
    if status >= 500 or status in (408, 429):
        return BusyError(status, headers.get("retry-after", ""))
    return ChangedError() if status == 416 else RefusedError(f"the server answers {status} {detail}")


def version_of(tag: object) -> int:
    return int.from_bytes(hashlib.sha256(str(tag).encode(errors="replace")).digest()[:7])


class Backend(ABC):
    """Its methods raise `FileNotFoundError`, `PermissionError`, the errors above, or one worth a retry."""

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        """Serve URLs like this one. `options` are fsspec's settings for the protocol."""
        self._options, self._timeout = options, timeout

    @abstractmethod
    async def stamp(self, url: str) -> Stamp: ...

    @abstractmethod
    async def get(self, url: str, stamp: Stamp, start: int, stop: int, sink: Sink) -> None:
        """Give `sink` the bytes from `start` in order, up to `stop` at most."""

    @abstractmethod
    async def call(self, method: str, url: str, **more: Any) -> Any:
        """Return the result of a method of fsspec's file system."""

    def _urls(self, url: str, paths: list[str]) -> list[str]:
        """Return the URLs of what fsspec has found from `url`."""
        return [path if urls.is_url(path) else f"{urls.protocol(url)}://{path}" for path in paths]

    async def glob(self, url: str) -> list[str]:
        return self._urls(url, await self.call("glob", url))

    async def list_folder(self, url: str, depth: int | None) -> list[str]:
        return self._urls(
            url, [path for path in await self.call("find", url, maxdepth=depth) if path[-1] != "/"]
        )

    def forget(self) -> None:  # noqa: B027
        """Drop what earlier stamps have learnt, which may be out of date."""

    async def close(self) -> None:  # noqa: B027
        """Close the connections that fsspec does not."""
