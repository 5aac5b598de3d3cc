"""The text form of egs. Numbers have seven digits, and compressed matrices are written decoded."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from stoker.core._printing import FLOAT_BYTES
from stoker.core.arrays import first_true
from stoker.core.errors import FormatError
from stoker.core.printing import print_rows
from stoker.formats.kaldi.cursor import shown
from stoker.formats.kaldi.egs import _graphs, _text, graphs, matrices, sparse
from stoker.formats.kaldi.egs.indexes import Indexes, decode_indexes
from stoker.formats.kaldi.egs.outline import SPARSE, Item, Outline, Payload, Slot
from stoker.formats.kaldi.specifiers import encode_name

_LINE_BYTES = 4 * 11 + FLOAT_BYTES + 1  # Of a graph.


def parse_graph(text: bytes, *, acceptor: bool) -> bytes:
    """Return the stored form of a graph's lines, each of which starts with a line break."""
    room = len(text) // 2 + 1
    fields, costs = np.empty((room, 4), np.int32), np.empty(room, np.float32)
    lines, states, fault = _text.parse_lines(np.frombuffer(text, np.uint8), fields, costs)
    if fault >= 0:
        found = shown(text[fault:].partition(b"\n")[0])
        raise FormatError(f"line {lines + 1} of a graph is neither an arc nor a final state: {found}")
    if acceptor and (line := first_true(fields[:lines, 2] != fields[:lines, 3])) is not None:
        raise FormatError(f"line {line + 1} of a graph has two different labels")
    if states > max(len(text), 1 << 16):
        raise FormatError(f"a graph of {lines} lines cannot have a state {states - 1}")
    (sources, targets, labels, _), costs = fields[:lines].T, costs[:lines]
    arcs, finals = targets >= 0, np.full(states, np.inf, np.float32)
    finals[sources[~arcs]] = costs[~arcs]
    return graphs.store_graph(fields[0, 0], sources[arcs], targets[arcs], labels[arcs], costs[arcs], finals)


def _print_graphs(payload: Payload, count: int) -> bytes:
    words, starts, states, _ = graphs.check_graphs([payload], count)
    pieces: list[Payload] = []
    for at, size in zip(starts.tolist(), states.tolist(), strict=True):
        offsets, entries = words[at + _graphs.OFFSETS :][: size + 1], words[at + _graphs.OFFSETS + size + 1 :]
        out = np.empty(int(offsets[-1]) * _LINE_BYTES, np.uint8)
        end = _text.print_graph(int(words[at + _graphs.START]), offsets, entries, out)
        pieces += b"\n", out.data[:end], b"\n"
    return b"".join(pieces)


def _print_numbers(pattern: bytes, payload: Payload, code: type[np.generic]) -> bytes:
    numbers = np.frombuffer(payload, code).tolist()
    return pattern * len(numbers) % tuple(numbers)


@lru_cache(1 << 15)
def _print_sparse_row(row: bytes, columns: int) -> bytes:
    return b"dim=%d [ %s] " % (columns, b"".join(b"%d %.7g " % entry for entry in sparse.row_entries(row)))


def _print_payload(slot: Slot, payload: Payload) -> Payload:
    form, rows, columns = slot
    if form == b"none":
        return b""
    if form == b"float":
        return _print_numbers(b"%.7g ", payload, np.float32)
    if form == b"FV":
        return b" [ %s]\n" % _print_numbers(b"%.7g ", payload, np.float32)
    if form == b"ints":
        return b"[ %s]\n" % _print_numbers(b"%d ", payload, np.int32)
    if form == b"graphs":
        return _print_graphs(payload, rows)
    if form == SPARSE:
        printed = b"".join([_print_sparse_row(row, columns) for row in sparse.split_rows(payload)])
        return b"rows=%d %s\n" % (rows, printed)
    if not (rows and columns):
        return b" [ ]\n"
    lines = print_rows(matrices.dense(form, rows, columns, payload), ending=" \n ", exact=False)
    return b"".join((b" [\n ", lines.data.data[:-2], b"]\n"))


def _spell(item: Item) -> bytes:
    match item:
        case str():
            return encode_name(item) + b" "
        case bool():
            return b"T " if item else b"F "
        case int():
            return b"%d " % item
        case Indexes():
            return b"".join(b"<I1> %d %d %d " % triple for triple in decode_indexes(item))
        case Slot():
            return b""
    return b"\n"


@lru_cache(256)
def _template(outline: Outline) -> list[Payload]:
    return outline.template(_spell)


def print_eg(outline: Outline, payloads: Sequence[Payload]) -> list[Payload]:
    """Return the text of an eg, in pieces."""
    pieces = _template(outline).copy()
    pieces[1::2] = map(_print_payload, outline.slots, payloads)
    return pieces
