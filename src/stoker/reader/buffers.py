"""Reading a streaming source: each bounded buffer is planned like a small epoch.

Every rank reads the whole stream and makes the same plans. Records that do not make a whole step of full
batches are carried into the next buffer.
"""

import threading
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from stoker.core.arrays import Ints, offsets_of
from stoker.core.errors import StokerError
from stoker.core.seeds import EpochSeed
from stoker.plan.layout import Turn
from stoker.reader.checkpoint import Position, digest
from stoker.reader.packing import Options, pack
from stoker.reader.prefetch import read_ahead
from stoker.reader.tasks import RankPlan
from stoker.source.base import Source, blocks_of
from stoker.source.table import Table, chain

BUFFER_BYTES = 1 << 28
BUFFER_RECORDS = 8192
_BLOCKS_AHEAD = 2  # Seen before a buffer is cut, so that the last buffer is never tiny.


def buffer_plans(
    source: Source, options: Options, position: Position, rank: int, world_size: int
) -> Generator[RankPlan, None, None]:
    """Yield the plan of each buffer of an epoch from `position`, replaying the plans of those before it."""
    draw, within = EpochSeed(options.seed, position.epoch), replace(options, window_frames=None)
    *earlier, (_, skip) = position.turns_for(world_size)
    carried: list[Table] = []
    seen, matched = "", not position.seen
    with closing(read_ahead(partial(_buffers, source, options, draw))) as buffers:
        for number, (blocks, last) in enumerate(buffers):
            tables = [*carried, *blocks]
            packed = pack(
                chain(tables, [f"the records from {t.ids[:1]}" for t in tables]), within, draw.branch(number)
            )
            seen = digest(seen, *(part for b in blocks for part in (b.ids, b.counted(options.packer.by)[1])))
            plan, kept = packed.plan, []
            while True:
                size = earlier[0].world_size if earlier else world_size
                if not last:
                    plan, records = plan.hold_back(size)
                    kept.append(records)
                schedule = plan.schedule(0 if earlier else rank, size, options.remainder, strict=False)
                if not earlier or earlier[0].steps > schedule.all_steps:
                    break
                plan = plan.after(earlier.pop(0), options.remainder)
            matched |= seen == position.seen
            if earlier:
                earlier[0] = Turn(size, earlier[0].steps - schedule.all_steps)
            elif skip and skip >= schedule.all_steps and not last:
                skip -= schedule.all_steps
            elif matched:
                yield RankPlan(packed, schedule, skip, last, seen)
                skip = 0
            else:
                break
            if kept:
                good = np.setdiff1d(np.arange(sum(map(len, tables))), list(packed.faults))
                carried = _parts(tables, np.sort(good[np.concatenate(kept)]))
    if not matched or earlier:
        raise StokerError(
            "the checkpoint does not fit: the stream's ids or lengths differ from when it was saved"
        )


def _parts(tables: list[Table], records: Ints) -> list[Table]:
    """Return these records of the chained tables, so that only the blocks that hold them stay in memory."""
    firsts = offsets_of(np.array([len(table) for table in tables]))
    shares = zip(tables, firsts, np.split(records, np.searchsorted(records, firsts[1:-1])), strict=False)
    return [replace(table.take(share - first), left_out={}) for table, first, share in shares if len(share)]


def _buffers(
    source: Source, options: Options, draw: EpochSeed, stop: threading.Event
) -> Iterator[tuple[list[Table], bool]]:
    """Yield the blocks of each buffer, and whether it is the last."""
    blocks: list[Table] = []
    shares: list[float] = []
    filled = 0.0  # By all blocks but those that are only looked ahead at.
    for block in blocks_of(source, draw):
        if stop.is_set():
            return
        for part in _at_most_one_buffer(block, options):
            blocks.append(part)
            shares.append(_share(part, options))
            filled += shares[-_BLOCKS_AHEAD - 1] if len(shares) > _BLOCKS_AHEAD else 0
            if filled >= 1:
                yield blocks[:-_BLOCKS_AHEAD], False
                filled = 0.0
                del blocks[:-_BLOCKS_AHEAD], shares[:-_BLOCKS_AHEAD]
    if blocks:
        yield blocks, True


def _at_most_one_buffer(block: Table, options: Options) -> Iterator[Table]:
    count = min(int(np.ceil(_share(block, options))), len(block))
    if count <= 1:
        yield block
        return
    for i, records in enumerate(np.array_split(np.arange(len(block)), count)):
        yield replace(block.take(records), left_out={} if i else block.left_out)


def _share(block: Table, options: Options) -> float:
    """Return how much of a buffer the block fills."""
    if options.window_frames:
        return int(block.counted(options.packer.by)[1].sum()) / options.window_frames
    sizes = (int(c.lengths.sum()) * c.held_bytes() for c in block.columns.values() if c.lengths is not None)
    return max(sum(sizes) / BUFFER_BYTES, len(block) / BUFFER_RECORDS)
