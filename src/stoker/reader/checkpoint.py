"""A reader's position, and its form as JSON."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.errors import StokerError
from stoker.core.strings import Strings, decode, encode
from stoker.io.derived import remembered
from stoker.plan.block_plan import BlockPlan
from stoker.plan.layout import Turn
from stoker.reader import version_1
from stoker.reader.ordering import Order
from stoker.reader.table_plan import PlanOptions, TablePlan

VERSION = 2  # Version 1 has no "order".
_ORDER_NAMES = ("records", "blocks", "runs", *(order.name for order in version_1.ORDERS))
_MOST_RANKS = 1 << 20
_MOST_COUNT = 1 << 62
_HASHED_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Position:
    """The steps taken in an epoch. They come in several turns if the world size has changed on the way."""

    epoch: int = 0
    turns: tuple[Turn, ...] = ()
    seen: str = ""  # For a sequential source, a digest of the records read so far.
    order: Order | None = None  # That in which a checkpoint began the epoch, and it must therefore end.

    def turns_for(self, world_size: int) -> list[Turn]:
        """Return the turns, ending with one for this world size."""
        goes_on = self.turns and self.turns[-1].world_size == world_size
        return [*self.turns] if goes_on else [*self.turns, Turn(world_size, 0)]

    def advanced(self, world_size: int, steps: int, seen: str) -> "Position":
        *earlier, current = self.turns_for(world_size)
        return Position(self.epoch, (*earlier, Turn(world_size, current.steps + steps)), seen, self.order)


def digest(*values: str | Strings | Ints | None) -> str:
    """Return a short digest that is the same on every machine."""
    result = hashlib.sha256()
    for value in values:
        if isinstance(value, str):
            result.update(value.encode())
        elif value is not None:
            for start in range(0, len(value), _HASHED_AT_ONCE):
                some = value[start : start + _HASHED_AT_ONCE]
                result.update(
                    np.ascontiguousarray(
                        some.hashes(np.uint64(0)) if isinstance(some, Strings) else some
                    ).data
                )
    return result.hexdigest()[:16]


def _cached_digest(*values: str | Strings | Ints | None) -> str:
    return decode(remembered(_digest_bytes, *values))


def _digest_bytes(*values: str | Strings | Ints | None) -> Array:
    return encode(digest(*values))


def options_fingerprint(options: PlanOptions) -> dict[str, Any]:
    names = ("shuffle", "seed", "window_frames", "remainder")
    return {"packer": repr(options.packer), **{name: getattr(options, name) for name in names}}


def fingerprint(options: PlanOptions, first_epoch: TablePlan | None) -> dict[str, Any]:
    """Return all that plans depend on. A sequential source has no first epoch to look at."""
    if first_epoch is None:
        return {**options_fingerprint(options), "records": "streamed"}
    records, plan = first_epoch.records, first_epoch.plan
    if isinstance(plan, BlockPlan):
        blocks, sizes = plan.blocks, f"{plan.window} {records.max_decoded_frames}"
        layout = _cached_digest(
            records.groups, blocks.order, blocks.bounds, blocks.shards, blocks.weights, sizes
        )
    else:
        layout = digest(records.groups, records.on_disk, str(getattr(plan, "decoded_frames", None)))
    return {
        **options_fingerprint(options),
        "records": len(records),
        "ids": _cached_digest(first_epoch.table.ids),
        "lengths": "".join(map(_cached_digest, [records.lengths, *records.capped.values()])),
        "layout": layout,
    }


def to_state(position: Position, order: Order, fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "version": VERSION,
        "epoch": position.epoch,
        "steps": [list(turn) for turn in position.turns],
        "seen": position.seen,
        "order": list(order),
        "plan": {**fingerprint},
    }


def from_state(state: Mapping[str, Any]) -> tuple[Position, Order, dict[str, Any]]:
    """Return what `to_state` was given. An epoch that has not begun is free to take any order."""
    try:
        if state["version"] not in (1, VERSION):
            raise StokerError(
                f"the checkpoint has version {state['version']}, but this stoker reads up to {VERSION}; upgrade it"
            )
        order = version_1.ORDERS[0] if state["version"] == 1 else Order(*map(str, state["order"]))
        turns = tuple(Turn(int(world_size), int(steps)) for world_size, steps in state["steps"])
        position, saved = Position(int(state["epoch"]), turns, str(state["seen"])), dict(state["plan"])
        fits = (0 < turn.world_size <= _MOST_RANKS and 0 < turn.steps < _MOST_COUNT for turn in turns)
        if not (0 <= position.epoch < _MOST_COUNT and all(fits)):
            raise ValueError("a count is out of range")
        if order.name not in _ORDER_NAMES or (order.name == "blocks") != bool(order.stream):
            raise ValueError("the order is unknown")
    except (KeyError, IndexError, TypeError, ValueError, OverflowError) as error:
        raise StokerError(f"this is not a state from Reader.state_dict(): {error!r}") from None
    return replace(position, order=order) if turns else position, order, saved


_CHANGES = {
    "ids": "the ids or their order have changed",
    "lengths": "the lengths of records have changed",
    "layout": "the records' groups, their order on disk or the way they are stored has changed",
}


def check_fit(position: Position, saved: Mapping[str, Any], fingerprint: Mapping[str, Any]) -> None:
    """Raise with the reason, unless a checkpoint's fingerprint is this one."""
    for name, value in fingerprint.items():
        if saved.get(name) != value and (position.turns or name != "layout"):
            reason = (
                _CHANGES.get(name) or f"it was saved with {name}={saved.get(name)}, but now {name}={value}"
            )
            raise StokerError(
                f"the checkpoint does not fit: {reason}. Use the same corpus and options, or start afresh with "
                f"set_epoch({position.epoch})."
            )
