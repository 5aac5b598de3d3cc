"""Reading all of some sources, to find what would go wrong in training."""

import itertools
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from stoker.core.arrays import Array, Ints, first_true, offsets_of
from stoker.core.errors import FormatError, OutageError, StokerError
from stoker.core.progress import progress
from stoker.core.seeds import EpochSeed
from stoker.core.strings import Strings
from stoker.core.threads import default_threads, map_on_threads
from stoker.source.base import Source, is_sequential, tables_of
from stoker.source.portions import Portion, portions_of

# Streams are meant to be aligned if most records agree in length. Those of different sources also if their
# lengths are usually this close, as when every alignment is two frames short.
_ALIGNED_SHARE = 0.8
_ALIGNED_RATIO = 1.1


class Problem(NamedTuple):
    kind: str
    text: str


class Findings(NamedTuple):
    """What a source has been found to hold. Lengths are -1 where a record is bad."""

    label: str
    ids: Strings
    lengths: dict[str, Ints]
    whole: bool  # Whether it could be read to its end.


def check_source(label: str, source: Source) -> Generator[Problem, None, Findings]:
    """Yield the problems within one source, and return what comparing it with others needs."""
    ids, lengths, whole = [], dict[str, list[Ints]](), True

    threads = default_threads()
    portions = (
        portion
        for table in tables_of(source, EpochSeed())
        for portion in portions_of(table, np.arange(len(table)))
    )
    try:
        total = None if is_sequential(source) else len(source)
        with (
            progress(f"Checking {label}", total) as advance,
            closing(map_on_threads(_check_portion, portions, threads, ahead=threads + 1)) as results,
        ):
            for portion, problems, counts in results:
                yield from problems
                ids.append(portion.ids.compact())
                for name, values in counts.items():
                    lengths.setdefault(name, []).append(values)
                advance(len(portion))
        left_out = {} if total is None else next(tables_of(source, EpochSeed())).left_out
    except StokerError as error:
        whole, left_out = False, {}
        yield Problem("unreadable", str(error))
    if whole and not ids:
        yield Problem("empty", f"{label} has no records")
    for reason, count in left_out.items():
        yield Problem("left out", f"{label}: {count:,} records are left out when it is opened ({reason})")
    found = Findings(
        label, Strings.concat(ids), {name: np.concatenate(each) for name, each in lengths.items()}, whole
    )
    for key in found.ids.take(found.ids.repeats()):
        yield Problem("duplicate id", f"{label}: {key!r} occurs again")
    return found


def _check_portion(portion: Portion) -> tuple[Portion, list[Problem], dict[str, Ints]]:
    table, problems, lengths = portion.table, list[Problem](), {}
    try:
        if (i := first_true(np.isin(portion.records, list(table.faults)))) is not None:
            raise table.fault(int(portion.records[i]))
        for name, stream in table.streams.items():
            if stream.kind == "sparse":
                rows, counts = portion.rows(name)
                values, bounds = rows.values, rows.indptr[offsets_of(counts)]
            elif stream.is_array:
                values, counts = portion.frames(name)
                bounds = offsets_of(counts) * (values.size // max(len(values), 1))
            else:
                portion.values(name)
                continue
            if stream.timed:
                lengths[name] = counts
            if values.dtype.kind == "f":
                problems += _not_finite(portion.ids, name, values.reshape(-1), bounds)
    except OutageError:  # It is no record's fault.
        raise
    except StokerError as error:
        timed = [name for name, stream in table.streams.items() if stream.timed and stream.shape is not None]
        if len(portion) == 1:
            text = str(error) if isinstance(error, FormatError) else f"{portion.ids[0]!r}: {error}"
            return portion, [Problem("bad record", text)], {name: np.array([-1]) for name in timed}
        halves = [_check_portion(Portion(table, records)) for records in np.array_split(portion.records, 2)]
        problems = [problem for _, own, _ in halves for problem in own]
        lengths = {name: np.concatenate([counts[name] for _, _, counts in halves]) for name in timed}
    return portion, problems, lengths


def _not_finite(ids: Strings, name: str, values: Array, bounds: Ints) -> Iterator[Problem]:
    if not (finite := np.isfinite(values)).all():
        records = np.searchsorted(bounds, np.flatnonzero(~finite), "right") - 1
        for record, count in Counter(records.tolist()).items():
            yield Problem("not finite", f"{ids[record]!r}: {count} values of {name!r} are NaN or infinite")


def compare(findings: Sequence[Findings]) -> Iterator[Problem]:
    """Yield the records that lack a partner, and those whose streams should be of one length but are not."""
    for other in findings[1:]:
        for a, b in ((findings[0], other), (other, findings[0])):
            for key in a.ids.take(np.flatnonzero((b.ids.find(a.ids) < 0) & b.whole)):
                yield Problem("missing partner", f"{key!r} is in {a.label}, but not in {b.label}")
    timed = [(found, name) for found in findings for name in found.lengths]
    aligned: set[int] = set()
    for (_, (a, name)), (j, (b, other_name)) in itertools.combinations(enumerate(timed), 2):
        partners = np.arange(len(a.ids)) if a is b else b.ids.find(a.ids)
        records = np.flatnonzero(partners >= 0)
        here, there = a.lengths[name][records], b.lengths[other_name][partners[records]]
        known = (here >= 0) & (there >= 0)
        if j in aligned or not known.any():
            continue
        ratio = np.median((np.maximum(here, there) / np.maximum(np.minimum(here, there), 1))[known])
        if np.mean((here == there)[known]) >= _ALIGNED_SHARE or (a is not b and ratio <= _ALIGNED_RATIO):
            aligned.add(j)
            first, second = (repr(name), repr(other_name)) if a is b else (a.label, b.label)
            for i in np.flatnonzero(known & (here != there)).tolist():
                yield Problem(
                    "length mismatch",
                    f"{a.ids[records[i]]!r} has {here[i]} frames in {first}, but {there[i]} in {second}",
                )
