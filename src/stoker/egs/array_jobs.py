"""Running an egs command once for each part of split inputs, with Kaldi's `JOB` standing for its number."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from inspect import signature
from typing import Any

from stoker.egs.runs import Summary, log
from stoker.formats.kaldi.reading import read_script
from stoker.formats.kaldi.specifiers import (
    is_specifier,
    parse_rspecifier,
    parse_rxfilename,
    parse_wspecifier,
    split_entry,
)
from stoker.io.publishing import refuse_overwriting
from stoker.jobs.executors import executor_for
from stoker.jobs.guards import refuse_leftover
from stoker.jobs.tasks import Task, digest_of, run_tasks, stamp_of

Counts = tuple[int, int, dict[str, int]]  # A summary, as JSON can hold it.
Stamps = dict[str, tuple[int, ...] | None]

_FILE_OPTIONS = ("normalization_fst", "transition_model")
_UNKNOWN = ""  # Stands among paths for a command, which may read or write anything.


def numbered(value: Any, part: int) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return value.replace("JOB", str(part)) if isinstance(value, str) else value


def stamps_of(name: str) -> Stamps:
    """Return the stamp of each file that an rspecifier or rxfilename reads. A command or pipe has none."""
    table = parse_rspecifier(name) if is_specifier(name) else None
    place = parse_rxfilename(table.name if table else name)
    if place.kind == "standard":
        raise ValueError("tasks cannot read standard input; name a file or a command")
    paths = {place.target if place.kind == "file" else _UNKNOWN}
    if table and table.kind == "scp" and all(map(os.path.isfile, paths)):
        for _, _, entry in read_script(table.name):
            path = split_entry(entry)[0]
            paths.add(_UNKNOWN if path.endswith("|") else path)
    return {path: stamp_of(path) for path in sorted(paths)}


def outputs_of(wspecifiers: Iterable[str]) -> list[str]:
    """Return the files that these tables are written to."""
    paths = []
    for wspecifier in wspecifiers:
        places = parse_wspecifier(wspecifier).places
        if not places or any(place.kind == "standard" for place in places):
            raise ValueError(f"tasks cannot write {wspecifier!r}; name an archive, as in ark:egs.JOB.ark")
        paths += [place.target if place.kind == "file" else _UNKNOWN for place in places]
    return paths


def check_outputs(wspecifiers: Sequence[str], parts: int, inputs: Iterable[Stamps]) -> None:
    """Raise if a part would overwrite another part or an input. Make the folders that the parts need."""
    if operator.index(parts) < 1:
        raise ValueError(f"{parts=} must be at least 1")
    for name in (place.target for text in wspecifiers for place in parse_wspecifier(text).places):
        if parts > 1 and name and "JOB" not in name:
            raise ValueError(f"every part would write {name!r}; put JOB in the name, as in ark:egs.JOB.ark")
    paths = [outputs_of(numbered(text, part) for text in wspecifiers) for part in range(1, parts + 2)]
    written = [path for each in paths[:-1] for path in each]
    refuse_overwriting(written, (path for stamps in inputs for path in stamps))
    for path in sorted({*paths[-1]} - {*written}):
        refuse_leftover(path)
    for folder in {*map(os.path.dirname, written)} - {""}:
        os.makedirs(folder, exist_ok=True)


def total_of(counts: Iterable[Counts]) -> Summary:
    summary = Summary()
    for read, written, skipped in counts:
        summary.read += read
        summary.written += written
        summary.skipped.update(skipped)
    return summary.finish()


def _counted(run: Callable[[], Summary]) -> Counts:
    summary = run()
    return summary.read, summary.written, dict(summary.skipped)


def _inputs(names: Iterable[Any], options: Mapping[str, Any], part: int) -> list[str]:
    tables = (
        value
        for name, value in options.items()
        if value and (name in _FILE_OPTIONS or (isinstance(value, str) and is_specifier(value)))
    )
    return [numbered(name, part) for name in (*names, *tables) if name]


def in_parts(
    command: Callable[..., Summary],
    /,
    *arguments: Any,
    parts: int,
    jobs: int = 1,
    scheduler: str | None = None,
    executor: Executor | None = None,
    **options: Any,
) -> Summary:
    """Run `get`, `normalize`, `copy`, `shuffle`, `subset` or `merge` for each of `parts`, and sum them up.

    `JOB` in any argument stands for the part's number, from 1, and each part draws its own seed from `srand`.
    The parts run here, on `jobs` processes, on the Dask cluster at `scheduler`, or on any `executor`, with the
    same bytes. A part is skipped if an earlier run finished it with the same options and input files.
    """
    parameters = list(signature(command).parameters)
    outputs = [i for i, name in enumerate(parameters) if name in ("destination", "destinations")]
    if not (command.__module__.startswith("stoker.egs.") and outputs and len(arguments) > outputs[0]):
        raise TypeError("expected a command such as stoker.egs.get, then its inputs and outputs by position")
    signature(command).bind(*arguments, **options)
    title, first_output = command.__name__, outputs[0]
    sources, destinations = arguments[:first_output], arguments[first_output:]
    names = [_inputs(sources, options, part) for part in range(1, max(parts, 1) + 2)]
    if parts > 1 and names[0] == names[1]:
        raise ValueError("every part would read the same; put JOB in an input, as in scp:feats.JOB.scp")
    stamps = {name: stamps_of(name) for name in {name for each in names[:-1] for name in each}}
    check_outputs(destinations, parts, stamps.values())
    for name in names[-1]:
        if name not in stamps and is_specifier(name) and os.path.isfile(path := parse_rspecifier(name).name):
            log.warning("%s is not read, as there are only %d parts", path, parts)
    tasks = []
    for part in range(1, parts + 1):
        own = {name: numbered(value, part) for name, value in options.items()}
        if "srand" in parameters:
            own["srand"] = int(digest_of(operator.index(options.get("srand", 0)), part), 16) % 2**31
        filled = [numbered(value, part) for value in arguments]
        read = [stamps[name] for name in names[part - 1]]
        known = all(all(each.values()) for each in read)
        deciding = sorted((name, value) for name, value in own.items() if name != "processes")
        version = digest_of(title, filled, deciding, read) if known else None
        run = partial(_counted, partial(command, *filled, **own))
        tasks.append(Task(run, outputs_of(filled[first_output:]), version))
    with executor_for(jobs, scheduler, executor) as runner:
        counts = run_tasks(title, tasks, runner)
    if empty := [part for part, (_, written, _) in enumerate(counts, 1) if not written]:
        log.warning("%d of %d parts have no egs; the first is part %d", len(empty), parts, empty[0])
    return total_of(counts)
