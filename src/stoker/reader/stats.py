"""What a reader has done."""

import logging
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from stoker.core.errors import FormatError, amended
from stoker.reader.fill import Step

log = logging.getLogger("stoker")


@dataclass
class Stats:
    """One rank's figures for the pass in progress, or else for the last one.

    `records` counts rows, and `frames` the real frames of the packed stream. `left_out` counts by reason what
    no batch holds, and `skipped` has the error of each bad record.
    """

    batches: int = 0
    records: int = 0
    frames: int = 0
    padded_frames: int = 0
    seconds: float = 0.0
    waited_seconds: float = 0.0  # How long the training loop waited for batches.
    left_out: Counter[str] = field(default_factory=Counter)
    skipped: list[FormatError] = field(default_factory=list)
    _known: set[str] = field(default_factory=set, repr=False)  # The frames of one record are in many batches.

    @property
    def padding(self) -> float:
        """The share of the packed stream's array that is padding."""
        return 1 - self.frames / self.padded_frames if self.padded_frames else 0.0

    @property
    def frames_per_second(self) -> float:
        return self.frames / self.seconds if self.seconds else 0.0

    def _add(self, step: Step, began: float, asked: float) -> None:
        now = time.perf_counter()
        self.batches += 1
        self.records += step.rows
        self.frames += step.frames
        self.padded_frames += step.padded_frames
        self.seconds = now - began
        self.waited_seconds += now - asked

    def _report(self, step: Step, max_errors: int | None) -> None:
        self.left_out += Counter(step.left_out)
        self.skip(step.skipped, max_errors)

    def skip(self, errors: Iterable[FormatError], max_errors: int | None) -> None:
        """Count and warn of each bad record that is new, and raise at the one that `max_errors` does not allow."""
        for error in errors:
            if (text := str(error)) not in self._known:
                if len(self.skipped) == max_errors:
                    check_max_errors([*self.skipped, error], max_errors)
                log.warning("skipped a bad record: %s", text)
                self._known.add(text)
                self.skipped.append(error)
                self.left_out["bad"] += 1

    def __str__(self) -> str:
        left_out = ", ".join(f"{count:,} ({reason})" for reason, count in self.left_out.items()) or "nothing"
        return (
            f"{self.batches:,} batches, {self.records:,} rows, {self.frames:,} frames, {self.padding:.1%} padding\n"
            f"{self.seconds:.2f} s, of which the loop waited {self.waited_seconds:.2f} s; "
            f"{self.frames_per_second:,.0f} frames a second\n"
            f"left out: {left_out}"
        )


def check_max_errors(errors: list[FormatError], max_errors: int | None) -> None:
    if max_errors is not None and len(errors) > max_errors:
        problem = f"{errors[-1].problem} That makes {len(errors)} bad records, above {max_errors=}."
        raise amended(errors[-1], problem=problem)
