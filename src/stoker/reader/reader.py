"""`Reader`: epochs, positions and checkpoints over a source and a packer."""

import itertools
import logging
import operator
import os
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, Literal

import numpy as np

from stoker.core import memory
from stoker.core.batch import Batch
from stoker.core.checks import check_choice, check_count
from stoker.core.errors import StokerError
from stoker.core.extras import needs_extra
from stoker.core.seeds import EpochSeed
from stoker.core.stream import Stream
from stoker.core.threads import REMOTE_THREADS, default_threads
from stoker.plan.layout import Remainder
from stoker.plan.packers import Packer
from stoker.reader import ranks, wrappers
from stoker.reader.checkpoint import Position
from stoker.reader.epochs import Epochs
from stoker.reader.fill import Filler, Step
from stoker.reader.handover import hand_over
from stoker.reader.ordering import OrderOption
from stoker.reader.prefetch import prefetch
from stoker.reader.progress import Progress
from stoker.reader.ranks import Share
from stoker.reader.stats import Stats, check_max_errors
from stoker.reader.table_plan import PlanOptions
from stoker.reader.tasks import Task
from stoker.source.base import Source, check_source, is_single_pass

log = logging.getLogger("stoker")

Tasks = Callable[[Filler], Generator[Task, None, None]]
# Runs tasks on threads, or in worker processes, which start from the random key.
Runner = Callable[[Tasks, Filler, int], Generator[list[Step], None, None]]


class Reader:
    """Batches of a source, one epoch for each pass. Batch `k` depends only on the arguments and the epoch.

    `order="records"` shuffles the whole corpus. With `"blocks"`, a rank takes runs of neighbouring records, mixes
    a window of them at a time, and fetches the next window ahead. `"auto"` goes by blocks for remote files,
    Parquet, over 4 million records, and with `window_frames`, which sets the size of a window, or of a
    sequential source's buffer.

    `rank` and `world_size` default to those of PyTorch, JAX or torchrun at first use. All ranks take equal steps:
    some batches are split (`remainder="split"`), or the last are left out (`"drop"`, which also drops a short
    batch), unless `remainder="uneven"`. `on_error="skip"` leaves out up to `max_errors` bad records in an epoch.
    `threads=0` fills batches on the calling thread.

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
        order: OrderOption = "auto",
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
        check_source(source)
        if not isinstance(packer, Packer):
            raise TypeError(
                f"expected a packer, such as Sequences(32) or Buckets(max_frames=20_000); got {packer!r}"
            )
        check_choice("remainder", remainder, ("split", "drop", "uneven"))
        check_choice("order", order, ("auto", "records", "blocks"))
        check_choice("on_error", on_error, ("raise", "skip"))
        window, skip = _at_least(1, window_frames=window_frames), on_error == "skip"
        self._epochs = Epochs(
            source, PlanOptions(packer, bool(shuffle), operator.index(seed), window, remainder, skip, order)
        )
        self._threads, self._max_errors = _at_least(0, threads=threads), _at_least(0, max_errors=max_errors)
        self._given = _at_least(0, rank=rank), _at_least(1, world_size=world_size)
        self._hand_over = hand_over(to, device)
        pad_values = _checked_padding(pad_values, source.streams) if pad_values else {}
        self._filler = Filler(pad_values, skip, self._hand_over)
        self._progress = Progress()
        self._resolved: Share | None = None
        self._process = os.getpid()
        self.stats = Stats()
        if None not in self._given:
            ranks.resolve(*self._given)
        check_max_errors(self._epochs.check(ranks.for_counting(*self._given)), self._max_errors)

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
    def source(self) -> Source:
        return self._epochs.source

    @property
    def rank(self) -> int:
        return self._share.rank

    @property
    def world_size(self) -> int:
        return self._share.world_size

    @property
    def epoch(self) -> int:
        """The epoch in progress, or else the next one. The first is 0."""
        return self._progress.position.epoch

    @property
    def step(self) -> int:
        """The steps taken so far, over all epochs. After `set_epoch`, earlier epochs count as taken whole."""
        progress = self._progress
        if progress.step is None:
            share = ranks.for_counting(*self._given)
            earlier = (self._epochs.rank_plans(Position(epoch), share)[0] for epoch in range(self.epoch))
            progress.step = sum(plan.schedule.all_steps for plan in earlier)
            progress.step += sum(turn.steps for turn in progress.position.turns)
        return progress.step

    @property
    def steps_left(self) -> int:
        """The batches that this rank still gets in the epoch in progress, or else in the next one."""
        return self._epochs.steps_left(self._progress.position, ranks.for_counting(*self._given))

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A position loaded for the same epoch stays."""
        check_count("epoch", epoch)
        progress = self._progress
        progress.take_back_look()
        if progress.open_pass is not None and epoch == self.epoch + 1:
            progress.end_epoch()
        elif progress.open_pass is not None or epoch != self.epoch:
            progress.move_to(Position(operator.index(epoch)), None if epoch else 0)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch handed over, as a few hundred bytes of JSON."""
        return self._state(Position(self.epoch + 1) if self._progress.finished else self._progress.position)

    def _state(self, position: Position) -> dict[str, Any]:
        return {**self._epochs.to_state(position), "step": self._progress.step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a state, which any rank may have saved."""
        position, step = self._epochs.from_state(state), state.get("step")
        if not (step is None or (isinstance(step, int) and step >= 0)):
            raise StokerError(f"this is not a state from Reader.state_dict(): its step is {step!r:.60}")
        if position.turns and not self._epochs.sequential:  # A refusal comes now.
            self._epochs.rank_plans(position, ranks.for_counting(*self._given))
        self._progress.move_to(position, step)

    def __len__(self) -> int:
        """Return this rank's steps in a whole epoch: the one in progress, or else the next."""
        return self._epochs.rank_plans(self._progress.position, ranks.for_counting(*self._given))[
            0
        ].schedule.steps

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, k: int) -> Batch:
        """Return batch `k` of the epoch in progress, or else of the next one. The position does not move."""
        if wrappers.called_from(wrappers.PYTORCH_INDEXING):
            raise TypeError(wrappers.NO_DATA_LOADER)
        self._hand_over.begin()
        whole, rest = self._epochs.rank_plans(self._progress.position, self._share)
        k = range(whole.schedule.steps)[operator.index(k)]
        taken = whole.schedule.steps - rest.schedule.steps
        step = whole.fill(self._filler, k) if k < taken else rest.fill(self._filler, k - taken)
        for error in step.skipped:
            log.warning("skipped a bad record: %s", error)
        assert step.batch is not None
        return self._hand_over.deliver(step.batch)

    def __iter__(self) -> Generator[Batch, None, None]:
        return self._batches(self._on_threads)

    def steps(self, n: int) -> Generator[Batch, None, None]:
        """Yield batches from the present position, on through the epochs, until `step` is `n`.

        The next epoch's first batches are ready before this one ends.

        >>> from stoker import Sequences, from_arrays
        >>> reader = Reader(from_arrays(x=np.arange(4)), Sequences(2))
        >>> [(reader.epoch, reader.step) for _ in reader.steps(3)], len(list(reader.steps(5)))
        ([(0, 1), (0, 2), (1, 3)], 2)
        """
        return self._batches(self._on_threads, until=n)

    def __repr__(self) -> str:
        return f"<Reader of {self._epochs.options.packer}, epoch {self.epoch}>"

    def dataloader(
        self, workers: int, *, multiprocessing_context: Any = None, sized: bool = True
    ) -> "Loader":
        """Return the same batches, filled by worker processes. That gives slow Python functions more cores.

        The epoch, the position and the statistics stay in this reader. `multiprocessing_context` is as for
        PyTorch's `DataLoader`, such as "spawn". `sized=False` hides the length, for a trainer that would take
        every epoch to be as long as the first.
        """
        if _at_least(0, workers=workers) and is_single_pass(self._epochs.source):
            raise ValueError("each worker must open the source itself, but this one can be read only once")
        with needs_extra("torch"):
            from stoker.reader.workers import in_workers
        wrappers.load_trainer_modules()
        runner = partial(in_workers, workers, multiprocessing_context) if workers else self._on_threads
        return Loader(self, runner, sized=sized)

    def _on_threads(self, tasks: Tasks, filler: Filler, key: int) -> Generator[list[Step], None, None]:
        waits = self._epochs.waits_for_network(self._progress.position)
        threads = max(default_threads(), REMOTE_THREADS if waits else 0)
        return prefetch(tasks(filler), threads if self._threads is None else self._threads)

    def _refuse_data_loader(self) -> None:
        """Refuse to be wrapped where every worker would read the same, or where the batches are sharded again."""
        shared_by_workers = os.getpid() != self._process or self._given[0] is None
        if (shared_by_workers and wrappers.in_loader_worker()) or (
            self.world_size > 1 and wrappers.called_from(wrappers.ACCELERATE_SHARDING)
        ):
            raise TypeError(wrappers.NO_DATA_LOADER)

    def _batches(self, runner: Runner, *, until: int | None = None) -> Generator[Batch, None, None]:
        if self._progress.finished:  # A loop that counts its steps never asks for the batch after the last.
            self._progress.end_epoch()
        return self._pass(runner, _at_least(0, n=until))

    def _pass(self, runner: Runner, until: int | None) -> Generator[Batch, None, None]:
        """Hand over the batches of one epoch, or up to step `until`, and keep the position and the statistics."""
        self._refuse_data_loader()
        self._hand_over.begin()
        progress, share, this_pass = self._progress, self._share, object()
        if until is None:
            progress.begin_pass(share.world_size)
        else:
            progress.take_back_look()
            if self.step >= until:
                return
        tasks = partial(self._epochs.tasks, progress.position, share, runs_on=until is not None)
        self.stats, epoch = Stats(), self.epoch
        key = int(EpochSeed(self._epochs.options.seed, epoch).key("workers"))
        self._filler.span = 1  # The first batch comes at once.
        began = asked = time.perf_counter()
        try:
            with closing(runner(tasks, self._filler, key)) as results:
                for step in itertools.chain.from_iterable(results):
                    if step.error:
                        raise step.error
                    if epoch != self.epoch:
                        self.stats, epoch, began = Stats(), self.epoch, asked
                    if step.skipped or step.left_out:
                        self.stats._report(step, self._max_errors)
                    batch = None if step.batch is None else self._hand_over.deliver(step.batch)
                    progress.advance(step, share.world_size, this_pass)
                    if batch is not None:
                        if until is not None:
                            progress.before_look = None
                        self.stats._add(step, began, asked)
                        yield batch
                        asked = time.perf_counter()
                        if progress.open_pass is not this_pass:
                            if step.last and until is None:
                                return
                            raise RuntimeError(
                                "the reader was moved or iterated anew while this pass was running"
                            )
                    if step.last:
                        if until is not None and not progress.position.turns:
                            raise StokerError(f"epoch {epoch} has no steps, so step {until} is never reached")
                        progress.end_epoch()
                    if until is not None and self.step >= until:
                        return
        finally:
            if progress.open_pass is this_pass and progress.finished:
                progress.end_epoch()
            elif progress.open_pass is this_pass and until is not None:
                progress.move_to(progress.position, progress.step)  # Whatever comes next goes on from here.
            memory.release()


class Loader:
    """A reader's batches from worker processes. It is no `DataLoader`, so no framework shards it again."""

    def __init__(self, reader: Reader, runner: Runner, *, sized: bool) -> None:
        self.reader, self._runner, self._sized = reader, runner, sized

    def __iter__(self) -> Generator[Batch, None, None]:
        return self.reader._batches(self._runner)

    def steps(self, n: int) -> Generator[Batch, None, None]:
        """As `Reader.steps`. The workers live through all its epochs."""
        return self.reader._batches(self._runner, until=n)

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


def reader_of(loader: Reader | Loader) -> Reader:
    return loader.reader if isinstance(loader, Loader) else loader


def state_within_epoch(reader: Reader) -> dict[str, Any]:
    """Return the state for a trainer that resumes in the same epoch after its last batch, with none left."""
    return reader._state(reader._progress.position)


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
