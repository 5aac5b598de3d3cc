"""Kaldi's `--minibatch-size`: which numbers of egs may be merged, by the size of the egs."""

import re

_RANGE = re.compile(r"\s*\+?(\d{1,9})\s*(?::\s*\+?(\d{1,9})\s*)?", re.ASCII)

Sizes = list[tuple[int, int]]  # Ranges that include both ends.


def _parse_range(text: str, whole: str) -> tuple[int, int]:
    found = _RANGE.fullmatch(text)
    if not found or not 0 < int(found[1]) <= int(found[2] or found[1]):
        raise ValueError(
            f"cannot read {text!r} in the minibatch size {whole!r}; expected a form such as 64, "
            "128,64 or 1:32,64 or 150=64,32/300=32,16"
        )
    return int(found[1]), int(found[2] or found[1])


class MinibatchRules:
    """A set of sizes such as `1:32,64`, or a set for each size of eg such as `150=64,32/300=32`.

    >>> rules = MinibatchRules("120=16,4:6/180=8")
    >>> rules.largest(140), rules.largest(140, most=15), rules.largest(160, most=7)
    (16, 6, 0)
    """

    def __init__(self, text: str) -> None:
        self._rules: dict[int, Sizes] = {}
        for rule in text.split("/"):
            head, equals, sizes = rule.rpartition("=")
            eg_size = _parse_range(head, text)[0] if equals or "/" in text else 0
            if eg_size in self._rules or ":" in head:
                raise ValueError(f"the minibatch size {text!r} must name each size of eg singly, and once")
            self._rules[eg_size] = [_parse_range(part, text) for part in sizes.split(",")]

    def largest(self, eg_size: int, *, most: int = 2**31) -> int:
        """Return the largest minibatch of at most `most` egs of this size that is allowed, or 0."""
        sizes = self._rules[min(self._rules, key=lambda size: abs(size - eg_size))]
        return max((min(high, most) for low, high in sizes if low <= most), default=0)
