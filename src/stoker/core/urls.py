"""URLs: telling them from paths, keeping their secrets out of messages, and which ones a list may name."""

import os
import re
from collections.abc import Collection

_ORIGIN = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(?:[^/?#]*@)?([^/?#]*)")
_USER = re.compile(r"(?<=://)[^/?#\s]*@")
_QUERY = re.compile(r"""(://(?:[^?\s]*|[^?\n]*(?=\?[\w%.-]+=))\?)\S*[^\s'":,]""")  # A path may have spaces.
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs")  # Their server is the user's choice, whatever the URL says.

WEB = ("http", "https")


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


def with_secrets_of(url: str, other: str) -> str:
    """Return `other`, a public name on the same host, with the user and the web query of `url`."""
    user = _USER.search(url) if is_url(url) else None
    query = re.search(r"\?[^#]*", url) if protocol(url) in WEB else None
    return other.replace("://", f"://{user[0] if user else ''}", 1) + (query[0] if query else "")


def refusal(url: str, lists: Collection[str], *, web_credentials: bool) -> str | None:
    """Return why `url` may not be reached, if so. `lists` are the origins of the lists that name it."""
    allowed = os.environ.get("STOKER_REMOTE_ALLOW", "").replace(",", " ").split()
    if origin(url) in lists or origin(url) in map(origin, allowed):
        return None
    if any(lists):
        reason = "a remote list may name only its own host or bucket"
    elif protocol(url) not in (*_OBJECT_STORES, *WEB):
        reason = "a list may name only s3, gs, http and https URLs"
    elif protocol(url) in WEB and web_credentials:
        reason = "only a list names this host, and it would be sent the credentials in fsspec's settings"
    else:
        return None
    return f"{reason}. If you trust it, add {origin(url)} to STOKER_REMOTE_ALLOW."
