"""Checkpoints of a `MinibatchSource`: CNTK's position, and what else is needed to lose nothing."""

from collections.abc import Mapping
from typing import Any

from stoker.cntk.sweeps import Sweeps
from stoker.core.errors import StokerError
from stoker.plan.timeline import ENDLESS, Cursor, Mark, Place, Queued, seek

_POSITION = "minibatchSourcePosition"
START = {_POSITION: 0}


def saved(place: Place, sweeps: Sweeps) -> dict[str, Any]:
    """Return the state. "window" is the leg to load first, and "slots" are the unfinished sequences."""
    state: dict[str, Any] = {_POSITION: place.cursor.position}
    if sweeps.needs_marks:
        state["window"] = list(min([place.cursor.leg.mark, *(queued.at.leg.mark for queued in place.queued)]))
    if place.queued:
        state["slots"] = [[slot, at.position, done, int(ends)] for slot, at, done, ends in place.queued]
    return state


def restored(state: Mapping[str, Any], sweeps: Sweeps) -> Place:
    try:
        position = int(state[_POSITION])
        mark = Mark(*map(int, state["window"])) if "window" in state else None
        slots = [
            (int(slot), int(at), int(done), bool(ends)) for slot, at, done, ends in state.get("slots", ())
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise StokerError(f"{state!r:.100} is not a checkpoint of a MinibatchSource") from error
    starts = sorted(at for _, at, _, _ in slots)
    if not 0 <= min([position, *starts]) <= max([position, *starts]) == position < ENDLESS:
        raise StokerError(f"the checkpoint has an impossible position: {state!r:.100}")

    leg, sequences = sweeps.find(min([position, *starts]), mark).leg, {}
    for start in starts:
        leg, following = seek(leg, start + 1)
        sequences[start] = Cursor(leg, following - 1), Cursor(leg, following).position - start
    for _, start, done, _ in slots:
        if sequences[start][0].position != start or not 0 <= done < sequences[start][1]:
            raise StokerError(
                "the checkpoint does not fit: the data or the order differ from when it was saved"
            )
    queued = (Queued(slot, sequences[at][0], done, ends) for slot, at, done, ends in slots)
    return Place(seek(leg, position), tuple(queued))
