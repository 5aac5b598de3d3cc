"""What a Lightning `Trainer` needs of a loader that is no `DataLoader`."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stoker.reader.reader import Reader

log = logging.getLogger("stoker")


@dataclass
class Expected:
    """The steps that Lightning takes every epoch to have, which are those of its first."""

    steps: int | None = None
    warned: bool = False


class Sampler:
    """Lightning announces each of its epochs to `loader.batch_sampler.sampler.set_epoch`.

    That is all that a loader learns of a checkpoint from the end of an epoch: its own state is not loaded then.
    """

    def __init__(self, reader: "Reader", *, sized: bool) -> None:
        self._reader, self._sized = reader, sized and not reader._epochs.sequential

    @property
    def sampler(self) -> "Sampler":
        return self

    def set_epoch(self, epoch: int) -> None:
        reader = self._reader
        if epoch > reader.epoch:  # Never back: a new Trainer counts from 0, whatever the reader has loaded.
            if self._sized or reader._pass is None:
                reader.set_epoch(epoch)
            elif not reader._looks_ahead:
                log.warning(
                    "Lightning began epoch %d with the order of epoch %d. Keep the reader's state in a DataModule.",
                    epoch,
                    reader.epoch,
                )
        # Without a length, Lightning takes each batch a step early to learn which is the last.
        reader._looks_ahead = not self._sized
        if self._sized and not reader._expected.warned:
            self._check_steps()

    def _check_steps(self) -> None:
        reader, expected = self._reader, self._reader._expected
        _, rest = reader._epochs.dealt(reader._position, reader._share)
        earlier = reader._position.turns_for(reader.world_size)[:-1]
        steps = sum(turn.steps for turn in earlier) + rest.schedule.steps
        expected.steps = expected.steps or len(reader)
        if steps != expected.steps:
            expected.warned = True
            log.warning(
                "this epoch has %d steps, but Lightning counts on %d, so it may leave out batches or a "
                "validation. Give it reader.dataloader(workers=0, sized=False).",
                steps,
                expected.steps,
            )
