"""Where a reader stands between and within passes."""

from dataclasses import dataclass, field

from stoker.reader.checkpoint import Position
from stoker.reader.fill import Step

_MOST_LOOKS = 8  # A program that takes single batches more often than this in a row trains on them.


@dataclass
class Progress:
    """A pass that is left early has used up its epoch, unless it took one batch only: that is a look.

    A look must leave no trace where it may have happened on one rank alone, or where it would cost the rest of
    an epoch that was being resumed.
    """

    position: Position = field(default_factory=Position)
    step: int | None = 0  # Over all epochs, unless it is unknown after a jump.
    open_pass: object | None = None  # The pass that has handed over batches of this epoch, if one has.
    finished: bool = False  # Whether it has handed over the last.
    before_look: tuple[Position, int | None] | None = None  # While it has handed over just one.
    looks: int = 0

    def move_to(self, position: Position, step: int | None) -> None:
        self.position, self.step = position, step
        self.open_pass, self.finished, self.before_look = None, False, None

    def end_epoch(self) -> None:
        self.move_to(Position(self.position.epoch + 1), self.step)

    def take_back_look(self) -> None:
        if self.before_look and not self.finished:
            self.move_to(*self.before_look)

    def begin_pass(self, world_size: int) -> None:
        if self.before_look and (world_size > 1 or self.before_look[0].turns) and self.looks <= _MOST_LOOKS:
            self.take_back_look()
        if self.open_pass is not None:
            self.end_epoch()

    def advance(self, step: Step, world_size: int, this_pass: object) -> None:
        if step.batch is not None:
            first = self.open_pass is None
            self.before_look = (self.position, self.step) if first else None
            self.looks = self.looks + 1 if first else 0
            self.open_pass, self.finished = this_pass, step.last
        if step.count:
            self.position = self.position.advanced(world_size, step.count, step.seen)
            self.step = None if self.step is None else self.step + step.count
