"""Any of fsspec's file systems, such as FTP."""

import asyncio
import ftplib
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from stoker.core import urls
from stoker.core.extras import needs_extra
from stoker.io.remote.backend import (
    MOST_REQUESTS,
    UNKNOWN_TIME,
    Backend,
    ChangedError,
    RefusedError,
    Sink,
    Stamp,
    failure_of,
    version_of,
)

with needs_extra("remote"):
    import fsspec

T = TypeVar("T")

_VERSION_FIELDS = ("etag", "ETag", "xet_hash", "sha", "mtime", "modify", "last_modified", "created")
_SESSION_PROTOCOLS, _MOST_SESSIONS = ("ftp", "sftp", "ssh"), 4  # A connection serves one request at a time.


class FsspecBackend(Backend):
    """Any protocol, through fsspec's blocking calls on threads. A file is stamped again after each read."""

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        super().__init__(url, options, timeout)
        if "::" in url:
            raise RefusedError("chained URLs are not supported")
        self._url, self._exclusive = url, urls.protocol(url) in _SESSION_PROTOCOLS
        self._turns = asyncio.Semaphore(_MOST_SESSIONS if self._exclusive else MOST_REQUESTS // 2)
        self._threads = ThreadPoolExecutor(MOST_REQUESTS, "stoker-remote")
        self._lock = threading.Lock()
        self._systems: list[Any] = []  # Those that are free for the next call.
        self._home = ""  # What fsspec's paths lack to be URLs.

    def _connect(self) -> Any:
        options = {"use_listings_cache": False, "skip_instance_cache": self._exclusive, **self._options}
        try:
            system, path = fsspec.core.url_to_fs(self._url, **options)
        except ValueError as error:  # An unknown protocol.
            raise RefusedError(str(error)) from None
        self._home = self._url.rstrip("/").removesuffix(path.rstrip("/"))
        return system

    def _run(self, work: Callable[[Any], T]) -> T:
        with self._lock:
            self._systems = self._systems or [self._connect()]
            system = self._systems.pop() if self._exclusive else self._systems[0]
        result = work(system)
        if self._exclusive:  # After an error, a connection is not used again.
            self._systems.append(system)
        return result

    def _translated(self, error: Exception) -> Exception:
        """Return the error of the library as one of a store's, if it tells of a status."""
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", None) or getattr(error, "code", None)
        if isinstance(status, int) and status >= 400:
            return failure_of(status, getattr(response, "headers", {}))
        if isinstance(error, ftplib.error_perm):
            return PermissionError() if str(error).startswith("53") else FileNotFoundError()
        return error

    async def with_system(self, work: Callable[[Any], T], *, long: bool = False) -> T:
        """Return `work(file system)`, which runs on a thread. Unless it may be `long`, it is given up in time."""
        async with self._turns:
            running = asyncio.get_running_loop().run_in_executor(self._threads, self._run, work)
            try:
                return await asyncio.wait_for(running, None if long else 4 * self._timeout)
            except Exception as error:
                raise self._translated(error) from None

    async def call(self, method: str, url: str, **more: Any) -> Any:
        return await self.with_system(
            lambda system: getattr(system, method)(url, **more), long=method != "info"
        )

    def _urls(self, url: str, paths: list[str]) -> list[str]:
        with_home = urls.is_url(self._home) and self._home != self._url.rstrip("/")
        return (
            [self._home + path for path in paths]
            if with_home
            else super()._urls(url, [path.lstrip("/") for path in paths])
        )

    async def stamp(self, url: str) -> Stamp:
        info = await self.call("info", url)
        if info["type"] != "file" or info["size"] is None:
            raise FileNotFoundError
        tag = next((info[name] for name in _VERSION_FIELDS if info.get(name)), None)
        return Stamp(int(info["size"]), version_of(tag), UNKNOWN_TIME if tag is None else 0)

    async def get(self, url: str, stamp: Stamp, start: int, stop: int, sink: Sink) -> None:
        data = await self.with_system(partial(_cat, url, start, stop))
        if await self.stamp(url) != stamp:
            raise ChangedError
        if len(data) != stop - start:
            raise OSError(f"{len(data)} bytes came instead of {stop - start}")
        sink(data)


def _cat(url: str, start: int, stop: int, system: Any) -> bytes:
    opens = type(system).cat_file is fsspec.AbstractFileSystem.cat_file and not system.async_impl
    return system.cat_file(url, start, stop, **({"cache_type": "none"} if opens else {}))  # type: ignore[no-any-return]
