"""S3, through botocore. It finds credentials, regions and endpoints and signs; `Web` moves the bytes.

s3fs is not used: it needs aiobotocore, whose narrow pin of botocore keeps pip from installing it beside boto3.
"""

import re
import ssl
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fsspec.utils import glob_translate

from stoker.core.extras import needs_extra
from stoker.io.remote.backend import (
    MOST_REQUESTS,
    UNKNOWN_TIME,
    ChangedError,
    RefusedError,
    Sink,
    Stamp,
    failure_of,
    version_of,
)
from stoker.io.remote.clouds import WebService

with needs_extra("remote"):
    import botocore.session
    from botocore import UNSIGNED, exceptions
    from botocore.config import Config
    from botocore.httpsession import get_cert_path

_SIGNATURE_SECONDS = 60  # S3 accepts one for 15 minutes, whatever range is asked for.
_KEYS = {"key": "aws_access_key_id", "secret": "aws_secret_access_key", "token": "aws_session_token"}
_KEYS |= {
    "username": _KEYS["key"],
    "password": _KEYS["secret"],
    "endpoint_url": "endpoint_url",
    "use_ssl": "use_ssl",
}
_WRONG_SETTINGS = (
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.ParamValidationError,
    exceptions.ProfileNotFound,
    exceptions.SSLError,
)


class _Signed(NamedTuple):
    address: str
    headers: dict[str, str]
    tls: ssl.SSLContext | bool


class _NotSentError(Exception):
    """Carries a signed request out of botocore."""


def _withhold(request: Any, **_: Any) -> None:
    raise _NotSentError(request)


class _S3Calls:
    """The few calls of an fsspec file system that stoker makes. `options` are those that s3fs takes."""

    def __init__(self, options: Mapping[str, Any], timeout: float) -> None:
        config = {
            "max_pool_connections": MOST_REQUESTS,
            "connect_timeout": timeout,
            "read_timeout": timeout,
            "retries": {"total_max_attempts": 1},  # Those of two layers would multiply.
            **(options.get("config_kwargs") or {}),
            **({"signature_version": UNSIGNED} if options.get("anon") else {}),
        }
        given = {own: options[name] for name, own in _KEYS.items() if options.get(name) is not None}
        given |= options.get("client_kwargs") or {}
        session = botocore.session.Session(profile=options.get("profile"))
        self._client = session.create_client("s3", config=Config(**config), **given)
        self._client.meta.events.register("before-send.s3.GetObject", _withhold)
        self._extra = dict(options.get("s3_additional_kwargs") or {})
        self._extra |= {"RequestPayer": "requester"} if options.get("requester_pays") else {}
        verify = given.get("verify", session.get_config_variable("ca_bundle") or True)
        self._tls = verify and ssl.create_default_context(cafile=get_cert_path(verify))
        self.proxies = config.get("proxies")
        self._located: set[str] = set()

    def _arguments(self, operation: str, url: str) -> dict[str, Any]:
        path, _, version = url.partition("://")[2].partition("?versionId=")
        bucket, _, key = path.partition("/")
        known = self._client.meta.service_model.operation_model(operation).input_shape.members
        given = {**self._extra, "Bucket": bucket, "Key": key, "Prefix": key, "VersionId": version}
        return {name: value for name, value in given.items() if value and name in known}

    def stamp(self, url: str) -> Stamp:
        if "Key" not in (arguments := self._arguments("HeadObject", url)):
            raise FileNotFoundError
        head = self._client.head_object(**arguments)
        self._located.add(arguments["Bucket"])
        return Stamp(
            head["ContentLength"], version_of(head.get("ETag")), 0 if "ETag" in head else UNKNOWN_TIME
        )

    def sign(self, url: str) -> _Signed:
        arguments = self._arguments("GetObject", url)
        if arguments["Bucket"] not in self._located:
            self.stamp(url)  # From its answer, botocore learns the bucket's region.
        try:
            self._client.get_object(**arguments)
        except _NotSentError as unsent:
            [request] = unsent.args
        headers = {name: x.decode() if isinstance(x, bytes) else x for name, x in request.headers.items()}
        return _Signed(request.url, headers, self._tls)

    def _list(self, prefix: str, *, deep: bool, **paging: int) -> Iterator[str]:
        arguments = self._arguments("ListObjectsV2", prefix) | ({} if deep else {"Delimiter": "/"})
        for page in self._client.get_paginator("list_objects_v2").paginate(
            **arguments, PaginationConfig=paging
        ):
            yield from (f"{arguments['Bucket']}/{item['Key']}" for item in page.get("Contents", ()))

    def glob(self, url: str) -> list[str]:
        prefix, pattern = re.split(r"[*?[]", url)[0], re.compile(glob_translate(url.partition("://")[2]))
        deep = re.search(r"/|\*\*", url.removeprefix(prefix)) is not None
        return [path for path in self._list(prefix, deep=deep) if pattern.match(path) and path[-1] != "/"]

    def find(self, url: str, maxdepth: int | None) -> list[str]:
        return list(self._list(url, deep=maxdepth is None))

    def isdir(self, url: str) -> bool:
        return any(self._list(url + "/", deep=True, PageSize=1))

    def pipe_file(self, url: str, value: bytes) -> None:
        self._client.put_object(**self._arguments("PutObject", url), Body=value)


class S3(WebService):
    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        super().__init__(url, options, timeout)
        self._signed: dict[str, _Signed] = {}
        self._signed_at = 0.0

    def _connect(self) -> _S3Calls:
        buckets = _S3Calls(self._options, self._timeout)
        self._proxies = buckets.proxies or self._proxies
        return buckets

    def _translated(self, error: Exception) -> Exception:
        if not isinstance(error, exceptions.ClientError):
            return RefusedError(str(error)) if isinstance(error, _WRONG_SETTINGS) else error
        code, about = error.response.get("Error", {}).get("Code", ""), error.response["ResponseMetadata"]
        status = {"RequestTimeout": 408, "ExpiredToken": 403}.get(code, about["HTTPStatusCode"])
        return failure_of(status, about["HTTPHeaders"], code)

    async def stamp(self, url: str) -> Stamp:
        return await self.with_system(lambda buckets: buckets.stamp(url))  # type: ignore[no-any-return]

    async def get(self, url: str, stamp: Stamp, start: int, stop: int, sink: Sink) -> None:
        if time.time() - self._signed_at > _SIGNATURE_SECONDS:
            self._signed, self._signed_at = {}, time.time()
        if (signed := self._signed.get(url)) is None:
            signed = self._signed[url] = await self.with_system(lambda buckets: buckets.sign(url))
        async with self._request(
            signed.address, f"{start}-{stop - 1}", signed.headers, ssl=signed.tls
        ) as response:
            if version_of(response.headers.get("ETag")) != stamp.version:
                raise ChangedError
            await self._web.receive(response, stamp.size, start, stop, sink)
