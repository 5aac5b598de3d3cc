"""Arguments that several commands share. Nothing heavy is imported, so that `--help` is quick."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument, Option

from stoker.formats.registry import BUILT_IN

_READERS = ", ".join(sorted(name for name, row in BUILT_IN.items() if row.reader or not row.writer))

Sources = Annotated[
    list[str],
    Argument(
        metavar="SOURCE",
        help="A file, folder, glob, URL or Kaldi rspecifier. Several are joined by id. NAME=SOURCE names a "
        f"table's stream, and FORMAT:SOURCE states the format ({_READERS}). python:SCRIPT:NAME is a source of "
        "your own, with its transforms.",
        show_default=False,
    ),
]
Jobs = Annotated[
    int, Option(min=1, metavar="N", help="Run the tasks on N processes here.", rich_help_panel="Running")
]
Scheduler = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Run the tasks on this Dask cluster.", rich_help_panel="Running"),
]

_reading = functools.partial(Option, rich_help_panel="Reading")


@dataclass(frozen=True)
class Opening:
    """The options that say how sources are read. A format gets those that its row names."""

    columns: Annotated[
        list[str] | None,
        _reading("--column", metavar="NAME", help="Read only this Parquet column; repeatable."),
    ] = None
    channel: Annotated[str | None, _reading(metavar="N|mean", help="The channel of audio.")] = None
    root: Annotated[
        str | None, _reading(metavar="FOLDER", help="Where the paths in a list of audio start.")
    ] = None
    tars: Annotated[str | None, _reading(metavar="PATTERN", help="The tars of a NeMo manifest.")] = None
    supervisions: Annotated[
        str | None, _reading(metavar="FILE", help="The supervisions of Lhotse's recordings.")
    ] = None
    pdfs_from: Annotated[
        str | None, _reading(metavar="MODEL", help="Turn Kaldi transition ids into this model's pdfs.")
    ] = None
    subset: Annotated[str | None, _reading(metavar="NAME", help="The subset of an egs directory.")] = None
    states: Annotated[str | None, _reading(metavar="FILE", help="The state list of MLF labels.")] = None
    section: Annotated[
        str | None,
        _reading(metavar="NAME", help="The reader's block in a CNTK config, such as train.cvReader."),
    ] = None
    allow_commands: Annotated[
        bool, _reading("--allow-commands", help="Run commands found in data files, such as wav.scp.")
    ] = False

    def keywords(self, names: tuple[str, ...]) -> dict[str, Any]:
        """Return those of these options that were given."""
        given = {**vars(self)}
        if self.channel and self.channel.isdecimal():
            given["channel"] = int(self.channel)
        return {name: given[name] for name in names if given[name] is not None and given[name] != []}


def reads_sources(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command an option for each field of `Opening`, in place of its parameter `opening`."""
    fields, own = inspect.signature(Opening).parameters, inspect.signature(command).parameters

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        opening = Opening(**{name: arguments.pop(name) for name in fields})
        command(opening=opening, **arguments)

    parameters = [*(each for each in own.values() if each.name != "opening"), *fields.values()]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
