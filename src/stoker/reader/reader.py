"""`Reader`: epochs, positions and checkpoints over a source and a packer."""

import logging
import operator
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from functools import cached_property
from typing import Any, Literal

import numpy as np

from stoker.core import memory, urls
from stoker.core.batch import Batch
from stoker.core.draws import Draw
from stoker.core.errors import FormatError, StokerError
from stoker.core.stream import Stream
from stoker.core.threads import default_threads
from stoker.plan.dealing import UNEVEN_ADVICE
from stoker.plan.layout import Remainder
from stoker.plan.packers import Packer
from stoker.reader import checkpoint, ranks
from stoker.reader.buffers import stream_stretches
from stoker.reader.checkpoint import Position
from stoker.reader.handover import hand_over
from stoker.reader.packing import Options, Packed, pack
from stoker.reader.prefetch import prefetch
from stoker.reader.stats import Stats
from stoker.reader.stretch import Done, Filler, Stretch
from stoker.source.base import Source, is_streaming, table_of

log = logging.getLogger("stoker")


class Reader:
    """Batches of a source, one epoch for each pass. Batch `k` depends only on the arguments and the epoch.

    `window_frames` shuffles within windows of that many frames, which keeps reads near sequential; for a
    streaming source it is the size of the buffer. `rank` and `world_size` default to those of PyTorch, JAX or
    torchrun at first use. All ranks take equal steps: the last batches are split (`remainder="split"`) or
    left out (`"drop"`, which also drops a short batch), unless `remainder="uneven"`. `on_error="skip"` leaves
    out up to `max_errors` bad records in an epoch. `threads=0` reads on the calling thread.

    >>> from stoker import Sequences, from_arrays
    >>> reader = Reader(from_arrays(x=[np.arange(3), np.arange(1)]), Sequences(2), shuffle=False)
    >>> [batch["x"].data.tolist() for batch in reader]
    [[[0, 1, 2], [0, -100, -100]]]
    """

    def __init__(
        self,
        source: Source,
        packer: Packer,
        *,
        shuffle: bool = True,
        seed: int = 0,
        window_frames: int | None = None,
        threads: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        remainder: Remainder = "split",
        pad_values: Mapping[str, float] | None = None,
        to: Literal["numpy", "torch", "jax"] = "numpy",
        device: Any = None,
        on_error: Literal["raise", "skip"] = "raise",
        max_errors: int | None = 100,
    ) -> None:
        if not isinstance(source, Source):
            raise TypeError(f"expected a source, such as read_kaldi() returns; got {source!r:.60}")
        if not isinstance(packer, Packer):
            raise TypeError(
                f"expected a packer, such as Sequences(32) or Buckets(max_frames=20_000); got {packer!r}"
            )
        if remainder not in ("split", "drop", "uneven"):
            raise ValueError(f"{remainder=} must be 'split', 'drop' or 'uneven'")
        if on_error not in ("raise", "skip"):
            raise ValueError(f"{on_error=} must be 'raise' or 'skip'")
        window, skip = _at_least(1, window_frames=window_frames), on_error == "skip"
        self._source, self._streaming = source, is_streaming(source)
        self._options = Options(packer, bool(shuffle), operator.index(seed), window, remainder, skip)
        self._threads, self._max_errors = _at_least(0, threads=threads), _at_least(0, max_errors=max_errors)
        self._given = _at_least(0, rank=rank), _at_least(1, world_size=world_size)
        self._hand_over = hand_over(to, device)
        pad_values = _checked_padding(pad_values, source.streams) if pad_values else {}
        self._filler = Filler(pad_values, skip, self._hand_over)
        self._position = Position()
        self._pass: object | None = None  # The pass that began the epoch, if one has.
        self._finished = False  # Whether that pass has handed over the epoch's last batch.
        self._packed: Packed | None = None
        self._stretch: tuple[object, Stretch, Stretch] | None = None
        self.stats = Stats()
        if None not in self._given:
            ranks.resolve(*self._given)
        self._check_before_training(ranks.likely_world_size(self._given[1]))

    def _check_before_training(self, world_size: int) -> None:
        options = self._options
        if not self._streaming:
            packed = self._pack(0)
            self._check_limit(list(packed.faults.values()))
            packed.plan.schedule(0, world_size, options.remainder)
            self._fingerprint = checkpoint.fingerprint(options, packed)
            return
        self._fingerprint = checkpoint.fingerprint(options, None)
        if world_size > 1 and options.remainder == "split" and getattr(options.packer, "size", None) == 1:
            raise StokerError(f"batches of one cannot be split to give ranks equal steps. {UNEVEN_ADVICE}")

    @cached_property
    def _ranks(self) -> tuple[int, int]:
        rank, world_size = ranks.resolve(*self._given)
        log.info("reading as rank %d of %d", rank, world_size)
        return rank, world_size

    @property
    def rank(self) -> int:
        return self._ranks[0]

    @property
    def world_size(self) -> int:
        return self._ranks[1]

    @property
    def epoch(self) -> int:
        """The epoch in progress, or else the next one. The first is 0."""
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A position loaded for the same epoch stays."""
        if _at_least(0, epoch=epoch) != self.epoch or self._pass is not None:
            self._move_to(Position(operator.index(epoch)))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch handed over, as a few hundred bytes of JSON."""
        position = Position(self.epoch + 1) if self._finished else self._position
        return checkpoint.to_state(position, self._fingerprint)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a state, which any rank may have saved."""
        position = checkpoint.from_state(state, self._fingerprint)
        if not self._streaming and position.turns:
            self._stretches(position, ranks.likely_world_size(self._given[1]), 0)  # A refusal comes now.
        self._move_to(position)

    def __len__(self) -> int:
        """Return this rank's steps in a whole epoch: the one in progress, or else the next."""
        return self._indexed()[0].schedule.steps

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, k: int) -> Batch:
        """Return batch `k` of the epoch in progress, or else of the next one. The position does not move."""
        whole, rest = self._indexed()
        k = range(whole.schedule.steps)[operator.index(k)]
        skipped = whole.schedule.steps - rest.schedule.steps
        filled = whole.fill(self._filler, k) if k < skipped else rest.fill(self._filler, k - skipped)
        for error in filled.skipped.values():
            log.warning("skipped a bad record: %s", error)
        self._hand_over.deliver(filled.batch)
        return filled.batch

    def __iter__(self) -> Generator[Batch, None, None]:
        threads = max(default_threads(), urls.waiting_threads()) if self._threads is None else self._threads
        return self._run(lambda: prefetch(self._tasks(), threads))

    def __repr__(self) -> str:
        return f"<Reader of {self._options.packer}, epoch {self.epoch}>"

    def _move_to(self, position: Position) -> None:
        self._position, self._pass, self._finished = position, None, False

    def _pack(self, epoch: int) -> Packed:
        draw = Draw(self._options.seed, epoch)
        if self._packed is None or self._packed.records.draw != draw:
            self._packed = self._stretch = None  # Frees the old plan first.
            self._packed = pack(table_of(self._source, draw), self._options, draw)
        return self._packed

    def _stretches(self, position: Position, world_size: int, rank: int) -> tuple[Stretch, Stretch]:
        """Return the whole epoch, and what was left of it when this world size took over."""
        packed, remainder = self._pack(position.epoch), self._options.remainder
        earlier = position.turns_for(world_size)[:-1]
        key = (position.epoch, earlier, world_size, rank)
        if self._stretch is None or self._stretch[0] != key:
            plan = packed.plan
            for turn in earlier:
                plan = plan.after(turn, remainder)
            whole = Stretch(packed, packed.plan.schedule(rank, world_size, remainder))
            rest = (
                Stretch(packed, plan.schedule(rank, world_size, remainder, strict=False))
                if earlier
                else whole
            )
            self._stretch = key, whole, rest
        return self._stretch[1:]

    def _indexed(self) -> tuple[Stretch, Stretch]:
        if self._streaming:
            raise TypeError(
                "a reader of a pipe or stream has no length and no random access; iterate over it"
            )
        return self._stretches(self._position, self.world_size, self.rank)

    def _tasks(self) -> Generator[Callable[[], Done], None, None]:
        if not self._streaming:
            first = self._position.turns_for(self.world_size)[-1].steps
            yield from self._indexed()[1].from_step(first).tasks(self._filler)
            return
        with closing(
            stream_stretches(self._source, self._options, self._position, *self._ranks)
        ) as stretches:
            for stretch in stretches:
                yield from stretch.tasks(self._filler)

    def _run(self, start: Callable[[], Generator[Done, None, None]]) -> Generator[Batch, None, None]:
        """Hand over the batches of one pass, and keep the position and the statistics."""
        if self._pass is not None:
            self._move_to(Position(self.epoch + 1))
        this, stats, world_size = object(), Stats(), self.world_size
        began = resumed = time.perf_counter()
        self.stats, stretch, mine = stats, None, None
        try:
            with closing(start()) as results:
                for done in results:
                    if done.stretch is not stretch:
                        stretch = done.stretch
                        self._count_left_out(stretch)
                    last_step = stretch.schedule.all_steps - 1 if stretch.last else -1
                    for step, filled in enumerate(done.batches, done.first):
                        if filled.skipped:
                            self._count_skipped(filled.skipped.values())
                        self._hand_over.deliver(filled.batch)
                        self._position = position = self._position.advanced(world_size, 1, stretch.seen)
                        self._pass, self._finished, mine = this, step == last_step, this
                        stats._add(filled, began, resumed)
                        yield filled.batch
                        resumed = time.perf_counter()
                        if self._pass is not this or self._position is not position:
                            raise RuntimeError(
                                "the reader was moved or iterated anew while this pass was running"
                            )
                    if done.error:
                        raise done.error
                    behind = stretch.schedule.all_steps - max(stretch.schedule.steps, stretch.first)
                    if behind > 0 and done.first + len(done.batches) >= stretch.schedule.steps:
                        self._position = self._position.advanced(world_size, behind, stretch.seen)
            self._move_to(Position(self.epoch + 1))
        finally:
            if mine and self._pass is mine and self._finished:
                self._move_to(Position(self.epoch + 1))
            memory.release()

    def _count_left_out(self, stretch: Stretch) -> None:
        dropped = {f"dropped {unit}": count for unit, count in stretch.schedule.dropped.items()}
        self.stats.left_out += Counter({**stretch.packed.table.left_out, **dropped})
        self._count_skipped(stretch.packed.faults.values())

    def _count_skipped(self, errors: Iterable[FormatError]) -> None:
        known = {str(error) for error in self.stats.skipped}  # The frames of one record are in many batches.
        for error in errors:
            if str(error) not in known:
                log.warning("skipped a bad record: %s", error)
                self.stats.skipped.append(error)
                self.stats.left_out["bad"] += 1
        self._check_limit(self.stats.skipped)

    def _check_limit(self, errors: list[FormatError]) -> None:
        if self._max_errors is not None and len(errors) > self._max_errors:
            problem = f"{errors[-1].problem} That makes {len(errors)} bad records, above max_errors={self._max_errors}."
            raise FormatError(**{**vars(errors[-1]), "problem": problem})


def _at_least(lowest: int, **option: int | None) -> int | None:
    [(name, value)] = option.items()
    if value is not None and operator.index(value) < lowest:
        raise ValueError(f"{name}={value} must be at least {lowest}")
    return None if value is None else operator.index(value)


def _checked_padding(values: Mapping[str, float], streams: Mapping[str, Stream]) -> dict[str, float]:
    for name, value in values.items():
        if name not in streams or not streams[name].is_array:
            arrays = [name for name, stream in streams.items() if stream.is_array]
            raise ValueError(f"pad_values names {name!r}, but the streams that are padded are {arrays}")
        with np.errstate(all="ignore"):
            if streams[name].kind == "integer" and np.array(value).astype(streams[name].dtype) != value:
                raise ValueError(f"{name!r} is {streams[name].dtype}, which cannot hold the padding {value}")
    return dict(values)
