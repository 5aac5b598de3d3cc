"""From a destination's name to the files and writers of each part."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from stoker.core.errors import StokerError
from stoker.core.stream import Stream
from stoker.core.urls import is_url
from stoker.formats.cbf.writer import CbfWriter
from stoker.formats.ctf.writer import CtfWriter
from stoker.formats.htk.writer import HtkFormat, HtkWriter, MlfWriter
from stoker.formats.kaldi.specifiers import is_specifier, parse_wspecifier, parse_wxfilename
from stoker.formats.kaldi.tables.writer import KaldiWriter
from stoker.formats.webdataset.writer import TarWriter
from stoker.formats.writing import Writer, is_labels

_FORMATS: dict[str, tuple[str, type[Writer]]] = {
    "kaldi": (".ark", KaldiWriter),
    "htk": (".htk", HtkFormat),
    "ctf": (".ctf", CtfWriter),
    "cbf": (".cbf", CbfWriter),
    "webdataset": (".tar", TarWriter),
}


@dataclass(frozen=True)
class Destination:
    """Files are named `stem`, then the stream if that is needed, then the part if there are several, then `ending`."""

    format: str
    stem: str
    ending: str
    parts: int
    compress: bool
    text: bool = False
    specified: bool = False  # By a wspecifier, which names one table,
    script: str | None = None  # and perhaps its scp.

    @classmethod
    def parse(cls, name: str, form: str | None, parts: int, compress: bool) -> "Destination":
        if is_url(name):
            raise ValueError("stoker writes to local or mounted folders only; upload the result afterwards")
        if is_specifier(name):
            table = parse_wspecifier(name)
            places = [parse_wxfilename(place) for place in (table.archive, table.script) if place is not None]
            if table.archive is None or (parts > 1 and any(place.kind != "file" for place in places)):
                raise ValueError(
                    f"cannot write {name!r}: name an archive, which for several parts must be a file"
                )
            if compress and table.text:
                raise ValueError("a text archive cannot be compressed")
            return cls(
                "kaldi", *os.path.splitext(table.archive), parts, compress, table.text, True, table.script
            )
        prefix, _, rest = name.partition(":")
        form, name = (prefix, rest) if prefix in _FORMATS else (form, name)
        stem, ending = os.path.splitext(os.path.expanduser(name))
        if ending in (".scp", ".gz", ".tgz", ".mlf", ".states"):
            raise ValueError(
                f"name the archive, not {name!r}: its lists are written beside it, and none is zipped"
            )
        form = form or next((key for key, (usual, _) in _FORMATS.items() if ending == usual), None)
        if form not in _FORMATS:
            endings = ", ".join(usual for usual, _ in _FORMATS.values())
            raise ValueError(
                f"cannot tell the format of {name!r}: end it in one of {endings}, or name one of {list(_FORMATS)}"
            )
        if compress and form != "kaldi":
            raise ValueError("compress is for Kaldi matrices")
        if not ending or os.path.isdir(stem + ending):
            stem, ending = os.path.join(stem + ending, ""), _FORMATS[form][0]
        return cls(form, stem, ending, parts, compress)

    @property
    def kind(self) -> type[Writer]:
        return _FORMATS[self.format][1]

    def writers(self, streams: Mapping[str, Stream], part: int) -> list[Writer]:
        if self.format not in ("kaldi", "htk"):
            return [self.kind(streams, {"data": self._base(None, part) + self.ending})]
        if self.specified and len(streams) > 1:
            raise StokerError(
                f"a wspecifier names one table, but there are the streams {list(streams)}; give a folder"
            )
        writers: list[Writer] = []
        for name, stream in streams.items():
            base, one = (
                self._base(name if len(streams) > 1 or self._is_folder else None, part),
                {name: stream},
            )
            files = {"data": base + self.ending, "scp": base + ".scp"}
            if self.format == "htk":
                labels = {"data": base + ".mlf", "states": base + ".states"}
                writers.append(MlfWriter(one, labels) if is_labels(stream) else HtkWriter(one, files))
                continue
            if self.specified and self.script is not None:
                stem, ending = os.path.splitext(self.script)
                files["scp"] = stem + self._number(part) + ending
            elif self.specified:
                del files["scp"]
            listed_as = files["data"] if self.specified else os.path.abspath(files["data"])
            writers.append(KaldiWriter(one, files, listed_as, text=self.text, compress=self.compress))
        return writers

    def whole_lists(self, streams: Mapping[str, Stream]) -> dict[str, list[str]]:
        """Return the scps of all parts, by the name of the scp that joins them."""
        whole = replace(self, parts=1).writers(streams, 0) if self.parts > 1 else []
        parts = [self.writers(streams, part) for part in range(self.parts * bool(whole))]
        return {
            w.files["scp"]: [each[i].files["scp"] for each in parts]
            for i, w in enumerate(whole)
            if "scp" in w.files
        }

    @property
    def writes_files(self) -> bool:
        names = [self.stem + self.ending, *filter(None, [self.script])] if self.specified else []
        return all(parse_wxfilename(name).kind == "file" for name in names)

    def refuse_foreign_lists(self, streams: Mapping[str, Stream]) -> None:
        """Raise if an scp that the caller has not named would replace a list of other files."""
        for writer in () if self.specified else replace(self, parts=1).writers(streams, 0):
            if os.path.isfile(path := writer.files.get("scp", "")):
                stem, ending = (
                    re.escape(os.fsencode(x))
                    for x in os.path.splitext(os.path.basename(writer.files["data"]))
                )
                with open(path, "rb") as file:
                    line = file.readline(1 << 16)
                if line and not re.search(rb"/%s(\.\d+)?%s[:\[]" % (stem, ending), line):
                    raise StokerError(
                        f"{path} lists other files, and would be replaced. Remove it, or write elsewhere."
                    )

    @property
    def _is_folder(self) -> bool:
        return self.stem.endswith(os.sep)

    def _number(self, part: int) -> str:
        if self.parts == 1:
            return ""
        return f"-{part:06}" if self.format == "webdataset" else f".{part + 1}"

    def _base(self, stream: str | None, part: int) -> str:
        if stream is not None and not re.fullmatch(r"\w[\w.+-]*", stream):
            raise StokerError(f"a file cannot be named after the stream {stream!r}; rename it")
        label = (stream or "data") if self._is_folder else f".{stream}" if stream else ""
        return self.stem + label + self._number(part)
