"""What a source needs to know of each outline, in a form that survives JSON, and the streams it implies."""

import hashlib
from itertools import accumulate
from typing import Any, NamedTuple

from stoker.core.errors import FormatError
from stoker.formats.kaldi import compression
from stoker.formats.kaldi.egs.indexes import decode_indexes, frame_step
from stoker.formats.kaldi.egs.outline import Outline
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


def _shape_of(outline: Outline) -> EgShape:
    outputs = [
        part.name for part in outline.parts if part.name == "output" or part.name.startswith("output-")
    ]
    language = outputs[0] if len(outputs) == 1 else "output"
    forms = [
        compression.KINDS.get(io.form, IN_FLOATS if io.form == DENSE else IN_SPARSE_ROWS)
        for io in outline.ios
    ]
    places = [(i, forms[i], io.columns) for i, io in enumerate(outline.ios)]
    places += [
        (outline.first_payload(i), IN_GRAPHS, output.label_dim) for i, output in enumerate(outline.outputs)
    ]
    streams = {}
    for each, (payload, form, columns) in zip(outline.parts, places, strict=True):
        name, indexes = each.name, each.indexes
        first_t = decode_indexes(indexes)[0][1] if indexes.rows else 0
        part = StreamShape(payload, form, indexes.rows, columns, first_t, frame_step(indexes) or 0)
        streams["output" if name == language else name] = part
    if len(streams) < len(outline.parts) or any(output.num_sequences > 1 for output in outline.outputs):
        raise FormatError("this eg has two parts of one name, or several sequences under one n")
    digest = hashlib.blake2b(repr(outline.shape).encode(), digest_size=7).digest()
    return EgShape(
        streams, list(accumulate(map(len, outline.binary[:-1:2]))), int.from_bytes(digest), language
    )


def _streams(shape: EgShape) -> dict[str, str]:
    kinds = {IN_SPARSE_ROWS: "sparse", IN_GRAPHS: "supervision"}
    return {name: kinds.get(part.form, f"{part.columns} columns") for name, part in shape.streams.items()}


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
        EgShape({name: StreamShape(*part) for name, part in parts.items()}, *rest) for parts, *rest in facts
    ]
