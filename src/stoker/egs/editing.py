"""The changes that copying can make to an eg. What concerns only the outline is worked out once for each."""

import struct
from functools import lru_cache
from typing import NamedTuple

from stoker.core.errors import FormatError
from stoker.formats.kaldi import compression
from stoker.formats.kaldi.cursor import float32
from stoker.formats.kaldi.egs import sparse
from stoker.formats.kaldi.egs.indexes import decode_indexes, encode_indexes
from stoker.formats.kaldi.egs.outline import DENSE, SPARSE, WEIGHT, Eg, Outline, Payload, outline_of
from stoker.formats.kaldi.egs.relabel import output_places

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


@lru_cache(1024)
def _trimmed(outline: Outline, times: Times) -> tuple[Outline, dict[int, list[int]]]:
    """Return the outline cut to `times`, and the rows that stay in each Io that loses some."""
    ios, kept = list(outline.ios), {}
    for i, io in enumerate(outline.ios):
        if io.name == "input" or (io.name == "output" and not outline.outputs):
            first, last = times[:2] if io.name == "input" else times[2:]
            triples = decode_indexes(io.indexes)
            rows = [row for row, (_, t, _) in enumerate(triples) if first <= t <= last]
            if not rows:
                raise FormatError(f"{io.name!r} has no row from t={first} to t={last}, so none would stay")
            if len(rows) < len(triples):
                indexes = encode_indexes(triples[row] for row in rows)
                ios[i] = io._replace(indexes=indexes, form=SPARSE if io.form == SPARSE else DENSE)
                kept[i] = rows
    return outline_of(tuple(ios), outline.outputs), kept


def trim(eg: Eg, times: Times) -> Eg:
    """Keep only the rows of `input`, and of a plain `output`, that lie within `times`."""
    outline, kept = _trimmed(eg[0], times)
    payloads = list(eg[1])
    for i, rows in kept.items():
        io = eg[0].ios[i]
        first, stop = rows[0], rows[-1] + 1
        if io.form == SPARSE:
            stored = sparse.split_rows(payloads[i], stop)
            payloads[i] = b"".join([stored[row] for row in rows])
            continue
        size = 4 * io.columns
        if io.form == DENSE:
            span = payloads[i][first * size : stop * size]
        else:
            span = compression.decode_matrix(payloads[i], compression.KINDS[io.form], first, stop).tobytes()
        if len(rows) < stop - first:
            span = b"".join([span[(row - first) * size : (row - first + 1) * size] for row in rows])
        payloads[i] = span
    return outline, payloads
