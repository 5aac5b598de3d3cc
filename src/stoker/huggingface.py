"""Hugging Face's `Trainer` and `Seq2SeqTrainer`, with readers for their datasets.

`transformers` takes every epoch to be as long as the first, and resumes by counting batches. It has no public
way to change that, so this overrides `_run_epoch` and `_init_training_state`. tests/training/test_huggingface.py
fails if they change.
"""

import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeGuard

from stoker.core.batch import Batch
from stoker.core.errors import StokerError
from stoker.core.extras import needs_extra
from stoker.core.strings import Strings
from stoker.reader.reader import Loader, Reader, reader_of
from stoker.source.base import is_sequential, table_of

with needs_extra("huggingface"):
    import numpy as np
    import torch
    import transformers
    from accelerate.utils import gather_object, recursively_apply
    from transformers.trainer_utils import get_last_checkpoint

__all__ = ["Seq2SeqTrainer", "Trainer"]

_KEY = "stoker"  # In `trainer_state.json`, among the callbacks' states.


class _CollatedLoader:
    """The model's arguments for each batch of a reader."""

    def __init__(self, loader: Reader | Loader, collate: Callable[[Batch], Any]) -> None:
        self.loader, self.reader, self.collate = loader, reader_of(loader), collate

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return map(self.arguments, self.loader)

    def arguments(self, batch: Batch) -> Any:
        return self.collate(
            batch.map_arrays(lambda x: torch.from_numpy(x) if isinstance(x, np.ndarray) else x)
        )


class _EvaluationLoader(_CollatedLoader):
    """One epoch in equal steps on all ranks, whose rows are gathered whatever their numbers."""

    def __init__(self, loader: Reader | Loader, collate: Callable[[Batch], Any], trainer: Any) -> None:
        super().__init__(loader, collate)
        self.accelerator, self.repeats = trainer.accelerator, trainer.args.eval_batch_size
        self.ids: list[str] = []  # Of all rows gathered so far.
        self.rows: list[list[str]] = []  # The ids of this step on each rank. A row with "" does not count.
        self.own_rows, self.last = 0, False

    def __iter__(self) -> Iterator[Any]:
        epoch, self.ids = self.reader.epoch, []
        self.reader.set_epoch(epoch)
        ranks = gather_object([self.reader.rank])
        # Model-parallel ranks read the same rows, and only the first of them counts.
        counts = ranks.index(self.reader.rank) == self.accelerator.process_index
        with closing(iter(self.loader)) as batches:
            following, self.last = next(batches, None), False
            while not self.last:
                batch, following = following, next(batches, None)
                own = batch.ids if batch is not None and counts else []
                self.rows, more = map(list, zip(*gather_object([(own, following is not None)]), strict=True))
                self.last = not any(more)
                if not any(self.rows):
                    continue
                if not all(self.rows):  # A step may need all ranks, so one without records repeats another's.
                    offered = gather_object([batch if own else None])
                    if batch is None or not batch.ids:
                        batch = next(each for each in offered if each is not None)
                assert batch is not None
                self.ids += [key for ids in self.rows for key in ids if key]
                self.own_rows = len(batch.ids)
                yield self.arguments(batch)
        self.reader.set_epoch(epoch)

    def gather(self, values: Any) -> Any:
        return recursively_apply(self._gather, values)

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor:
        if len(tensor) not in (self.own_rows, self.own_rows * self.repeats):  # The loop repeats losses.
            raise ValueError(
                f"expected a result for each of {self.own_rows} rows, but got {tuple(tensor.shape)}"
            )
        most = max(map(len, self.rows))
        padded, kept = tensor.new_zeros((most, *tensor.shape[1:])), min(self.own_rows, most)
        padded[:kept] = tensor[:kept]
        real = [bool(key) for ids in self.rows for key in (*ids, *[""] * (most - len(ids)))]
        gathered: torch.Tensor = self.accelerator.gather(padded)
        return gathered[torch.tensor(real, device=gathered.device)]

    def in_order(self, values: Any) -> Any:
        """Return arrays with a row for each of `ids` in the order of the source, if it has one."""
        source = self.reader.source
        if is_sequential(source):
            return values
        order = np.argsort(table_of(source).ids.find(Strings.of(self.ids)), kind="stable")
        return recursively_apply(lambda x: x[order], values, test_type=lambda x: isinstance(x, np.ndarray))


def _streams(batch: Batch) -> dict[str, Any]:
    return {name: data for name, (data, _) in batch.items()}


def _is_ours(dataset: object) -> TypeGuard[Reader | Loader]:
    return isinstance(dataset, Reader | Loader)


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` that also takes readers as its datasets, and keeps the position in checkpoints.

    `data_collator` turns a `Batch` of tensors into the model's arguments. By default each stream's data is the
    argument of that name. Predictions come in the order of the source, and `prediction_ids` names their rows.
    """

    compute_metrics: Any
    prediction_step: Any
    prediction_ids: Sequence[str] = ()
    _first_epoch: int | None = None  # The reader's epoch that is the trainer's epoch 0.
    _steps_done = 0

    def _collator(self) -> Any:
        unset = self.data_collator is transformers.default_data_collator
        return (
            _streams
            if unset or type(self.data_collator) is transformers.DataCollatorWithPadding
            else self.data_collator
        )

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        if _is_ours(self.train_dataset):
            folder = resume_from_checkpoint
            self._position_reader(get_last_checkpoint(self.args.output_dir) if folder is True else folder)
        return super().train(resume_from_checkpoint, *args, **options)

    def _position_reader(self, folder: str | None) -> None:
        reader = reader_of(self.train_dataset)
        if not folder:
            if self._first_epoch is None:
                self._first_epoch = reader.state_dict()["epoch"]
            reader.set_epoch(self._first_epoch)
            self._steps_done = 0
            return
        state = transformers.TrainerState.load_from_json(os.path.join(folder, "trainer_state.json"))
        if (saved := state.stateful_callbacks.get(_KEY)) is None:
            raise StokerError(
                f"{folder} holds no reader's position, since another Trainer wrote it. Load the model from it, "
                "and train without resume_from_checkpoint."
            )
        self._first_epoch, self._steps_done = saved["first_epoch"], state.global_step
        if self.args.ignore_data_skip:
            reader.set_epoch(saved["reader"]["epoch"])  # The epoch starts again, but the run gets no longer.
            self._steps_done -= self._updates_in_epoch(saved["reader"])
        else:
            reader.load_state_dict(saved["reader"])

    def get_train_dataloader(self) -> Any:
        if not _is_ours(self.train_dataset):
            return super().get_train_dataloader()
        replicas = self.args.world_size // self.get_tp_size() // self.get_cp_size() // self.get_sp_size()
        if (world_size := reader_of(self.train_dataset).world_size) != replicas:
            raise ValueError(
                f"the model has {replicas} copies, but the reader has {world_size=}. Give it the rank and the "
                "world size among the copies."
            )
        return _CollatedLoader(self.train_dataset, self._collator())

    def num_examples(self, dataloader: Any) -> int:
        return (
            len(dataloader.reader.source)
            if isinstance(dataloader, _CollatedLoader)
            else int(super().num_examples(dataloader))
        )

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        epochs, *others, max_steps = super().set_initial_training_values(args, dataloader)
        if not isinstance(dataloader, _CollatedLoader):
            return epochs, *others, max_steps
        if args.max_steps > 0:
            return sys.maxsize, *others, max_steps
        reader, first, max_steps = dataloader.reader, self._first_epoch or 0, self._steps_done
        state = reader.state_dict()
        for epoch in range(reader.epoch - first, epochs):
            reader.set_epoch(first + epoch)
            unused = int(self._updates(len(reader)) * max(epoch + 1 - args.num_train_epochs, 0))
            max_steps += max(self._updates(reader.steps_left) - unused, 0)
        reader.load_state_dict(state)
        return epochs, *others, max_steps

    def _updates(self, batches: int) -> int:
        return math.ceil(batches / int(self.args.gradient_accumulation_steps))

    def _updates_in_epoch(self, state: Mapping[str, Any]) -> int:
        return self._updates(sum(steps for _, steps in state["steps"]))

    def _init_training_state(
        self, max_steps: int, per_epoch: int, epochs: int, *args: Any
    ) -> tuple[int, int]:
        """Return the first epoch to train, and the batches to skip in it."""
        epoch, batches = super()._init_training_state(max_steps, per_epoch, epochs, *args)
        if not _is_ours(self.train_dataset):
            return epoch, batches
        if self.state.global_step >= max_steps:  # The loop looks at the limit only after a step.
            return epochs, 0
        return reader_of(self.train_dataset).epoch - (self._first_epoch or 0), 0

    def _run_epoch(self, *, epoch: int, train_dataloader: Any, **options: Any) -> None:
        if isinstance(train_dataloader, _CollatedLoader):
            reader, accumulated = train_dataloader.reader, self.args.gradient_accumulation_steps
            reader.set_epoch((self._first_epoch or 0) + epoch)
            done = self._updates_in_epoch(reader.state_dict()) * accumulated
            done *= options["resume_from_checkpoint"] is not None
            if is_sequential(reader.source):  # `state.epoch` counts it as long as the run, also when resumed.
                due = (self.state.max_steps - self.state.global_step) * accumulated
                left = max(options["steps_in_epoch"] - done, due)
            else:
                left = reader.steps_left
            if len(set(gather_object([left]))) > 1:
                raise ValueError(
                    'the ranks would take unequal steps and hang; train without remainder="uneven"'
                )
            options["steps_trained_in_current_epoch"], options["steps_in_epoch"] = done, done + left
            options["num_update_steps_per_epoch"] = self._updates(done + left)
        super()._run_epoch(epoch=epoch, train_dataloader=train_dataloader, **options)

    def get_resumed_dataloader(self, dataloader: Any, *args: Any) -> Any:
        return (
            dataloader
            if isinstance(dataloader, _CollatedLoader)
            else super().get_resumed_dataloader(dataloader, *args)
        )

    def _save_checkpoint(self, *args: Any, **options: Any) -> None:
        if _is_ours(self.train_dataset):
            saved = {"reader": self.train_dataset.state_dict(), "first_epoch": self._first_epoch}
            self.state.stateful_callbacks[_KEY] = saved
        super()._save_checkpoint(*args, **options)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        return (
            self.get_test_dataloader(dataset)
            if _is_ours(dataset)
            else super().get_eval_dataloader(eval_dataset)
        )

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not _is_ours(test_dataset):
            return super().get_test_dataloader(test_dataset)
        if (
            self.is_in_train
            and _is_ours(self.train_dataset)
            and reader_of(test_dataset) is reader_of(self.train_dataset)
        ):
            raise ValueError("evaluation would move the training reader; make a second Reader of the source")
        return _EvaluationLoader(test_dataset, self._collator(), self)

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(dataloader, _EvaluationLoader):
            return super().evaluation_loop(dataloader, *args, **options)
        compute, predict, ordered = (
            self.compute_metrics,
            self.prediction_step,
            self.args.eval_do_concat_batches,
        )

        def metrics(prediction: Any, **batchwise: bool) -> Any:
            if batchwise:
                return compute(prediction, compute_result=dataloader.last)
            if ordered:
                vars(prediction).update(dataloader.in_order(vars(prediction)))
            return compute(prediction)

        def step(*args: Any, **options: Any) -> tuple[Any, ...]:
            loss, *others = predict(*args, **options)
            return loss if loss is None else loss.mean().repeat(dataloader.own_rows), *others

        self.gather_function, self.prediction_step = dataloader.gather, step
        self.compute_metrics = compute and metrics
        try:
            output = super().evaluation_loop(dataloader, *args, **options)
        finally:
            self.compute_metrics = compute
            del self.prediction_step
        results = output.predictions, output.label_ids, np.array(dataloader.ids)
        predictions, labels, ids = dataloader.in_order(results) if ordered else results
        self.prediction_ids = ids.tolist()
        return output._replace(predictions=predictions, label_ids=labels, num_samples=len(ids))


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """A `transformers.Seq2SeqTrainer` that also takes readers, as `Trainer` does."""
