"""What must not be in a job's way: files that it would replace unasked, or that would be read with its own."""

import mmap
import os
import re
from collections.abc import Iterable
from pathlib import Path

from stoker.core.errors import StokerError
from stoker.io.publishing import PLACEHOLDER


def refuse_leftover(path: str) -> None:
    """Raise if a file exists that only a run with another number of parts would write."""
    if os.path.isfile(path):
        raise StokerError(
            f"{path} is left from a run with more parts, or fewer, or other streams, and would be read with "
            "these. Remove the files of that run, or write elsewhere."
        )


def refuse_leftovers(folder: str, patterns: Iterable[str], written: Iterable[str]) -> None:
    """Raise if a file in `folder` that is not `written` has a name like theirs."""
    if os.path.isdir(folder):
        pattern = re.compile("|".join(patterns))
        for name in filter(
            pattern.fullmatch, sorted({*os.listdir(folder)} - {*map(os.path.basename, written)})
        ):
            refuse_leftover(os.path.join(folder, name))


def any_number(first: str, second: str) -> str:
    r"""Return a pattern for the name of a file in any part, from its paths in the first two.

    >>> any_number("out/a7-000000.tar", "out/a7-000001.tar")
    'a7\\-\\d{6,}\\.tar'
    """
    pairs = zip(*(re.split(r"(\d+)", os.path.basename(path)) for path in (first, second)), strict=True)
    return "".join(re.escape(a) if a == b else rf"\d{{{len(a)},}}" for a, b in pairs)


def refuse_joining(folder: str, inputs: Iterable[str], *, nested: bool) -> None:
    """Raise if a folder that is read as one corpus holds inputs, so that it would have each record twice."""
    target = Path(folder).resolve()
    for path in inputs:
        found = Path(path).resolve()
        if found.parent == target or (nested and found.is_relative_to(target)):
            raise StokerError(f"{path} is read, and lies in the folder that is written. Write elsewhere.")


def refuse_foreign_list(path: str, own_line: bytes) -> None:
    """Raise if the list at `path` has a line that does not match this pattern."""
    if not (os.path.isfile(path) and os.path.getsize(path)):
        return
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        foreign = bool(re.search(rb"(?m)^(?!(?:%s)?$)" % own_line, text))
        if foreign and text[: len(PLACEHOLDER)] != PLACEHOLDER:
            raise StokerError(
                f"{path} lists other files or labels than an earlier run would, and would be replaced. "
                "Remove it, or write elsewhere."
            )
