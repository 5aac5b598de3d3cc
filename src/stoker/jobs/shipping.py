"""Getting a job's shared work to its tasks, and telling whether an earlier run did the same work."""

import hashlib
import io
import pickle
import types
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import cloudpickle
import numpy as np

from stoker.core.errors import StokerError
from stoker.io.files import Files
from stoker.io.output import scratch_beside

T = TypeVar("T")

_KNOWN_CODE = (
    "stoker",
    "numpy",
    "builtins",
    "collections",
    "functools",
    "copyreg",
    "cloudpickle",
    "dataclasses",
    "scipy",
    "types",
    "typing",
)


class Identity(cloudpickle.Pickler):  # type: ignore[misc]
    """What a job does.

    `digest` changes with its files and options. It is `None` if the job runs a user's code or a command,
    which may read anything, or cannot be pickled at all.
    """

    def __init__(self, work: object) -> None:
        self._pickled, self._known = io.BytesIO(), True
        super().__init__(self._pickled)
        try:
            self.dump(work)
        except (pickle.PicklingError, TypeError, AttributeError):
            self._known = False
        self.digest = hashlib.sha256(self._pickled.getvalue()).hexdigest() if self._known else None

    def persistent_id(self, value: Any) -> bytes | None:
        # Pickle notes which equal values are one object. That differs between a fresh and a cached index.
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return f"{value.dtype}{value.shape}".encode() + hashlib.sha256(data.data).digest()
        if isinstance(value, str | np.dtype):
            return ascii(value).encode()
        # Only a command is read without a size, and a server may not tell a file's version.
        if isinstance(value, Files) and (
            (value.sizes < 0).any() or (value.remote and not value.repeatable())
        ):
            self._known = False
        code = value if isinstance(value, type | types.FunctionType) else type(value)
        self._known &= str(code.__module__).partition(".")[0] in _KNOWN_CODE
        return None


@dataclass(frozen=True)
class Parcel(Generic[T]):
    """A value that is here, or in a file that workers can read. The file is used only if it is unchanged."""

    value: T | None = None
    path: str = ""
    digest: str = ""

    def open(self) -> T:
        if self.value is not None:
            return self.value
        try:
            with open(self.path, "rb") as file:
                data = file.read()
        except OSError as error:
            raise StokerError(
                f"a worker cannot read {self.path}. All workers must share the file system."
            ) from error
        if hashlib.sha256(data).hexdigest() != self.digest:
            raise StokerError(f"{self.path} changed while the job ran. Run the job again.")
        value: T = pickle.loads(data)
        return value


@contextmanager
def shipped(value: T, beside: str | None) -> Iterator[Parcel[T]]:
    """Give a parcel of `value`. With `beside`, it is stored once next to that output, and not in each task."""
    if beside is None:
        yield Parcel(value)
        return
    try:
        data = cloudpickle.dumps(value)
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(
            f"the source cannot be sent to workers ({error}); convert it in this process"
        ) from error
    with scratch_beside(beside, data) as path:
        yield Parcel(None, path, hashlib.sha256(data).hexdigest())
