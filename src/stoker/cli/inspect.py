"""`stoker inspect`."""

from collections.abc import Sequence
from typing import Any

from stoker.cli import describe
from stoker.cli.sources import Opened, joined
from stoker.core.errors import StokerError
from stoker.source.base import table_of


def inspect_sources(opened: Sequence[Opened], key: str | None, plot: str | None) -> tuple[Any, str]:
    """Return the facts about the sources, for scripts and for people. Several also get those of their join."""
    if plot and len(opened) > 1:
        raise ValueError("--plot takes one source")
    reports = [_inspect(part, key, plot) for part in opened]
    if len(opened) == 1:
        return reports[0]
    texts = [f"{part.path}: {text}" for part, (_, text) in zip(opened, reports, strict=True)]
    try:
        shared: int | None = len(joined(opened, drop=True))
        texts.append(f"Joined by id: {shared:,} records")
    except (StokerError, ValueError) as error:
        shared = None
        texts.append(f"They cannot be joined: {error}")
    return {"sources": [facts for facts, _ in reports], "joined_records": shared}, "\n\n".join(texts)


def _inspect(opened: Opened, key: str | None, plot: str | None) -> tuple[dict[str, Any], str]:
    facts = describe.facts(table_of(opened.source), key)
    return {"format": opened.format, **facts}, describe.words(facts)
