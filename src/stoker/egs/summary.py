"""What a command did, and the one warning that accounts for all that it left out."""

import logging
from collections import Counter
from typing import Self

from stoker.formats.kaldi.egs.outline import Eg, Kind
from stoker.formats.kaldi.egs.parse import EgParser
from stoker.formats.kaldi.reading import TableReader
from stoker.formats.kaldi.specifiers import ReadSpecifier

log = logging.getLogger("stoker")

_MOST_NAMED = 10


class Summary:
    """The numbers of records `read` and `written`, and of those `skipped` for each reason."""

    def __init__(self) -> None:
        self.read = self.written = 0
        self.skipped: Counter[str] = Counter()

    def __repr__(self) -> str:
        return f"Summary(read={self.read}, written={self.written}, skipped={dict(self.skipped)})"

    def skip(self, key: bytes, reason: str) -> None:
        """Count a record as skipped, and name the first few for each reason."""
        self.skipped[reason] += 1
        if self.skipped[reason] <= _MOST_NAMED:
            log.warning("skipping %s: %s", key.decode(errors="replace"), reason)

    def finish(self) -> Self:
        """Warn of what was skipped, and return the summary."""
        if reasons := "; ".join(f"{count} {reason}" for reason, count in self.skipped.items() if count):
            log.warning("skipped %d (read %d): %s", self.skipped.total(), self.read, reasons)
        return self


def open_egs(
    rspecifier: str | ReadSpecifier, kind: Kind | None, allow_commands: bool, summary: Summary
) -> TableReader[Eg]:
    """Return a table of egs of one kind, whose forgiven faults count in `summary`."""
    if kind not in (None, "plain", "chain"):
        raise ValueError(f"kind must be 'plain', 'chain' or None, not {kind!r}")
    return TableReader(rspecifier, EgParser(kind), allow_commands=allow_commands, skipped=summary.skipped)
