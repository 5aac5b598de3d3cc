"""The work of any epoch from any position, with no state of its own but the last plans."""

import functools
import itertools
import logging
import math
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from stoker.core import urls
from stoker.core.errors import FormatError, StokerError
from stoker.core.seeds import EpochSeed
from stoker.plan.batches import UNEVEN_ADVICE
from stoker.plan.block_plan import BlockPlan
from stoker.reader import checkpoint, version_1
from stoker.reader.buffers import buffer_plans
from stoker.reader.checkpoint import Position
from stoker.reader.fetching import Fetcher
from stoker.reader.fill import Filler
from stoker.reader.ordering import Order, choose_order
from stoker.reader.ranks import Share
from stoker.reader.table_plan import PlanOptions, TablePlan, counted, no_records, plan_table
from stoker.reader.tasks import RankPlan, Task
from stoker.source.base import (
    Source,
    bounding_table,
    is_sequential,
    plan_varies,
    table_of,
    traits_of,
)
from stoker.source.table import Table
from stoker.source.traits import Varies

log = logging.getLogger("stoker")

_TOO_SMALL_TO_SPLIT = (
    f"batches of one cannot be split to give ranks equal steps in every epoch. {UNEVEN_ADVICE}"
)
_EPOCHS_KEPT = 2  # The loop may ask about one while the next is being filled.


class Epochs:
    """`order` is that of every epoch, unless a checkpoint has begun one in another."""

    def __init__(self, source: Source, options: PlanOptions) -> None:
        self.source, self.options, self.sequential = source, options, is_sequential(source)
        self.order, self._sampled = Order(), Varies.SAMPLE in traits_of(source).varies
        if not self.sequential:
            table = table_of(source, EpochSeed(options.seed))
            if not len(table):
                raise no_records(table.left_out)
            self.order = choose_order(
                table, counted(table, options.packer)[0], options.order, windowed=options.windowed
            )
        self._checked: tuple[Table, TablePlan] | None = None  # The last table, which may come again.
        self._planned: dict[tuple[int, Order], TablePlan] = {}
        self._rank_plans: dict[tuple[int, Order], tuple[object, RankPlan, RankPlan]] = {}
        self._fingerprints: dict[Order, dict[str, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Epochs, (self.source, self.options)

    def waits_for_network(self, position: Position) -> bool:
        """Tell whether the threads that fill batches do, because nothing is fetched ahead for them."""
        if (position.order or self.order).name == "blocks":
            return False
        files = traits_of(self.source).files
        return any(urls.is_url(each) if isinstance(each, str) else each.is_remote for each in files)

    def check(self, share: Share) -> list[FormatError]:
        """Raise for whatever would stop any epoch, and return the bad records that the first leaves out."""
        options, faults = self.options, []
        splits = share.world_size > 1 and options.remainder == "split"
        if self.sequential:
            if splits and getattr(options.packer, "size", None) == 1:
                raise StokerError(_TOO_SMALL_TO_SPLIT)
        else:
            longest = None
            if plan_varies(self.source):
                longest = plan_table(bounding_table(self.source), options, Order(), EpochSeed())
            first = self.rank_plans(Position(), share)[0]
            if splits and longest and self._may_lack_records(first, longest, share.world_size):
                raise StokerError(_TOO_SMALL_TO_SPLIT)
            if not first.schedule.all_steps:
                log.warning(
                    "an epoch has no steps: the source does not fill a batch of %s for each rank",
                    options.packer,
                )
            faults = list(first.planned.faults.values())
        self._fingerprint(self.order)
        return faults

    def _may_lack_records(self, first: RankPlan, longest: TablePlan, world_size: int) -> bool:
        """Tell whether another epoch may have too many batches for its records to be split into equal steps."""
        count, packer, varies = len(first.planned.table), longest.packer, traits_of(self.source).varies
        if packer.cuts_records or count >= (first.schedule.all_steps + 1) * world_size:
            return False
        count_varies = Varies.IDS in varies or (Varies.RECORDS in varies and not self._sampled)
        most = int(packer.costs(longest.records).max())
        batches = math.ceil(count * most / packer.capacity(most, most).step - 1e-3)
        return batches > count - (world_size - 1 if count_varies else count % world_size)

    def to_state(self, position: Position) -> dict[str, Any]:
        order = position.order or self.order
        return checkpoint.to_state(position, order, self._fingerprint(order))

    def from_state(self, state: Mapping[str, Any]) -> Position:
        """Return the position in a state, or raise with the reason why it does not fit."""
        position, order, saved = checkpoint.from_state(state)
        if order.is_version_1 and not self.sequential:
            return self._from_version_1(position, order, saved)
        fits_table = self.sequential or not order.stream or order.stream in self.source.streams
        checkpoint.check_fit(position, saved, self._fingerprint(order if fits_table else self.order))
        return position

    def _from_version_1(self, position: Position, order: Order, saved: Mapping[str, Any]) -> Position:
        checkpoint.check_fit(position, saved, checkpoint.options_fingerprint(self.options))
        if self._sampled:  # The sample is drawn anew.
            return position
        if position.order == version_1.ORDERS[0]:
            fitting = (o for o in version_1.ORDERS if self._fingerprint(o)["layout"] == saved.get("layout"))
            position = replace(position, order=(order := next(fitting, order)))
        table, found = self._plan(0, order).table, self._fingerprint(order)
        if not version_1.had_other_records(table, saved, found, begun=bool(position.turns)):
            checkpoint.check_fit(position, saved, found)
            return position
        if position.turns:
            log.warning("stoker 0.1.0 read this corpus otherwise, so epoch %d starts again", position.epoch)
        return Position(position.epoch)

    def _fingerprint(self, order: Order) -> dict[str, Any]:
        if order not in self._fingerprints:
            first_epoch = None if self.sequential else self._plan(0, order)
            self._fingerprints[order] = checkpoint.fingerprint(self.options, first_epoch)
        return self._fingerprints[order]

    def _plan(self, epoch: int, order: Order) -> TablePlan:
        if (epoch, order) not in self._planned:
            alike = [other.plan for other in self._planned.values() if other.order == order]
            if len(self._planned) == _EPOCHS_KEPT:
                oldest = next(iter(self._planned))
                del self._planned[oldest]
                self._rank_plans.pop(oldest, None)
            draw = order.draw(self.options.seed, epoch, shuffle=self.options.shuffle)
            table = table_of(self.source, draw)
            if self._checked is None or self._checked[0] is not table:
                # `check` has seen every record that can come, at the length that it has here.
                fits = plan_varies(self.source) and not traits_of(self.source).varies & (
                    Varies.LENGTHS | Varies.IDS
                )
                self._checked = table, plan_table(table, self.options, order, draw, known_to_fit=fits)
            if not len((checked := self._checked[1]).table):
                raise no_records({**table.left_out, "bad": len(checked.faults)})
            like = (
                None
                if plan_varies(self.source)
                else next((p for p in alike if isinstance(p, BlockPlan)), None)
            )
            self._planned[epoch, order] = replace(checked, order=order, draw=draw, like=like)
        return self._planned[epoch, order]

    def rank_plans(self, position: Position, share: Share) -> tuple[RankPlan, RankPlan]:
        """Return a rank's whole epoch, and what was left of it when this world size took over."""
        if self.sequential:
            raise TypeError(
                "a reader of a sequential source has no length and no random access; iterate over it"
            )
        key = position.epoch, position.order or self.order
        planned, remainder = self._plan(*key), self.options.remainder
        earlier = position.turns_for(share.world_size)[:-1]
        if key not in self._rank_plans or self._rank_plans[key][0] != (earlier, share):
            plan = planned.plan
            for turn in earlier:
                plan = plan.after(turn, remainder)
            whole = RankPlan(planned, planned.plan.schedule(*share, remainder))
            rest = RankPlan(planned, plan.schedule(*share, remainder, strict=False)) if earlier else whole
            self._rank_plans[key] = (earlier, share), whole, rest
        return self._rank_plans[key][1:]

    def tasks(
        self, position: Position, share: Share, filler: Filler, *, runs_on: bool = False
    ) -> Generator[Task, None, None]:
        """Yield the tasks that fill the rest of an epoch, and if it `runs_on`, all later ones."""
        later = map(Position, itertools.count(position.epoch + 1)) if runs_on else ()
        begun: dict[Position, tuple[RankPlan, Fetcher]] = {}

        def begin(position: Position) -> None:
            if position not in begun:
                first = position.turns_for(share.world_size)[-1].steps
                plan = replace(self.rank_plans(position, share)[1], first=first)
                begun[position] = plan, plan.fetcher(filler)

        for current in itertools.chain([position], later):
            if self.sequential:
                with closing(buffer_plans(self.source, self.options, current, *share)) as plans:
                    for plan in plans:
                        yield from plan.tasks(filler)
            else:
                begin(current)
                begin_next = functools.partial(begin, Position(current.epoch + 1)) if runs_on else None
                plan, fetcher = begun.pop(current)
                yield from plan.tasks(filler, fetcher, begin_next)

    def steps_left(self, position: Position, share: Share) -> int:
        """Return how many batches this rank still gets in the epoch."""
        taken = position.turns_for(share.world_size)[-1].steps
        return max(self.rank_plans(position, share)[1].schedule.steps - taken, 0)
