"""What a stream holds."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

IGNORED_CLASS = -100  # What PyTorch's losses skip.


@dataclass(frozen=True)
class Stream:
    """The type of one named field of every record.

    A record's value is an array of shape `(frames, *shape)` if the stream is `timed`, and of `shape` if not.
    A sparse value is a CSR matrix with a row per frame. Text is a `str`.
    """

    kind: Literal["dense", "integer", "sparse", "text", "object"]
    shape: tuple[int, ...] | None = ()  # Of one frame. `None`: it differs between records.
    dtype: np.dtype[Any] = field(default=np.dtype(np.float32))
    timed: bool = True
    classes: int | None = None  # How many class numbers an integer stream can hold, if that is known.
    rate: float | None = None  # Frames a second, if that is known.
    names: tuple[str, ...] | None = field(default=None, repr=False)  # Of the classes, in order.
    bgr: bool = field(default=False, repr=False)  # Whether an image's channels are in the order B, G, R.
    # What turns a batch's list of objects into its data. Without it, the list is the data.
    collate: Callable[[list[Any]], Any] | None = field(default=None, repr=False)

    @classmethod
    def of_arrays(cls, shape: tuple[int, ...] | None, dtype: Any, *, timed: bool = True) -> "Stream":
        dtype = np.dtype(dtype)
        return cls("integer" if dtype.kind in "iu" else "dense", shape, dtype, timed)

    @property
    def is_array(self) -> bool:
        """Whether values are arrays whose frames all have one shape."""
        return self.kind in ("dense", "integer") and self.shape is not None

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The shape of a frame, for streams that have one."""
        if self.shape is None:
            raise TypeError("this stream's records differ in shape")
        return self.shape

    @property
    def frame_bytes(self) -> int:
        """The size of a frame: exact for arrays, and a fair guess for the rest."""
        if self.is_array:
            return math.prod(self.frame_shape) * self.dtype.itemsize
        return 1 << 19 if self.shape is None else 64

    @property
    def padding(self) -> int:
        """What fills the frames that a record lacks."""
        return IGNORED_CLASS if self.dtype.kind == "i" else 0

    def __str__(self) -> str:
        if self.kind in ("text", "object"):
            return self.kind
        axes = ["frames"] * self.timed + (
            ["..."] if self.shape is None else [str(size) for size in self.shape]
        )
        return f"{'sparse ' * (self.kind == 'sparse')}{self.dtype} ({', '.join(axes)})"


TEXT = Stream("text", dtype=np.dtype(object), timed=False)
OBJECT = Stream("object", dtype=np.dtype(object), timed=False)
