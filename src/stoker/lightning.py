"""Readers under Lightning's `Trainer`, which loads this through its `callbacks_factory` entry point.

Left alone, Lightning takes every epoch to be as long as the first, and loads a loader's state on some resumes
only. It has no public way to change either, so this module wraps its data sources and sets its counts.
tests/training/test_lightning.py fails if those internals change.
"""

import functools
import importlib
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stoker.core.batch import Batch
    from stoker.reader.reader import Loader, Reader


class _WrappedLoader:
    """What Lightning gets in place of a reader or its loader."""

    def __init__(self, loader: "Reader | Loader") -> None:
        from stoker.reader.reader import reader_of

        self.loader, self.reader = loader, reader_of(loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True


class _ValidationLoader(_WrappedLoader):
    """Always the same epoch, whose length Lightning has noted."""

    def __iter__(self) -> Iterator["Batch"]:
        epoch = vars(self).setdefault("first_epoch", self.reader.epoch)
        self.reader.set_epoch(epoch)
        return iter(self.loader)


class _TrainingLoader(_WrappedLoader):
    def __init__(self, loader: "Reader | Loader", trainer: Any) -> None:
        super().__init__(loader)
        self.trainer, self.loop = trainer, trainer.fit_loop
        self.trained_epoch = -1
        self.length: int | None = None
        self.before_last: Mapping[str, Any] | None = None  # The state before a batch that was taken early.
        self.before_step: Mapping[str, Any] | None = None  # And before the one that is being trained on.
        self.reader.set_epoch(self.reader.state_dict()["epoch"])  # Whatever was looked at comes again.
        try:
            self.sized = len(loader) >= 0
        except TypeError:
            self.sized = False

    @property
    def sampler(self) -> "_TrainingLoader":
        """Lightning announces each epoch to `sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        progress, ending = self.loop.epoch_loop.batch_progress, self.loop.restarted_on_epoch_end
        if ending:
            self.loop.epoch_progress.increment_completed()
            self.loop.reset_restart_stage()
        if ending or (progress.is_last_batch and not self.loop.restarted_mid_epoch):
            self.loop.epoch_loop.restarting = False  # With max_steps, it would train on in the ended epoch.
            self.loop.epoch_loop.reset_restart_stage()
        # Never back: a new Trainer counts from 0, whatever the reader has loaded.
        own = self.state_dict()["epoch"]
        due = max(epoch, self.trained_epoch + 1, own)
        if self.before_last is None:
            self.reader.set_epoch(due)
        elif due > own:
            self.before_last = None
            self.reader.set_epoch(due)
            iter(self.loop._data_fetcher)  # It holds a batch of the old epoch.
        if not self.loop.epoch_loop.restarting:
            self._resize(0)
        else:  # Lightning tells from the counts of the interrupted epoch where to go on.
            self._resize(progress.current.ready, ended=progress.is_last_batch)

    def _resize(self, counted: int, *, ended: bool = False) -> None:
        if not self.sized:
            return
        trainer, combined = self.trainer, self.loop._combined_loader
        taken = sum(steps for _, steps in self.reader.state_dict()["steps"])
        self.length = counted if ended else min(counted, taken) + self.reader.steps_left
        limit = trainer.limit_train_batches
        limit = min(limit, self.length) if isinstance(limit, int) else int(limit * self.length)
        combined.limits[combined.flattened.index(self)] = counted if ended else max(limit, 1)
        if math.isfinite(self.loop.max_batches):
            self.loop.max_batches = self.loop._data_fetcher.length = len(combined)
            if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
                trainer.val_check_batch = max(int(len(combined) * trainer.val_check_interval), 1)

    def __len__(self) -> int:
        return len(self.loader) if self.length is None else self.length

    def __iter__(self) -> Iterator["Batch"]:
        if self.before_last is not None:
            self.load_state_dict(self.before_last)
        counted = self.loop.epoch_loop.batch_progress.current.ready
        if self.loop.epoch_loop.restarting:
            self._resize(counted)
        # Without a length, Lightning takes each batch a step early, to learn which is the last.
        fetcher, state = self.loop._data_fetcher, self.reader.state_dict()
        early = fetcher.length is None and hasattr(fetcher, "prefetch_batches")
        self.before_step = state
        for taken, batch in enumerate(self.loader):
            if taken >= early:
                self.trained_epoch = self.reader.epoch
            if early:
                self.before_last, state = state, self.reader.state_dict()
            yield batch
            self.before_step = self.state_dict()
        self.before_last = None

    def state_dict(self) -> Mapping[str, Any]:
        counts = self.loop.epoch_loop.batch_progress.current
        if self.before_step and counts.ready > counts.processed:  # An exception has ended the step.
            return self.before_step
        return self.before_last or self.reader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.before_last = self.before_step = None
        self.reader.load_state_dict(state)


def _wrapped(loaders: Any, wrap: Callable[[Any], _WrappedLoader]) -> Any:
    """Return a loader, or a collection or `CombinedLoader` of them, with ours wrapped."""
    ours = sys.modules.get("stoker.reader.reader")
    if ours is None:
        return loaders
    if isinstance(loaders, ours.Reader | ours.Loader):
        return wrap(loaders)
    if type(loaders) is dict:
        return {name: _wrapped(loader, wrap) for name, loader in loaders.items()}
    if type(loaders) in (list, tuple):
        return type(loaders)(_wrapped(loader, wrap) for loader in loaders)
    if type(loaders).__name__ == "CombinedLoader":
        bare = [each.loader if isinstance(each, _WrappedLoader) else each for each in loaders.flattened]
        loaders.flattened = _wrapped(bare, wrap)
    return loaders


class _Hooks:
    """The methods of the callback, for either of Lightning's two packages."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.saved: list[Mapping[str, Any]] = []
        self.wrappers: dict[int, _TrainingLoader] = {}
        for source, wrap in self._sources(trainer):
            source.dataloader = functools.partial(_requested, source, wrap)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        for source, _ in self._sources(trainer):
            vars(source).pop("dataloader", None)
        vars(self).clear()

    def _sources(self, trainer: Any) -> list[tuple[Any, Callable[[Any], _WrappedLoader]]]:
        loop = trainer.fit_loop
        training = functools.partial(self._training, trainer)
        return [(loop._data_source, training), (loop.epoch_loop.val_loop._data_source, _ValidationLoader)]

    def _training(self, trainer: Any, loader: "Reader | Loader") -> _TrainingLoader:
        known = self.wrappers.get(id(getattr(loader, "reader", loader)))
        if known is not None:  # Loaders are reloaded every few epochs.
            known.loader = loader
            return known
        wrapper = _TrainingLoader(loader, trainer)
        self.wrappers[id(wrapper.reader)] = wrapper
        if self.saved:
            wrapper.load_state_dict(self.saved.pop(0))
        return wrapper

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Mapping[str, Any]) -> None:
        loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        self.saved = [state for state in loop.get("combined_loader", []) if {"plan", "steps"} <= set(state)]
        if self.saved:
            _reopen(checkpoint["loops"]["fit_loop"], inside_epoch=any(state["steps"] for state in self.saved))
        for wrapper in list(self.wrappers.values())[: len(self.saved)]:  # Some strategies restore this late.
            wrapper.load_state_dict(self.saved.pop(0))
            iter(trainer.fit_loop._data_fetcher)


def _reopen(progress: Mapping[str, Any], *, inside_epoch: bool) -> None:
    """Correct a checkpoint's counts for a step that failed, or an epoch that `max_steps` or `max_time` cut."""
    batches = progress["epoch_loop.batch_progress"]
    if batches["current"]["ready"] > batches["current"]["processed"]:
        batches["is_last_batch"] = False
        for counts in batches["total"], batches["current"]:
            counts.update(dict.fromkeys(counts, counts["completed"]))
    if inside_epoch and not batches["is_last_batch"]:
        for counts in progress["epoch_progress"].values():
            for stage in ("processed", "completed"):
                counts[stage] = min(counts[stage], counts["ready"] - 1)


def _requested(source: Any, wrap: Callable[[Any], _WrappedLoader]) -> Any:
    return _wrapped(type(source).dataloader(source), wrap)


@functools.cache
def _callback_class(package: str) -> type:
    callback = importlib.import_module(package).Callback
    return type("StokerReaders", (_Hooks, callback), {"__reduce__": lambda _: (_callback, (package,))})


def _callback(package: str) -> Any:
    return _callback_class(package)()


for_lightning = functools.partial(_callback, "lightning.pytorch")
for_pytorch_lightning = functools.partial(_callback, "pytorch_lightning")
