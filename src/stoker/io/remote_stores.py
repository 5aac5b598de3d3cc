"""One request to a web server or to any of fsspec's file systems. Importing this loads fsspec.

fsspec's own `cat_file` hides the status and the version of a response, so web requests go
through the client that fsspec has set up.
"""

import asyncio
import ftplib
import hashlib
import ipaddress
import re
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from stoker.core import urls
from stoker.core.extras import needs_extra

with needs_extra("remote"):
    import aiohttp
    import fsspec
    import yarl

T = TypeVar("T")

MOST_REQUESTS = 64  # At one time, in one process.
RANGED, WHOLE = -1, -2  # Whether a server sends parts of a file. No local file has these inode numbers.
UNKNOWN_TIME = 2**32 * 10**9  # Never old enough to show that a file is unchanged.
MISSING, FORBIDDEN = 404, 403

_METADATA_SERVICES = ("fd00:ec2::254", "100.100.100.200")  # Those that are not link-local.
_VERSION_FIELDS = ("etag", "ETag", "xet_hash", "sha", "mtime", "modify", "last_modified", "created")
_SESSION_PROTOCOLS, _MOST_SESSIONS = ("ftp", "sftp", "ssh"), 4  # A connection serves one request at a time.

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

    async def is_folder(self, url: str) -> bool:
        return bool(await self.call("isdir", url))

    def forget(self) -> None:  # noqa: B027
        """Drop what earlier stamps have learnt, which may be out of date."""

    async def close(self) -> None:  # noqa: B027
        """Close the connections that fsspec does not."""


def is_metadata_address(address: str) -> bool:
    """Tell whether a cloud machine may hand out its credentials at this IP address."""
    parsed = ipaddress.ip_address(address)
    parsed = getattr(parsed, "ipv4_mapped", None) or parsed
    return parsed.is_link_local or str(parsed) in _METADATA_SERVICES


def _new_socket(address: tuple[Any, ...]) -> socket.socket:
    family, kind, number, _, (host, *_) = address  # After name look-ups and redirects.
    if is_metadata_address(host):
        raise RefusedError(f"it leads to {host}, a link-local or metadata address")
    return socket.socket(family, kind, number)


def _as_given(url: str) -> yarl.URL:
    """Return the URL with only those characters quoted that no URL may hold. A signature covers the rest."""
    host, rest = re.split(r"(?=[/?#]|$)", url.partition("://")[2], maxsplit=1)
    rest = quote(
        re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", rest), safe="%/?#[]@!$&'()*+,;=:|", errors="surrogateescape"
    )
    return yarl.URL(str(yarl.URL(f"{urls.protocol(url)}://{host}")).rstrip("/") + rest, encoded=True)


class Web(Backend):
    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        async def client(**given: Any) -> aiohttp.ClientSession:
            defaults = {
                "connector": aiohttp.TCPConnector(limit=0, socket_factory=_new_socket),
                "timeout": aiohttp.ClientTimeout(connect=timeout, sock_read=timeout),
                "read_bufsize": 1 << 20,
                "requote_redirect_url": False,
            }
            return aiohttp.ClientSession(**{**defaults, **given})

        options = {"get_client": client, **options}
        self._system = fsspec.filesystem("http", asynchronous=True, skip_instance_cache=True, **options)

    async def call(self, method: str, url: str, **more: Any) -> Any:
        try:
            return await getattr(self._system, f"_{method}")(url, **more)  # fsspec's names for coroutines.
        except aiohttp.ClientResponseError as error:
            raise (failure_of(error.status, error.headers) if error.headers else error) from None

    async def list_folder(self, url: str, depth: int | None) -> list[str]:
        """Follow the links of the folder's page. Those with a query only sort it."""
        links = {link for link in await self.call("ls", url, detail=False) if link.startswith(url)} - {url}
        links = {link for link in links if not re.search(r"[?#]|(^|/)\.", link.removeprefix(url))}
        # As a local copy names them, unless that would make another URL.
        found = [
            link if re.search("%(2[35F]|3F)", link, re.I) else unquote(link)
            for link in links
            if link[-1] != "/"
        ]
        for folder in [link for link in links if link[-1] == "/" and depth is None]:
            found += await self.list_folder(folder, None)
        return found

    async def close(self) -> None:
        await (await self._system.set_session()).close()

    @asynccontextmanager
    async def request(
        self, url: str, span: str | None, headers: Mapping[str, str] | None = None, **more: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Give the response to a GET, if its status is 200, 206 or 416."""
        headers = {**self._system.kwargs.get("headers", {}), **(headers or {}), "Accept-Encoding": "identity"}
        if span:
            headers["Range"] = f"bytes={span}"
        options = {**self._system.kwargs, "headers": headers, "auto_decompress": False, **more}
        session = await self._system.set_session()
        try:
            response = await session.get(_as_given(url), **options)
        except (aiohttp.ClientSSLError, aiohttp.TooManyRedirects) as error:
            raise RefusedError(str(error)) from None
        except (ValueError, aiohttp.NonHttpUrlClientError):
            raise RefusedError("it is not a valid web address, or does not lead to one") from None
        async with response:
            if response.status not in (200, 206, 416):
                raise failure_of(response.status, response.headers, response.reason)
            yield response

    @staticmethod
    def _version(response: aiohttp.ClientResponse) -> int:
        return version_of(response.headers.get("ETag") or response.headers.get("Last-Modified"))

    @staticmethod
    def _part(response: aiohttp.ClientResponse) -> tuple[int, int | None]:
        """Return where the body starts in the file, and the file's size if the server tells it."""
        if response.status == 200:
            return 0, response.content_length
        match = re.fullmatch(r"bytes (\d{1,18})-\d+/(\d{1,18}|\*)", response.headers.get("Content-Range", ""))
        if match is None:
            raise RefusedError("the server sends part of the file without saying which")
        return int(match[1]), None if match[2] == "*" else int(match[2])

    async def stamp(self, url: str, span: str | None = "0-0") -> Stamp:
        async with self.request(url, span) as response:  # A signed URL is good for GET, and not for HEAD.
            size = 0 if response.status == 416 else self._part(response)[1]
            changed = 0 if "ETag" in response.headers else UNKNOWN_TIME
            if changed:
                with suppress(ValueError):
                    modified = parsedate_to_datetime(response.headers.get("Last-Modified", ""))
                    changed = min(max(int(modified.timestamp()), 0) * 10**9, UNKNOWN_TIME)
            if response.status == 206 and size is not None:
                await response.content.readany()  # Which keeps the connection usable.
                return Stamp(size, self._version(response), changed)
            if response.status != 206 or not span:
                if size is None:
                    size = sum([len(block) async for block in response.content.iter_any()])
                return Stamp(size, self._version(response), changed, WHOLE)
        return await self.stamp(url, None)

    async def get(self, url: str, stamp: Stamp, start: int, stop: int, sink: Sink) -> None:
        async with self.request(url, f"{start}-{stop - 1}") as response:
            if self._version(response) != stamp.version:
                raise ChangedError
            await self.receive(response, stamp.size, start, stop, sink)

    async def receive(
        self, response: aiohttp.ClientResponse, size: int, start: int, stop: int, sink: Sink
    ) -> None:
        """Give `sink` what a response holds of a range of a file, which must have this size."""
        if response.status == 416:
            raise ChangedError
        at, stated = self._part(response)
        if stated not in (None, size):
            raise ChangedError
        if at > start:
            raise RefusedError("the server sends other bytes than those asked for")
        async for block, _ in response.content.iter_chunks():
            sink(memoryview(block)[max(start - at, 0) : stop - at])
            at += len(block)
            if at >= stop:
                break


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
