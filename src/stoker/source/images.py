"""The column behind every format that stores image files."""

from abc import abstractmethod
from typing import Any

import numpy as np

from stoker.core.arrays import Ints
from stoker.core.errors import FormatError
from stoker.core.pixels import IMAGE, ColorMode, EncodedImage, encoded_images
from stoker.core.stream import OBJECT
from stoker.core.strings import Strings
from stoker.source.column import Column, Memo


class ImageColumn(Column):
    """An image for each record. Subclasses write `contents` and `error`, and set `color` and `lengths`."""

    stream = IMAGE
    color: ColorMode

    @abstractmethod
    def contents(self, records: Ints) -> Strings:
        """Return the image file of each record, in memory that belongs to the caller."""

    @abstractmethod
    def error(self, record: int, problem: str) -> FormatError:
        """Return an error that says where a record's image lies."""

    def encoded(self, records: Ints) -> list[EncodedImage]:
        return encoded_images(self.contents(records), self.color, records.tolist(), self.error)

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        return [image.decode() for image in self.encoded(records)]

    def undecoded(self) -> Column | None:
        return _Undecoded(self)


class _Undecoded(Column):
    """A record that is asked for twice is read once, and comes as one object."""

    def __init__(self, owner: ImageColumn) -> None:
        self.owner, self.stream, self.lengths = owner, OBJECT, owner.lengths

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        distinct = list(dict.fromkeys(wanted := records.tolist()))
        if len(distinct) == len(wanted):
            return self.owner.encoded(records)
        images = dict(zip(distinct, self.owner.encoded(np.array(distinct)), strict=True))
        return [images[record] for record in wanted]
