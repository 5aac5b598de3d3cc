"""The changes that copying can make to an eg. What concerns only the outline is worked out once for each."""

import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from stoker.core.errors import FormatError
from stoker.formats.kaldi import compression
from stoker.formats.kaldi.cursor import float32
from stoker.formats.kaldi.egs import sparse
from stoker.formats.kaldi.egs.indexes import decode_indexes, encode_indexes
from stoker.formats.kaldi.egs.outline import (
    SPARSE,
    WEIGHT,
    Eg,
    IoOutline,
    Outline,
    Payload,
    outline_of,
)
from stoker.formats.kaldi.egs.relabel import output_places
from stoker.formats.kaldi.tables.objects import DENSE

_FLOAT = struct.Struct("<f")


class Times(NamedTuple):
    """The first and last t of `input` and of `output`."""

    first_input: int
    last_input: int
    first_output: int
    last_output: int


@lru_cache(1024)
def _scale_weight(stored: Payload, factor: float) -> bytes:
    return _FLOAT.pack(float32(_FLOAT.unpack(stored)[0] * factor))


def _scale_matrix(form: bytes, payload: Payload, factor: float) -> Payload:
    if form == SPARSE:
        return b"".join([sparse.scale_row(row, factor) for row in sparse.split_rows(payload)])
    if form == DENSE:
        import numpy as np

        return (np.frombuffer(payload, np.float32) * np.float32(factor)).tobytes()
    low, span = struct.unpack_from("<ff", payload)
    return struct.pack("<ff", float32(low * factor), float32(span * factor)) + payload[8:]


def weigh(eg: Eg, weight: float) -> Eg:
    """Scale the weight of a chain eg's `output`, or the targets of a plain one's."""
    if weight == 1:
        return eg
    outline, payloads = eg[0], list(eg[1])
    for i in output_places(outline):
        if outline.outputs:
            place = outline.first_payload(i) + WEIGHT
            payloads[place] = _scale_weight(payloads[place], weight)
        else:
            payloads[i] = _scale_matrix(outline.ios[i].form, payloads[i], weight)
    return outline, payloads


@lru_cache(1024)
def times_of(outline: Outline) -> Times:
    """Return the times of an eg that is not merged and has an `input` and an `output`."""
    if outline.merged:
        raise FormatError("this eg is merged already; choose frames, trim and shift before merging")
    times = {part.name: [t for _, t, _ in decode_indexes(part.indexes)] for part in outline.parts}
    if not (times.get("input") and times.get("output")):
        raise FormatError(f"choosing frames needs an 'input' and an 'output', not {', '.join(times)}")
    return Times(min(times["input"]), max(times["input"]), min(times["output"]), max(times["output"]))


class Cut(NamedTuple):
    """How the payload of Io `number` is trimmed: by `pick`, or else by decoding one run of its rows."""

    number: int
    pick: Callable[[Payload], Payload] | None
    columns: int = 0
    run: tuple[int, int, int] = (0, 0, 0)  # The kind of compression, the first row and the stop.


def _cut(number: int, io: IoOutline, runs: list[tuple[int, int]]) -> Cut:
    kind, size = compression.KINDS.get(io.form), 4 * io.columns

    def pick(payload: Payload) -> Payload:
        payload = compression.decode_matrix(payload, kind).tobytes() if kind else payload
        return b"".join([payload[first * size : stop * size] for first, stop in runs])

    if kind and len(runs) == 1:
        return Cut(number, None, io.columns, (kind, *runs[0]))
    return Cut(number, sparse.row_picker(io.columns, runs) if io.form == SPARSE else pick)


def trimmed(outline: Outline, times: Times) -> tuple[Outline, list[Cut]]:
    """Return the outline with only the rows of `input`, and of a plain `output`, that lie within `times`."""
    ios, cuts = list(outline.ios), list[Cut]()
    for i, io in enumerate(outline.ios):
        if io.name == "input" or (io.name == "output" and not outline.outputs):
            first, last = times[:2] if io.name == "input" else times[2:]
            triples = decode_indexes(io.indexes)
            rows = {row: triple for row, triple in enumerate(triples) if first <= triple[1] <= last}
            if not rows:
                raise FormatError(f"{io.name!r} has no row from t={first} to t={last}, so none would stay")
            if len(rows) < len(triples):
                indexes = encode_indexes(rows.values())
                ios[i] = io._replace(indexes=indexes, form=SPARSE if io.form == SPARSE else DENSE)
                firsts = [row for row in rows if row - 1 not in rows]
                stops = [row + 1 for row in rows if row + 1 not in rows]
                cuts.append(_cut(i, io, list(zip(firsts, stops, strict=True))))
    return outline_of(tuple(ios), outline.outputs), cuts


class Trimmer:
    """Cuts payloads. Compressed ones stay as they are until `decode`, which is quicker for many at once."""

    def __init__(self) -> None:
        self._waiting: defaultdict[int, list[tuple[list[Payload], int]]] = defaultdict(list)  # By columns.
        self._items: defaultdict[int, list[int]] = defaultdict(list)

    def cut(self, stored: Sequence[Payload], cuts: list[Cut]) -> list[Payload]:
        payloads = list(stored)
        for number, pick, columns, run in cuts:
            if pick:
                payloads[number] = pick(payloads[number])
            else:
                self._waiting[columns].append((payloads, number))
                self._items[columns] += run
        return payloads

    def decode(self) -> None:
        while self._waiting:
            import numpy as np

            from stoker.core.arrays import as_bytes, offsets_of
            from stoker.core.strings import Strings

            columns, waiting = self._waiting.popitem()
            kinds, firsts, stops = np.array(self._items.pop(columns)).reshape(-1, 3).T
            stored = Strings.of_bytes([payloads[i] for payloads, i in waiting])
            out = compression.decode_all(stored.data, stored.starts, kinds, firsts, stops, columns)
            decoded, bounds = (
                as_bytes(out).data,
                pairwise(offsets_of(4 * columns * (stops - firsts)).tolist()),
            )
            for (payloads, i), (start, end) in zip(waiting, bounds, strict=True):
                payloads[i] = decoded[start:end]
