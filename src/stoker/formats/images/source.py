"""`read_images`, and the column that fetches its image files."""

import operator
import os
import re
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np

from stoker.core.arrays import Bytes, Ints
from stoker.core.checks import check_choice
from stoker.core.errors import StokerError
from stoker.core.extras import needs_extra
from stoker.core.pixels import IMAGE_EXTENSIONS, ColorMode, EncodedImage
from stoker.core.seeds import EpochSeed
from stoker.core.stream import Stream
from stoker.formats.images import folders, maps, zips
from stoker.io.files import Files, PathLike, open_lists
from stoker.io.index import Index, cached_index
from stoker.source.base import Derived, Indexed, Source
from stoker.source.column import Column, Memo, ones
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
        classes = classes or index.facts.get("classes") or int(numbers.max()) + 1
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
    too_high = labels and classes and index.arrays["labels"].max() >= classes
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

    def encoded(self, records: Ints, memo: Memo) -> list[EncodedImage]:
        files, offsets, sizes = self.ranges(records)
        data, at = self.files.read(files, offsets, sizes)
        spans = zip(at[:-1].tolist(), at[1:].tolist(), self.files.paths.take(files), strict=True)
        images = [EncodedImage(data[start:stop], self.color, name) for start, stop, name in spans]
        try:
            if self.lines is not None:
                for image, line in zip(images, self.lines[records].tolist(), strict=True):
                    image.line = line
                    image.data = _from_base64(image.data)
            elif self.packing is not None:
                members = zip(images, offsets.tolist(), self.packing[records].tolist(), strict=True)
                for image, offset, packing in members:
                    if packing[0] != zips.PLAIN:
                        image.byte = offset
                        image.data = zips.unpack(image.data, *packing)
        except ValueError as error:
            raise image.unreadable(str(error)) from None
        return images


def _from_base64(text: Bytes) -> Bytes:
    with needs_extra("image"):
        import pybase64

    try:
        return np.frombuffer(pybase64.b64decode(text.data, validate=True), np.uint8)
    except ValueError as error:
        raise ValueError(f"it is not valid base64 ({error})") from None
