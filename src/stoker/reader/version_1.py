"""Ending an epoch that a checkpoint of version 1 has begun.

That version knew less of where records lie, so its windows may be one of several kinds: the fingerprint tells which.
Sources learn of it from `EpochSeed.version_1`: equal ids then share their random numbers, and a cache stands still
at epoch 0.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.plan.order import Records
from stoker.reader.ordering import Order
from stoker.source.table import Table, language_groups

_BY_FILE = Order("version 1, by file")  # It did not know where a segment is in its file,
_UNPLACED = Order("version 1, unplaced")  # nor where a stream lies that a `map` has renamed,
_MIXED_LANGUAGES = Order("version 1, mixed languages")  # nor did it group egs by the language in their keys.
ORDERS = (Order("version 1"), _BY_FILE, _UNPLACED, _MIXED_LANGUAGES)


def as_it_planned(records: Records, order: Order, table: Table, by: str) -> Records:
    """Return what that version would have told the packer."""
    records = replace(records, shuffle_groups=False, originals=None)
    if order == _UNPLACED:
        return replace(records, on_disk=None)
    if order == _BY_FILE and records.on_disk is not None and (places := table.columns[by].places()):
        return replace(records, on_disk=np.argsort(places.file, kind="stable"))
    if order == _MIXED_LANGUAGES and table.groups is not None and table.corpus is not None:
        return replace(records, groups=table.groups ^ language_groups(table.corpus))
    return records


def had_other_records(
    table: Table, saved: Mapping[str, Any], found: Mapping[str, Any], *, begun: bool
) -> bool:
    """Tell whether it had records that are now left out, or mixed languages that are now kept apart.

    `saved` is its fingerprint, and `found` that of `table`.
    """
    if untrue := sum(table.left_out.get(reason, 0) for reason in ("no text", "no label", "_skipme")):
        return saved.get("records") in range(found["records"] + 1, found["records"] + untrue + 1)
    differing = [name for name, value in found.items() if saved.get(name) != value]
    return begun and table.corpus is not None and table.groups is not None and differing == ["layout"]
