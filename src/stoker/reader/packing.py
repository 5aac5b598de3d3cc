"""From a table to a plan: the checks that come before training starts, and what a packer needs to know."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from stoker.core.arrays import Ints, first_true
from stoker.core.errors import FormatError, StokerError
from stoker.core.seeds import EpochSeed
from stoker.plan.layout import Plan, Remainder
from stoker.plan.order import Records
from stoker.plan.packers import Frames, Packer, Truncated
from stoker.source.table import Table

log = logging.getLogger("stoker")

HELD_BYTES = 1 << 29  # What a window may keep decoded in memory without being asked to.


@dataclass(frozen=True)
class Options:
    """All that decides the plan, besides the source and the epoch."""

    packer: Packer
    shuffle: bool
    seed: int
    window_frames: int | None
    remainder: Remainder
    skip: bool  # Whether bad records are left out.


@dataclass(frozen=True, eq=False)
class Packed:
    """The good records of a table, and their plan."""

    table: Table
    by: str
    records: Records
    plan: Plan
    faults: dict[int, FormatError]  # The records that were left out, by their old numbers.

    @property
    def reads_ahead(self) -> bool:
        """Whether the records of a window are read in their order on disk before its first batch."""
        slots = self.plan.cuts_records and self.plan.held_frames is None  # Their windows are no runs on disk.
        return self.records.shuffle and self.records.window_frames is not None and not slots

    @property
    def holds_everything(self) -> bool:
        """Whether a window is small enough to keep in memory, which is quicker than reading single frames."""
        frames = self.plan.held_frames
        return frames is not None and 0 < frames * _held_bytes(self.table) <= HELD_BYTES


def pack(table: Table, options: Options, draw: EpochSeed) -> Packed:
    """Check `table` against the packer, and plan one pass over it."""
    by, lengths = table.counted(options.packer.by)
    packer = options.packer.in_frames(table.columns[by].stream.rate)
    faults = {record: table.fault(record) for record in table.faults}
    if isinstance(packer, Frames | Truncated):
        faults = {**_unequal_lengths(table, by, lengths, packer, every=options.skip), **faults}
    if faults and not options.skip:
        error = faults[min(table.faults or faults)]
        error.add_note("Reader(..., on_error='skip') leaves out bad records; `stoker check` lists them all.")
        raise error
    if faults:
        table = table.take(np.setdiff1d(np.arange(len(table)), list(faults)))
        by, lengths = table.counted(by)
    _check_cap(table, by, lengths, packer)
    _check_rates(table)
    records = Records(lengths, draw, options.shuffle, table.groups, options.window_frames)
    if options.window_frames and options.shuffle and (places := table.columns[by].places()):
        records = replace(records, on_disk=places.on_disk())
    if isinstance(packer, Frames) and any(c.stream.timed and not c.sliceable for c in table.columns.values()):
        records = replace(
            records, max_held_frames=max(HELD_BYTES // max(_held_bytes(table), 1) - packer.size, 1)
        )
    return Packed(table, by, records, packer.plan(records), faults)


def _held_bytes(table: Table) -> int:
    return sum(column.held_bytes() for column in table.columns.values() if column.stream.timed)


def _check_rates(table: Table) -> None:
    for name, column in table.columns.items():
        if (
            column.stream.timed
            and column.stream.rate is None
            and len(table)
            and (rates := column.rates()) is not None
        ) and (other := first_true(rates != rates[0])) is not None:
            raise StokerError(
                f"stream {name!r} mixes sample rates: {table.ids[0]!r} has {rates[0]} Hz, but "
                f"{table.ids[other]!r} has {rates[other]} Hz. Transform it with stoker.transforms.Resample."
            )


def _check_cap(table: Table, by: str, lengths: Ints, packer: Packer) -> None:
    cap = packer.longest_record()
    if cap is not None and len(over := np.flatnonzero(lengths > cap)):
        raise StokerError(
            f"record {table.ids[over[0]]!r} has {lengths[over[0]]} frames of {by!r}, but {packer} has room for "
            f"{cap}. {len(over)} records are too long, the longest with {lengths.max()}. Raise the cap, or leave "
            f"them out with source.filter(max_frames={cap})."
        )


def _unequal_lengths(
    table: Table, by: str, lengths: Ints, packer: Packer, *, every: bool
) -> dict[int, FormatError]:
    """Return an error for `every` record whose streams differ in length, or for the first."""
    faults = {}
    for name, column in table.columns.items():
        if not column.stream.timed:
            continue
        if column.lengths is None:
            raise ValueError(
                f"{packer} cuts every stream into frames, but the lengths of {name!r} are not known"
            )
        unequal = np.flatnonzero(column.lengths != lengths)
        for record in unequal[: None if every else 1].tolist():
            faults[record] = FormatError(
                f"{by!r} has {lengths[record]} frames, but {name!r} has {column.lengths[record]}. "
                f"{type(packer).__name__} needs streams of equal length, and {len(unequal)} records differ.",
                key=table.ids[record],
            )
    return faults
