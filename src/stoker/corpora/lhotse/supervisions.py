"""The text, speaker and other fields of cuts."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from stoker.corpora.fields import as_text
from stoker.corpora.lhotse.schema import Cut, SupervisionSegment

_SLACK_SECONDS = 0.0101  # Supervisions often have times with two decimals.
_OF_THE_CUT = ("id", "type", "start", "duration", "channel")
_NONE = SupervisionSegment()


def fields_of(cuts: Sequence[Cut], names: Iterable[str]) -> tuple[dict[str, list[Any]], bool]:
    """Return these fields of each cut, and whether any cut has words, even if it cuts through them."""
    # Most cuts are just their one supervision, and take their fields a column at a time.
    singles = [
        one
        if len(said := cut.supervisions) == 1
        and -_SLACK_SECONDS
        <= (one := said[0]).start
        <= (cut.duration or 0) + _SLACK_SECONDS - (one.duration or 0)
        else _NONE
        for cut in cuts
    ]
    others = {i: _Said(cuts[i]) for i, one in enumerate(singles) if one is _NONE}
    supervisions = singles + [one for said in others.values() for one in said.supervisions]
    holders: list[Any] = [*supervisions, *cuts, *(cut for said in others.values() for cut in said.cuts)]
    customs = set[str]().union(*[holder.custom for holder in holders if holder.custom])
    fields = dict[str, list[Any]]()
    for name in names:
        if name in _OF_THE_CUT:
            fields[name] = [cut.seconds() if name == "duration" else getattr(cut, name) for cut in cuts]
            continue
        is_own = name in SupervisionSegment.__struct_fields__
        values = [*map(attrgetter(name), supervisions)] if is_own else [None] * len(supervisions)
        if name in customs or any(values) or values.count(None) < len(values):
            fields[name] = values = values[: len(cuts)]
            for i in range(len(cuts)) if name in customs else others:
                values[i] = (others.get(i) or _Said(cuts[i])).value(name)
    return fields, any(one.text is not None for one in supervisions)


class _Said:
    """What is said in a cut of any kind: in the `cuts` that it is made of, and by their `supervisions`."""

    inside: list[SupervisionSegment]  # Those that lie wholly inside it, in order of time.

    def __init__(self, cut: Cut) -> None:
        self.cuts, self.supervisions, self.inside = [cut], cut.supervisions, []
        if cut.tracks:
            for track in cut.audible():
                inner = _Said(track.cut)
                self.cuts += inner.cuts
                self.supervisions += inner.supervisions
                self.inside += [replace(one, start=track.offset + one.start) for one in inner.inside]
        else:
            end = (cut.duration or 0) + _SLACK_SECONDS
            self.inside = [
                one for one in cut.supervisions if -_SLACK_SECONDS <= one.start <= end - (one.duration or 0)
            ]
        self.inside.sort(key=attrgetter("start"))

    def value(self, name: str) -> Any:
        """Return the texts of the supervisions that lie wholly inside, or the distinct other values.

        Who speaks, and in what language, is also true of a supervision that the cut holds only in part.
        """
        values = []
        for one in self.inside or (() if name == "text" else self.supervisions):
            if (value := getattr(one, name, None)) is not None or (
                one.custom and (value := one.custom.get(name)) is not None
            ):
                values.append(value)
        if not values:
            values = [
                value for cut in self.cuts if cut.custom and (value := cut.custom.get(name)) is not None
            ]
        if not values:
            return None
        if isinstance(values[0], dict) and values[0].keys() & {"sources", "storage_type", "array"}:
            raise ValueError(f"the custom field {name!r} is an array or a recording, which cannot be read")
        if len(values) == 1:
            return values[0]
        texts = [*map(as_text, values)] if name == "text" else [*dict.fromkeys(map(as_text, values))]
        return values[0] if len(texts) == 1 else " ".join(filter(None, texts))
