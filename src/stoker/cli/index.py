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
        source = opened.source
    if not save and opened.format == "webdataset" and is_sequential(source) and not runs_commands(source):
        try:
            return index_source(argument, opening, save=True)
        except StokerError as error:
            log.warning("compressed shards are read by blocks only with a saved index: %s", error)
    if save and not written and (runs_commands(source) or is_sequential(source)):
        reason = (
            "commands give its data, and nothing shows whether they would give the same again"
            if runs_commands(source)
            else "it can be read only from front to back"
        )
        raise StokerError(
            f"{redact(argument)}: no index can be saved, since {reason}. Write it to files with `stoker convert`."
        )
    table = table_of(source)
    unreadable = f", {len(table.faults):,} of them unreadable" if table.faults else ""
    saved = "".join(f"; saved {path}" for path in written)
    needless = "; there is nothing to save, as opening it reads only lists" * (save and not written)
    return f"{redact(argument)}: {len(table):,} records{unreadable}{saved}{needless}"
