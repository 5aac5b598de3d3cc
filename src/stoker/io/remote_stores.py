"""One request to a web server, to S3 or to another of fsspec's file systems. Importing this loads fsspec.

fsspec's own `cat_file` hides the status and the version of a response, so for the web and S3 the requests go
through the client that fsspec has set up.
"""

import asyncio
import hashlib
import ipaddress
import re
import socket
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from stoker.core import urls
from stoker.core.extras import needs_extra

with needs_extra("remote"):
    import aiohttp
    import fsspec

MOST_REQUESTS = 64  # At one time, in one process.
RANGED, WHOLE = -1, -2  # Whether a server sends parts of a file. No local file has these inode numbers.
UNKNOWN_TIME = 2**32 * 10**9  # Never old enough to show that a file is unchanged.
MISSING, FORBIDDEN = 404, 403

_METADATA_SERVICES = ("fd00:ec2::254", "100.100.100.200")  # Those that are not link-local.
_VERSION_FIELDS = ("etag", "ETag", "generation", "blob_id", "sha", "mtime", "last_modified", "created")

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


def _version(tag: object) -> int:
    return int.from_bytes(hashlib.sha256(str(tag).encode(errors="replace")).digest()[:7])


class Store(ABC):
    """Its methods raise `FileNotFoundError`, `PermissionError`, the errors above, or one worth a retry."""

    system: Any

    @abstractmethod
    async def stamp(self, url: str) -> Stamp: ...

    @abstractmethod
    async def get(self, url: str, stamp: Stamp, start: int, stop: int, sink: Sink) -> None:
        """Give `sink` the bytes from `start` in order, up to `stop` at most."""

    async def glob(self, url: str) -> list[str]:
        return [self.system.unstrip_protocol(path) for path in await self.system._glob(url)]

    async def close(self) -> None:
        await (await self.system.set_session()).close()


def fsspec_settings() -> dict[str, dict[str, Any]]:
    """Return a copy of the options that fsspec has for each protocol."""
    return {protocol: dict(options) for protocol, options in fsspec.config.conf.items()}


def open_store(url: str, options: Mapping[str, Any], timeout: float) -> Store:
    """Return the store for URLs like this one. `options` are fsspec's settings for the protocol."""
    if urls.protocol(url) in urls.WEB:
        return _Web(options, timeout)
    return _S3(options, timeout) if urls.protocol(url) in ("s3", "s3a") else _Other(url, options, timeout)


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


class _Web(Store):
    def __init__(self, options: Mapping[str, Any], timeout: float) -> None:
        async def client(**given: Any) -> aiohttp.ClientSession:
            connector = aiohttp.TCPConnector(limit=0, socket_factory=_new_socket)
            patience = aiohttp.ClientTimeout(connect=timeout, sock_read=timeout)
            defaults = {"connector": connector, "timeout": patience, "read_bufsize": 1 << 20}
            return aiohttp.ClientSession(**{**defaults, **given})

        options = {"get_client": client, **options}
        self.system = fsspec.filesystem("http", asynchronous=True, skip_instance_cache=True, **options)

    @asynccontextmanager
    async def _request(self, url: str, span: str | None) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {**self.system.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        if span:
            headers["Range"] = f"bytes={span}"
        options = {**self.system.kwargs, "headers": headers, "auto_decompress": False}
        session = await self.system.set_session()
        try:
            response = await session.get(self.system.encode_url(url), **options)
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
            raise RefusedError("it is not a valid web address, or does not lead to one") from None
        except (aiohttp.ClientSSLError, aiohttp.TooManyRedirects) as error:
            raise RefusedError(str(error)) from None
        async with response:
            status = response.status
            if status in (404, 410):
                raise FileNotFoundError
            if status in (401, 403):
                raise PermissionError
            if status not in (200, 206, 416):
                passing = status >= 500 or status in (408, 429)
                raise (OSError if passing else RefusedError)(f"the server answers {status} {response.reason}")
            yield response

    @staticmethod
    def _version(response: aiohttp.ClientResponse) -> int:
        return _version(response.headers.get("ETag") or response.headers.get("Last-Modified"))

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
        async with self._request(url, span) as response:  # A signed URL is good for GET, and not for HEAD.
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
        async with self._request(url, f"{start}-{stop - 1}") as response:
            if response.status == 416:
                raise ChangedError
            at, size = self._part(response)
            if size not in (None, stamp.size) or self._version(response) != stamp.version:
                raise ChangedError
            if at > start:
                raise RefusedError("the server sends other bytes than those asked for")
            async for block, _ in response.content.iter_chunks():
                sink(memoryview(block)[max(start - at, 0) : stop - at])
                at += len(block)
                if at >= stop:
                    break


class _S3(Store):
    def __init__(self, options: Mapping[str, Any], timeout: float) -> None:
        with needs_extra("remote"):
            import s3fs

        config = {
            "max_pool_connections": MOST_REQUESTS,
            "connect_timeout": timeout,
            "read_timeout": timeout,
            "retries": {"total_max_attempts": 1},  # Those of three layers would multiply.
            **(options.get("config_kwargs") or {}),
        }
        options = {**options, "config_kwargs": config, "use_listings_cache": False}
        self.system = s3fs.S3FileSystem(asynchronous=True, skip_instance_cache=True, **options)
        self.system.retries = 1

    async def _call(self, method: str, url: str, **more: str) -> Any:
        from botocore import exceptions

        bucket, key, version = self.system.split_path(url)
        if not key:
            raise FileNotFoundError
        try:
            pinned = {"VersionId": version} if version else {}
            return await self.system._call_s3(method, Bucket=bucket, Key=key, **pinned, **more)
        except (exceptions.NoCredentialsError, exceptions.ParamValidationError) as error:
            raise RefusedError(str(error)) from None
        except OSError as error:
            if getattr(error.__cause__, "response", {}).get("Error", {}).get("Code") == "InvalidRange":
                raise ChangedError from None
            raise

    async def stamp(self, url: str) -> Stamp:
        head = await self._call("head_object", url)
        return Stamp(head["ContentLength"], _version(head.get("ETag")), 0 if "ETag" in head else UNKNOWN_TIME)

    async def get(self, url: str, stamp: Stamp, start: int, stop: int, sink: Sink) -> None:
        response = await self._call("get_object", url, Range=f"bytes={start}-{stop - 1}")
        try:
            if _version(response.get("ETag")) != stamp.version:
                raise ChangedError
            if response["ContentLength"] != stop - start:
                raise RefusedError("the server sends other bytes than those asked for")
            while block := await response["Body"].read(1 << 20):
                sink(block)
        finally:
            response["Body"].close()


class _Other(Store):
    """Any other protocol, on threads. A file is stamped again after each read."""

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        if "::" in url:
            raise RefusedError("chained URLs are not supported")
        try:
            self.system, _ = fsspec.core.url_to_fs(url, **{"use_listings_cache": False, **options})
        except ValueError as error:  # An unknown protocol.
            raise RefusedError(str(error)) from None
        self._timeout = 4 * timeout  # For a whole request, since its progress cannot be seen.

    async def _call(self, method: str, url: str, **more: int) -> Any:
        call = asyncio.to_thread(getattr(self.system, method), self.system._strip_protocol(url), **more)
        return await asyncio.wait_for(call, self._timeout)

    async def stamp(self, url: str) -> Stamp:
        info = await self._call("info", url)
        if info["type"] != "file" or info["size"] is None:
            raise FileNotFoundError
        tag = next((info[name] for name in _VERSION_FIELDS if info.get(name)), None)
        return Stamp(int(info["size"]), _version(tag), UNKNOWN_TIME if tag is None else 0)

    async def get(self, url: str, stamp: Stamp, start: int, stop: int, sink: Sink) -> None:
        data = await self._call("cat_file", url, start=start, end=stop)
        if await self.stamp(url) != stamp:
            raise ChangedError
        if len(data) != stop - start:
            raise OSError(f"{len(data)} bytes came instead of {stop - start}")
        sink(data)

    async def glob(self, url: str) -> list[str]:
        home, paths = url[: len(url) - len(self.system._strip_protocol(url))], await self._call("glob", url)
        return [home + path if urls.is_url(home) else self.system.unstrip_protocol(path) for path in paths]

    async def close(self) -> None:
        """fsspec closes the file systems that it shares."""
