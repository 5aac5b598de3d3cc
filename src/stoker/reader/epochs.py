"""The work of any epoch from any position, with no state of its own but the last plan."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import Any

from stoker.core.seeds import EpochSeed
from stoker.reader.buffers import buffer_plans
from stoker.reader.checkpoint import Position
from stoker.reader.fill import Filler
from stoker.reader.packing import Options, Packed, pack
from stoker.reader.ranks import Share
from stoker.reader.tasks import RankPlan, Task
from stoker.source.base import Source, is_sequential, table_of


class Epochs:
    def __init__(self, source: Source, options: Options) -> None:
        self.source, self.options, self.sequential = source, options, is_sequential(source)
        self._packed: Packed | None = None
        self._dealt: tuple[object, RankPlan, RankPlan] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Epochs, (self.source, self.options)

    def packed(self, epoch: int) -> Packed:
        draw = EpochSeed(self.options.seed, epoch)
        if self._packed is None or self._packed.records.draw != draw:
            self._packed = self._dealt = None  # Frees the old plan first.
            self._packed = pack(table_of(self.source, draw), self.options, draw)
        return self._packed

    def dealt(self, position: Position, share: Share) -> tuple[RankPlan, RankPlan]:
        """Return a rank's whole epoch, and what was left of it when this world size took over."""
        if self.sequential:
            raise TypeError(
                "a reader of a pipe or stream has no length and no random access; iterate over it"
            )
        packed, remainder = self.packed(position.epoch), self.options.remainder
        earlier = position.turns_for(share.world_size)[:-1]
        if self._dealt is None or self._dealt[0] != (earlier, share):
            plan = packed.plan
            for turn in earlier:
                plan = plan.after(turn, remainder)
            whole = RankPlan(packed, packed.plan.schedule(*share, remainder))
            rest = RankPlan(packed, plan.schedule(*share, remainder, strict=False)) if earlier else whole
            self._dealt = (earlier, share), whole, rest
        return self._dealt[1:]

    def tasks(self, position: Position, share: Share, filler: Filler) -> Generator[Task, None, None]:
        """Yield the tasks that fill the rest of an epoch."""
        if not self.sequential:
            first = position.turns_for(share.world_size)[-1].steps
            yield from replace(self.dealt(position, share)[1], first=first).tasks(filler)
            return
        with closing(buffer_plans(self.source, self.options, position, *share)) as plans:
            for plan in plans:
                yield from plan.tasks(filler)

    def steps_left(self, position: Position, share: Share) -> int:
        """Return how many batches this rank still gets in the epoch."""
        taken = position.turns_for(share.world_size)[-1].steps
        return max(self.dealt(position, share)[1].schedule.steps - taken, 0)
