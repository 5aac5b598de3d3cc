"""Running requests at the same time, with bounded retries. Each process has an event loop for them."""

import asyncio
import atexit
import logging
import os
import random
import threading
from collections.abc import Awaitable, Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from stoker.core import urls
from stoker.core.errors import ChangedFileError, FormatError, StokerError
from stoker.io.remote_stores import (
    FORBIDDEN,
    MISSING,
    MOST_REQUESTS,
    ChangedError,
    RefusedError,
    Sink,
    Stamp,
    Store,
    fsspec_settings,
    open_store,
)

log = logging.getLogger("stoker")

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 20.0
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
    """What a process cannot share with its children: a thread, and open connections."""

    def __init__(self) -> None:
        self.pid, self.loop = os.getpid(), asyncio.new_event_loop()
        self.loop.set_default_executor(ThreadPoolExecutor(MOST_REQUESTS // 2, "stoker-remote"))
        self.slots = asyncio.Semaphore(MOST_REQUESTS)
        self.stores: dict[Hashable, Store] = {}
        self.locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        threading.Thread(target=self.loop.run_forever, name="stoker-remote", daemon=True).start()
        atexit.register(self._close)

    def _close(self) -> None:
        for store in list(self.stores.values()) if self.pid == os.getpid() else ():
            with suppress(Exception):
                asyncio.run_coroutine_threadsafe(store.close(), self.loop).result(1)


# A forked child keeps its parent's entry: collecting it would close connections that the parent still uses.
_processes: dict[int, _Process] = {}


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
        try:
            future.result()
        finally:
            future.cancel()  # After a keyboard interrupt.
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
        self._options = fsspec_settings()
        self._retries = int(setting("STOKER_REMOTE_RETRIES", 6))
        self._timeout = setting("STOKER_REMOTE_TIMEOUT_SECONDS", 30)
        environment = [item for item in os.environ.items() if item[0].startswith("AWS_")]
        self._key = repr((self._options, self._timeout, environment))

    def _options_for(self, protocol: str) -> dict[str, Any]:
        names = next((names for names in _ALIASES if protocol in names), (protocol,))
        return {key: value for name in names for key, value in self._options.get(name, {}).items()}

    def _store(self, url: str) -> Store:
        stores, protocol = _process().stores, urls.protocol(url)
        key = (self._key, protocol if protocol in (*urls.WEB, "s3") else urls.origin(url))
        if key not in stores:
            stores[key] = open_store(url, self._options_for(protocol), self._timeout)
        return stores[key]

    def stamps(self, names: Sequence[str]) -> list[Stamp]:
        """Return the stamp of each URL. If one may not be reached, none is."""
        web = self._options_for("http")
        credentials = any(name in _CREDENTIALS for name in (*web, *(web.get("client_kwargs") or ())))
        for url in {urls.origin(url): url for url in names}.values():
            if reason := urls.refusal(url, web_credentials=credentials):
                raise StokerError(f"{urls.redact(url)} is not read: {reason}")
        return run_all([partial(self._stamp, url) for url in names])

    async def _stamp(self, url: str) -> Stamp:
        try:
            return await self._attempt(url, lambda store: store.stamp(url))
        except (FileNotFoundError, PermissionError) as error:
            return Stamp(-1, FORBIDDEN if isinstance(error, PermissionError) else MISSING)

    def glob(self, url: str) -> list[str]:
        try:
            return run_all([partial(self._attempt, url, lambda store: store.glob(url))])[0]
        except FileNotFoundError:
            return []
        except PermissionError:
            raise unreadable(url, FORBIDDEN) from None

    async def get(self, url: str, stamp: Stamp, start: int, stop: int, sink: Sink) -> None:
        """Give `sink` all the bytes from `start` to `stop`, in order. A dropped connection loses none."""

        def advance(block: bytes | memoryview) -> None:
            nonlocal start
            sink(block)
            start += len(block)

        async def request(store: Store) -> None:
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
                await self._attempt(url, request)
        except (ChangedError, FileNotFoundError):
            problem = "the file changed or was deleted after it was indexed. Open the source again."
            raise ChangedFileError(problem, file=url) from None
        except PermissionError:
            raise StokerError(f"cannot read {urls.redact(url)}: {_NOT_ALLOWED}") from None

    async def _attempt(self, url: str, request: Callable[[Store], Awaitable[T]]) -> T:
        """Return the result of the request. A failing network is no `FormatError`: it skips no records."""
        retries = 0
        while True:
            try:
                async with _process().slots:
                    return await request(self._store(url))
            except (ChangedError, FileNotFoundError, PermissionError, ImportError):
                raise
            except RefusedError as error:
                problem = f"{error}."
                break
            except Exception as error:
                problem = urls.redact(str(error) or type(error).__name__)
            if retries == self._retries:
                problem = f"{retries + 1} attempts failed, the last with: {problem}. Check the network."
                break
            log.debug("asking again for %s after: %s", urls.redact(url), problem)
            pause = min(_FIRST_PAUSE * 2 ** min(retries, 16), _LONGEST_PAUSE)
            await asyncio.sleep(pause * random.SystemRandom().uniform(0.5, 1))  # The user's seed is not ours.
            retries += 1
        # Raised outside the handlers, since the library's own error may hold credentials.
        raise StokerError(f"cannot read {urls.redact(url)}: {urls.redact(problem)}")
