"""Google Cloud Storage and the Hugging Face Hub: one request for each range, bound to one version of the file.

Their libraries find the credentials and list folders. Their own reads would not do: they hide which version
they have read, read ahead by megabytes or list the bucket first, and retry by rules of their own.
"""

import asyncio
import json
import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass

from stoker.core import urls
from stoker.core.extras import needs_extra
from stoker.io.remote.backend import (
    UNKNOWN_TIME,
    ChangedError,
    RefusedError,
    Sink,
    Stamp,
    version_of,
)
from stoker.io.remote.generic import FsspecBackend
from stoker.io.remote.web import Web


class WebService(FsspecBackend):
    """A store whose files have web addresses."""

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        super().__init__(url, options, timeout)
        self._web, self._proxies = Web(url, {}, timeout), getproxies()

    def _request(self, address: str, span: str | None, headers: Mapping[str, str], **options: Any) -> Any:
        proxy = self._proxies.get(urls.protocol(address))
        if proxy and not proxy_bypass(urlsplit(address).netloc):
            options["proxy"] = proxy if urls.is_url(proxy) else f"http://{proxy}"
        return self._web.request(address, span, headers, **options)

    async def close(self) -> None:
        await self._web.close()


class Google(WebService):
    """An object's version is its generation, which a change of its metadata leaves alone."""

    def _connect(self) -> Any:
        with needs_extra("remote"):
            from gcsfs.core import GCSFileSystem

        return GCSFileSystem(**{"use_listings_cache": False, **self._options})

    def _translated(self, error: Exception) -> Exception:
        return PermissionError() if str(error).startswith("Forbidden") else super()._translated(error)

    async def _address(self, url: str, **query: Any) -> tuple[str, dict[str, str]]:
        def address(system: Any) -> tuple[str, dict[str, str]]:
            bucket, key, generation = system.split_path(url)
            if not key:
                raise FileNotFoundError
            payer = system.requester_pays and (
                system.project if system.requester_pays is True else system.requester_pays
            )
            given = {
                name: value
                for name, value in {"generation": generation, "userProject": payer, **query}.items()
                if value
            }
            system.credentials.apply(headers := dict[str, str]())
            return f"{system.base}b/{bucket}/o/{quote(key, safe='')}?{urlencode(given)}".removesuffix(
                "?"
            ), headers

        return await self.with_system(address)

    async def stamp(self, url: str) -> Stamp:
        address, headers = await self._address(url)
        async with self._request(address, None, headers) as response:
            about = json.loads(await response.read())
        return Stamp(
            int(about["size"]), int(about.get("generation", 0)), 0 if "generation" in about else UNKNOWN_TIME
        )

    async def get(self, url: str, stamp: Stamp, start: int, stop: int, sink: Sink) -> None:
        address, headers = await self._address(url, alt="media", generation=stamp.version)
        async with self._request(address, f"{start}-{stop - 1}", headers) as response:
            if int(response.headers.get("x-goog-generation", stamp.version)) != stamp.version:
                raise ChangedError
            await self._web.receive(response, stamp.size, start, stop, sink)


class _Pinned(NamedTuple):
    """A file of the Hub at one commit."""

    stamp: Stamp
    address: str
    headers: dict[str, str]


class Hub(WebService):
    """Files are read at the commit at which they were stamped, so a push does not disturb a training."""

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        super().__init__(url, options, timeout)
        self._folders: dict[str, dict[str, _Pinned]] = {}  # The Hub limits requests, so each is listed once.
        self._listing = asyncio.Lock()
        self._pinned: dict[tuple[str, Stamp], _Pinned] = {}
        self._direct: dict[str, str] = {}  # Where an address has led: signed links, which expire.

    def forget(self) -> None:
        self._folders = {}

    @staticmethod
    def _list(system: Any, folder: str) -> dict[str, _Pinned]:
        from huggingface_hub import HfApi, hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        try:
            place, api = system.resolve_path(folder), HfApi(endpoint=system.endpoint, token=system.token)
        except ValueError:  # What is asked for is a repository, not a file in one.
            return {}
        commit = api.repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision).sha
        at, headers = {"repo_type": place.repo_type, "revision": commit}, build_hf_headers(token=system.token)
        return {
            posixpath.basename(file.path): _Pinned(
                Stamp(file.size, version_of(file.blob_id)),
                hf_hub_url(place.repo_id, file.path, endpoint=system.endpoint, **at),
                headers,
            )
            for file in api.list_repo_tree(place.repo_id, place.path_in_repo or None, **at)
            if hasattr(file, "blob_id")
        }

    async def stamp(self, url: str) -> Stamp:
        folder, name = posixpath.split(url)
        async with self._listing:
            if (files := self._folders.get(folder)) is None:
                files = self._folders[folder] = await self.with_system(
                    lambda system: self._list(system, folder)
                )
        if name not in files:
            raise FileNotFoundError
        self._pinned.setdefault((url, files[name].stamp), files[name])
        return files[name].stamp

    async def get(self, url: str, stamp: Stamp, start: int, stop: int, sink: Sink) -> None:
        if (url, stamp) not in self._pinned and await self.stamp(url) != stamp:  # In another process.
            raise ChangedError
        _, address, headers = self._pinned[url, stamp]
        direct = self._direct.get(address)
        try:
            async with self._request(
                direct or address, f"{start}-{stop - 1}", {} if direct else headers
            ) as response:
                if urls.origin(str(response.url)) != urls.origin(address):
                    self._direct[address] = str(response.url)
                await self._web.receive(response, stamp.size, start, stop, sink)
        except (PermissionError, FileNotFoundError, RefusedError):
            if not direct:
                raise
            self._direct.pop(address, None)
            raise OSError("a signed link has expired") from None
