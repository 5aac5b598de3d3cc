"""S3, Google Cloud Storage and the Hugging Face Hub: one request for each range, bound to one version of the file.

Their libraries find the credentials and list folders. Their own reads would not do: they hide which version
they have read, read ahead by megabytes or list the bucket first, and retry by rules of their own.
"""

import asyncio
import json
import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from stoker.core import urls
from stoker.core.extras import needs_extra
from stoker.io.remote_stores import (
    MOST_REQUESTS,
    UNKNOWN_TIME,
    BusyError,
    ChangedError,
    Generic,
    RefusedError,
    Sink,
    Stamp,
    Store,
    Web,
    failure_of,
    version_of,
)


class S3(Store):
    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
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
        self._system = s3fs.S3FileSystem(asynchronous=True, skip_instance_cache=True, **options)
        self._system.retries = 1

    async def call(self, method: str, url: str, **more: Any) -> Any:
        try:
            return await getattr(self._system, f"_{method}")(url, **more)  # fsspec's names for coroutines.
        except Exception as error:
            raise _s3_failure(error.__cause__ or error) or error from None

    async def close(self) -> None:
        await (await self._system.set_session()).close()

    async def _request(self, method: str, url: str, **more: str) -> Any:
        bucket, key, version = self._system.split_path(url)
        if not key:
            raise FileNotFoundError
        try:
            await self._system.set_session()
            client = await self._system.get_s3(bucket)
            known = client.meta.service_model.operation_model("HeadObject").input_shape.members
            given = {**self._system.s3_additional_kwargs, **self._system.req_kw, "VersionId": version}
            more |= {name: value for name, value in given.items() if value and name in known}
            return await getattr(client, method)(Bucket=bucket, Key=key, **more)
        except Exception as error:
            raise _s3_failure(error) or error from None

    async def stamp(self, url: str) -> Stamp:
        head = await self._request("head_object", url)
        return Stamp(
            head["ContentLength"], version_of(head.get("ETag")), 0 if "ETag" in head else UNKNOWN_TIME
        )

    async def get(self, url: str, stamp: Stamp, start: int, stop: int, sink: Sink) -> None:
        response = await self._request("get_object", url, Range=f"bytes={start}-{stop - 1}")
        try:
            if version_of(response.get("ETag")) != stamp.version:
                raise ChangedError
            if response["ContentLength"] != stop - start:
                raise RefusedError("the server sends other bytes than those asked for")
            while block := await response["Body"].read(1 << 20):
                sink(block)
        finally:
            response["Body"].close()


def _s3_failure(error: BaseException) -> Exception | None:
    from botocore import exceptions

    if isinstance(
        error, exceptions.NoCredentialsError | exceptions.ParamValidationError | exceptions.ProfileNotFound
    ):
        return RefusedError(str(error))
    if not isinstance(error, exceptions.ClientError):
        return None
    code, about = error.response.get("Error", {}).get("Code", ""), error.response["ResponseMetadata"]
    status = {"RequestTimeout": 408, "ExpiredToken": 403, "InvalidToken": 403}.get(
        code, about["HTTPStatusCode"]
    )
    return failure_of(status, about["HTTPHeaders"], code)


class _WebService(Generic):
    """A store whose files have web addresses."""

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        super().__init__(url, options, timeout)
        self._web = Web(
            url, {"client_kwargs": {"trust_env": True, **options.get("session_kwargs", {})}}, timeout
        )

    async def close(self) -> None:
        await self._web.close()


class Google(_WebService):
    """An object's version is its generation, which a change of its metadata leaves alone."""

    def _connect(self) -> Any:
        with needs_extra("remote"):
            from gcsfs.core import GCSFileSystem

        return GCSFileSystem(**{"use_listings_cache": False, **self._options})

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
            system.credentials.apply(headers := {})
            return f"{system.base}b/{bucket}/o/{quote(key, safe='')}?{urlencode(given)}".removesuffix(
                "?"
            ), headers

        return await self.with_system(address)

    async def stamp(self, url: str) -> Stamp:
        address, headers = await self._address(url)
        async with self._web.request(address, None, headers) as response:
            about = json.loads(await response.read())
        return Stamp(
            int(about["size"]), int(about.get("generation", 0)), 0 if "generation" in about else UNKNOWN_TIME
        )

    async def get(self, url: str, stamp: Stamp, start: int, stop: int, sink: Sink) -> None:
        address, headers = await self._address(url, alt="media", generation=stamp.version)
        async with self._web.request(address, f"{start}-{stop - 1}", headers) as response:
            if int(response.headers.get("x-goog-generation", stamp.version)) != stamp.version:
                raise ChangedError
            await self._web.receive(response, stamp.size, start, stop, sink)


class _Pinned(NamedTuple):
    """A file of the Hub at one commit."""

    stamp: Stamp
    address: str
    headers: dict[str, str]


class Hub(_WebService):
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

        place, api = system.resolve_path(folder), HfApi(endpoint=system.endpoint, token=system.token)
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
            async with self._web.request(
                direct or address, f"{start}-{stop - 1}", {} if direct else headers
            ) as response:
                if urls.origin(str(response.url)) != urls.origin(address):
                    self._direct[address] = str(response.url)
                await self._web.receive(response, stamp.size, start, stop, sink)
        except (PermissionError, FileNotFoundError, RefusedError):
            if not direct:
                raise
            self._direct.pop(address, None)
            raise BusyError(403, "") from None
