"""A reader's position, and its form as JSON."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.core.arrays import Ints
from stoker.core.errors import StokerError
from stoker.core.strings import Strings
from stoker.plan.layout import Turn
from stoker.reader.packing import Options, Packed

VERSION = 1
_MOST_RANKS = 1 << 20
_MOST_COUNT = 1 << 62


@dataclass(frozen=True)
class Position:
    """The steps taken in an epoch. They come in several turns if the world size has changed on the way."""

    epoch: int = 0
    turns: tuple[Turn, ...] = ()
    seen: str = ""  # For a stream, a digest of the records read so far.

    def turns_for(self, world_size: int) -> list[Turn]:
        """Return the turns, ending with one for this world size."""
        goes_on = self.turns and self.turns[-1].world_size == world_size
        return [*self.turns] if goes_on else [*self.turns, Turn(world_size, 0)]

    def advanced(self, world_size: int, steps: int, seen: str) -> "Position":
        *earlier, current = self.turns_for(world_size)
        return Position(self.epoch, (*earlier, Turn(world_size, current.steps + steps)), seen)


def digest(*parts: str | Strings | Ints | None) -> str:
    """Return a short digest that is the same on every machine."""
    result = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            result.update(part.encode())
        elif part is not None:
            result.update(
                np.ascontiguousarray(part.hashes(np.uint64(0)) if isinstance(part, Strings) else part).data
            )
    return result.hexdigest()[:16]


def fingerprint(options: Options, first_epoch: Packed | None) -> dict[str, Any]:
    """Return all that plans depend on. A stream has no first epoch to look at."""
    names = ("shuffle", "seed", "window_frames", "remainder")
    result: dict[str, Any] = {
        "packer": repr(options.packer),
        **{name: getattr(options, name) for name in names},
    }
    result["records"] = "streamed"
    if first_epoch is not None:
        records = first_epoch.records
        result["records"] = len(records)
        result["ids"], result["lengths"] = digest(first_epoch.table.ids), digest(records.lengths)
        result["layout"] = digest(records.groups, records.on_disk, str(first_epoch.plan.held_frames))
    return result


def to_state(position: Position, fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    steps = [list(turn) for turn in position.turns]
    return {
        "version": VERSION,
        "epoch": position.epoch,
        "steps": steps,
        "seen": position.seen,
        "plan": {**fingerprint},
    }


_CHANGES = {
    "ids": "the ids or their order have changed",
    "lengths": "the lengths of records have changed",
    "layout": "the records' groups, their order on disk or the way they are stored has changed",
}


def from_state(state: Mapping[str, Any], fingerprint: Mapping[str, Any]) -> Position:
    """Return the position in a state, or raise with the reason why it does not fit."""
    try:
        if state["version"] != VERSION:
            raise StokerError(
                f"the checkpoint has version {state['version']}, but this stoker reads {VERSION}; upgrade it"
            )
        turns = tuple(Turn(int(world_size), int(steps)) for world_size, steps in state["steps"])
        position, saved = Position(int(state["epoch"]), turns, str(state["seen"])), dict(state["plan"])
        fits = (0 < turn.world_size <= _MOST_RANKS and 0 < turn.steps < _MOST_COUNT for turn in turns)
        if not (0 <= position.epoch < _MOST_COUNT and all(fits)):
            raise ValueError("a count is out of range")
    except (KeyError, IndexError, TypeError, ValueError, OverflowError) as error:
        raise StokerError(f"this is not a state from Reader.state_dict(): {error!r}") from None
    for name, value in fingerprint.items():
        if saved.get(name) != value:
            reason = (
                _CHANGES.get(name) or f"it was saved with {name}={saved.get(name)}, but now {name}={value}"
            )
            raise StokerError(
                f"the checkpoint does not fit: {reason}. Use the same corpus and options, or start afresh with "
                f"set_epoch({position.epoch})."
            )
    return position
