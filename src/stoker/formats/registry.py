"""The table of formats, which the package, the command line and `convert` all read.

A row names its code as `module:attribute`, so the table loads without NumPy. Another package adds a row by
naming a `Format` in the entry point group `stoker.formats`. The row `my-format` gives `stoker.read_my_format`,
`my-format:PATH` on the command line and, if it has a writer, `convert(format="my-format")`.
"""

import functools
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Any, NamedTuple

ENTRY_POINTS = "stoker.formats"


class Format(NamedTuple):
    """How to read, recognise and write one format. Patterns are regular expressions."""

    reader: str | None = None  # A function of a path that returns a source.
    options: tuple[str, ...] = ()  # Its keywords that the command line has options for.
    name: str | None = None  # Matches the end of a path, in any case.
    content: bytes | None = None  # Matches the start of a file.
    entry: str | None = None  # Matches the whole name of some file in a folder, in any case.
    nested: bool = False  # Whether that file may lie in a subfolder.
    test: str | None = None  # A function of a file's path. It confirms `name`, or without one is asked last.
    writer: str | None = None  # A subclass of `stoker.formats.writing.Writer`.
    ending: str | None = None  # Of the file that it writes. `None`: it writes only folders.
    read_as: str | None = None  # The built-in row that reads what it writes, if that is another.
    indexed: tuple[str, ...] = ()  # The roles of the files that `convert` opens, to save their index.

    def load(self, role: str) -> Any:
        """Import and return the `reader`, `test` or `writer`."""
        return resolve_name(
            getattr(BUILT_IN[self.read_as] if role == "reader" and self.read_as else self, role)
        )


_AUDIO = r"\.(wav|flac|ogg|oga|opus|mp3|aiff?|au|sph|aac|m4a|mp4|webm)"
_COMMANDS = ("allow_commands",)

# The first row that fits a path is taken.
BUILT_IN = {
    "cntk": Format(name=r"\.(cntk|config)"),  # Only the command line reads a config,
    "python": Format(),  # or a script.
    "kaldi-dir": Format(
        "stoker.corpora.kaldi_dir:read_kaldi_dir", (*_COMMANDS, "channel"), entry=r"(feats|wav)\.scp"
    ),
    "egs": Format("stoker.formats.kaldi.egs.source:read_egs", (*_COMMANDS, "subset")),
    "lhotse": Format(
        "stoker.corpora.lhotse:read_lhotse",
        (*_COMMANDS, "channel", "root", "supervisions"),
        name=r"\.jsonl?(\.gz)?",
        test="stoker.corpora.lhotse:is_lhotse_file",
        entry=r"cuts\.(\d+\.)?jsonl(\.gz)?",
    ),
    "shar": Format(writer="stoker.corpora.lhotse.writer:SharWriter", read_as="lhotse", indexed=("cuts",)),
    "parquet": Format(
        "stoker.corpora.parquet:read_parquet",
        ("columns", "channel"),
        name=r"\.(parquet|arrow)",
        content=rb"PAR1|ARROW1",
        entry=r"[^.].*\.(parquet|arrow)",
        nested=True,
        writer="stoker.formats.parquet.writer:ParquetWriter",
        ending=".parquet",
        indexed=("data",),
    ),
    "cbf": Format(
        "stoker.formats.cbf:read_cbf",
        content=rb"nib_ktnc",
        writer="stoker.formats.cbf.writer:CbfWriter",
        ending=".cbf",
        indexed=("data",),
    ),
    "mlf": Format("stoker.formats.htk:read_mlf", ("states",), content=rb"#!MLF!#", indexed=("data",)),
    "webdataset": Format(
        "stoker.formats.webdataset:read_webdataset",
        ("channel",),
        name=r"\.(tar|tgz|tar\.\w+)|^pipe:.*",
        content=rb"(?s:.{257})ustar",
        entry=r".*\.(tar|tgz|tar\.(gz|xz|bz2))",
        writer="stoker.formats.webdataset.writer:TarWriter",
        ending=".tar",
        indexed=("data",),
    ),
    "audio": Format(
        "stoker.corpora.audio:read_audio",
        (*_COMMANDS, "channel", "root", "tars"),
        name=_AUDIO + r"|\.(jsonl?|csv|tsv)(\.gz)?|(^|/)wav\.scp",
        entry=".*" + _AUDIO,
        nested=True,
    ),
    "kaldi": Format(
        "stoker.formats.kaldi.tables.source:read_kaldi",
        _COMMANDS,
        name=r"\.(ark|gz|c?egs)|\|",
        content=rb"\S* ?\0B",
        writer="stoker.formats.kaldi.tables.writer:KaldiWriter",
        ending=".ark",
        indexed=("scp", "data"),
    ),
    "ctf": Format(
        "stoker.formats.ctf:read_ctf",
        name=r"\.ctf",
        content=rb"([^\s|]*[ \t]*)\|",
        writer="stoker.formats.ctf.writer:CtfWriter",
        ending=".ctf",
        indexed=("data",),
    ),
    "images": Format(
        "stoker.formats.images:read_images",
        entry=r".*\.(jpe?g|png|bmp|webp|tiff?)",
        nested=True,
        test="stoker.formats.images:is_images",
    ),
    "htk": Format(
        "stoker.formats.htk:read_htk",
        test="stoker.formats.htk:is_htk",
        writer="stoker.formats.htk.writer:HtkFormat",
        ending=".htk",
        indexed=("scp",),
    ),
}


@functools.cache
def _added() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group=ENTRY_POINTS) if point.name not in BUILT_IN}


def format_named(name: str) -> Format | None:
    """Return a row. Other packages are looked at only for a name that is not stoker's own."""
    if name in BUILT_IN or name not in _added():
        return BUILT_IN.get(name)
    row = _added()[name].load()
    if not isinstance(row, Format):
        raise TypeError(f"the entry point {_added()[name].value} must be a {__name__}.Format")
    return row


def format_names() -> list[str]:
    return [*BUILT_IN, *_added()]


def formats() -> Iterator[tuple[str, Format]]:
    """Yield stoker's rows, and then those of other packages."""
    yield from BUILT_IN.items()
    yield from ((name, row) for name in _added() if (row := format_named(name)))
