"""Arguments that several commands share. Nothing heavy is imported, so that `--help` is quick."""

from typing import Annotated

from typer import Argument, Option

_PANEL = "Reading"

Sources = Annotated[
    list[str],
    Argument(
        metavar="SOURCE",
        help="A file, folder, glob, URL or Kaldi rspecifier. Several are joined by id. NAME=SOURCE names a "
        "table's stream, and FORMAT:SOURCE states the format (audio, cbf, cntk, ctf, egs, htk, images, kaldi, "
        "kaldi-dir, mlf, webdataset).",
        show_default=False,
    ),
]
PdfsFrom = Annotated[
    str | None,
    Option(metavar="MODEL", help="Turn Kaldi transition ids into this model's pdfs.", rich_help_panel=_PANEL),
]
States = Annotated[
    str | None, Option(metavar="FILE", help="The state list of MLF labels.", rich_help_panel=_PANEL)
]
Section = Annotated[
    str | None,
    Option(metavar="NAME", help="The block of a CNTK config that has the reader.", rich_help_panel=_PANEL),
]
Jobs = Annotated[
    int, Option(min=1, metavar="N", help="Run the tasks on N processes here.", rich_help_panel="Running")
]
Scheduler = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Run the tasks on this Dask cluster.", rich_help_panel="Running"),
]
AllowCommands = Annotated[
    bool,
    Option(
        "--allow-commands", help="Run commands found in data files, such as wav.scp.", rich_help_panel=_PANEL
    ),
]
