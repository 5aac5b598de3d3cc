"""`stoker inspect`."""

import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from stoker.cli import describe
from stoker.cli.options import Opening
from stoker.cli.sources import Opened, joined
from stoker.core.errors import StokerError
from stoker.core.seeds import EpochSeed
from stoker.core.urls import redact
from stoker.source.base import tables_of


def inspect_sources(
    arguments: Sequence[str], opening: Opening, key: str | None, plot: str | None
) -> tuple[Any, str]:
    """Return the facts about the sources, for scripts and for people. Several also get those of their join."""
    with ExitStack() as stack:
        return _report(
            [Opened(stack.enter_context(_seekable(each)), opening) for each in arguments], key, plot
        )


@contextmanager
def _seekable(argument: str) -> Iterator[str]:
    """Keep an archive from standard input in a file, since telling what it holds takes a first look."""
    if not re.fullmatch(r"-|ark(,\w+)*:-", argument):
        yield argument
        return
    with tempfile.NamedTemporaryFile(prefix="stdin-") as file:
        shutil.copyfileobj(sys.stdin.buffer, file)
        file.flush()
        yield (argument[:-1] or "ark:") + file.name


def _report(opened: Sequence[Opened], key: str | None, plot: str | None) -> tuple[Any, str]:
    if plot and len(opened) > 1:
        raise ValueError("--plot takes one source")
    reports = [_inspect(each, key, plot) for each in opened]
    if len(opened) == 1:
        return reports[0]
    texts = [f"{redact(each.path)}: {text}" for each, (_, text) in zip(opened, reports, strict=True)]
    try:
        shared: int | None = len(joined(opened, drop=True))
        texts.append(f"Joined by id: {shared:,} records")
    except (StokerError, ValueError, TypeError) as error:
        shared = None
        texts.append(f"They cannot be joined: {error}")
    return {"sources": [facts for facts, _ in reports], "joined_records": shared}, "\n\n".join(texts)


def _inspect(opened: Opened, key: str | None, plot: str | None) -> tuple[dict[str, Any], str]:
    if opened.format == "egs":
        from stoker.egs import explaining, plotting

        facts, example = explaining.survey(
            opened.path, key, **opened.opening.keywords(("subset", "allow_commands"))
        )
        if plot:
            plotting.plot(example, plot)
        return {"format": "egs", **facts}, explaining.words(facts)
    facts = describe.facts(tables_of(opened.source, EpochSeed()), key)
    if plot:
        _plot(opened, key, plot)
    return {"format": opened.format, **facts}, describe.words(facts)


def _plot(opened: Opened, key: str | None, file: str) -> None:
    from stoker.cli.plotting import plot_images, plot_record

    source = opened.source
    for name, stream in source.streams.items():
        if stream.kind in ("dense", "integer") and (stream.shape is None or len(stream.shape) == 3):
            chosen = source if key is None else source.filter(ids=[key])
            return plot_images(chosen, name, file)
    return plot_record(source, key, file)
