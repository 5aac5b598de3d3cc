"""What a source needs to know of each outline, in a form that survives JSON, and the streams it implies."""

import hashlib
from itertools import accumulate
from typing import Any, NamedTuple

from stoker.core.errors import FormatError
from stoker.formats.kaldi import compression
from stoker.formats.kaldi.egs.indexes import decode_indexes, frame_step
from stoker.formats.kaldi.egs.outline import IoOutline, Outline, OutputOutline
from stoker.formats.kaldi.tables.objects import DENSE

IN_FLOATS, IN_SPARSE_ROWS, IN_GRAPHS = 0, -1, -2  # The other forms are the kinds of compression.


class StreamShape(NamedTuple):
    """One stream of the egs of one outline. `payload` is the number of its first payload."""

    payload: int
    form: int
    rows: int
    columns: int  # For a chain output, its label dimension.
    first_t: int
    step: int  # In t, or 0 for a single frame.


class EgShape(NamedTuple):
    """`fixed_ends[p]` counts the bytes before payload `p` that are not payloads."""

    streams: dict[str, StreamShape]
    fixed_ends: list[int]
    group: int
    output: str  # What the eg itself calls the stream `output`.


def _stream_shape(member: IoOutline | OutputOutline, payload: int) -> StreamShape:
    if isinstance(member, OutputOutline):
        form, columns = IN_GRAPHS, member.label_dim
    else:
        form = compression.KINDS.get(member.form, IN_FLOATS if member.form == DENSE else IN_SPARSE_ROWS)
        columns = member.columns
    indexes = member.indexes
    first_t = decode_indexes(indexes)[0][1] if indexes.rows else 0
    return StreamShape(payload, form, indexes.rows, columns, first_t, step=frame_step(indexes) or 0)


def _shape_of(outline: Outline) -> EgShape:
    outputs = [member.name for member in outline.members if member.name.partition("-")[0] == "output"]
    language = outputs[0] if len(outputs) == 1 else "output"
    payloads = [*range(len(outline.ios)), *map(outline.first_payload, range(len(outline.outputs)))]
    streams = {
        "output" if member.name == language else member.name: _stream_shape(member, payload)
        for member, payload in zip(outline.members, payloads, strict=True)
    }
    if len(streams) < len(payloads) or any(output.num_sequences > 1 for output in outline.outputs):
        raise FormatError("this eg has two parts of one name, or several sequences under one n")
    # Checkpoints depend on the group, and so on the names in this `repr`.
    digest = hashlib.blake2b(repr(outline.shape).encode(), digest_size=7).digest()
    return EgShape(
        streams, list(accumulate(map(len, outline.binary[:-1:2]))), int.from_bytes(digest), language
    )


def _streams(shape: EgShape) -> dict[str, str]:
    kinds = {IN_SPARSE_ROWS: "sparse", IN_GRAPHS: "supervision"}
    return {name: kinds.get(own.form, f"{own.columns} columns") for name, own in shape.streams.items()}


class EgShapes:
    """Numbers the outlines of one source, all of which must have the same streams."""

    def __init__(self) -> None:
        self.shapes: list[EgShape] = []
        self._numbers: dict[Outline, int] = {}
        self._by_value: dict[str, int] = {}

    def add(self, shape: EgShape) -> int:
        if self.shapes and _streams(shape) != _streams(self.shapes[0]):
            raise FormatError(
                f"this eg has the streams {_streams(shape)}, but an earlier one has "
                f"{_streams(self.shapes[0])}. Read them as separate sources"
            )
        number = self._by_value.setdefault(repr(shape), len(self.shapes))
        if number == len(self.shapes):
            self.shapes.append(shape)
        return number

    def number(self, outline: Outline) -> int:
        if (number := self._numbers.get(outline)) is None:
            if len(self._numbers) > 4096:
                self._numbers.clear()
            number = self._numbers[outline] = self.add(_shape_of(outline))
        return number


def shapes_from(facts: list[Any]) -> list[EgShape]:
    """Return shapes after their way through JSON."""
    return [
        EgShape({name: StreamShape(*own) for name, own in streams.items()}, *rest) for streams, *rest in facts
    ]
