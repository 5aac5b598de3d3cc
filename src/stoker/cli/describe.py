"""What `stoker inspect` says about any source."""

import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.sparse import is_sparse
from stoker.core.stream import Stream
from stoker.source.column import Memo
from stoker.source.table import Table

_BINS = 10
_BAR = 40
_SPEAKER_STREAMS = ("speaker", "speaker_id", "spk", "spk_id", "client_id")
_LOADED_RECORDS = 1 << 16


def facts(blocks: Iterable[Table], key: str | None = None) -> dict[str, Any]:
    """Return the facts about a source, or about one of its records, as values that survive JSON."""
    count, first_ids, bad, left_out = 0, list[str](), list[str](), Counter[str]()
    streams: dict[str, Stream] = {}
    lengths: dict[str, list[Ints]] = {}
    rates: dict[str, list[Array]] = {}
    speakers: set[str] = set()
    for table in blocks:
        if key is not None and (record := table.ids.position(key)) >= 0:
            return {
                "id": key,
                "streams": {name: _value_facts(value) for name, value in table.record(record).items()},
            }
        count, first_ids, streams = count + len(table), first_ids or list(table.ids[:3]), table.streams
        left_out += Counter(table.left_out)
        bad += [f"{table.ids[record]}: {error}" for record, error in table.faults.items()]
        good = np.delete(np.arange(len(table)), list(table.faults))
        for name, column in table.columns.items():
            if column.stream.timed and column.lengths is not None and len(good):
                own = None if column.stream.rate else column.rates()
                lengths.setdefault(name, []).append(column.lengths[good])
                rates.setdefault(name, []).append(
                    np.full(len(good), column.stream.rate or 0) if own is None else own[good]
                )
        speakers.update(_speakers(table, good))
    if key is not None:
        raise ValueError(f"no record has the id {key!r}; the first ids are {first_ids}")
    described = {
        name: {"type": str(stream), "kind": stream.kind, "shape": stream.shape, "classes": stream.classes}
        | (
            _length_facts(np.concatenate(lengths[name]), np.concatenate(rates[name]))
            if name in lengths
            else {}
        )
        for name, stream in streams.items()
    }
    return {
        "records": count,
        "first_ids": first_ids,
        "streams": described,
        "speakers": len(speakers) or None,
        "left_out": {**left_out},
        "bad": bad,
    }


def _speakers(table: Table, records: Ints) -> Iterator[str]:
    named = (column for name, column in table.columns.items() if name.lower() in _SPEAKER_STREAMS)
    if (column := next((column for column in named if not column.stream.timed), None)) is None:
        return
    for first in range(0, len(records), _LOADED_RECORDS):
        values = column.load(records[first : first + _LOADED_RECORDS], Memo())
        yield from (str(value) for value in values if value is not None)


def _length_facts(lengths: Ints, rates: Array) -> dict[str, Any]:
    shortest, longest, frames = int(lengths.min()), int(lengths.max()), int(lengths.sum())
    width = (longest - shortest) // _BINS + 1
    counts = np.bincount((lengths - shortest) // width).tolist()
    return {
        "frames": frames,
        "seconds": float((lengths / rates).sum()) if rates.all() else None,
        "rates": {
            f"{rate:g}": int(n) for rate, n in zip(*np.unique(rates, return_counts=True), strict=True) if rate
        },
        "shortest": shortest,
        "longest": longest,
        "histogram": [
            [shortest + i * width, shortest + (i + 1) * width - 1, n] for i, n in enumerate(counts)
        ],
    }


def _value_facts(value: Any) -> dict[str, Any]:
    if isinstance(value, np.ndarray | np.generic) and not value.ndim:
        value = value.item()
    if not (isinstance(value, np.ndarray) or is_sparse(value)):
        exact = isinstance(value, str | int) or (isinstance(value, float) and np.isfinite(value))
        return {"value": value if exact else reprlib.repr(value)}
    numbers = value.data if is_sparse(value) else value
    result: dict[str, Any] = {
        "type": f"{'sparse ' * is_sparse(value)}{value.dtype}",
        "shape": list(value.shape),
    }
    if numbers.dtype.kind in "biuf":
        finite = numbers[np.isfinite(numbers)]  # JSON has no NaN or infinity.
        if finite.size:
            result["range"] = [finite.min().item(), finite.max().item()]
        if finite.size < numbers.size:
            result["not_finite"] = numbers.size - finite.size
    return result


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def words(found: dict[str, Any]) -> str:
    """Return the result of `facts` for people."""
    streams = found["streams"]
    width = max(map(len, streams), default=0)
    if "id" in found:
        shown = {
            name: ", ".join(f"{key} {value}" for key, value in each.items()) for name, each in streams.items()
        }
        return "\n".join(
            [f"record {found['id']}", *(f"  {name:{width}}  {text}" for name, text in shown.items())]
        )
    lines = [
        _counted(found["records"], "record")
        + (f", such as {', '.join(found['first_ids'])}" if found["records"] else "")
    ]
    lines += [f"  {name:{width}}  {_stream_words(stream)}" for name, stream in streams.items()]
    lines += [f"  {_counted(found['speakers'], 'speaker')}"] if found["speakers"] else []
    lines += [f"  left out: {count:,} ({reason})" for reason, count in found["left_out"].items()]
    if found["bad"]:
        lines.append(f"  {_counted(len(found['bad']), 'bad record')}, the first being {found['bad'][0]}")
    for name, stream in streams.items():
        if histogram := stream.get("histogram"):
            most, digits = max(count for *_, count in histogram), len(f"{histogram[-1][1]:,}")
            lines.append(f"lengths of {name}")
            for low, high, count in histogram:
                lines.append(
                    f"  {low:{digits},} - {high:{digits},}  {'#' * -(-_BAR * count // most):{_BAR}} {count:,}"
                )
            break
    return "\n".join(lines)


def _stream_words(stream: dict[str, Any]) -> str:
    said = [stream["type"]]
    if stream["classes"]:
        said.append(f"{stream['classes']:,} classes")
    if "frames" in stream:
        seconds, rates = stream["seconds"], stream["rates"]
        time = f" ({seconds / 3600:,.2f} h{f', or {seconds:.1f} s' * (seconds < 3600)})" if seconds else ""
        shown = [f"{rate} Hz" + f" ({count:,})" * (len(rates) > 1) for rate, count in rates.items()]
        said += [", ".join(shown)] if shown else []
        said.append(
            f"{stream['frames']:,} frames{time}, {stream['shortest']:,} to {stream['longest']:,} a record"
        )
    return "; ".join(said)
