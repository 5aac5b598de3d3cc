"""`Reader`: epochs, positions and checkpoints over a source and a packer."""

import logging
import operator
import os
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, Literal

import numpy as np

from stoker.core import memory, urls
from stoker.core.batch import Batch
from stoker.core.checks import check_choice, check_count
from stoker.core.errors import FormatError, StokerError, amended
from stoker.core.extras import needs_extra
from stoker.core.stream import Stream
from stoker.core.threads import default_threads
from stoker.plan.layout import Remainder
from stoker.plan.packers import Packer
from stoker.plan.sharing import UNEVEN_ADVICE
from stoker.reader import checkpoint, ranks
from stoker.reader.checkpoint import Position
from stoker.reader.epochs import Epochs
from stoker.reader.handover import hand_over
from stoker.reader.lightning import Expected, Sampler
from stoker.reader.packing import Options
from stoker.reader.prefetch import prefetch
from stoker.reader.ranks import Share
from stoker.reader.stats import Stats
from stoker.reader.tasks import Done, Filler
from stoker.source.base import Source, is_single_pass

log = logging.getLogger("stoker")

_NO_DATA_LOADER = (
    "a Reader makes its own batches, and inside a DataLoader it would repeat records or their order, or lose "
    "some. Iterate over the reader itself, or over reader.dataloader(workers=N)."
)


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
        check_choice("remainder", remainder, ("split", "drop", "uneven"))
        check_choice("on_error", on_error, ("raise", "skip"))
        window, skip = _at_least(1, window_frames=window_frames), on_error == "skip"
        self._epochs = Epochs(
            source, Options(packer, bool(shuffle), operator.index(seed), window, remainder, skip)
        )
        self._threads, self._max_errors = _at_least(0, threads=threads), _at_least(0, max_errors=max_errors)
        self._given = _at_least(0, rank=rank), _at_least(1, world_size=world_size)
        self._hand_over = hand_over(to, device)
        pad_values = _checked_padding(pad_values, source.streams) if pad_values else {}
        self._filler = Filler(pad_values, skip, self._hand_over)
        self._position = Position()
        self._pass: object | None = None  # The pass that began the epoch, if one has.
        self._finished = False  # Whether that pass has handed over the epoch's last batch.
        self._before = self._position  # Where that pass was before the batch that it handed over last.
        self._looks_ahead = False  # Whether the loop holds that batch back for its next step.
        self._resolved: Share | None = None
        self._process = os.getpid()
        self.stats = Stats()
        self._expected = Expected()
        if None not in self._given:
            ranks.resolve(*self._given)
        self._check_before_training(ranks.likely_world_size(self._given[1]))

    def _check_before_training(self, world_size: int) -> None:
        options = self._epochs.options
        if not self._epochs.sequential:
            packed = self._epochs.packed(0)
            self._check_limit(list(packed.faults.values()))
            packed.plan.schedule(0, world_size, options.remainder)
            self._fingerprint = checkpoint.fingerprint(options, packed)
            return
        self._fingerprint = checkpoint.fingerprint(options, None)
        if world_size > 1 and options.remainder == "split" and getattr(options.packer, "size", None) == 1:
            raise StokerError(f"batches of one cannot be split to give ranks equal steps. {UNEVEN_ADVICE}")

    @property
    def _share(self) -> Share:
        # A reader that seemed alone asks again: the ranks may be started after its first use, from copies of it.
        if self._resolved is None or self._resolved.world_size == 1:
            share = ranks.resolve(*self._given)
            if share != self._resolved:
                log.info("reading as rank %d of %d", *share)
            self._resolved = share
        return self._resolved

    @property
    def batch_sampler(self) -> Sampler:
        """For Lightning, which keeps the reader's epoch in step with its own through this."""
        return Sampler(self, sized=True)

    @property
    def rank(self) -> int:
        return self._share.rank

    @property
    def world_size(self) -> int:
        return self._share.world_size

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
        if self._looks_ahead and self._pass is not None:
            position = self._before
        return checkpoint.to_state(position, self._fingerprint)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a state, which any rank may have saved."""
        position = checkpoint.from_state(state, self._fingerprint)
        if position.turns and not self._epochs.sequential:  # A refusal comes now.
            self._epochs.dealt(position, Share(self._given[0] or 0, ranks.likely_world_size(self._given[1])))
        self._move_to(position)

    def __len__(self) -> int:
        """Return this rank's steps in a whole epoch: the one in progress, or else the next."""
        return self._epochs.dealt(self._position, self._share)[0].schedule.steps

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, k: int) -> Batch:
        """Return batch `k` of the epoch in progress, or else of the next one. The position does not move."""
        if ranks.called_from("torch.utils.data._utils.fetch"):
            raise TypeError(_NO_DATA_LOADER)
        self._hand_over.begin()
        whole, rest = self._epochs.dealt(self._position, self._share)
        k = range(whole.schedule.steps)[operator.index(k)]
        skipped = whole.schedule.steps - rest.schedule.steps
        filled = whole.fill(self._filler, k) if k < skipped else rest.fill(self._filler, k - skipped)
        for error in filled.skipped.values():
            log.warning("skipped a bad record: %s", error)
        return self._hand_over.deliver(filled.batch)

    def __iter__(self) -> Generator[Batch, None, None]:
        threads = max(default_threads(), urls.waiting_threads()) if self._threads is None else self._threads
        return self._new_pass(
            lambda: prefetch(self._epochs.tasks(self._position, self._share, self._filler), threads)
        )

    def __repr__(self) -> str:
        return f"<Reader of {self._epochs.options.packer}, epoch {self.epoch}>"

    def dataloader(
        self, workers: int, *, multiprocessing_context: Any = None, sized: bool = True
    ) -> "Loader":
        """Return the same batches, filled by worker processes. That gives slow Python functions more cores.

        The epoch, the position and the statistics stay in this reader. `multiprocessing_context` is as for
        PyTorch's `DataLoader`, such as "spawn", for which the source and its functions must pickle. `sized=False`
        hides the length, for a trainer that would take every epoch to be as long as the first.
        """
        if _at_least(0, workers=workers) and is_single_pass(self._epochs.source):
            raise ValueError("each worker must open the stream itself, but this one can be read only once")
        with needs_extra("torch"):
            from stoker.reader.workers import results_from_workers

        start = partial(self._start, results_from_workers, workers, multiprocessing_context)
        return Loader(self, partial(self._new_pass, start) if workers else self.__iter__, sized)

    def _start(
        self, results: Callable[..., Generator[Done, None, None]], *options: Any
    ) -> Generator[Done, None, None]:
        return results(self._epochs, self._position, self._share, self._filler, *options)

    def _refuse_data_loader(self) -> None:
        """Refuse to be wrapped where every worker would read the same, or where the batches are dealt again."""
        shared_by_workers = os.getpid() != self._process or self._given[0] is None
        if (shared_by_workers and ranks.in_loader_worker()) or (
            self.world_size > 1 and ranks.called_from("accelerate.data_loader")
        ):
            raise TypeError(_NO_DATA_LOADER)

    def _new_pass(self, start: Callable[[], Generator[Done, None, None]]) -> Generator[Batch, None, None]:
        if self._finished:  # A loop that counts its steps never asks for the batch after the last.
            self._move_to(Position(self.epoch + 1))
        return self._run(start)

    def _move_to(self, position: Position) -> None:
        self._position, self._pass, self._finished = position, None, False

    def _run(self, start: Callable[[], Generator[Done, None, None]]) -> Generator[Batch, None, None]:
        """Hand over the batches of one pass, and keep the position and the statistics."""
        self._refuse_data_loader()
        self._hand_over.begin()
        if self._pass is not None:
            self._move_to(Position(self.epoch + 1))
        this, world_size, number = object(), self.world_size, -1
        began = resumed = time.perf_counter()
        self.stats = Stats()
        try:
            with closing(start()) as results:
                for outline, first, batches, error in results:
                    if outline.number != number:
                        number = outline.number
                        self.stats.left_out += Counter(outline.left_out)
                        self._count_skipped(outline.faults)
                    last_step = outline.steps - 1 if outline.last and not outline.idle_steps else -1
                    for step, filled in enumerate(batches, first):
                        if filled.skipped:
                            self._count_skipped(filled.skipped.values())
                        batch, self._before = self._hand_over.deliver(filled.batch), self._position
                        self._position = self._position.advanced(world_size, 1, outline.seen)
                        self._pass, self._finished = this, step == last_step
                        self.stats._add(filled, began, resumed)
                        yield batch
                        resumed = time.perf_counter()
                        if self._pass is not this:
                            if step == last_step:
                                return
                            raise RuntimeError(
                                "the reader was moved or iterated anew while this pass was running"
                            )
                    if error:
                        raise error
                    if outline.idle_steps and first + len(batches) >= outline.steps:
                        self._position = self._position.advanced(world_size, outline.idle_steps, outline.seen)
            self._move_to(Position(self.epoch + 1))
            self._looks_ahead = False
        finally:
            if self._pass is this and self._finished:
                self._move_to(Position(self.epoch + 1))
            memory.release()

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
            raise amended(errors[-1], problem=problem)


class Loader:
    """A reader's batches from worker processes. It is no `DataLoader`, so no framework shards it again."""

    def __init__(self, reader: Reader, batches: Callable[[], Iterator[Batch]], sized: bool) -> None:
        self.reader, self._batches, self._sized = reader, batches, sized
        self.batch_sampler = Sampler(reader, sized=sized)

    def __iter__(self) -> Iterator[Batch]:
        return self._batches()

    def __len__(self) -> int:
        if not self._sized:
            raise TypeError("this loader was made with sized=False; ask its reader for the length")
        return len(self.reader)

    def __getitem__(self, k: int) -> Batch:
        return self.reader[k]

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        self.reader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self.reader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reader.load_state_dict(state)


def _at_least(lowest: int, **option: int | None) -> int | None:
    [(name, value)] = option.items()
    if value is not None:
        check_count(name, value, lowest)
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
