"""A table is a source as it stands in one epoch: ids and columns."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker.core import lazy
from stoker.core.arrays import Array, Hashes, Ints, offsets_of
from stoker.core.errors import FormatError, StokerError, amended
from stoker.core.seeds import EpochSeed
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.io.derived import flagged
from stoker.source.column import Column, Memo, RecordError
from stoker.source.combined import Chained, Taken

T = TypeVar("T")

_PROBES = 100
_MOST_COMPARED = 1 << 16
PER_RECORD = ("groups", "corpus", "weights", "salts", "copies", "turns")  # Of a table, and optional.


@dataclass(frozen=True, eq=False)
class Table:
    ids: Strings
    columns: Mapping[str, Column]
    groups: Ints | None = None  # A batch holds records of one group only.
    corpus: Strings | None = None
    weights: NDArray[np.float32] | None = None
    salts: Hashes | None = None  # They give records with one id different random numbers.
    copies: Ints | None = None  # Which repeat of its record each is, where some are repeated on purpose.
    turns: Ints | None = None  # In a mix with quotas, how often each has come before, in any epoch.
    faults: Mapping[int, FormatError] = field(default_factory=dict)  # Records known to be unreadable.
    left_out: Mapping[str, int] = field(default_factory=dict)  # How many records are missing, by reason.
    cut: bool = False  # Whether records are arrays of longer ones, which a window should decode only once.
    own_keys: bool = False  # Whether it is known that no two records share their random numbers.
    steps: int = 0  # The transforms applied so far. It keeps each one's random numbers apart.

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def streams(self) -> dict[str, Stream]:
        return {name: column.stream for name, column in self.columns.items()}

    def column(self, name: str) -> Column:
        if name not in self.columns:
            raise ValueError(f"there is no stream {name!r}; the streams are {list(self.columns)}")
        return self.columns[name]

    def position(self, key: str | int) -> int:
        """Return the number of the first record with this id, or of the one at this position from either end."""
        if isinstance(key, slice):
            raise TypeError("a source cannot be sliced; use source.filter(ids=source.ids[a:b])")
        if not isinstance(key, str):
            if not -len(self) <= key < len(self):
                raise IndexError(f"there is no record {key}; the source has {len(self):,}")
            return range(len(self))[key]
        if (record := self.ids.position(key)) < 0:
            raise KeyError(f"no record has the id {key!r}; the ids are {self.ids}")
        return record

    def counted(self, by: str | None = None) -> tuple[str, Ints]:
        """Return the name and lengths of the stream whose frames count: by default the first with a time axis."""
        if not self.columns:
            raise StokerError("the source has no streams, since none of its records could be read")
        if by is None:
            known = [name for name, column in self.columns.items() if column.lengths is not None]
            by = next(
                (name for name in known if self.columns[name].stream.timed), known[0] if known else None
            )
        lengths = None if by is None else self.column(by).lengths
        if by is None or lengths is None:
            names = list(self.columns) if by is None else repr(by)
            raise ValueError(
                f"the lengths of {names} are not known before reading, so they cannot be counted"
            )
        return by, lengths

    def frames(self, by: str | None = None) -> tuple[str, Ints]:
        """Return what `counted` does, or raise unless those are the true lengths of a time axis."""
        by, lengths = self.counted(by)
        if not (column := self.columns[by]).stream.timed:
            raise ValueError(
                f"{by!r} is {column.stream}, which has no frames to count. Name a stream with a time axis in by=; "
                "text gets one from stoker.transforms.Tokenize."
            )
        if not column.exact:
            raise ValueError(
                f"a function changes the lengths of {by!r}, or may. Count them before it, or declare them: "
                "stoker.transforms.Apply(function, length=lambda n: ...), or map(function, lengths={...})."
            )
        return by, lengths

    def rates(self, name: str) -> Array | None:
        """Return the frames a second that a stream has in each record, if that is known."""
        column = self.column(name)
        if column.stream.rate:
            return lazy.constant(column.stream.rate, len(self))
        rates = column.rates()  # An unreadable record has none.
        return None if rates is None else lazy.rowwise(positive_or, rates, default=1)

    def select(self, names: Iterable[str]) -> "Table":
        return replace(self, columns={name: self.column(name) for name in names})

    def take(self, records: Ints, reason: str | None = None) -> "Table":
        """Return these records. With a `reason`, the others are counted as left out."""
        faulty = flagged(self.are_bad(records)) if self.faults else records[:0]
        lost = Counter({reason: len(self) - len(records)} if reason else {})
        return replace(
            self,
            ids=lazy.taken(self.ids, records),
            columns={name: Taken(column, records) for name, column in self.columns.items()},
            **{name: _taken(getattr(self, name), records) for name in PER_RECORD},
            faults={
                i: self.faults[old] for i, old in zip(faulty.tolist(), records[faulty].tolist(), strict=True)
            },
            left_out=Counter(self.left_out) + lost,
        )

    def are_bad(self, records: Ints | None = None) -> Array:
        """Tell for each of these records, or for all, whether it is known to be unreadable."""
        records = lazy.all_but(len(self)) if records is None else records
        if not self.faults:
            return lazy.constant(False, len(records))
        return lazy.rowwise(np.isin, records, test_elements=np.array(sorted(self.faults)))

    def readable(self, records: Ints | None = None) -> Ints:
        """Return these records, or all, without those that are known to be bad."""
        records = np.arange(len(self)) if records is None else records
        return records[~self.are_bad(records)] if self.faults else records

    def spaced(self) -> Ints:
        """Return enough readable records, from all over the table, to tell how the lengths of its streams relate."""
        return self.readable(np.arange(0, len(self), len(self) // _MOST_COMPARED + 1))

    def fault(self, record: int) -> FormatError:
        """Return the error of a record that is known to be unreadable, with its id."""
        return amended(self.faults[record], key=self.ids[record])

    def value(self, name: str, record: int, memo: Memo | None = None) -> Any:
        """Return one stream of one record."""
        memo = Memo() if memo is None else memo
        return self.naming(name, record, lambda: self.columns[name].load(np.array([record]), memo)[0])

    def record(self, record: int, memo: Memo | None = None) -> dict[str, Any]:
        memo = Memo() if memo is None else memo
        return {name: self.value(name, record, memo) for name in self.columns}

    def naming(self, name: str, record: int, read: Callable[[], T]) -> T:
        """Return `read()`, which reads one stream of one record, and make any error name them."""
        if record in self.faults:
            raise self.fault(record)
        try:
            return read()
        except FormatError as error:
            error.key = error.key or self.ids[record]
            raise
        except RecordError as error:
            raise StokerError(f"record {self.ids[record]!r}, stream {name!r}: {error}") from None
        except Exception as error:
            error.add_note(f"while reading stream {name!r} of record {self.ids[record]!r}")
            raise

    def probe(self, read: Callable[[int], T]) -> T:
        """Return `read` of the first record that is readable, to learn shapes and types from."""
        if not len(self):
            raise StokerError("the source has no records, so the shapes of its streams are unknown")
        errors = []
        for record in range(min(len(self), len(self.faults) + _PROBES)):
            try:
                return read(record)
            except FormatError as error:
                errors.append(error)
        raise errors[0]


def _taken(values: Any, records: Ints) -> Any:
    return None if values is None else lazy.taken(values, records)


def positive_or(values: Array, *, default: float) -> Array:
    return np.where(values > 0, values, default)


def no_corpus(count: int) -> Strings:
    return lazy.taken(Strings.of([""]), lazy.constant(np.int64(0), count))


def chain(tables: Sequence[Table], names: Sequence[str] | None = None) -> Table:
    """Return the records of all tables in a row. Errors call the tables by their `names`."""
    names = names or [f"source {i + 1}" for i in range(len(tables))]
    left_out = sum((Counter(table.left_out) for table in tables), Counter[str]())
    filled = [i for i, table in enumerate(tables) if len(table)] or [0]
    tables, names = [tables[i] for i in filled], [names[i] for i in filled]
    if len(tables) == 1:
        return replace(tables[0], left_out=left_out)
    for table, name in zip(tables[1:], names[1:], strict=True):
        _check_alike(tables[0], table, names[0], name)
    sizes = [len(table) for table in tables]
    firsts = offsets_of(np.array(sizes)).tolist()

    def joined(arrays: list[Array | None], default: np.generic) -> Array | None:
        if all(each is None for each in arrays):
            return None
        pairs = zip(arrays, sizes, strict=True)
        return lazy.chained([lazy.constant(default, n) if each is None else each for each, n in pairs])

    corpus = None
    if any(table.corpus is not None for table in tables):
        corpus = lazy.chained([table.corpus or no_corpus(len(table)) for table in tables])
    return Table(
        lazy.chained([table.ids for table in tables]),
        {name: Chained([table.columns[name] for table in tables], sizes) for name in tables[0].columns},
        groups=joined([table.groups for table in tables], np.int64(0)),
        corpus=corpus,
        weights=joined([table.weights for table in tables], np.float32(1)),
        salts=joined([table.salts for table in tables], np.uint64(0)),
        copies=joined([table.copies for table in tables], np.int64(0)),
        turns=joined([table.turns for table in tables], np.int64(0)),
        faults={first + i: e for first, t in zip(firsts, tables, strict=False) for i, e in t.faults.items()},
        left_out=left_out,
        cut=any(table.cut for table in tables),
        steps=max(table.steps for table in tables),
    )


def check_agreement(
    tables: Mapping[str, Table], describe: Callable[[Stream], str | None], advice: str
) -> None:
    """Raise if a stream is described in two ways by these named tables. `None` agrees with anything."""
    seen: dict[str, tuple[str, str]] = {}
    for name, table in tables.items():
        for key, stream in table.streams.items():
            if len(table) and (found := describe(stream)) is not None:
                first, expected = seen.setdefault(key, (name, found))
                if expected != found:
                    raise StokerError(
                        f"stream {key!r} is {expected:.200} in {first}, but {found:.200} in {name}. {advice}"
                    )


def check_class_names(tables: Mapping[str, Table]) -> None:
    """Raise if a class number means one thing in one table, and something else in another."""
    advice = "Number them after combining the sources, or give each the same names=."
    check_agreement(tables, lambda stream: f"one of {stream.names}" if stream.names else None, advice)


def _check_alike(table: Table, other: Table, name: str, other_name: str) -> None:
    if table.columns.keys() != other.columns.keys():
        raise StokerError(
            f"{name} has the streams {list(table.columns)}, but {other_name} has {list(other.columns)}. "
            "Give them the same names."
        )
    for key, a in table.streams.items():
        b = other.columns[key].stream
        if a.bgr != b.bgr:
            orders = ("BGR", "RGB") if a.bgr else ("RGB", "BGR")
            raise StokerError(
                f"{key!r} is {orders[0]} in {name}, but {orders[1]} in {other_name}. They must agree."
            )
        is_image = not a.timed and (
            None in (a.shape, b.shape) or len(a.frame_shape) == len(b.frame_shape) == 3
        )
        shapes_fit = a.shape == b.shape or a.kind == "sparse" or is_image
        if (a.kind, a.dtype, a.timed) != (b.kind, b.dtype, b.timed) or not shapes_fit:
            raise StokerError(f"stream {key!r} is {a} in {name}, but {b} in {other_name}. They must agree.")


def language_groups(languages: Strings) -> Ints:
    """Return what, XORed into `Table.groups`, keeps records of different languages in different batches."""
    return languages.hashes(EpochSeed().key("language")).view(np.int64)
