"""`stoker index`."""

from contextlib import nullcontext

from stoker.cli.options import Opening
from stoker.cli.sources import Opened
from stoker.core.urls import redact
from stoker.io.index import saving_indexes
from stoker.source.base import is_sequential, runs_commands, table_of


def index_source(argument: str, opening: Opening, *, save: bool) -> str:
    """Index one source, and return a line about it."""
    with saving_indexes() if save else nullcontext(list[str]()) as written:
        opened = Opened(argument, opening)
        if (
            opened.format == "webdataset"
            and is_sequential(opened.source)
            and not runs_commands(opened.source)
        ):
            return index_source(argument, opening, save=True)  # Compressed shards heed only a saved index.
        table = table_of(opened.source)
    unreadable = f", {len(table.faults):,} of them unreadable" * bool(table.faults)
    return f"{redact(argument)}: {len(table):,} records{unreadable}" + "".join(
        f"; saved {path}" for path in written
    )
