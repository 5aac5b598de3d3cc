"""The ways to cut an epoch into batches."""

import numbers
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, fields, replace

from stoker.plan.frames import plan_frames
from stoker.plan.layout import Plan
from stoker.plan.order import Records
from stoker.plan.sequences import FullRows, plan_buckets, plan_sequences
from stoker.plan.slots import plan_slots

_LARGEST = 2**40


@dataclass(frozen=True, repr=False)
class Packer(ABC):
    """`by` names the stream whose frames count. By default it is the first with a time axis."""

    _: KW_ONLY
    by: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("by", "pad_rows") or value is None:
                continue
            if isinstance(value, bool) or not isinstance(value, numbers.Real):
                raise TypeError(f"{name} must be a number; got {value!r}")
            whole = name != "max_seconds"
            if not 0 < float(value) <= _LARGEST or (whole and not float(value).is_integer()):
                raise ValueError(f"{name}={value} must be a positive {'integer' if whole else 'number'}")
            object.__setattr__(self, name, int(float(value)) if whole else float(value))

    def __repr__(self) -> str:
        given = (f for f in fields(self) if getattr(self, f.name) != f.default)
        return f"{type(self).__name__}({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in given)})"

    def in_frames(self, rate: float | None) -> "Packer":
        """Return the packer with its limits in frames, for a stream of `rate` frames a second."""
        return self

    def longest_record(self) -> int | None:
        """Return the most frames that a record may have."""
        return None

    @abstractmethod
    def plan(self, records: Records) -> Plan:
        """Return the plan of one epoch."""


@dataclass(frozen=True, repr=False)
class _WholeRecords(Packer):
    _: KW_ONLY
    max_frames: int | None = None
    pad_to_multiple: int = 1
    pad_rows: bool = False

    def longest_record(self) -> int | None:
        return self.max_frames and self.max_frames // self.pad_to_multiple * self.pad_to_multiple


@dataclass(frozen=True, repr=False)
class Sequences(_WholeRecords):
    """Batches of `size` records as they come, or of as many as fit in `max_frames` with their padding.

    `pad_to_multiple` rounds every time axis up, and `pad_rows` fills each batch up with empty rows. Together
    they leave one shape for each padded length, which is what a compiled model needs.
    """

    size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size is None and self.max_frames is None:
            raise ValueError("Sequences needs a size or max_frames")

    def plan(self, records: Records) -> Plan:
        plan = plan_sequences(records, self.size, self.max_frames, self.pad_to_multiple)
        rows = FullRows(records.lengths, self.size, self.max_frames)
        return replace(plan, full_rows=rows) if self.pad_rows else plan


@dataclass(frozen=True, repr=False)
class Buckets(_WholeRecords):
    """Batches of records of like length. Rows times padded length never exceeds `max_frames`.

    `max_seconds` gives that cap for streams whose rate is known. `max_records` caps the rows. For attention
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

    def in_frames(self, rate: float | None) -> Packer:
        if self.max_seconds is None:
            return self
        if rate is None:
            raise ValueError(
                "max_seconds needs a stream with one known frame rate. Resample audio of mixed rates; for "
                "features use max_frames (100 frames are usually a second)."
            )
        return replace(self, max_frames=max(int(self.max_seconds * rate + 1e-6), 1), max_seconds=None)

    def plan(self, records: Records) -> Plan:
        assert self.max_frames is not None
        plan = plan_buckets(
            records, self.max_frames, self.max_records, self.quadratic_frames, self.pad_to_multiple
        )
        rows = FullRows(records.lengths, self.max_records, self.max_frames, self.quadratic_frames)
        return replace(plan, full_rows=rows) if self.pad_rows else plan


@dataclass(frozen=True, repr=False)
class Frames(Packer):
    """Batches of `size` single frames from all over the corpus, or a window of it. They have no time axis."""

    size: int

    def plan(self, records: Records) -> Plan:
        return plan_frames(records, self.size)


@dataclass(frozen=True, repr=False)
class Truncated(Packer):
    """Batches of `slots` rows of `length` frames, for truncated back-propagation through time.

    Each row goes on where the same row of the last batch stopped, unless `batch.resets` is true for it.
    A record always starts a row, and its last piece is padded.
    """

    slots: int
    length: int

    def plan(self, records: Records) -> Plan:
        return plan_slots(records, self.slots, self.length)
