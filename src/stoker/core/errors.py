"""The errors that depend on data. Bad arguments raise `ValueError` or `TypeError` instead."""

from stoker.core.urls import redact


class StokerError(RuntimeError):
    """Something is wrong with the data: a refused checkpoint, unequal lengths, a failed pipe.

    URLs in the message lose their passwords and signatures.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class OutageError(StokerError):
    """A server has failed for longer than we wait. That says nothing about the file that was asked for."""


class FormatError(StokerError):
    """A file or record cannot be read.

    `file`, `byte`, `line` (from 1) and `key` say where, or are `None`; `problem` says what is wrong.
    """

    def __init__(
        self,
        problem: str,
        *,
        file: str | None = None,
        byte: int | None = None,
        line: int | None = None,
        key: str | None = None,
    ) -> None:
        super().__init__(problem)
        self.problem = redact(problem)
        self.file = file and redact(str(file))
        self.byte = None if byte is None else int(byte)
        self.line = None if line is None else int(line)
        self.key = key or None  # A line may be too damaged to have one.

    def __str__(self) -> str:
        places = (
            self.file,
            None if self.line is None else f"line {self.line}",
            None if self.byte is None else f"byte {self.byte}",
            f"key {self.key!r}" if self.key else None,
        )
        where = ", ".join(place for place in places if place is not None)
        return f"{where}: {self.problem}" if where else self.problem


class ChangedFileError(FormatError):
    """A file is no longer what was indexed. This is never skipped, since it is no fault of one record."""


class ItemError(FormatError):
    """Number `item` of the many in one call is bad. The caller knows its file and key, and adds them."""

    def __init__(self, problem: str, item: int = 0) -> None:
        super().__init__(problem)
        self.item = int(item)


def amended(error: FormatError, *, problem: str | None = None, key: str | None = None) -> FormatError:
    """Return a new error about the same place, with another problem or key."""
    return FormatError(
        problem or error.problem, file=error.file, byte=error.byte, line=error.line, key=key or error.key
    )
