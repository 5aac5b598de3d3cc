"""Shar: beside each `cuts.N.jsonl.gz` lie `recording.N.tar`, `features.N.tar` and lists of further fields."""

import re

import numpy as np

from stoker.core.arrays import Ints
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.strings import Strings
from stoker.corpora.members import TarMembers, members_of
from stoker.corpora.names import stems_of
from stoker.io.files import Files

CUTS = re.compile(r"(?<![^/])cuts((?:\.\d+)?)\.jsonl(?:\.gz)?$")
PREFIX = "cuts."  # Of a saved index. Lhotse takes any other name for a field.


def sibling(cuts: str, field: str, ending: str) -> str:
    """Return the path of a field's file in the shard of these cuts.

    >>> sibling("shar/cuts.000003.jsonl.gz", "recording", ".tar")
    'shar/recording.000003.tar'
    """
    if not (match := CUTS.search(cuts)):
        problem = (
            "these cuts have their data in Shar's tars, which are found by its name. Call it cuts.N.jsonl.gz."
        )
        raise FormatError(problem, file=cuts)
    return cuts[: match.start()] + field + match[1] + ending


def shar_members(tars: Strings, file: Ints, ids: Strings) -> tuple[TarMembers, Faults]:
    """Return the member with the data of each cut, which is in tar number `file[i]`."""
    members = members_of(Files.open(tars).require(), PREFIX)
    stems = Strings(members.names.data, members.names.starts, stems_of(members.names).ends)
    keys = stems.numbered("/", members.ranges.file)
    wanted = ids.numbered("/", file)
    # Ids may repeat in a shard. Then, as in any Shar that was not changed by hand, the order tells.
    in_order = len(keys) == len(wanted) and np.array_equal(keys.pack()[0], wanted.pack()[0])
    found = np.arange(len(keys)) if in_order else keys.find(wanted)
    unclear = not in_order and np.isin(found, keys.find(keys.take(keys.repeats())))

    def absent(record: int) -> FormatError:
        problem = "expected one member with the data of this cut."
        return FormatError(problem, file=tars[file[record]])

    faults = Faults(ids).add(np.flatnonzero((found < 0) | unclear), absent)
    return members.take(np.maximum(found, 0)), faults
