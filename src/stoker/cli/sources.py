"""From a SOURCE argument, `[NAME=][FORMAT:]PATH`, to a source."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import stoker
from stoker.core.errors import FormatError
from stoker.formats.kaldi.specifiers import is_specifier
from stoker.formats.kaldi.tables.codes import KINDS
from stoker.formats.kaldi.tables.objects import HoldsEgsError
from stoker.io.files import expand, open_lists
from stoker.source.base import Source

if TYPE_CHECKING:
    from stoker.cntk import config

FORMATS = ("audio", "cbf", "cntk", "ctf", "egs", "htk", "images", "kaldi", "kaldi-dir", "mlf", "webdataset")

_BY_NAME = {
    "cntk": r"\.(cntk|config)",
    "webdataset": r"\.(tar|tgz|tar\.\w+)|^pipe:.*",
    "audio": r"\.(wav|flac|ogg|opus|mp3|jsonl?(\.gz)?)|(^|/)wav\.scp",
    "kaldi": r"\.(ark|gz|c?egs)|\|",
    "ctf": r"\.ctf",
}
_BY_CONTENT = {
    "cbf": rb"nib_ktnc",
    "mlf": rb"#!MLF!#",
    "webdataset": rb"(?s:.{257})ustar",
    "kaldi": rb"\S* ?\0B",
    "ctf": rb"([^\s|]*[ \t]*)\|",
}
_NO_CORPUS = {
    rb"\Z": "the file is empty. Check the step that wrote it.",
    rb"(\0B)?<TransitionModel>": "this is a Kaldi model. Name the alignments, and give it as --pdfs-from.",
    rb"\xff\xd8\xff|\x89PNG": "this is an image. Name its folder, or a map file that lists it.",
    rb"PK\x03\x04": "this is a zip file. Name a map file that lists its images, or unpack it.",
    rb"<\?xml": "this is XML, which holds no records.",
}


@dataclass(frozen=True)
class Opening:
    """The options that say how sources are read."""

    pdfs_from: str | None = None
    states: str | None = None
    section: str | None = None
    allow_commands: bool = False


class Opened:
    """One SOURCE argument. Its files are read on the first use of `source`."""

    def __init__(self, argument: str, opening: Opening) -> None:
        named = (
            None if os.path.exists(argument) else re.match(r"([A-Za-z_][\w.-]*)=(.+)", argument, re.DOTALL)
        )
        self.name: str | None = named[1] if named else None
        path = named[2] if named else argument
        form, _, rest = path.partition(":")
        self.format, self.path = (
            (form, rest) if form in (*FORMATS, *KINDS) and rest else (_detect(path), path)
        )
        self.opening = opening
        if self.format == "kaldi":
            try:
                self.source.streams  # noqa: B018 - looks at the first records
            except HoldsEgsError:
                self.format = "egs"
                vars(self).pop("source", None)

    @cached_property
    def config(self) -> "config.Opened | None":
        from stoker.cntk.config import open_config

        return open_config(self.path, self.opening.section) if self.format == "cntk" else None

    @cached_property
    def source(self) -> Source:
        if self.format == "cntk" and self.config:
            return self.config.source
        return _read(self.format, self.path, self.opening)


def joined(parts: Sequence[Opened], *, drop: bool = False) -> Source:
    """Return the sources side by side. A lone table without a name is named after its file."""
    if len(parts) == 1 and parts[0].name is None:
        return parts[0].source
    from stoker.source.compose import Joined

    return Joined(list(zip(stream_names(parts), (part.source for part in parts), strict=True)), drop, [])


def stream_names(parts: Sequence[Opened]) -> list[str | None]:
    names: list[str | None] = []
    for number, part in enumerate(parts, 1):
        name = part.name
        if name is None and len(parts) > 1 and list(part.source.streams) == ["data"]:
            stem = re.match(r"\w*", PurePosixPath(part.path.rpartition(":")[2]).name)
            name = stem[0] if stem and stem[0] else "data"
            name = f"{name}{number}" if name in (*names, *(other.name for other in parts)) else name
        names.append(name)
    return names


def _detect(path: str) -> str:
    if is_specifier(path):
        return "kaldi"
    if os.path.isdir(path):
        return _detect_folder(path)
    for form, pattern in _BY_NAME.items():
        if re.search(f"(?i)({pattern})$", path):
            return form
    first = expand(path)[0]
    head = open_lists([first]).read_range(0, 0, 1 << 14).tobytes().removeprefix(b"\xef\xbb\xbf").lstrip()
    for start, problem in _NO_CORPUS.items():
        if re.match(start, head):
            raise FormatError(problem, file=first)
    for form, start in _BY_CONTENT.items():
        if re.match(start, head):
            return form
    from stoker.formats.htk import is_htk
    from stoker.formats.images import is_images

    if is_images(first):
        return "images"
    if is_htk(first):
        return "htk"
    if re.match(rb"\S+[ \t]+[^\0]*$", head):
        return "kaldi"
    raise FormatError(
        f"cannot tell the format. Put it first, as in ctf:PATH; one of {', '.join(FORMATS)}.", file=first
    )


def _detect_folder(folder: str) -> str:
    entries = set(os.listdir(folder))
    if entries & {"feats.scp", "wav.scp"}:
        return "kaldi-dir"
    if any(re.fullmatch(r"c?egs\.(\d+\.)?(ark|scp)", entry) for entry in entries):
        return "egs"
    for _, _, names in os.walk(folder):
        for name in names:
            if re.search(r"(?i)\.(jpe?g|png|bmp|webp|tiff?)$", name):
                return "images"
            if re.search(r"(?i)\.(wav|flac|ogg|opus|mp3)$", name):
                return "audio"
    problem = (
        "this folder is no Kaldi data or egs directory, and has no images or audio. "
        "Name files in it, as in 'FOLDER/*.tar'."
    )
    raise FormatError(problem, file=folder)


def _read(form: str, path: str, opening: Opening) -> Source:
    source: Source
    if form == "kaldi" or form in KINDS:
        kind = next((kind for kind in KINDS if kind == form), None)
        read = partial(stoker.read_kaldi, path, kind=kind, allow_commands=opening.allow_commands)
        source = read()
        stream = source.streams["data"] if opening.pdfs_from else None
        if stream and stream.timed and stream.kind in ("integer", "sparse"):
            source = read(pdfs_from=opening.pdfs_from)
    elif form == "mlf":
        source = stoker.read_mlf(path, opening.states)
    elif form == "images" and os.path.isdir(path):
        has_classes = any(entry.is_dir() and not entry.name.startswith(".") for entry in Path(path).iterdir())
        source = stoker.read_images(path, labels=has_classes)
    elif form in ("audio", "egs", "kaldi-dir"):
        source = getattr(stoker, f"read_{form.replace('-', '_')}")(
            path, allow_commands=opening.allow_commands
        )
    else:
        source = getattr(stoker, f"read_{form}")(path)
    return source
