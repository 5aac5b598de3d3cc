"""The changes that copying can make to an eg. What concerns only the outline is worked out once for each."""

import struct
from collections import defaultdict
from collections.abc import Callable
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
from stoker.formats.kaldi.egs.writer import EgsWriter
from stoker.formats.kaldi.tables.objects import DENSE

_FLOAT = struct.Struct("<f")
_WAITING_BYTES, _EG_BYTES = 1 << 19, 256  # Of the egs that are decoded together; what one costs besides.


class Times(NamedTuple):
    """The first and last t of `input` and of `output`."""

    first_input: int
    last_input: int
    first_output: int
    last_output: int


@lru_cache(1024)
def _scale_weight(weight: Payload, factor: float) -> bytes:
    return _FLOAT.pack(float32(_FLOAT.unpack(weight)[0] * factor))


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
    times = {member.name: [t for _, t, _ in decode_indexes(member.indexes)] for member in outline.members}
    if not (times.get("input") and times.get("output")):
        raise FormatError(f"choosing frames needs an 'input' and an 'output', not {', '.join(times)}")
    return Times(min(times["input"]), max(times["input"]), min(times["output"]), max(times["output"]))


class RowCut(NamedTuple):
    """How the payload of Io `number` is trimmed: by `pick`, or else by decoding one run of its rows."""

    number: int
    pick: Callable[[Payload], Payload] | None
    columns: int = 0
    run: tuple[int, int, int] = (0, 0, 0)  # The kind of compression, the first row and the stop.


def _cut(number: int, io: IoOutline, runs: list[tuple[int, int]]) -> RowCut:
    kind, size = compression.KINDS.get(io.form), 4 * io.columns

    def pick(payload: Payload) -> Payload:
        payload = compression.decode_matrix(payload, kind).tobytes() if kind else payload
        return b"".join([payload[first * size : stop * size] for first, stop in runs])

    if kind and len(runs) == 1:
        return RowCut(number, None, io.columns, (kind, *runs[0]))
    return RowCut(number, sparse.row_picker(io.columns, runs) if io.form == SPARSE else pick)


def trimmed(outline: Outline, times: Times) -> tuple[Outline, list[RowCut]]:
    """Return the outline with only the rows of `input`, and of a plain `output`, that lie within `times`."""
    ios, cuts = list(outline.ios), list[RowCut]()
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
    """Cuts egs and writes them. They wait for `flush`, since decoding many at once is 1.5 times as fast."""

    def __init__(self) -> None:
        self._egs: list[tuple[EgsWriter, bytes, Eg]] = []
        self._bytes = 0
        # By columns: the payloads that are still compressed, and the `run` of each, end to end.
        self._compressed: defaultdict[int, list[tuple[list[Payload], int]]] = defaultdict(list)
        self._runs: defaultdict[int, list[int]] = defaultdict(list)

    def write(self, writer: EgsWriter, key: bytes, eg: Eg, cuts: list[RowCut]) -> None:
        """Write an eg whose outline is trimmed already, but whose payloads are not."""
        payloads = list(eg[1])
        self._bytes += len(payloads[0]) + _EG_BYTES
        for number, pick, columns, run in cuts:
            if pick:
                payloads[number] = pick(payloads[number])
            else:
                self._compressed[columns].append((payloads, number))
                self._runs[columns] += run
        self._egs.append((writer, key, (eg[0], payloads)))
        if self._bytes > _WAITING_BYTES:
            self.flush()

    def flush(self) -> None:
        while self._compressed:
            self._decode(*self._compressed.popitem())
        for writer, key, eg in self._egs:
            writer.write(key, eg)
        self._egs, self._bytes = [], 0

    def _decode(self, columns: int, places: list[tuple[list[Payload], int]]) -> None:
        import numpy as np

        from stoker.core.arrays import as_bytes, offsets_of
        from stoker.core.strings import Strings

        kinds, firsts, stops = np.array(self._runs.pop(columns)).reshape(-1, 3).T
        packed = Strings.of_bytes([payloads[i] for payloads, i in places])
        frames = compression.decode_all(packed, kinds, first_rows=firsts, stop_rows=stops, columns=columns)
        decoded = as_bytes(frames).data
        bounds = pairwise(offsets_of(4 * columns * (stops - firsts)).tolist())
        for (payloads, i), (start, end) in zip(places, bounds, strict=True):
            payloads[i] = decoded[start:end]
