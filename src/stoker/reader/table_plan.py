"""From a table to a plan: the checks that come before training starts, and what a packer needs to know."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Hashes, Ints
from stoker.core.errors import FormatError, StokerError
from stoker.core.seeds import EpochSeed
from stoker.core.strings import Strings
from stoker.io.derived import first_flagged, flagged, summary
from stoker.plan.block_plan import BlockPlan
from stoker.plan.layout import Plan, Remainder
from stoker.plan.order import Records
from stoker.plan.packers import Frames, Packer
from stoker.plan.shares import plan_all
from stoker.reader import version_1
from stoker.reader.ordering import Order, OrderOption, plan_by_blocks
from stoker.reader.windows import most_decoded_frames
from stoker.source.column import ones
from stoker.source.table import Table


def no_records(left_out: Mapping[str, int]) -> StokerError:
    reasons = ", ".join(f"{count:,} ({reason})" for reason, count in left_out.items())
    advice = f"Left out: {reasons}." if reasons else "Check its files."
    return StokerError(f"the source has no records, so an epoch would have no steps. {advice}")


@dataclass(frozen=True)
class PlanOptions:
    """All that decides the plan, besides the source and the epoch."""

    packer: Packer
    shuffle: bool
    seed: int
    window_frames: int | None
    remainder: Remainder
    skip: bool  # Whether bad records are left out.
    order: OrderOption = "auto"

    @property
    def windowed(self) -> bool:
        return self.shuffle and self.window_frames is not None


@dataclass(frozen=True, eq=False)
class TablePlan:
    """One pass over the good records of a table, for all ranks. It is planned when first needed."""

    table: Table
    by: str
    lengths: Ints
    packer: Packer  # It knows `by`, and counts in frames.
    faults: dict[int, FormatError]  # The records that were left out, by their old numbers.
    options: PlanOptions
    order: Order
    draw: EpochSeed
    like: BlockPlan | None = None  # That of another epoch with the same records, and so the same blocks.

    @property
    def fetches_ahead(self) -> bool:
        return self.options.windowed or self.order.name == "blocks"

    @cached_property
    def records(self) -> Records:
        """All that the packer needs to know."""
        table, packer, options = self.table, self.packer, self.options
        capped = {name: table.counted(name)[1] for name in packer.longest_records() if name != self.by}
        records = Records(
            self.lengths, self.draw, options.shuffle, table.groups, options.window_frames, capped=capped
        )
        if isinstance(packer, Frames) and any(
            c.stream.timed and not c.sliceable for c in table.columns.values()
        ):
            records = replace(records, max_decoded_frames=max(most_decoded_frames(table) - packer.size, 1))
        if options.shuffle:
            records = replace(records, shuffle_groups=True, originals=_originals(table))
        if options.windowed and not self.order.by_blocks and (places := table.columns[self.by].places()):
            records = replace(records, on_disk=places.on_disk())
        return (
            version_1.as_it_planned(records, self.order, table, self.by)
            if self.order.is_version_1
            else records
        )

    @cached_property
    def plan(self) -> Plan:
        if self.like:
            return replace(self.like, records=self.records)
        if self.order.by_blocks:
            return plan_by_blocks(self.table, self.order, self.packer, self.records)
        return plan_all(self.packer, self.records)


def counted(table: Table, packer: Packer) -> tuple[str, Ints]:
    """Return the stream whose frames count, and its lengths. Batches of so many records can do without."""
    if packer.full and not packer.cuts_records and table.columns:
        with suppress(ValueError):
            return table.counted(packer.by)
        if (by := packer.by or next(iter(table.columns))) in table.columns:
            return by, ones(len(table))
    return table.counted(packer.by)


def plan_table(
    table: Table, options: PlanOptions, order: Order, draw: EpochSeed, *, known_to_fit: bool = False
) -> TablePlan:
    """Return a pass over a table, or raise if its records do not suit the packer."""
    by, lengths = counted(table, options.packer)
    packer = options.packer.for_stream(by, table.columns[by].stream.rate)
    faults = {record: table.fault(record) for record in table.faults}
    if packer.cuts_records:
        faults = {**_unequal_lengths(table, by, lengths, options.packer, every=options.skip), **faults}
    if faults and not options.skip:
        error = faults[min(table.faults or faults)]
        error.add_note("Reader(..., on_error='skip') leaves out bad records; `stoker check` lists them all.")
        raise error
    if faults:
        good = lazy.all_but(len(table), list(faults))
        table, lengths = table.take(good), lazy.taken(lengths, good)
    if isinstance(multiples := getattr(packer, "pad_to_multiple", None), Mapping):
        for name in multiples:
            table.column(name)
    if not known_to_fit:
        for name, cap in packer.longest_records().items():
            _check_cap(table, name, cap, options.packer)
        _check_rates(table)
    return TablePlan(table, by, lengths, packer, faults, options, order, draw)


def _originals(table: Table) -> Hashes | None:
    if table.copies is None:
        return None
    return lazy.rowwise(_identities, table.ids, table.corpus)


def _identities(ids: Strings, corpus: Strings | None) -> Hashes:
    hashes = ids.hashes(np.uint64(1))
    return hashes if corpus is None else hashes ^ corpus.hashes(np.uint64(2))


def _check_rates(table: Table) -> None:
    for name, column in table.columns.items():
        rates = column.rates() if column.stream.timed and column.stream.rate is None and len(table) else None
        if rates is None:
            continue
        other = first_flagged(lazy.rowwise(np.not_equal, rates, lazy.constant(rates[0], len(rates))))
        if other is not None:
            raise StokerError(
                f"stream {name!r} mixes sample rates: {table.ids[0]!r} has {rates[0]} Hz, but "
                f"{table.ids[other]!r} has {rates[other]} Hz. Transform it with stoker.transforms.Resample."
            )


def _check_cap(table: Table, name: str, cap: int, packer: Packer) -> None:
    if (kind := table.column(name).stream.kind) in ("text", "object"):
        raise StokerError(
            f"{packer} caps the frames of {name!r}, but {kind} has none. Name another stream with by=, give "
            "text its tokens with stoker.transforms.Tokenize, or count records with Sequences(size)."
        )
    lengths = table.counted(name)[1]
    if (longest := summary(lengths).most) > cap:
        over, by = np.flatnonzero(lengths > cap), f", by={name!r}" if packer.by else ""
        raise StokerError(
            f"record {table.ids[over[0]]!r} has {lengths[over[0]]} frames of {name!r}, but {packer} has room for "
            f"{cap}. {len(over)} records are too long, the longest with {longest}. Raise the cap, or leave "
            f"them out with source.filter(max_frames={cap}{by})."
        )


def _unequal_lengths(
    table: Table, by: str, lengths: Ints, packer: Packer, *, every: bool
) -> dict[int, FormatError]:
    """Return an error for `every` record whose streams differ in length, or for the first."""
    faults = {}
    for name, column in table.columns.items():
        if not column.stream.timed or column.lengths is lengths:
            continue
        if column.lengths is None:
            raise ValueError(
                f"{packer} cuts every stream into frames, but the lengths of {name!r} are not known"
            )
        unequal = flagged(lazy.rowwise(np.not_equal, column.lengths, lengths))
        for record in unequal[: None if every else 1].tolist():
            faults[record] = FormatError(
                f"{by!r} has {lengths[record]} frames, but {name!r} has {column.lengths[record]}. "
                f"{type(packer).__name__} needs streams of equal length, and {len(unequal)} records differ.",
                key=table.ids[record],
            )
    return faults
