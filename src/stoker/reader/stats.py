"""What a reader has done."""

import time
from collections import Counter
from dataclasses import dataclass, field

from stoker.core.errors import FormatError
from stoker.reader.fill import Filled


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

    @property
    def padding(self) -> float:
        """The share of the packed stream's array that is padding."""
        return 1 - self.frames / self.padded_frames if self.padded_frames else 0.0

    @property
    def frames_per_second(self) -> float:
        return self.frames / self.seconds if self.seconds else 0.0

    def _add(self, filled: Filled, began: float, asked: float) -> None:
        now = time.perf_counter()
        self.batches += 1
        self.records += filled.rows
        self.frames += filled.frames
        self.padded_frames += filled.padded_frames
        self.seconds = now - began
        self.waited_seconds += now - asked

    def __str__(self) -> str:
        left_out = ", ".join(f"{count:,} ({reason})" for reason, count in self.left_out.items()) or "nothing"
        return (
            f"{self.batches:,} batches, {self.records:,} rows, {self.frames:,} frames, {self.padding:.1%} padding\n"
            f"{self.seconds:.2f} s, of which the loop waited {self.waited_seconds:.2f} s; "
            f"{self.frames_per_second:,.0f} frames a second\n"
            f"left out: {left_out}"
        )
