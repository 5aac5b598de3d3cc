"""The ways to cut an epoch into batches."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import ClassVar, NamedTuple

import numpy as np

from stoker.core.arrays import Ints
from stoker.plan.frames import plan_frames
from stoker.plan.layout import PerStream, WholePlan, multiple_of
from stoker.plan.order import Records
from stoker.plan.sequences import FullRows, RecordPlan, plan_buckets, plan_end_to_end, plan_sequences
from stoker.plan.slots import plan_slots

_LARGEST = 2**40
_WHOLE_BATCH = 2**30  # The cost of a batch of records that take unequal parts of it.


class Capacity(NamedTuple):
    """Records of one group whose costs add up to `c` fit in `c / step + slack` steps, if planned tightly."""

    step: int
    slack: float


@dataclass(frozen=True, repr=False)
class Packer(ABC):
    """`by` names the stream whose frames count. By default it is the first with a time axis."""

    _: KW_ONLY
    by: str | None = None
    _per_stream: ClassVar[tuple[str, ...]] = ()  # The options that may be dicts.
    cuts_records: ClassVar[bool] = False  # Whether a record's frames are spread over batches.
    unit: ClassVar[str] = "records"  # What a batch is made of.

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in self._per_stream and isinstance(value, Mapping) and value:
                checked = {stream: _positive(f"{name}[{stream!r}]", each) for stream, each in value.items()}
                object.__setattr__(self, name, checked)
            elif name not in ("by", "pad_rows") and value is not None:
                object.__setattr__(self, name, _positive(name, value, whole=name != "max_seconds"))

    def __repr__(self) -> str:
        given = (f for f in fields(self) if getattr(self, f.name) != f.default)
        return f"{type(self).__name__}({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in given)})"

    @property
    def full(self) -> int | None:
        """The records or frames that every batch is meant to have, if there is such a number."""
        return None

    def for_stream(self, by: str, rate: float | None) -> "Packer":
        """Return the packer that plans: it knows its stream, of `rate` frames a second, and counts in frames."""
        return replace(self, by=by)

    def longest_records(self) -> dict[str, int]:
        """Return the most frames that a record may have in each stream that has a cap."""
        return {}

    @abstractmethod
    def plan(self, records: Records) -> WholePlan:
        """Return the plan of one epoch."""

    @abstractmethod
    def costs(self, records: Records) -> Ints:
        """Return how much of a step each record takes, so that ranks can get equal shares without a plan."""

    @abstractmethod
    def capacity(self, least_cost: int, most_cost: int) -> Capacity:
        """Return what the costs mean in steps, given their range."""


def _positive(name: str, value: object, *, whole: bool = True) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number; got {value!r}")
    if not 0 < float(value) <= _LARGEST or (whole and not float(value).is_integer()):
        raise ValueError(f"{name}={value} must be a positive {'integer' if whole else 'number'}")
    return int(float(value)) if whole else float(value)


@dataclass(frozen=True, repr=False)
class _WholeRecords(Packer):
    """A record's room is the most rows that a batch with it may have."""

    @abstractmethod
    def _rooms(self, records: Records) -> Ints: ...

    def costs(self, records: Records) -> Ints:
        return np.ones(len(records), np.int64) if self.full else -(-_WHOLE_BATCH // self._rooms(records))

    def capacity(self, least_cost: int, most_cost: int) -> Capacity:
        if self.full:
            return Capacity(self.full, 1)
        # In sorted order, what a batch lacks is at most the logarithm of the step to the next batch's size.
        return Capacity(_WHOLE_BATCH, 1 + float(np.log(most_cost / least_cost)))


@dataclass(frozen=True, repr=False)
class _Padded(_WholeRecords):
    _: KW_ONLY
    max_frames: PerStream | None = None
    pad_to_multiple: PerStream = 1
    pad_rows: bool = False
    _per_stream = ("max_frames", "pad_to_multiple")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.by is None and isinstance(self.max_frames, Mapping):
            object.__setattr__(self, "by", next(iter(self.max_frames)))

    def _caps(self) -> Mapping[str, int]:
        if isinstance(self.max_frames, int):
            return {self.by or "": self.max_frames}
        return self.max_frames or {}

    def longest_records(self) -> dict[str, int]:
        caps = self._caps().items()
        return {name: cap - cap % multiple_of(self.pad_to_multiple, name) for name, cap in caps}

    def _widths(self, records: Records, name: str) -> Ints:
        """Return the lengths of a stream with their padding."""
        lengths = np.maximum(records.capped.get(name, records.lengths), 1)
        multiple = multiple_of(self.pad_to_multiple, name)
        return lengths if multiple == 1 else -(-lengths // multiple) * multiple

    def _rooms_within(self, records: Records, most: int | None, quadratic: float = 0.0) -> Ints:
        rooms = np.full(len(records), most or _LARGEST)
        for name, cap in self._caps().items():
            widths = self._widths(records, name)
            costs = widths + widths * widths * quadratic if quadratic and name == (self.by or "") else widths
            np.clip((cap / costs).astype(np.int64), 1, rooms, out=rooms)
        return rooms

    def _padded(self, plan: RecordPlan, records: Records, rooms: Ints) -> RecordPlan:
        plan = replace(plan, multiple=self.pad_to_multiple, planned=self._caps())
        if not self.pad_rows:
            return plan
        nothing = np.zeros(1, np.int64)
        [most] = self._rooms(Records(nothing, records.draw, capped=dict.fromkeys(records.capped, nothing)))
        return replace(plan, full_rows=FullRows(rooms, most))


@dataclass(frozen=True, repr=False)
class Sequences(_Padded):
    """Batches of `size` records as they come, or of as many as fit in `max_frames` with their padding.

    `pad_to_multiple` rounds every time axis up, and `pad_rows` fills each batch up with empty rows. Together
    they leave one shape for each padded length, which is what a compiled model needs. `max_frames` and
    `pad_to_multiple` may be dicts, with a number for each stream that needs one.
    """

    size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size is None and self.max_frames is None:
            raise ValueError("Sequences needs a size or max_frames")

    @property
    def full(self) -> int | None:
        return None if self.max_frames else self.size

    def _rooms(self, records: Records) -> Ints:
        return self._rooms_within(records, self.size)

    def plan(self, records: Records) -> WholePlan:
        rooms = self._rooms(records)
        if records.tight and not self.full:
            return self._padded(
                plan_buckets(records, self._widths(records, self.by or ""), rooms), records, rooms
            )
        return self._padded(plan_sequences(records, rooms, self.full), records, rooms)


@dataclass(frozen=True, repr=False)
class Buckets(_Padded):
    """Batches of records of like length. Rows times padded length never exceeds `max_frames`.

    A dict caps several streams, as in `max_frames={"audio": 20_000, "text": 600}`; `by` is then its first.
    `max_seconds` gives the cap for a stream whose rate is known. `max_records` caps the rows. For attention
    models, `quadratic_frames` is the length at which a record costs twice its frames, so that long records get
    smaller batches: a row of n frames counts as `n + n * n / quadratic_frames`. Try 1500 for 10 ms frames.
    `pad_to_multiple` and `pad_rows` are as for `Sequences`.
    """

    _: KW_ONLY
    max_seconds: float | None = None
    max_records: int | None = None
    quadratic_frames: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.max_frames is None) == (self.max_seconds is None):
            raise ValueError("Buckets needs either max_frames or max_seconds")

    def for_stream(self, by: str, rate: float | None) -> Packer:
        if self.max_seconds is None:
            return replace(self, by=by)
        if rate is None:
            raise ValueError(
                "max_seconds needs a stream with one known frame rate. Resample audio of mixed rates; for "
                "features use max_frames (100 frames are usually a second)."
            )
        return replace(self, by=by, max_frames=max(int(self.max_seconds * rate + 1e-6), 1), max_seconds=None)

    @property
    def _quadratic(self) -> float:
        return 1 / self.quadratic_frames if self.quadratic_frames else 0.0

    def _rooms(self, records: Records) -> Ints:
        return self._rooms_within(records, self.max_records, self._quadratic)

    def plan(self, records: Records) -> WholePlan:
        rooms, widths = self._rooms(records), self._widths(records, self.by or "")
        return self._padded(plan_buckets(records, widths, rooms, self._quadratic), records, rooms)


@dataclass(frozen=True, repr=False, kw_only=True)
class Packed(_WholeRecords):
    """Batches of records end to end, with at most `max_frames` in all and no padding.

    `data` is (frames, ...), and record `i` is `data[offsets[i]:offsets[i + 1]]`, as variable-length attention
    takes it. `max_records` caps the number of records.

    >>> from stoker import Reader, from_arrays
    >>> [batch] = Reader(from_arrays(x=[np.arange(3), np.arange(2)]), Packed(max_frames=8), shuffle=False)
    >>> batch["x"].data.tolist(), batch["x"].offsets.tolist()
    ([0, 1, 2, 0, 1], [0, 3, 5])
    """

    max_frames: int
    max_records: int | None = None

    def longest_records(self) -> dict[str, int]:
        return {self.by or "": self.max_frames}

    def _rooms(self, records: Records) -> Ints:
        rooms: Ints = np.clip(self.max_frames // np.maximum(records.lengths, 1), 1, self.max_records)
        return rooms

    def plan(self, records: Records) -> WholePlan:
        if records.tight:
            plan = plan_buckets(records, np.maximum(records.lengths, 1), self._rooms(records))
        else:
            plan = plan_end_to_end(records, self.max_records or _LARGEST, self.max_frames)
        return replace(plan, end_to_end=True, planned=self.longest_records())


@dataclass(frozen=True, repr=False)
class Frames(Packer):
    """Batches of `size` single frames from all over the corpus, or a window of it. They have no time axis."""

    size: int
    cuts_records, unit = True, "frames"

    @property
    def full(self) -> int:
        return self.size

    def plan(self, records: Records) -> WholePlan:
        return plan_frames(records, self.size)

    def costs(self, records: Records) -> Ints:
        return records.lengths

    def capacity(self, least_cost: int, most_cost: int) -> Capacity:
        return Capacity(self.size, 1)


@dataclass(frozen=True, repr=False)
class Truncated(Packer):
    """Batches of `slots` rows of `length` frames, for truncated back-propagation through time.

    Each row goes on where the same row of the last batch stopped, unless `batch.resets` is true for it.
    A record always starts a row, and its last piece is padded.
    """

    slots: int
    length: int
    cuts_records, unit = True, "frames"

    def plan(self, records: Records) -> WholePlan:
        return plan_slots(records, self.slots, self.length)

    def costs(self, records: Records) -> Ints:
        return -(-records.lengths // self.length)

    def capacity(self, least_cost: int, most_cost: int) -> Capacity:
        return Capacity(self.slots, most_cost)
