"""From a SOURCE argument, `[NAME=][FORMAT:]PATH`, to a source."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import stoker
from stoker.core.errors import FormatError
from stoker.core.files import expand, open_lists
from stoker.formats.kaldi.specifiers import is_specifier
from stoker.formats.kaldi.tables.objects import HoldsEgsError
from stoker.source.base import Source

FORMATS = ("audio", "cbf", "cntk", "ctf", "egs", "htk", "images", "kaldi", "kaldi-dir", "mlf", "webdataset")

_BY_NAME = {
    "cntk": r"\.cntk",
    "webdataset": r"\.(tar|tgz|tar\.\w+)",
    "audio": r"\.(wav|flac|ogg|opus|mp3|jsonl?(\.gz)?)|(^|/)wav\.scp",
    "kaldi": r"\.(ark|gz|c?egs)",
    "ctf": r"\.ctf",
}
_BY_CONTENT = {
    "cbf": rb"nib_ktnc",
    "mlf": rb"#!MLF!#",
    "webdataset": rb"(?s:.{257})ustar",
    "kaldi": rb"\S* ?\0B",
    "ctf": rb"([^\s|]*[ \t]*)\|",
    "images": rb"(?i).*(\.(jpe?g|png|bmp|webp|tiff?)\t|\t[\w+/]{64})",
}


@dataclass(frozen=True)
class Opening:
    """The options that say how sources are read."""

    pdfs_from: str | None = None
    states: str | None = None
    section: str | None = None
    allow_commands: bool = False


@dataclass(frozen=True)
class Opened:
    name: str | None
    format: str
    path: str
    source: Source


def open_source(argument: str, opening: Opening) -> Opened:
    named = None if os.path.exists(argument) else re.match(r"([A-Za-z_][\w.-]*)=(.+)", argument, re.DOTALL)
    name, path = named.groups() if named else (None, argument)
    form, _, rest = path.partition(":")
    form, path = (form, rest) if form in FORMATS and rest else (_detect(path), path)
    try:
        return Opened(name, form, path, _read(form, path, opening))
    except HoldsEgsError:
        return Opened(name, "egs", path, _read("egs", path, opening))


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
        if path.startswith("pipe:") or re.search(f"(?i)({pattern})$", path):
            return "webdataset" if path.startswith("pipe:") else form
    first = expand(path)[0]
    head = open_lists([first]).read_range(0, 0, 1 << 14).tobytes().removeprefix(b"\xef\xbb\xbf").lstrip()
    for form, start in _BY_CONTENT.items():
        if re.match(start, head):
            return form
    from stoker.formats.htk import is_htk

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
        "this folder is no Kaldi data or egs directory, and has no images or audio. Name the files in it."
    )
    raise FormatError(problem, file=folder)


def _read(form: str, path: str, opening: Opening) -> Source:
    source: Source
    if form == "kaldi":
        source = stoker.read_kaldi(path, allow_commands=opening.allow_commands)
        stream = source.streams["data"] if opening.pdfs_from else None
        if stream and stream.timed and stream.kind in ("integer", "sparse"):
            source = stoker.read_kaldi(
                path, pdfs_from=opening.pdfs_from, allow_commands=opening.allow_commands
            )
    elif form == "cntk":
        from stoker.cntk.config import source_from_config

        source = source_from_config(path, opening.section)
    elif form == "mlf":
        source = stoker.read_mlf(path, opening.states)
    elif form in ("audio", "kaldi-dir"):
        source = getattr(stoker, f"read_{form.replace('-', '_')}")(
            path, allow_commands=opening.allow_commands
        )
    else:
        source = getattr(stoker, f"read_{form}")(path)
    return source
