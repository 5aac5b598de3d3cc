"""`stoker index`."""

import logging
from contextlib import nullcontext

from stoker.cli.options import Opening
from stoker.cli.sources import Opened
from stoker.core.errors import StokerError
from stoker.core.urls import redact
from stoker.io.index import saving_indexes
from stoker.source.base import is_sequential, runs_commands, table_of

log = logging.getLogger("stoker")


def index_source(argument: str, opening: Opening, *, save: bool) -> str:
    """Index one source, and return a line about it."""
    with saving_indexes() if save else nullcontext(list[str]()) as written:
        opened = Opened(argument, opening)
        if not save and _has_compressed_shards(opened):
            try:
                return index_source(argument, opening, save=True)
            except StokerError as error:
                log.warning("compressed shards are read by blocks only with a saved index: %s", error)
        table = table_of(opened.source)
    unreadable = f", {len(table.faults):,} of them unreadable" if table.faults else ""
    saved = "".join(f"; saved {path}" for path in written)
    return f"{redact(argument)}: {len(table):,} records{unreadable}{saved}"


def _has_compressed_shards(opened: Opened) -> bool:
    return opened.format == "webdataset" and is_sequential(opened.source) and not runs_commands(opened.source)
