"""From what users write to the names of shards."""

import os
import re
from collections.abc import Iterable

import bracex

from stoker.core.errors import FormatError
from stoker.core.urls import public_name
from stoker.io.files import PathLike, expand, is_folder, list_folder

MOST_SHARDS = 10_000_000

_SHARD = re.compile(r"(?i)\.(tar|tgz|tar\.(gz|xz|bz2))$")
_SEPARATOR = re.compile(r"::(?![0-9a-fA-F:.]*\])")  # Not within an IPv6 address.


def is_command(name: str) -> bool:
    return name.startswith("pipe:")


def shard_names(shards: PathLike | Iterable[PathLike]) -> list[str]:
    """Return the shards of a list, or of one string with `::`, `${X}` and braces. Globs work in both."""
    if isinstance(shards, str | os.PathLike):
        text = os.fspath(shards)
        words = (re.sub(r"\$\{(\w+)\}", _variable, word) for word in _SEPARATOR.split(text))
        shards = [text] if os.path.lexists(text) else [name for word in words for name in expand_braces(word)]
    names = []
    for name in shards:
        names += [name] if isinstance(name, str) and is_command(name) else _files(name)
    if not names:
        raise ValueError("expected at least one shard")
    return names


def _files(pattern: PathLike) -> list[str]:
    """Return the tars of a folder, or the files of a glob."""
    names = expand(pattern)
    if len(names) > 1 or _SHARD.search(public_name(names[0])) or not is_folder(names[0]):
        return names
    if not (shards := [name for name in list_folder(names[0], recursive=False) if _SHARD.search(name)]):
        raise FormatError("this folder has no tar in it. Check the path.", file=names[0])
    return shards


def _variable(match: re.Match[str]) -> str:
    if (name := f"WDS_{match[1]}") not in os.environ:
        raise ValueError(f"{match[0]} stands for the environment variable {name}, which is not set")
    return os.environ[name]


def expand_braces(text: str) -> list[str]:
    """Return the words that a shell would make of the braces in `text`.

    >>> expand_braces("{a,b{}}-{09..10}")
    ['a-09', 'a-10', 'b{}-09', 'b{}-10']
    """
    try:
        return bracex.expand(text, keep_escapes=True, limit=MOST_SHARDS)
    except bracex.ExpansionLimitException:
        raise ValueError(f"the braces name more shards than the limit of {MOST_SHARDS:,}") from None
