"""`read_images`, and the column that fetches its image files."""

import operator
import os
import re
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import get_args

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Bytes, Ints
from stoker.core.checks import check_choice
from stoker.core.errors import FormatError, StokerError
from stoker.core.extras import needs_extra
from stoker.core.pixels import IMAGE_EXTENSIONS, ColorMode, cannot_decode
from stoker.core.seeds import EpochSeed
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.formats.images import folders, maps, zips
from stoker.io.derived import summary
from stoker.io.files import Files, PathLike, open_lists
from stoker.io.index import Index, cached_index
from stoker.source.base import Derived, Indexed, Source
from stoker.source.column import Column, ones
from stoker.source.file_columns import InFiles
from stoker.source.images import ImageColumn
from stoker.source.memory_columns import ArrayColumn
from stoker.source.table import Table
from stoker.source.traits import Traits

_PATH_LINE = re.compile(rf"\.({'|'.join(sorted(IMAGE_EXTENSIONS))}) *\t *\d".encode(), re.IGNORECASE)


def read_images(
    path: PathLike,
    *,
    color: ColorMode = "rgb",
    labels: bool = True,
    classes: int | None = None,
    base64: bool | None = None,
    ten_views: bool = False,
) -> Source:
    """Return the images of a map file, or of a folder with a subfolder per class.

    Stream `image` is uint8 (height, width, channels), with 3 channels or, for `color="gray"`, 1. Stream
    `label` is an int64, below `classes` if that is given; `labels=False` leaves it out. `base64` says whether
    the map file holds the images themselves; by default its start tells. `ten_views` lists every image ten
    times, for `Crop("ten_views")`.
    """
    check_choice("color", color, get_args(ColorMode))
    if classes is not None and (classes := operator.index(classes)) < 1:
        raise ValueError(f"{classes=} must be at least 1")
    name = os.path.expanduser(path)
    if os.path.isdir(name):
        index = folders.index_folder(name, labels, classes)
    else:
        file = open_lists([name])
        base64 = maps.holds_base64(file) if base64 is None else base64
        index = (_base64_index if base64 else _path_index)(file, bool(labels), classes)
    columns: dict[str, Column] = {"image": _Images(index, color)}
    if labels:
        numbers = index.arrays["labels"]
        classes = classes or index.facts.get("classes") or summary(numbers).most + 1
        columns["label"] = ArrayColumn(numbers, stream=Stream("integer", (), numbers.dtype, False, classes))
    left_out = {"in no class folder": loose} if (loose := index.facts.get("loose")) else {}
    table = Table(index.ids, columns, faults=index.faults, left_out=left_out)
    return Indexed(_ten_times(table, EpochSeed()) if ten_views else table, reads=[name, index.files])


def _path_index(file: Files, labels: bool, classes: int | None) -> Index:
    """Such an index is never saved with its corpus: each image must be looked for all the same."""
    return cached_index(("images", labels, classes), file, lambda: maps.index_paths(file, labels, classes))


def _base64_index(file: Files, labels: bool, classes: int | None) -> Index:
    build = partial(maps.index_base64, file, labels, None)
    index = cached_index(("base64", labels), file, build, portable=maps.portable_base64(labels))
    too_high = labels and classes and summary(index.arrays["labels"]).most >= classes
    return maps.index_base64(file, labels, classes) if too_high else index


def ten_views(source: Source) -> Source:
    """Return every record of `source` ten times in a row, with the ids `KEY#0` to `KEY#9`."""
    return Derived(_ten_times, source, Traits())


def _ten_times(table: Table, draw: EpochSeed) -> Table:
    records, views = np.divmod(np.arange(10 * len(table)), 10)
    table = table.take(records)
    return replace(table, ids=table.ids.numbered("#", views))


def is_images(path: PathLike) -> bool:
    """Tell whether a path looks like a map file, or is a folder that holds an image."""
    try:
        if os.path.isdir(path):
            return any(folders.images_under(os.fspath(path)))
        file = Files.open([os.fspath(path)]).require()
        return maps.holds_base64(file) or bool(_PATH_LINE.search(file.read_range(0, 0, 4096).tobytes()))
    except StokerError:
        return False


class _Images(ImageColumn, InFiles):
    """Each record is a whole file, a zip member, or the base64 at the end of a line."""

    def __init__(self, index: Index, color: ColorMode) -> None:
        arrays = index.arrays
        self.stream = replace(self.stream, bgr=color == "bgr")
        self.files, self.color, self.lengths = index.files, color, ones(len(index.ids))
        self.file, self.offsets, self.sizes = arrays["file"], arrays["offsets"], arrays["sizes"]
        self.lines, self.packing = arrays.get("lines"), arrays.get("packing")

    def contents(self, records: Ints) -> Strings:
        data, at = self.files.read(*self.ranges(records))
        if self.lines is None and self.packing is None:
            return Strings.packed(data, at)
        images = [data[:0]]
        for record, (start, stop) in zip(records.tolist(), pairwise(at.tolist()), strict=True):
            try:
                images.append(self._unpacked(record, data[start:stop]))
            except ValueError as error:
                raise self.error(record, cannot_decode(str(error))) from None
        at = np.cumsum([len(image) for image in images])
        return Strings.packed(np.concatenate(images, out=memory.empty((int(at[-1]),))), at)

    def _unpacked(self, record: int, data: Bytes) -> Bytes:
        if self.packing is None:
            return _from_base64(data)
        return zips.unpack(data, *self.packing[record].tolist()) if self._is_member(record) else data

    def _is_member(self, record: int) -> bool:
        return self.packing is not None and bool(self.packing[record, 0] != zips.PLAIN)

    def error(self, record: int, problem: str) -> FormatError:
        byte = self.offsets[record] if self._is_member(record) else None
        line = None if self.lines is None else self.lines[record]
        return FormatError(problem, file=self.files.paths[self.file[record]], byte=byte, line=line)


def _from_base64(text: Bytes) -> Bytes:
    with needs_extra("image"):
        import pybase64

    try:
        return np.frombuffer(pybase64.b64decode(text.data, validate=True), np.uint8)
    except ValueError as error:
        raise ValueError(f"it is not valid base64 ({error})") from None
