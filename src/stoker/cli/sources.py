"""From a SOURCE argument, `[NAME=][FORMAT:]PATH`, to a source."""

import os
import re
import runpy
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from stoker.cli.options import Opening
from stoker.core.errors import FormatError
from stoker.core.urls import WEB, protocol
from stoker.formats.kaldi.egs.folders import is_egs_folder
from stoker.formats.kaldi.specifiers import is_specifier
from stoker.formats.kaldi.tables.codes import KINDS
from stoker.formats.kaldi.tables.scanner import HoldsEgsError
from stoker.formats.registry import BUILT_IN, format_named, format_names, formats
from stoker.io.files import expand, is_folder, list_folder, open_lists
from stoker.io.lines import mark_size
from stoker.source.base import Source

if TYPE_CHECKING:
    from stoker.cntk.config import ConfiguredReader

_MOST_ENTRIES = 100_000  # Of a folder, to tell its format by.
_NO_CORPUS = {
    rb"\Z": "the file is empty. Check the step that wrote it.",
    rb"(\0B)?<TransitionModel>": "this is a Kaldi model. Name the alignments, and give it as --pdfs-from.",
    rb"\xff\xd8\xff|\x89PNG": "this is an image. Name its folder, or a map file that lists it.",
    rb"PK\x03\x04": "this is a zip file. Name a map file that lists its images, or unpack it.",
    rb"(?i)<(!doctype html|html|a href)": "this is a web page. The URL of a folder must end in a slash.",
    rb"<\?xml": "this is XML, which holds no records.",
}


class Opened:
    """One SOURCE argument. Its files are read on the first use of `source`."""

    def __init__(self, argument: str, opening: Opening) -> None:
        named = (
            None if os.path.exists(argument) else re.match(r"([A-Za-z_][\w.-]*)=(.+)", argument, re.DOTALL)
        )
        self.name: str | None = named[1] if named else None
        path = named[2] if named else argument
        form, _, rest = path.partition(":")
        stated = rest and not is_specifier(path) and (form in KINDS or format_named(form))
        self.format, self.path = (form, rest) if stated else (_detect(path), path)
        if (row := format_named(self.format)) and row.read_as:
            self.format = row.read_as
        self.opening = opening
        if self.format == "kaldi":
            try:
                self.source.streams  # noqa: B018 - looks at the first records
            except HoldsEgsError:
                self.format = "egs"
                vars(self).pop("source", None)

    @cached_property
    def config(self) -> "ConfiguredReader":
        from stoker.cntk.config import ConfiguredReader

        return ConfiguredReader(self.path, self.opening.section, allow_commands=self.opening.allow_commands)

    @cached_property
    def source(self) -> Source:
        if self.format == "python":
            return _from_script(self.path)
        return self.config.source() if self.format == "cntk" else _read(self.format, self.path, self.opening)


def joined(opened: Sequence[Opened], *, drop: bool = False) -> Source:
    """Return the sources side by side. A lone table without a name is named after its file."""
    if len(opened) == 1 and opened[0].name is None:
        return opened[0].source
    from stoker.source.compose import Joined

    return Joined(
        list(zip(_stream_names(opened), (each.source for each in opened), strict=True)),
        drop=drop,
        broadcast=[],
    )


def _stream_names(opened: Sequence[Opened]) -> list[str | None]:
    names: list[str | None] = []
    for number, each in enumerate(opened, 1):
        name = each.name
        if name is None and len(opened) > 1 and list(each.source.streams) == ["data"]:
            stem = re.match(r"\w*", PurePosixPath(each.path.rpartition(":")[2]).name)
            name = stem[0] if stem and stem[0] else "data"
            name = f"{name}{number}" if name in (*names, *(other.name for other in opened)) else name
        names.append(name)
    return names


def _detect(path: str) -> str:
    if is_specifier(path):
        return "kaldi"
    if os.path.isdir(path):
        return "egs" if is_egs_folder(path) else _detect_folder(path, os.walk(path))
    bare = path.partition("?")[0] if protocol(path) in WEB else path
    for form, row in formats():
        if row.name and re.search(f"(?i)({row.name})$", bare) and (not row.test or row.load("test")(path)):
            return form
    if is_folder(path):
        return _detect_folder(path, [(path, [], [*map(os.path.basename, list_folder(path))])])
    first = expand(path)[0]
    head = open_lists([first]).read_range(0, 0, 1 << 14).tobytes()
    head = head[mark_size(head, first) :].lstrip()
    for start, problem in _NO_CORPUS.items():
        if re.match(start, head):
            raise FormatError(problem, file=first)
    for form, row in formats():
        if row.content and re.match(row.content, head):
            return form
    for form, row in formats():
        if row.test and not row.name and row.load("test")(first):
            return form
    if re.match(rb"\S+[ \t]+[^\0]*$", head):
        return "kaldi"
    known = ", ".join(sorted(format_names()))
    raise FormatError(f"cannot tell the format. Put it first, as in ctf:PATH; one of {known}.", file=first)


def _detect_folder(folder: str, walk: Iterable[tuple[str, list[str], list[str]]]) -> str:
    """Go by the files in the folder itself or, for a format that gathers files, by those below it too."""
    found = list(islice(((place, name) for place, _, names in walk for name in names), _MOST_ENTRIES))
    for form, row in formats():
        names = (name for place, name in found if place == folder or row.nested)
        if row.entry and any(re.fullmatch(f"(?is){row.entry}", name) for name in names):
            return form
    problem = (
        "this folder is no Kaldi data or egs directory, and has no shards, Parquet, images or audio. "
        "Name files in it, as in 'FOLDER/*.ark'."
    )
    raise FormatError(problem, file=folder)


def _from_script(argument: str) -> Source:
    """Return the source that `SCRIPT:NAME` names, or that the function of that name returns."""
    script, _, name = argument.rpartition(":")
    if not script:
        raise ValueError("name a script and a source or function in it, as in python:train.py:corpus")
    sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
    found = runpy.run_path(script).get(name)
    source = found() if callable(found) else found
    if not isinstance(source, Source):
        raise ValueError(f"{script} has no source, nor a function that returns one, called {name!r}")
    return source


def _read(form: str, path: str, opening: Opening) -> Source:
    kind, row = (form, BUILT_IN["kaldi"]) if form in KINDS else (None, format_named(form))
    if row is None or row.reader is None:
        raise ValueError(f"{form} can only be written")
    read: Callable[..., Source] = partial(row.load("reader"), path, **opening.keywords(row.options))
    if row is BUILT_IN["kaldi"]:
        source = read(kind=kind)
        stream = source.streams["data"] if opening.pdfs_from else None
        is_alignment = stream and stream.timed and stream.kind in ("integer", "sparse")
        return read(kind=kind, pdfs_from=opening.pdfs_from) if is_alignment else source
    if form == "images" and os.path.isdir(path):
        folders = (entry for entry in Path(path).iterdir() if entry.is_dir())
        return read(labels=any(not folder.name.startswith(".") for folder in folders))
    return read()
