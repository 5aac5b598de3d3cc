"""From what users write to the names of shards."""

import os
import re
from collections.abc import Iterable
from itertools import pairwise

from stoker.core.errors import FormatError
from stoker.core.urls import public_name
from stoker.io.files import PathLike, expand, is_folder, list_folder

MOST_SHARDS = 10_000_000

_SHARD = re.compile(r"(?i)\.(tar|tgz|tar\.(gz|xz|bz2))$")
_SAVED_INDEX = re.compile(r"(^|/)stoker-[0-9a-f]+\.index$")
_RANGE = re.compile(r"(-?\d{1,18})\.\.(-?\d{1,18})(?:\.\.-?(\d{1,18}))?|([a-zA-Z])\.\.([a-zA-Z])")
_SEPARATOR = re.compile(r"::(?![0-9a-fA-F:.]*\])")  # Not within an IPv6 address.


def is_command(name: str) -> bool:
    return name.startswith("pipe:")


def shard_names(shards: PathLike | Iterable[PathLike]) -> list[str]:
    """Return the shards of a list, or of one string with `::`, `${X}` and braces. Globs work in both."""
    if isinstance(shards, str | os.PathLike):
        text = os.fspath(shards)
        parts = (re.sub(r"\$\{(\w+)\}", _variable, part) for part in _SEPARATOR.split(text))
        shards = [text] if os.path.lexists(text) else [name for part in parts for name in expand_braces(part)]
    names = []
    for name in shards:
        names += [name] if isinstance(name, str) and is_command(name) else _files(name)
    if not names:
        raise ValueError("expected at least one shard")
    return names


def _files(pattern: PathLike) -> list[str]:
    """Return the tars of a folder, or the files of a glob without a saved index that it has caught."""
    names = expand(pattern)
    if len(names) > 1 or _SHARD.search(public_name(names[0])) or not is_folder(names[0]):
        return [name for name in names if not _SAVED_INDEX.search(name)]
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
    words, done, depth, cuts = [""], 0, 0, []
    for match in re.finditer("[{},]", text):
        depth += match[0] == "{"
        if depth == 1:
            cuts.append(match.start())
        if match[0] == "}" and depth and not (depth := depth - 1):
            choices = _choices([text[start + 1 : stop] for start, stop in pairwise(cuts)])
            _check_count(len(words) * len(choices))
            words = [word + text[done : cuts[0]] + choice for word in words for choice in choices]
            done, cuts = match.end(), []
    return [word + text[done:] for word in words]


def _choices(parts: list[str]) -> list[str]:
    if len(parts) > 1:
        return [word for part in parts for word in expand_braces(part)]
    if not (match := _RANGE.fullmatch(parts[0])):
        return ["{" + word + "}" for word in expand_braces(parts[0])]
    first, last = map(ord, match.group(4, 5)) if match[4] else map(int, match.group(1, 2))
    sign = 1 if first <= last else -1
    numbers = range(first, last + sign, sign * (int(match[3] or 1) or 1))
    _check_count(len(numbers))
    if match[4]:
        return list(map(chr, numbers))
    ends = match.group(1, 2)
    width = max(map(len, ends)) if any(re.match(r"-?0\d", end) for end in ends) else 0
    return [f"{number:0{width}d}" for number in numbers]


def _check_count(count: int) -> None:
    if count > MOST_SHARDS:
        raise ValueError(f"the braces name {count:,} shards or more, above the limit of {MOST_SHARDS:,}")
