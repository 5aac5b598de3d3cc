"""What the writers of all formats share. They build bytes with whole-array operations on `Strings`."""

import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Ints, as_bytes, first_true, offsets_of
from stoker.core.errors import StokerError
from stoker.core.pixels import EncodedImage
from stoker.core.sparse import SparseRows
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.source.column import Column, Memo
from stoker.source.portions import Portion
from stoker.source.table import Table

Paths = Mapping[str, str]  # By role.

IMAGE_TYPES = {b"\xff\xd8": "jpg", b"\x89P": "png"}
_LOWEST_AUDIO_RATE = 1000


@dataclass(frozen=True)
class Part:
    """Part `number`, from 0, of the `count` that a job writes. `stem` ends in a slash if it is a folder."""

    stem: str
    ending: str
    number: int = 0
    count: int = 1
    compress: bool = False
    facts: Mapping[str, Any] = field(default_factory=dict)  # From `Writer.survey`,
    surveyed_all: bool = True  # which sees only the first records of a sequential source.

    @property
    def in_folder(self) -> bool:
        return self.stem.endswith(os.sep)

    def base(self, stream: str | None = None, *, padded: bool = False) -> str:
        """Return a path without its ending: the stem, any stream, and the part's number if there are several.

        >>> Part("out/", ".ark", 0, 2).base("feats"), Part("a", ".tar", 0, 2).base(padded=True)
        ('out/feats.1', 'a-000000')
        """
        if stream is not None and not re.fullmatch(r"\w[\w.+-]*", stream):
            raise StokerError(f"a file cannot be named after the stream {stream!r}; rename it")
        label = (stream or "data") if self.in_folder else f".{stream}" if stream else ""
        number = "" if self.count == 1 else f"-{self.number:06}" if padded else f".{self.number + 1}"
        return self.stem + label + number

    def bases(self, streams: Collection[str]) -> dict[str, str]:
        """Return the `base` of each stream, for a format that keeps them in files of their own."""
        return {name: self.base(name if len(streams) > 1 or self.in_folder else None) for name in streams}


class Writer(ABC):
    """Writes some streams of one part of a corpus. `encode` runs on threads, and `write` in order."""

    name: ClassVar[str]
    forbidden_in_ids: ClassVar[bytes | None] = None  # Besides blanks. `None`: any id will do.
    needs_distinct_ids: ClassVar[bool] = False
    needs_frames: ClassVar[bool] = False
    needs_classes: ClassVar[bool] = False
    shared_names: ClassVar[str | None] = None  # Matches other files that its readers would take for these.
    read_as: ClassVar[str | None] = None  # The format that reads its files, if not the one that it is in.
    compresses: ClassVar[bool] = False  # Whether it heeds `Part.compress`.

    def __init__(self, streams: Mapping[str, Stream], files: Paths) -> None:
        self.streams, self.files = streams, files

    @classmethod
    def for_part(cls, part: Part, streams: Mapping[str, Stream]) -> "list[Writer]":
        """Return the writers of one part. They create no file before `open`."""
        return [cls(streams, {"data": part.base() + part.ending})]

    @classmethod
    def survey(cls, table: Table) -> dict[str, Any]:
        """Return what the writers of each part must know about all records."""
        return {}

    def own_lines(self) -> dict[str, bytes]:
        """Return for each role that is a list a pattern of the lines that such a writer gives it.

        Users do not name these files, so one that has any other line is not replaced.
        """
        return {}

    @classmethod
    @abstractmethod
    def holds(cls, stream: Stream) -> bool:
        """Tell whether the format can hold this stream."""

    @classmethod
    def check(cls, table: Table) -> None:
        """Raise if the index shows something that the format cannot hold."""
        for name, column in table.columns.items():
            if not cls.holds(column.stream):
                raise StokerError(
                    f"{cls.name} cannot hold stream {name!r}, which is {column.stream}. Leave the stream out, "
                    "transform it, or write another format."
                )
            if cls.needs_frames and column.lengths is not None and column.exact:
                refuse_empty(cls.name, name, table.ids, column.lengths)
        if cls.forbidden_in_ids is not None:
            heads, _ = table.ids.split(bytes(range(33)) + cls.forbidden_in_ids)
            if (i := first_true((heads.ends != table.ids.ends) | (heads.ends == heads.starts))) is not None:
                others = f" or any of {cls.forbidden_in_ids.decode()}" * bool(cls.forbidden_in_ids)
                raise StokerError(
                    f"an id in {cls.name} cannot be empty or hold blanks{others}, as {table.ids[i]!r} does"
                )
        if cls.needs_distinct_ids and len(repeats := table.ids.repeats()):
            raise cls.repeated(table.ids[int(repeats[0])])

    @classmethod
    def repeated(cls, key: str) -> StokerError:
        return StokerError(f"ids in {cls.name} must differ, but {key!r} occurs more than once")

    def open(self, create: Callable[[str], io.BufferedWriter]) -> None:
        self.out = {role: create(path) for role, path in self.files.items()}

    @abstractmethod
    def encode(self, portion: Portion) -> Any:
        """Return the portion's bytes, in the form that `write` takes."""

    def write(self, encoded: Any) -> None:
        self.out["data"].write(encoded)

    def finish(self) -> None:  # noqa: B027 - most formats have no trailer
        """Write what follows the last portion."""


def refuse_empty(form: str, name: str, ids: Strings, counts: Ints) -> None:
    if (i := first_true(counts == 0)) is not None:
        raise StokerError(
            f"{form} cannot hold record {ids[i]!r}, which has no frames of {name!r}. Filter it out."
        )


def is_labels(stream: Stream) -> bool:
    return (
        stream.kind == "integer"
        and stream.shape == ()
        and (stream.dtype.itemsize > 2 or bool(stream.classes))
    )


def is_audio(column: Column) -> bool:
    """Tell a waveform, whose records may differ in their rates, from features."""
    stream = column.stream
    if not (stream.is_array and stream.timed and stream.dtype == np.float32 and len(stream.frame_shape) <= 1):
        return False
    rates = [stream.rate] if stream.rate else column.rates()
    return rates is not None and np.max(rates, initial=0) >= _LOWEST_AUDIO_RATE


def original_images(portion: Portion, name: str) -> list[EncodedImage] | None:
    """Return the stream as the files that it came from, if they are all of one type and read as they are."""
    view = portion.table.columns[name].undecoded()
    if view is None or portion.table.columns[name].stream.shape is not None:
        return None
    images = view.load(portion.records, Memo())
    kept = all(
        isinstance(x, EncodedImage) and x.color == "rgb" and x.data[:2].tobytes() in IMAGE_TYPES
        for x in images
    )
    return images if kept else None


def narrowed(portion: Portion, name: str, dtype: Any) -> tuple[Array, Ints]:
    """Return a stream's frames as rows of `dtype`, which must keep every value, and each record's count."""
    frames, counts = portion.frames(name)
    frames = frames.reshape(len(frames), int(np.prod(frames.shape[1:])))
    with np.errstate(all="ignore"):
        narrow = frames.astype(dtype, copy=False)
        if not np.can_cast(frames.dtype, dtype):
            changed = (narrow.astype(frames.dtype) != frames) & (frames == frames)
            if (i := first_true(changed.reshape(-1))) is not None:
                row, column = divmod(i, frames.shape[1])
                key = portion.ids[int(np.searchsorted(offsets_of(counts), row, "right")) - 1]
                raise StokerError(
                    f"record {key!r} has the value {frames[row, column]} in {name!r}, which the format's "
                    f"{np.dtype(dtype).name} cannot hold exactly. To round, transform the stream with astype."
                )
    return narrow, counts


def class_numbers(portion: Portion, name: str, classes: int | None) -> tuple[Array, Ints]:
    labels, counts = narrowed(portion, name, np.int32)
    if (row := first_true((labels < 0) | (labels >= (classes or 2**31 - 1)))) is not None:
        key = portion.ids[int(np.searchsorted(offsets_of(counts), row, "right")) - 1]
        raise StokerError(f"record {key!r} has {labels[row, 0]} in {name!r}, which is no class number")
    return labels[:, 0], counts


def sparse_frames(portion: Portion, name: str, stream: Stream) -> tuple[SparseRows, Ints]:
    """Return a sparse stream's frames, or class numbers as one-hot rows."""
    if stream.kind == "sparse":
        return portion.rows(name)
    labels, counts = class_numbers(portion, name, stream.classes)
    return SparseRows(np.arange(len(labels) + 1), labels, np.ones(len(labels), np.float32)), counts


def raw(array: Array, counts: Ints | None = None) -> Strings:
    """Return the bytes of each item of an array, or of each run of `counts` items."""
    size = array.itemsize * int(np.prod(array.shape[1:]))
    bounds = np.arange(len(array) + 1) if counts is None else offsets_of(counts)
    return Strings.packed(as_bytes(np.ascontiguousarray(array)), bounds * size)


def glued(*cells: Strings | bytes) -> Strings:
    """Return the cells joined item by item, with the items end to end. `bytes` are the same in every item."""
    first = np.zeros(next(len(cell) for cell in cells if isinstance(cell, Strings)), np.int64)
    columns = [cell if isinstance(cell, Strings) else Strings.of_bytes([cell]).take(first) for cell in cells]
    sizes = [column.ends - column.starts for column in columns]
    offsets = offsets_of(np.sum(sizes, axis=0))
    data, at = memory.empty((int(offsets[-1]),)), offsets[:-1].copy()
    for column, size in zip(columns, sizes, strict=True):
        memory.copy_from(column.starts + column.data.ctypes.data, size, data, at)
        at += size
    return Strings.packed(data, offsets)


def merged(items: Strings, counts: Ints) -> Strings:
    """Return each run of `counts` items, which lie end to end, as one."""
    return Strings.packed(
        items.data, np.append(items.starts, items.ends[-1:] if len(items) else 0)[offsets_of(counts)]
    )
