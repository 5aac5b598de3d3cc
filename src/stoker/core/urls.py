"""URLs: telling them from paths, keeping their secrets out of messages, and which ones a list may name."""

import os
import re
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_ORIGIN = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(?:[^/?#]*@)?([^/?#]*)")
_USER = re.compile(r"(?<=://)[^/?#\s]*@")
_QUERY = re.compile(r"(://[^?\s]*\?)[^\s'\"]+")
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs")  # Their server is the user's choice, whatever the URL says.
_WAITING_THREADS = 8

WEB = ("http", "https")

in_use: "weakref.WeakSet[object]" = weakref.WeakSet()  # An object for each set of remote files that is open.
_named: set[str] = set()
_in_remote_list = ContextVar("in_remote_list", default=False)


def is_url(path: str) -> bool:
    return _ORIGIN.match(path) is not None


def origin(url: str) -> str:
    """Return the protocol and the host or bucket.

    >>> origin("HTTPS://me:secret@Example.org:8080/a.tar")
    'https://example.org:8080'
    """
    match = _ORIGIN.match(url)
    return f"{match[1]}://{match[2]}".lower() if match else ""


def protocol(url: str) -> str:
    return url.partition("://")[0].lower()


def is_glob(url: str) -> bool:
    """Tell whether the URL's path has wildcards. On the web only `*` is one, since `?` starts a query."""
    path = url.partition("://")[2].partition("/")[2]
    if protocol(url) in WEB:
        return "*" in path.partition("?")[0]
    return any(sign in path.partition("?versionId=")[0] for sign in "*?[")


def redact(text: str) -> str:
    """Return `text` without the user names, passwords and queries of the URLs in it.

    >>> redact("cannot read https://me:secret@example.org/a.tar?signature=123 today")
    'cannot read https://example.org/a.tar?... today'
    """
    return _QUERY.sub(r"\1...", _USER.sub("", text)) if "://" in text else text


def public_name(path: str) -> str:
    """Return a path or URL as ids may hold it: with no user, password, query or fragment.

    Make ids only from this. They then hold no secret, and stay the same when a URL is signed anew.

    >>> public_name("https://me:secret@example.org/a.wav?signature=1.2"), public_name("what?.wav")
    ('https://example.org/a.wav', 'what?.wav')
    """
    if not is_url(path):
        return path
    path = _USER.sub("", path, count=1)
    return re.split(r"[?#]" if protocol(path) in WEB else r"\?versionId=", path, maxsplit=1)[0]


def waiting_threads() -> int:
    """Return how many threads it takes to hide the network's delay: 0 if no remote file is open."""
    return _WAITING_THREADS if in_use else 0


def trust(paths: Iterable[str]) -> None:
    """Note that the program itself, and not a list that it reads, has named these paths."""
    _named.update(origin(path) for path in paths if is_url(path))


@contextmanager
def listed_in(lists: Iterable[str]) -> Iterator[None]:
    """Say that the files opened inside the block are named by these lists."""
    token = _in_remote_list.set(any(map(is_url, lists)))
    try:
        yield
    finally:
        _in_remote_list.reset(token)


def refusal(url: str, *, web_credentials: bool) -> str | None:
    """Return why `url` may not be reached, if so."""
    allowed = os.environ.get("STOKER_REMOTE_ALLOW", "").replace(",", " ").split()
    if origin(url) in _named or origin(url) in map(origin, allowed):
        return None
    if _in_remote_list.get():
        reason = "a remote list may name only the hosts and buckets that your program names"
    elif protocol(url) not in (*_OBJECT_STORES, *WEB):
        reason = "a list may name only s3, gs, http and https URLs"
    elif protocol(url) in WEB and web_credentials:
        reason = "only a list names this host, and it would be sent the credentials in fsspec's settings"
    else:
        return None
    return f"{reason}. If you trust it, add {origin(url)} to STOKER_REMOTE_ALLOW."
