"""Checkpoints of a `MinibatchSource`: CNTK's position, and what else is needed to lose nothing."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stoker.cntk.sweeps import Sweeps
from stoker.cntk.timeline import ENDLESS, Cursor, Mark, Place, Queued, seek
from stoker.core.errors import StokerError

_POSITION = "minibatchSourcePosition"
START = {_POSITION: 0}


def saved(place: Place, sweeps: Sweeps) -> dict[str, Any]:
    """Return the state. "window" is the leg to load first, and "slots" are the unfinished sequences."""
    state: dict[str, Any] = {_POSITION: place.cursor.position}
    if sweeps.needs_marks:
        state["window"] = list(min([place.cursor.leg.mark, *(queued.at.leg.mark for queued in place.queued)]))
    if place.queued:
        state["slots"] = [[slot, at.position, *map(int, facts)] for slot, at, *facts in place.queued]
    return state


def restored(state: Mapping[str, Any], sweeps: Sweeps) -> Place:
    try:
        position = int(state[_POSITION])
        mark = Mark(*map(int, state["window"])) if "window" in state else None
        slots = np.array(state.get("slots", ()), np.int64).reshape(-1, len(Queued._fields)).tolist()
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise StokerError(f"{state!r:.100} is not a checkpoint of a MinibatchSource") from error
    starts = sorted(start for _, start, *_ in slots)
    first = min([position, *starts])
    if not 0 <= first <= position < ENDLESS or any(start >= position for start in starts):
        raise StokerError(f"the checkpoint has an impossible position: {state!r:.100}")

    leg, ends = sweeps.find(first, mark).leg, {}
    for start in starts:
        ends[start] = seek(leg, start + 1)
        leg = ends[start].leg
    queued = []
    for slot, start, done, ends_sweep, new_in_slot in slots:
        at = Cursor(ends[start].leg, ends[start].item - 1)
        if at.position != start or not 0 <= done < ends[start].position - start:
            raise StokerError("the checkpoint does not fit: the data or its order changed since it was saved")
        queued.append(Queued(slot, at, done, bool(ends_sweep), bool(new_in_slot)))
    return Place(seek(leg, position), tuple(queued))
