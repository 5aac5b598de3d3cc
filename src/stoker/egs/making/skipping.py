"""Leaving out an utterance or an eg."""

from stoker.egs.summary import Summary, logger
from stoker.formats.kaldi.egs.outline import decode_name

_MOST_WARNINGS = 10


def skip(summary: Summary, key: bytes, reason: str) -> None:
    """Count it, and name the first few for each reason."""
    summary.skipped[reason] += 1
    if summary.skipped[reason] <= _MOST_WARNINGS:
        logger.warning("skipping %s, which is %s", decode_name(key), reason)
