"""An eg as an outline and payloads, and the order in which they are written.

The outline is all that egs of one shape share: names, indexes, sizes and tokens. An archive has few
outlines, so the bytes of each are spelled once. Reading an eg is then comparing those bytes and stepping
over the payloads by their sizes; writing is interleaving the two; and renaming or shifting an eg is
swapping its outline.

The payloads are, in Kaldi's binary form: a matrix for each Io, then `PER_OUTPUT` for each chain output.
"""

import re
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import Literal, NamedTuple

from stoker.formats.kaldi import compression
from stoker.formats.kaldi.egs.indexes import Indexes, decode_indexes
from stoker.formats.kaldi.specifiers import encode_name
from stoker.formats.kaldi.tables.objects import DENSE

Kind = Literal["plain", "chain"]
Payload = bytes | memoryview

SPARSE = b"SM"  # The other forms of a matrix are `DENSE` and the keys of `compression.KINDS`.
PER_OUTPUT = 4
WEIGHT, GRAPHS, ALIGNMENT, DERIV_WEIGHTS = range(PER_OUTPUT)
OPENING: dict[Kind, str] = {"plain": "<Nnet3Eg>", "chain": "<Nnet3ChainEg>"}

GRAPH_MAGIC = struct.pack("<ii16si8sii", 2125659606, 16, b"compact_acceptor", 8, b"standard", 2, 0)
GRAPH_HEADER = struct.Struct("<44sQqqq")  # The magic, properties, start, states and arcs.
GRAPH_ENTRY_BYTES = 12

_UINT32 = struct.Struct("<I")
_ROWS_PER_MATCH, _MOST_MATCHED_ENTRIES = 16, 24


class IoOutline(NamedTuple):
    """A named matrix with an index for each row. `form` is its token."""

    name: str
    indexes: Indexes
    form: bytes
    columns: int


class OutputOutline(NamedTuple):
    """A chain output. `alignment_size` and `deriv_size` count values, and are 0 if there are none."""

    name: str
    indexes: Indexes
    num_sequences: int
    frames_per_sequence: int
    label_dim: int
    end_to_end: bool
    alignment_size: int
    deriv_size: int

    @property
    def graph_count(self) -> int:
        return self.num_sequences if self.end_to_end else 1


class Slot(NamedTuple):
    """The place of a payload. `rows` also counts values, or graphs."""

    form: bytes  # That of a matrix, or b"float", b"graphs", b"ints", b"FV" or b"none".
    rows: int = 0
    columns: int = 0


Item = str | bool | int | Indexes | Slot | None  # A string is a token, and None a line break in text.


def binary_int(value: int) -> bytes:
    return struct.pack("<Bi", 4, value)


def graphs_end(count: int, data: Payload, at: int) -> int:
    """Return where `count` graphs end, or -1 if they are not there."""
    for _ in range(count):
        magic, _, _, states, arcs = GRAPH_HEADER.unpack_from(data, at)
        if magic != GRAPH_MAGIC or not 0 <= states < 2**31:
            return -1
        at += GRAPH_HEADER.size + 4 * states
        (entries,) = _UINT32.unpack_from(data, at)
        if not arcs <= entries <= arcs + states:
            return -1
        at += 4 + GRAPH_ENTRY_BYTES * entries
    return at


def one_hot_rows(rows: int, columns: int) -> bytes:
    """Return the pattern of sparse rows with one entry each. They are usual, and quick to match."""
    return (re.escape(b"SV " + binary_int(columns) + binary_int(1)) + rb"\x04....\x04....") * rows


@lru_cache(256)
def _sparse_pattern(rows: int, columns: int) -> re.Pattern[bytes]:
    counts = range(_MOST_MATCHED_ENTRIES + 1)
    entries = b"|".join(rb"\x%02x\0\0\0(?:\x04....){%d}" % (count, 2 * count) for count in counts)
    head = re.escape(b"SV " + binary_int(columns) + b"\4")
    return re.compile(b"%s|(?:%s(?:%s)){%d}" % (one_hot_rows(rows, columns), head, entries, rows), re.DOTALL)


def _sparse_end(patterns: list[re.Pattern[bytes]], data: Payload, at: int) -> int:
    """Return where sparse rows end, or -1 if they are not there or one of them is long."""
    for pattern in patterns:
        if not (found := pattern.match(data, at)):
            return -1
        at = found.end()
    return at


def _end_finder(slot: Slot) -> Callable[[bytes, int], int]:
    if slot.form != SPARSE:
        return partial(graphs_end, slot.rows)
    counts = (min(left, _ROWS_PER_MATCH) for left in range(slot.rows, 0, -_ROWS_PER_MATCH))
    return partial(_sparse_end, [_sparse_pattern(rows, slot.columns) for rows in counts])


def _before_payload(slot: Slot) -> bytes:
    form, rows, columns = slot
    if form in compression.KINDS:
        return form + b" "
    if form in (DENSE, SPARSE, b"FV"):
        return form + b" " + binary_int(rows) + (binary_int(columns) if form == DENSE else b"")
    return {b"float": b"\4", b"ints": binary_int(rows)}.get(form, b"")


class _FixedSpan(NamedTuple):
    """A span of a record in which all sizes are known, and the payload of unknown size after it."""

    size: int
    read_fixed: Callable[[bytes, int], tuple[bytes, ...]]
    fixed: tuple[bytes, ...]
    read_payloads: Callable[[bytes, int], tuple[bytes, ...]]
    find_end: Callable[[bytes, int], int] | None


class Outline:
    """What egs of one shape share. Get one from `outline_of`, so that equal ones are mostly identical."""

    def __init__(self, ios: tuple[IoOutline, ...], outputs: tuple[OutputOutline, ...]) -> None:
        self.ios, self.outputs = ios, outputs
        self.members: list[IoOutline | OutputOutline] = [*ios, *outputs]
        self.kind: Kind = "chain" if outputs else "plain"

    def __reduce__(self) -> tuple[object, ...]:
        return outline_of, (self.ios, self.outputs)

    @cached_property
    def shape(self) -> tuple[object, ...]:
        """What the egs of one minibatch must share: all but the forms in which they are stored."""
        ios = [(io.name, io.indexes, io.columns) for io in self.ios]
        return *ios, *(output._replace(alignment_size=0, deriv_size=0) for output in self.outputs)

    @cached_property
    def merged(self) -> bool:
        return any(n for member in self.members for n, _, _ in decode_indexes(member.indexes))

    def first_payload(self, output: int) -> int:
        """Return the number of the first payload of a chain output."""
        return len(self.ios) + PER_OUTPUT * output

    def output_payloads(self, payloads: Sequence[Payload]) -> list[Sequence[Payload]]:
        """Return the payloads of each chain output."""
        return [payloads[at : at + PER_OUTPUT] for at in range(len(self.ios), len(payloads), PER_OUTPUT)]

    def items(self) -> Iterator[Item]:
        """Yield the items of an eg in the order in which they are written."""
        chain = bool(self.outputs)
        line_break = (None,) if chain else ()
        yield from (OPENING[self.kind], "<NumInputs>" if chain else "<NumIo>", len(self.ios), *line_break)
        for io in self.ios:
            matrix = Slot(io.form, io.indexes.rows, io.columns)
            yield from ("<NnetIo>", io.name, "<I1V>", io.indexes.rows, io.indexes, matrix)
            yield from ("</NnetIo>", *line_break)
        if chain:
            yield from ("<NumOutputs>", len(self.outputs), None)
        for output in self.outputs:
            yield from ("<NnetChainSup>", output.name, "<I1V>", output.indexes.rows, output.indexes)
            yield from ("<Supervision>", "<Weight>", Slot(b"float", 1))
            yield from ("<NumSequences>", output.num_sequences, "<FramesPerSeq>", output.frames_per_sequence)
            yield from ("<LabelDim>", output.label_dim, "<End2End>", output.end_to_end)
            graphs = Slot(b"graphs", output.graph_count)
            yield from ("<Fsts>", graphs, "</Fsts>") if output.end_to_end else (graphs,)
            size = output.alignment_size
            yield from ("<AlignmentPdfs>", Slot(b"ints", size)) if size else (Slot(b"none"),)
            yield from ("</Supervision>", "<DW2>", Slot(b"FV", output.deriv_size), "</NnetChainSup>", None)
        yield OPENING[self.kind].replace("<", "</")

    @cached_property
    def slots(self) -> list[Slot]:
        return [item for item in self.items() if isinstance(item, Slot)]

    def template(self, spell: Callable[[Item], bytes]) -> list[Payload]:
        """Return the fixed bytes at the even places of a list, whose odd places await the payloads."""
        pieces = [bytearray()]
        for item in self.items():
            pieces[-1] += spell(item)
            if isinstance(item, Slot):
                pieces += bytearray(), bytearray()
        return [bytes(piece) for piece in pieces]

    @cached_property
    def binary(self) -> list[Payload]:
        """The template of the binary form, from its `\\0B` on."""
        first, *rest = self.template(_spell_binary)
        return [b"\0B" + first, *rest]

    def fill(self, payloads: Sequence[Payload]) -> list[Payload]:
        """Return the binary form of an eg, in pieces."""
        pieces = self.binary.copy()
        pieces[1::2] = payloads
        return pieces

    @cached_property
    def _spans(self) -> list[_FixedSpan]:
        spans = []
        fixed: list[bytes] = []
        fixed_format = payload_format = "<"
        for literal, slot in zip(self.binary[::2], [*self.slots, None], strict=True):
            fixed.append(bytes(literal))
            fixed_format += f"{len(literal)}s"
            payload_format += f"{len(literal)}x"
            if slot is None or slot.form in (SPARSE, b"graphs"):
                find_end = slot and _end_finder(slot)
                check, take = struct.Struct(fixed_format), struct.Struct(payload_format)
                spans.append(
                    _FixedSpan(check.size, check.unpack_from, tuple(fixed), take.unpack_from, find_end)
                )
                fixed, fixed_format, payload_format = [], "<", "<"
            elif slot.form in compression.KINDS:  # Its header holds its shape, after the min and range.
                size = compression.payload_size(compression.KINDS[slot.form], slot.rows, slot.columns)
                fixed.append(struct.pack("<ii", slot.rows, slot.columns))
                fixed_format += f"8x8s{size - compression.HEADER.size}x"
                payload_format += f"{size}s"
            else:
                size = 4 * slot.rows * (slot.columns if slot.form == DENSE else 1)
                fixed_format += f"{size}x"
                payload_format += f"{size}s"
        return spans

    def match(self, data: bytes, at: int) -> tuple[list[Payload], int] | None:
        """Return the payloads and the end of the binary eg at `at`, if it is whole and has this outline."""
        payloads: list[Payload] = []
        try:
            for size, read_fixed, fixed, read_payloads, find_end in self._spans:
                if read_fixed(data, at) != fixed:
                    return None
                payloads += read_payloads(data, at)
                at += size
                if find_end:
                    end = find_end(data, at)
                    if end < 0:
                        return None
                    payloads.append(data[at:end])
                    at = end
        except struct.error:  # The data ends first.
            return None
        return payloads, at


def _spell_binary(item: Item) -> bytes:
    match item:
        case str():
            return encode_name(item) + b" "
        case bool():
            return b"T" if item else b"F"
        case int():
            return binary_int(item)
        case Indexes():
            return item.data
        case Slot():
            return _before_payload(item)
    return b""


@lru_cache(1024)
def outline_of(ios: tuple[IoOutline, ...], outputs: tuple[OutputOutline, ...]) -> Outline:
    """Return the outline with these members. A plain eg has no `outputs`: its targets are among its Ios."""
    return Outline(ios, outputs)


Eg = tuple[Outline, Sequence[Payload]]


def assembled(
    ios: Sequence[tuple[IoOutline, Payload]], outputs: Sequence[tuple[OutputOutline, Sequence[Payload]]]
) -> Eg:
    """Return the eg of these members, each with its payloads."""
    outline = outline_of(tuple(io for io, _ in ios), tuple(output for output, _ in outputs))
    return outline, [*(payload for _, payload in ios), *(payload for _, own in outputs for payload in own)]
