"""Reading an eg token by token, in any form that Kaldi accepts, into the one form that it writes."""

import re
import struct
from array import array
from functools import lru_cache
from typing import NamedTuple

from stoker.core.errors import FormatError
from stoker.formats.kaldi.cursor import Cursor, float32, shown
from stoker.formats.kaldi.egs.indexes import ESCAPE, TRIPLE, Indexes, decode_indexes, encode_indexes
from stoker.formats.kaldi.egs.outline import (
    GRAPH_ENTRY_BYTES,
    GRAPH_HEADER,
    GRAPH_MAGIC,
    OPENING,
    SPARSE,
    Eg,
    IoOutline,
    Kind,
    Outline,
    OutputOutline,
    Payload,
    assembled,
    graphs_end,
)
from stoker.formats.kaldi.egs.sparse import store_row
from stoker.formats.kaldi.specifiers import decode_name
from stoker.formats.kaldi.tables.objects import (
    DENSE,
    Matrix,
    parse_numbers,
    read_bracketed,
    read_ints,
    read_matrix,
    read_vector,
)

_AFTER_INDEXES = re.compile(rb"[\[rS]")  # The first such byte is in "[", "rows=" or "<Supervision>".
_NO_STEP = re.compile(rb"[\x7d-\x83]")  # Bytes that are no step in t.
_BLANK_LINE = re.compile(rb"\n[ \t\r]*\n")
# So many bytes of an eg are never payload, and mostly reach the row count of its first input.
_PREFIX_BYTES = {"plain": 51, "chain": 60}
_MOST_PREFIXES, _MOST_PER_PREFIX = 4096, 64


@lru_cache(256)
def _shortest(indexes: Indexes) -> Indexes:
    return encode_indexes(decode_indexes(indexes))


@lru_cache(256)
def _text_indexes(text: bytes, rows: int) -> Indexes:
    words = text.split()
    if len(words) != 4 * rows or words[::4].count(b"<I1>") != rows:
        raise FormatError(f"expected {rows} indexes of the form '<I1> n t x'")
    del words[::4]
    numbers = [int(number) for number in parse_numbers("i", words, "the list of indexes")]
    return encode_indexes(zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True))


def _indexes(cursor: Cursor) -> Indexes:
    cursor.expect("<I1V>")
    rows = left = cursor.integer("a number of indexes")
    if cursor.text:
        text = cursor.until(_AFTER_INDEXES, "the list of indexes")
        cursor.at -= text.endswith(b"<")
        return _text_indexes(text.removesuffix(b"<"), rows)
    pieces = []
    while left:
        steps = min(left, 256)
        escape = cursor.peek(steps).find(ESCAPE)
        pieces.append(cursor.take(steps if escape < 0 else escape + TRIPLE.size, "the list of indexes"))
        left -= steps if escape < 0 else escape + 1
    indexes = Indexes(rows, b"".join(pieces))
    return _shortest(indexes) if _NO_STEP.search(indexes.data) else indexes


def _assigned(cursor: Cursor, name: bytes) -> int:
    found = cursor.word()
    if not re.fullmatch(name + rb"=\d{1,9}", found):
        raise FormatError(f"expected {name.decode()}=N in a sparse matrix, but found {shown(found)}")
    return int(found[len(name) + 1 :])


def _sparse_row(cursor: Cursor) -> tuple[int, bytes]:
    what = "a sparse row"
    if cursor.text:
        columns, words = _assigned(cursor, b"dim"), read_bracketed(cursor, what).split()
        if len(words) % 2:
            raise FormatError("a sparse row has a column without a value")
        entries = list(
            zip(parse_numbers("i", words[::2], what), parse_numbers("f", words[1::2], what), strict=True)
        )
    else:
        cursor.expect("SV")
        columns, count = cursor.integer("the size of a sparse row"), cursor.integer("a number of values")
        entries = [(cursor.integer("a column"), cursor.real("a value")) for _ in range(count)]
    return columns, store_row(columns, entries)


def read_general_matrix(cursor: Cursor) -> Matrix:
    """Return a matrix that may also be sparse."""
    if cursor.text and cursor.skip_space() == b"r":
        count = _assigned(cursor, b"rows")
    elif not cursor.text and cursor.peek(3) == b"SM ":
        count = _named_integer(cursor, "SM", 0)
    else:
        return read_matrix(cursor)
    rows = [_sparse_row(cursor) for _ in range(count)]
    if len(widths := {columns for columns, _ in rows}) > 1:
        raise FormatError(f"the rows of a sparse matrix differ in size: {sorted(widths)}")
    return Matrix(SPARSE if rows else DENSE, count, max(widths, default=0), b"".join(row for _, row in rows))


def read_text_graph(cursor: Cursor, *, acceptor: bool = True) -> bytes:
    """Return the stored form of a printed graph, with its input labels."""
    from stoker.formats.kaldi.egs.text import parse_graph

    if cursor.until(b"\n", "the line before a graph").strip():
        raise FormatError("a graph must start on a new line")
    graph = parse_graph(cursor.until(_BLANK_LINE, "a graph"), acceptor=acceptor)
    cursor.at += 1  # The blank line's own break may be followed by another graph's.
    cursor.until(b"\n", "a graph")
    cursor.at += 1
    return graph


def _graph(cursor: Cursor) -> Payload:
    if cursor.text:
        return read_text_graph(cursor)
    header = cursor.take(GRAPH_HEADER.size, "the header of a graph")
    magic, _, _, states, _ = GRAPH_HEADER.unpack(header)
    if magic != GRAPH_MAGIC or states < 0:
        raise FormatError("expected the header of a compact acceptor graph; the file is damaged")
    offsets = cursor.take(4 * states + 4, f"a graph of {states} states")
    entries = int.from_bytes(offsets[-4:], "little")
    data = header + offsets + cursor.take(GRAPH_ENTRY_BYTES * entries, f"a graph of {entries} arcs")
    if graphs_end(1, data, 0) < 0:
        raise FormatError("a graph's header and its arcs disagree; the file is damaged")
    return data


def _io(cursor: Cursor) -> tuple[IoOutline, Payload]:
    cursor.expect("<NnetIo>")
    name, indexes = decode_name(cursor.word("a name")), _indexes(cursor)
    form, rows, columns, payload = read_general_matrix(cursor)
    if rows != indexes.rows:
        raise FormatError(f"{name!r} has {indexes.rows} indexes for {rows} rows")
    cursor.expect("</NnetIo>")
    return IoOutline(name, indexes, form, columns), payload


def _named_integer(cursor: Cursor, token: str, least: int = 1) -> int:
    cursor.expect(token)
    return cursor.integer(f"a number from {least} for {token}", least)


def _is_next(cursor: Cursor, token: str) -> bool:
    cursor.skip_space()
    if found := cursor.peek(len(token)) == token.encode():
        cursor.expect(token)
    return found


def _deriv_weights(cursor: Cursor) -> bytes:
    if _is_next(cursor, "<DW2>"):
        return read_vector(cursor)
    if not _is_next(cursor, "<DW>"):
        return b""
    if cursor.text:
        return read_vector(cursor)
    step = float32(1 / 255)
    return array("f", [step * byte for byte in read_ints(cursor, 1)]).tobytes()


class ParsedSupervision(NamedTuple):
    """What stands between `<Supervision>` and `</Supervision>`. The bytes are payloads."""

    weight: bytes
    num_sequences: int
    frames_per_sequence: int
    label_dim: int
    end_to_end: bool
    graphs: bytes
    alignment: bytes = b""


def read_supervision(cursor: Cursor) -> ParsedSupervision:
    cursor.expect("<Supervision>")
    cursor.expect("<Weight>")
    weight = struct.pack("<f", cursor.real("a weight"))
    sequences, frames = _named_integer(cursor, "<NumSequences>"), _named_integer(cursor, "<FramesPerSeq>")
    label_dim = _named_integer(cursor, "<LabelDim>")
    cursor.expect("<End2End>")
    if end_to_end := cursor.boolean("<End2End>"):
        cursor.expect("<Fsts>")
    graphs = b"".join([_graph(cursor) for _ in range(sequences if end_to_end else 1)])
    if end_to_end:
        cursor.expect("</Fsts>")
    alignment = read_ints(cursor) if _is_next(cursor, "<AlignmentPdfs>") else b""
    cursor.expect("</Supervision>")
    return ParsedSupervision(weight, sequences, frames, label_dim, end_to_end, graphs, alignment)


def _output(cursor: Cursor) -> tuple[OutputOutline, list[Payload]]:
    cursor.expect("<NnetChainSup>")
    name, indexes = decode_name(cursor.word("a name")), _indexes(cursor)
    supervision, derivs = read_supervision(cursor), _deriv_weights(cursor)
    cursor.expect("</NnetChainSup>")
    output = OutputOutline(
        name,
        indexes,
        supervision.num_sequences,
        supervision.frames_per_sequence,
        supervision.label_dim,
        end_to_end=supervision.end_to_end,
        alignment_size=len(supervision.alignment) // 4,
        deriv_size=len(derivs) // 4,
    )
    if problem := output_problem(output):
        raise FormatError(problem)
    return output, [supervision.weight, supervision.graphs, supervision.alignment, derivs]


def output_problem(output: OutputOutline) -> str | None:
    """Say what is wrong with the sizes of a chain output, if anything."""
    name, rows = output.name, output.indexes.rows
    if rows != output.num_sequences * output.frames_per_sequence:
        return f"{name!r} has {rows} indexes for {output.num_sequences} x {output.frames_per_sequence} frames"
    if output.deriv_size not in (0, rows):
        return f"{name!r} has {output.deriv_size} derivative weights for {rows} indexes"
    return None


def parse_eg(cursor: Cursor, kind: Kind | None) -> Eg:
    """Read the eg that follows a key. It must be of `kind`, if that is given."""
    cursor.begin_object()
    token = cursor.word("an eg")
    found = next((name for name, opening in OPENING.items() if token == opening.encode()), None)
    if found is None:
        raise FormatError(f"expected an eg, but found {shown(token)}; is this a table of something else?")
    if kind not in (None, found):
        raise FormatError(f"expected a {kind} eg, but found a {found} one; keep the two kinds apart")
    count = _named_integer(cursor, "<NumInputs>" if found == "chain" else "<NumIo>")
    ios = [_io(cursor) for _ in range(count)]
    count = _named_integer(cursor, "<NumOutputs>") if found == "chain" else 0
    outputs = [_output(cursor) for _ in range(count)]
    cursor.expect(OPENING[found].replace("<", "</"))
    return assembled(ios, outputs)


class EgParser:
    """Reads egs of one kind. An eg whose outline has been met before is matched whole, without parsing."""

    def __init__(self, kind: Kind | None = None) -> None:
        self.kind = kind
        self.parsed = 0  # How many egs were not matched.
        self._known: dict[bytes, list[Outline]] = {}
        self._prefix_bytes = 0
        self._expected_bytes = 0

    def __call__(self, cursor: Cursor) -> Eg:
        if short := len(cursor.data) - cursor.at < self._expected_bytes:
            cursor.fill(self._expected_bytes)
        data, at = cursor.data, cursor.at
        prefix = data[at : at + self._prefix_bytes]
        for outline in self._known.get(prefix, ()):
            if found := outline.match(data, at):
                payloads, cursor.at = found
                if short:
                    self._expect(cursor.at - at)
                return outline, payloads
        start = cursor.tell()
        eg = parse_eg(cursor, self.kind)
        outline = eg[0]
        self.kind, self.parsed = outline.kind, self.parsed + 1
        self._expect(cursor.tell() - start)
        if not cursor.text:
            self._remember(outline)
        return eg

    def _expect(self, size: int) -> None:
        """Look ahead a little further than the largest recent eg, so that the next can be matched whole."""
        self._expected_bytes = max(self._expected_bytes * 63 // 64, size * 9 // 8)

    def _remember(self, outline: Outline) -> None:
        self._prefix_bytes = _PREFIX_BYTES[outline.kind]
        if len(self._known) > _MOST_PREFIXES:
            self._known.clear()
        prefix = bytes(outline.binary[0][: self._prefix_bytes])
        others = [other for other in self._known.get(prefix, ()) if other is not outline]
        self._known[prefix] = [outline, *others[:_MOST_PER_PREFIX]]
