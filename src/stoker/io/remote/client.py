"""Running requests at the same time, and waiting out a server's bad minutes.

The event loop is fsspec's. Its `sync` is not used, since a caller that gives up could not cancel its requests.
"""

import asyncio
import atexit
import logging
import math
import os
import random
import re
import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pkgutil import resolve_name
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from stoker.core import urls
from stoker.core.errors import ChangedFileError, FormatError, OutageError, StokerError
from stoker.core.extras import needs_extra
from stoker.core.threads import wait_for
from stoker.io.remote.backend import (
    FORBIDDEN,
    MISSING,
    MOST_REQUESTS,
    Backend,
    BusyError,
    ChangedError,
    RefusedError,
    Sink,
    Stamp,
)

with needs_extra("remote"):
    import fsspec.asyn

log = logging.getLogger("stoker")

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 20.0
_QUICK_RETRIES = 6  # For a server that has not yet answered, whose name may be misspelt.
_LOG_SECONDS = 60  # Between two lines about one server.
_GENERIC = "stoker.io.remote.generic:FsspecBackend"
_BACKENDS = {
    "https?://": "stoker.io.remote.web:Web",
    "s3a?://": "stoker.io.remote.s3:S3",
    "gc?s://": "stoker.io.remote.clouds:Google",
    "hf://(?!buckets/)": "stoker.io.remote.clouds:Hub",
}
_ALIASES = (("http", "https"), ("s3", "s3a"), ("gs", "gcs"))
_CREDENTIALS = ("auth", "cookies", "get_client", "headers", "middlewares", "params")
_NOT_ALLOWED = "access is denied. Check the credentials, and that they have not expired."


def setting(name: str, default: float) -> float:
    """Return the number in an environment variable."""
    with suppress(ValueError):
        if 0 <= (value := float(os.environ.get(name) or default)) < float("inf"):
            return value
    raise ValueError(f"{name} must be a number, 0 or more, but is {os.environ[name]!r}")


class _Process:
    """What a process cannot share with its children: open connections."""

    def __init__(self) -> None:
        self.pid, self.loop = os.getpid(), fsspec.asyn.get_loop()
        self.slots = asyncio.Semaphore(MOST_REQUESTS)
        self.stores: dict[Hashable, Backend] = {}
        self.locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self.quiet_until: dict[str, float] = {}  # By origin, as its server has asked.
        self.logged_at: dict[str, float] = {}
        atexit.register(self._close)

    def _close(self) -> None:
        if self.pid != os.getpid():
            return
        for store in list(self.stores.values()):
            with suppress(Exception):
                asyncio.run_coroutine_threadsafe(store.close(), self.loop).result(1)


# A forked child keeps its parent's entry: collecting it would close connections that the parent still uses.
_processes: dict[int, _Process] = {}
os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


def _process() -> _Process:
    return _processes.get(os.getpid()) or _processes.setdefault(os.getpid(), _Process())


def run_all(jobs: Sequence[Callable[[], Awaitable[T]]]) -> list[T]:
    """Return the results of the jobs, which run at the same time. The first error ends them all."""
    results: list[Any] = [None] * len(jobs)
    waiting = enumerate(jobs)

    async def work() -> None:
        for i, job in waiting:
            results[i] = await job()

    async def run() -> None:
        workers = [asyncio.create_task(work()) for _ in range(min(len(jobs), MOST_REQUESTS))]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()

    if jobs:
        future = asyncio.run_coroutine_threadsafe(run(), _process().loop)
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        try:
            wait_for(done)
            future.result()
        finally:
            future.cancel()  # After a keyboard interrupt too.
    return results


def lock(name: Hashable) -> asyncio.Lock:
    """Return a lock that the jobs of this process share."""
    return _process().locks.setdefault(name, asyncio.Lock())


def unreadable(url: str, status: int) -> FormatError:
    """Return the error for a file that was stamped with this status."""
    problem = _NOT_ALLOWED if status == FORBIDDEN else "there is no such file. Check the URL."
    return FormatError(f"cannot be read: {problem}", file=url)


class Client:
    """The settings as they stand now. They travel with a pickle, so that a worker asks the same server."""

    def __init__(self) -> None:
        self._options = {protocol: dict(options) for protocol, options in fsspec.config.conf.items()}
        counted = bool(os.environ.get("STOKER_REMOTE_RETRIES"))
        self._retries = int(setting("STOKER_REMOTE_RETRIES", 0)) if counted else None
        self._patience = math.inf if counted else setting("STOKER_REMOTE_RETRY_SECONDS", 600)
        self._timeout = setting("STOKER_REMOTE_TIMEOUT_SECONDS", 30)
        environment = [
            item for item in os.environ.items() if item[0].startswith(("AWS_", "HF_", "GOOGLE_", "STORAGE_"))
        ]
        self._key = repr((self._options, self._timeout, environment))

    def _options_for(self, protocol: str) -> dict[str, Any]:
        names = next((names for names in _ALIASES if protocol in names), (protocol,))
        return {key: value for name in names for key, value in self._options.get(name, {}).items()}

    def _store(self, url: str) -> Backend:
        stores, protocol = _process().stores, urls.protocol(url)
        kind = next(
            (kind for start, kind in _BACKENDS.items() if re.match(start, url, re.IGNORECASE)), _GENERIC
        )
        # A generic store takes its host, user and password from the URL.
        key = (self._key, kind, protocol, url.split("/")[2] if kind == _GENERIC else None)
        if key not in stores:
            stores[key] = resolve_name(kind)(url, self._options_for(protocol), self._timeout)
        return stores[key]

    def stamps(self, names: Sequence[str], *, named_by: Iterable[str] | None = None) -> list[Stamp]:
        """Return the stamp of each URL. If lists name them, and one may not be reached, none is."""
        if named_by is not None:
            web, lists = self._options_for("http"), set(map(urls.origin, named_by))
            credentials = any(name in _CREDENTIALS for name in (*web, *(web.get("client_kwargs") or ())))
            for url in {urls.origin(url): url for url in names}.values():
                if reason := urls.refusal(url, lists, web_credentials=credentials):
                    raise StokerError(f"{url} is not read: {reason}")
        for store in list(_process().stores.values()):
            store.forget()
        return run_all([partial(self._stamp, url) for url in names])

    async def _stamp(self, url: str) -> Stamp:
        try:
            return await self._attempt(url, lambda store: store.stamp(url))
        except (FileNotFoundError, PermissionError) as error:
            return Stamp(-1, FORBIDDEN if isinstance(error, PermissionError) else MISSING)

    def _call(self, url: str, request: Callable[[Backend], Awaitable[T]]) -> T:
        return run_all([partial(self._attempt, url, request)])[0]

    def _list(self, url: str, request: Callable[[Backend], Awaitable[list[str]]]) -> list[str]:
        try:
            return self._call(url, request)
        except FileNotFoundError:
            return []
        except PermissionError:
            raise unreadable(url, FORBIDDEN) from None

    def glob(self, url: str) -> list[str]:
        return self._list(url, lambda store: store.glob(url))

    def list_folder(self, url: str, *, recursive: bool) -> list[str]:
        return self._list(url, lambda store: store.list_folder(url, None if recursive else 1))

    def is_folder(self, url: str) -> bool:
        with suppress(FileNotFoundError, PermissionError):  # Reading may be allowed where listing is not.
            return self.stamps([url])[0].size < 0 and self._call(url, lambda store: store.call("isdir", url))
        return False

    def put(self, url: str, data: bytes) -> None:
        """Store an object, which appears whole."""
        if urls.protocol(url) not in urls.WEB:
            with suppress(FileNotFoundError, PermissionError):
                self._call(url, lambda store: store.call("pipe_file", url, value=data))
                return
        raise StokerError(f"cannot write {url}. Save the index in a local copy, and upload it.")

    async def get(self, url: str, stamp: Stamp, start: int, stop: int, sink: Sink) -> None:
        """Give `sink` all the bytes from `start` to `stop`, in order. A dropped connection loses none."""

        def advance(block: bytes | memoryview) -> None:
            nonlocal start
            sink(block)
            start += len(block)

        async def request(store: Backend) -> None:
            before = start
            try:
                await store.get(url, stamp, start, stop, advance)
            except Exception:
                if start == before:  # Only a request that brought nothing counts as a failure.
                    raise
            if start == before:
                raise OSError("the server sends no data")

        try:
            while start < stop:
                await self._attempt(url, request, answered=True)
        except (ChangedError, FileNotFoundError):
            problem = "the file changed or was deleted after it was indexed. Open the source again."
            raise ChangedFileError(problem, file=url) from None
        except PermissionError:
            raise StokerError(f"cannot read {url}: {_NOT_ALLOWED}") from None

    async def _attempt(
        self, url: str, request: Callable[[Backend], Awaitable[T]], *, answered: bool = False
    ) -> T:
        """Return the result of the request. A failing network is no `FormatError`: it skips no records."""
        process, origin, began, failures = _process(), urls.origin(url), math.inf, 0
        while True:
            asked = 0.0
            try:
                async with process.slots:
                    quiet = process.quiet_until.get(origin, 0) - time.monotonic()
                    if quiet <= 0:
                        return await request(self._store(url))
                await asyncio.sleep(quiet * _jitter(1, 1.1))
                continue
            except (ChangedError, FileNotFoundError, PermissionError, ImportError):
                raise
            except (RefusedError, TypeError, NotImplementedError) as error:
                kind, problem = StokerError, f"{error}."
                break
            except Exception as error:
                problem = urls.redact(str(error) or type(error).__name__)
                if isinstance(error, BusyError):
                    answered, asked = True, error.seconds
            failures, now = failures + 1, time.monotonic()
            began = min(began, now)
            most = self._retries if self._retries is not None else math.inf if answered else _QUICK_RETRIES
            if failures > most or now + asked - began > self._patience:
                kind = OutageError
                problem = f"{failures} attempts failed, the last with: {problem}. Check the network."
                break
            pause = max(
                asked, min(_FIRST_PAUSE * 2 ** min(failures - 1, 16), _LONGEST_PAUSE) * _jitter(0.5, 1)
            )
            process.quiet_until[origin] = max(process.quiet_until.get(origin, 0), now + asked)
            if (asked or failures > 2) and now - process.logged_at.get(origin, -math.inf) > _LOG_SECONDS:
                process.logged_at[origin] = now
                log.warning("%s: %s. Retrying in %.1f s.", urls.redact(url), problem, pause)
            await asyncio.sleep(pause)
        # Raised outside the handlers, since the library's own error may hold credentials.
        raise kind(f"cannot read {url}: {problem}")


def _jitter(low: float, high: float) -> float:
    return random.SystemRandom().uniform(low, high)  # The user's seed is not ours.
