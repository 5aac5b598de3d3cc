"""What a source knows about itself: what it reads, and what changes between its epochs."""

import enum
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeAlias

from stoker.core import urls
from stoker.core.strings import decode
from stoker.io.files import Files, PathLike

Reads: TypeAlias = "PathLike | Files | Traits | Iterable[Reads] | None"
"""Paths and URLs, opened files, the traits of other sources, or any nesting of these."""


class Varies(enum.Flag):
    """What may differ from one epoch or seed to another."""

    NOTHING = 0
    FUNCTIONS = enum.auto()  # A user's function has an `rng`. Only a call shows whether it draws from it.
    VALUES = enum.auto()
    LENGTHS = enum.auto()
    RECORDS = enum.auto()  # Which of them are there.
    IDS = enum.auto()  # What they are called.
    SAMPLE = enum.auto()  # A mix fills quotas.
    PLAN = LENGTHS | RECORDS | IDS | SAMPLE


@dataclass(frozen=True, eq=False)
class Traits:
    varies: Varies = Varies.NOTHING
    files: tuple[str | Files, ...] = ()
    code: tuple[object, ...] = ()  # Users' functions and sources, which may refer to more files.
    commands: bool = False  # Whether data comes from commands, whose inputs are unknown.
    mixed: bool = False  # Whether some records have a corpus and a weight.

    @classmethod
    def of(cls, reads: Reads = None, *, varies: Varies = Varies.NOTHING, commands: bool = False) -> "Traits":
        """Return the traits of whatever reads these. Relative paths start from the working folder of now."""
        files: list[str | Files] = []
        code: list[object] = []
        for item in _flat(reads):
            if isinstance(item, Traits):
                files += item.files
                code += item.code
                commands |= item.commands
            else:
                files.append(item if isinstance(item, Files) else _absolute(os.fspath(item), os.getcwd()))
        traits = cls(varies, tuple(files), tuple(code), commands)
        if (opened := _opened.get()) is not None:
            opened.append(traits)
        return traits

    def __or__(self, other: "Traits") -> "Traits":
        return Traits(
            self.varies | other.varies,
            self.files + other.files,
            self.code + other.code,
            commands=self.commands or other.commands,
            mixed=self.mixed or other.mixed,
        )

    def paths(self) -> Iterator[str]:
        for item in dict.fromkeys(self.files):
            if isinstance(item, str):
                yield item
            else:
                folder = decode(item.folder)
                yield from (_absolute(path, folder) for path in item.paths)


_opened = ContextVar[list[Traits] | None]("opened", default=None)


@contextmanager
def noting_sources() -> Iterator[list[Traits]]:
    """Give a list that gets the traits of each source that this thread opens in the block, as in a generator."""
    token = _opened.set(opened := list[Traits]())
    try:
        yield opened
    finally:
        _opened.reset(token)


def _flat(reads: Reads) -> Iterator[PathLike | Files | Traits]:
    if isinstance(reads, str | os.PathLike | Files | Traits):
        yield reads
    else:
        for item in reads or ():
            yield from _flat(item)


def _absolute(path: str, folder: str) -> str:
    return path if urls.is_url(path) else os.path.join(folder, os.path.expanduser(path))
