"""The records that an index lists but that cannot be read, and the cap on their number."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

from stoker.core.errors import FormatError, amended

MOST_FAULTS = 10_000  # More are a sign of a wrong option or path, and their messages would fill the memory.


class Faults(dict[int, FormatError]):
    """The first error of each bad record, by its number. One more than `MOST_FAULTS` raises the earliest.

    `records` are the ids, which give each error its key, or just their number. `lenient` is for a user who
    has asked to leave out all bad records: nothing is raised, and errors past the cap are not kept.

    >>> faults = Faults(["a", "b"]).add([1], lambda record: FormatError("it is empty.", file="x.scp"))
    >>> print(faults.checked()[1])
    x.scp, key 'b': it is empty.
    """

    def __init__(self, records: Sequence[str] | int, *, lenient: bool = False) -> None:
        self._ids = None if isinstance(records, int) else records
        self._count = records if isinstance(records, int) else len(records)
        self._lenient = lenient

    def add(self, records: Iterable[int], explain: Callable[[int], FormatError]) -> Self:
        """Note `explain(record)` for each record that has no error yet. `records` may be a huge array."""
        for record in map(int, records):
            if record in self:
                continue
            if self._lenient and len(self) >= MOST_FAULTS:
                break
            error = explain(record)
            if self._ids is not None and error.key is None:
                error = amended(error, key=self._ids[record])
            self[record] = error
            if len(self) > MOST_FAULTS:
                raise self._earliest(f"More than {MOST_FAULTS:,} records cannot be read.")
        return self

    def merge(self, errors: Mapping[int, FormatError], first: int = 0) -> Self:
        """Note the errors of a part whose record 0 is record `first` here."""
        return self.add(sorted(first + record for record in errors), lambda record: errors[record - first])

    def checked(self) -> dict[int, FormatError]:
        """Return the errors in order, for an index or a table. If no record is good, raise the first."""
        if self and len(self) == self._count and not self._lenient:
            raise self._earliest(f"None of the {len(self):,} records can be read.")
        return dict(sorted(self.items()))

    def _earliest(self, remark: str) -> FormatError:
        error = self[min(self)]
        return amended(error, problem=f"{error.problem} ({remark})") if len(self) > 1 else error
