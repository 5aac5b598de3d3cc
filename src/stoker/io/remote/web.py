"""HTTP. fsspec sets up the session; its own `cat_file` would hide the status and the version of a response."""

import ipaddress
import re
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote, unquote

from stoker.core import urls
from stoker.core.extras import needs_extra
from stoker.io.remote.backend import (
    UNKNOWN_TIME,
    WHOLE,
    Backend,
    ChangedError,
    RefusedError,
    Sink,
    Stamp,
    failure_of,
    version_of,
)

with needs_extra("remote"):
    import aiohttp
    import fsspec
    import yarl

_METADATA_SERVICES = ("fd00:ec2::254", "100.100.100.200")  # Those that are not link-local.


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
