"""OpenCV's XML files of matrices, in which CNTK keeps mean images and the principal components of colours."""

import math
import os
from xml.etree import ElementTree

import numpy as np

from stoker.core.arrays import Array
from stoker.core.errors import FormatError
from stoker.io.files import PathLike, open_lists


class OpenCvXml:
    def __init__(self, path: PathLike) -> None:
        self.file = os.path.expanduser(path)
        self.files = open_lists([self.file])
        text = self.files.read_range(0).tobytes()
        try:
            self._root = ElementTree.fromstring(text.lstrip())
        except (ElementTree.ParseError, LookupError, ValueError) as error:  # The last two: a bad encoding.
            raise FormatError(f"expected OpenCV's XML, but found: {error}.", file=self.file) from None

    def numbers(self, element: str, shape: tuple[int, ...]) -> Array:
        """Return the float32 numbers in an element, such as `MeanImg/data`."""
        try:
            numbers = np.array((self._root.findtext(element) or "").split(), float)
        except ValueError as error:
            problem = f"expected numbers in <{element}>, but {error!s:.60}."
            raise FormatError(problem, file=self.file) from None
        if len(numbers) != math.prod(shape):
            problem = f"expected {math.prod(shape):,} numbers in <{element}>, but found {len(numbers):,}."
            raise FormatError(problem, file=self.file)
        if not (abs(numbers) <= np.finfo(np.float32).max).all():
            raise FormatError(f"<{element}> holds a number that is not finite.", file=self.file)
        return numbers.astype(np.float32).reshape(shape)

    def size(self, element: str) -> int:
        number = float(self.numbers(element, ()))
        if number < 1 or not number.is_integer():
            raise FormatError(f"expected a size in <{element}>, but found {number:g}.", file=self.file)
        return int(number)
