"""Kaldi's ways of naming files and tables. Each parser raises `ValueError` for a malformed name.

A file is `path`, `-` (standard input or output), `command |` (read its output), `| command` (write
its input) or `path:123` (read from that byte). A table is `flags:file`, such as `ark,t:-`.
"""

import os
from typing import Literal, NamedTuple

from stoker.formats.kaldi.grammar import EXPECTED, split_place

Range = tuple[int, int, int, int]  # The first and last row, and column, or -1.

_READ_SWITCHES = {"p": "permissive", "s": "sorted", "cs": "called_sorted", "o": "once"}


class Place(NamedTuple):
    """Where bytes come from or go to. `target` is the path or the command, and empty for `standard`."""

    kind: Literal["file", "command", "standard"]
    target: str
    offset: int = 0

    @property
    def name(self) -> str:
        """What errors call it."""
        return {"file": self.target, "command": f"{self.target} |", "standard": "standard input"}[self.kind]

    @property
    def path(self) -> str:
        """Where a file, or one that standard input comes from, can be opened again."""
        return self.target or "/dev/stdin"


class ReadSpecifier(NamedTuple):
    """A table to read: an archive (`ark`) or a list of places (`scp`), in the file `name`."""

    kind: Literal["ark", "scp"]
    name: str
    permissive: bool = False
    sorted: bool = False
    called_sorted: bool = False
    once: bool = False


class WriteSpecifier(NamedTuple):
    """A table to write. With an `archive`, `script` is written too; alone, it is read for the places."""

    archive: str | None
    script: str | None
    text: bool = False
    flush: bool = False
    permissive: bool = False

    @property
    def places(self) -> list[Place]:
        """Where the archive, and then its scp if it has one, are written."""
        names = () if self.archive is None else (self.archive, self.script)
        return [parse_wxfilename(name) for name in names if name is not None]


def _file(name: str, offset: int = 0) -> Place:
    if name != name.strip():
        raise ValueError(f"the file name {name!r} starts or ends with a space")
    if "|" in name:
        raise ValueError(f"misplaced '|' in {name!r}: read from 'command |' and write to '| command'")
    if "\0" in name or not name:
        raise ValueError(f"{name!r} is not a file name")
    if is_specifier(name):
        raise ValueError(f"expected a file name, but {name!r} names a table")
    return Place("file", name, offset)


def encode_name(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def decode_name(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def command_refusal(command: str) -> str:
    return f"this runs the command {command!r}; if you trust it, pass allow_commands=True (--allow-commands)"


def split_entry(entry: bytes) -> tuple[str, int, Range | None]:
    """Return the path or command, the offset or -1, and the range of what follows a key in an scp."""
    fields = split_place(entry, 0, len(entry))
    if fields[0] < 0:
        raise ValueError(f"expected {EXPECTED}, but found {decode_name(entry[:200])!r}")
    return decode_name(entry[: fields[0]]), fields[1], fields[2:] if entry[-1] == ord("]") else None


def _split_offset(name: str) -> tuple[str, int]:
    """Outside an scp, brackets belong to the file's name."""
    return (name, -1) if name.endswith("]") else split_entry(encode_name(name))[:2]


def is_specifier(text: str) -> bool:
    """Tell a table's name from a plain path.

    >>> is_specifier("ark,s:feats.ark"), is_specifier("feats.ark:12")
    (True, False)
    """
    flags, colon, _ = text.partition(":")
    return bool(colon) and not {"ark", "scp"}.isdisjoint(flags.split(","))


def parse_rxfilename(name: str) -> Place:
    """Return the place that `name` reads from.

    >>> parse_rxfilename("feats.ark:12")
    Place(kind='file', target='feats.ark', offset=12)
    """
    if name in ("", "-"):
        return Place("standard", "")
    if name.endswith("|") and not name.startswith("|"):
        return Place("command", name[:-1].strip())
    path, offset = _split_offset(name)
    return _file(path, max(offset, 0))


def parse_wxfilename(name: str) -> Place:
    """Return the place that `name` writes to."""
    if name in ("", "-"):
        return Place("standard", "")
    if name.startswith("|"):
        return Place("command", name[1:].strip())
    if _split_offset(name)[1] >= 0:
        raise ValueError(f"cannot write to {name!r}: a name that ends in ':number' is a byte offset")
    return _file(name)


def _flags_and_name(text: str, known: set[str]) -> tuple[list[str], str]:
    if not is_specifier(text):
        raise ValueError(f"{text!r} does not name a table: start it with 'ark:' or 'scp:'")
    if text[-1].isspace():
        raise ValueError(f"the table name {text!r} ends with a space")
    head, _, name = text.partition(":")
    flags = head.split(",")
    for flag in flags:
        if flag not in known:
            raise ValueError(f"unknown flag {flag!r} in {text!r}; expected {', '.join(sorted(known))}")
    return flags, name


def parse_rspecifier(text: str) -> ReadSpecifier:
    """Return the table that `text` reads.

    >>> parse_rspecifier("ark,s,cs:gunzip -c ali.gz |")[:4]
    ('ark', 'gunzip -c ali.gz |', False, True)
    """
    known = {"ark", "scp", "t", "b", "bg", *_READ_SWITCHES, *(f"n{flag}" for flag in _READ_SWITCHES)}
    flags, name = _flags_and_name(text, known)
    if flags.count("ark") + flags.count("scp") != 1:
        raise ValueError(f"{text!r} must have exactly one of 'ark' and 'scp'")
    switches = {
        _READ_SWITCHES[flag.removeprefix("n")]: not flag.startswith("n")
        for flag in flags
        if flag.removeprefix("n") in _READ_SWITCHES
    }
    return ReadSpecifier("ark" if "ark" in flags else "scp", name, **switches)


def specifier_of(table: str | os.PathLike[str]) -> ReadSpecifier:
    """Return the table that an rspecifier or a path names. A path's ending tells a list from an archive."""
    name = os.fspath(table)
    if isinstance(table, str) and is_specifier(name):
        return parse_rspecifier(name)
    return ReadSpecifier("scp" if name.lower().removesuffix(".gz").endswith(".scp") else "ark", name)


def parse_wspecifier(text: str) -> WriteSpecifier:
    """Return the table that `text` writes.

    >>> parse_wspecifier("ark,scp,t:egs.ark,egs.scp")[:3]
    ('egs.ark', 'egs.scp', True)
    """
    flags, name = _flags_and_name(text, {"ark", "scp", "t", "b", "f", "nf", "p"})
    switches = {
        "text": [flag for flag in flags if flag in ("t", "b")][-1:] == ["t"],
        "flush": [flag for flag in flags if flag in ("f", "nf")][-1:] == ["f"],
        "permissive": "p" in flags,
    }
    kinds = [flag for flag in flags if flag in ("ark", "scp")]
    if kinds == ["ark"]:
        return WriteSpecifier(name, None, **switches)
    if kinds == ["scp"]:
        return WriteSpecifier(None, name, **switches)
    archive, comma, script = name.partition(",")
    if kinds != ["ark", "scp"] or not comma:
        raise ValueError(f"cannot write {text!r}: for both files, say 'ark,scp:ARCHIVE,LIST'")
    if parse_wxfilename(archive).kind != "file":
        raise ValueError(f"cannot write {text!r}: an scp can only point into an archive that is a file")
    return WriteSpecifier(archive, script, **switches)
