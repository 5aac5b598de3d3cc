"""The column behind every format that stores image files."""

from abc import abstractmethod
from typing import Any

import numpy as np

from stoker.core.arrays import Ints
from stoker.core.pixels import IMAGE, EncodedImage
from stoker.core.stream import OBJECT
from stoker.source.column import Column, Memo


class ImageColumn(Column):
    """An image for each record. Subclasses write `encoded`, and set `lengths`."""

    stream = IMAGE

    @abstractmethod
    def encoded(self, records: Ints, memo: Memo) -> list[EncodedImage]:
        """Return the image file of each record."""

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        return [image.decode() for image in self.encoded(records, memo)]

    def undecoded(self) -> Column | None:
        return _Undecoded(self)


class _Undecoded(Column):
    """A record that is asked for twice is read once, and comes as one object."""

    def __init__(self, owner: ImageColumn) -> None:
        self.owner, self.stream, self.lengths = owner, OBJECT, owner.lengths

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        distinct, which = np.unique(records, return_inverse=True)
        images = self.owner.encoded(distinct, memo)
        return [images[i] for i in which.tolist()]
