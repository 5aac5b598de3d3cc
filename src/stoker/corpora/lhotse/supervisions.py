"""The text, speaker and other fields of cuts."""

from collections.abc import Iterable, Sequence
from operator import attrgetter, itemgetter
from typing import Any

from stoker.corpora.fields import as_text
from stoker.corpora.lhotse.schema import Cut, SupervisionSegment

_SLACK_SECONDS = 0.0101  # Supervisions often have times with two decimals.
_OF_THE_CUT = ("id", "type", "start", "duration", "channel")


def _inside(cut: Cut) -> Sequence[SupervisionSegment]:
    """Return the supervisions that lie wholly inside a cut, in order of time."""
    if cut.tracks:
        timed = [(track.offset + one.start, one) for track in cut.audible() for one in _inside(track.cut)]
        return [one for _, one in sorted(timed, key=itemgetter(0))]
    end = (cut.duration or 0) + _SLACK_SECONDS
    inside = []
    for one in cut.supervisions:  # This runs for each line, where a comprehension's own cost shows.
        if one.start >= -_SLACK_SECONDS and one.start + (one.duration or 0) <= end:
            inside.append(one)
    return inside if len(inside) < 2 else sorted(inside, key=attrgetter("start"))


def _within(cut: Cut) -> list[Cut]:
    return [cut, *(inner for track in cut.audible() for inner in _within(track.cut))]


def fields_of(cuts: Sequence[Cut], names: Iterable[str]) -> tuple[dict[str, list[Any]], bool]:
    """Return these fields of each cut, and whether any cut has words, even if it cuts through them."""
    inside = [*map(_inside, cuts)]
    singles = [said[0] for said in inside if len(said) == 1]
    plain = len(singles) == len(cuts) and not any(map(attrgetter("tracks"), cuts))
    holders: list[Cut | SupervisionSegment] = [*singles, *cuts]
    customs = {key for holder in holders if holder.custom for key in holder.custom}
    fields = dict[str, list[Any]]()
    for name in names:
        if name in _OF_THE_CUT:
            fields[name] = [cut.seconds() if name == "duration" else getattr(cut, name) for cut in cuts]
        elif not plain or name in customs:
            fields[name] = [_value(name, cut, said) for cut, said in zip(cuts, inside, strict=True)]
        elif name in SupervisionSegment.__struct_fields__:
            fields[name] = [*map(attrgetter(name), singles)]

    everything = (one for cut in cuts for inner in _within(cut) for one in inner.supervisions)
    return fields, not plain and any(one.text is not None for one in everything)


def _value(name: str, cut: Cut, inside: Sequence[SupervisionSegment]) -> Any:
    """Return the texts one after another, or the distinct other values.

    Who speaks, and in what language, is also true of a supervision that the cut holds only in part.
    """
    cuts = _within(cut)
    in_part = () if name == "text" or inside else [one for inner in cuts for one in inner.supervisions]
    for values in (
        [_stated(one, name) for one in inside],
        [_stated(one, name) for one in in_part],
        [(one.custom or {}).get(name) for one in cuts],
    ):
        if values := [value for value in values if value is not None]:
            if isinstance(values[0], dict) and values[0].keys() & {"sources", "storage_type", "array"}:
                raise ValueError(
                    f"the custom field {name!r} is an array or a recording, which cannot be read"
                )
            texts = [*map(as_text, values)] if name == "text" else [*dict.fromkeys(map(as_text, values))]
            return values[0] if len(texts) == 1 else " ".join(filter(None, texts))
    return None


def _stated(supervision: SupervisionSegment, name: str) -> Any:
    own = getattr(supervision, name, None)
    return (supervision.custom or {}).get(name) if own is None else own
