"""What SCP and MLF records have in common: how names become keys, and how bad ones are reported."""

from collections.abc import Callable
from typing import Literal

from stoker.core.arrays import Ints
from stoker.core.errors import FormatError
from stoker.core.strings import Strings
from stoker.io.index import MOST_FAULTS

Keys = Literal["path", "name"]


def check_keys(keys: Keys) -> None:
    if keys not in ("path", "name"):
        raise ValueError(f"{keys=} must be 'path' or 'name'")


def keys_of(names: Strings, keys: Keys) -> Strings:
    """Return the names without their extensions and a leading `*/` or `.../`, or any folders for "name".

    >>> keys_of(Strings.of(["*/a.b/u1.lab", "a.b/u2"]), "path")
    ['a.b/u1', 'a.b/u2']
    """
    from stoker.formats.htk._kernels import trim_names

    starts, ends = names.starts.copy(), names.ends.copy()
    trim_names(names.data, starts, ends, keys == "name")
    return Strings(names.data, starts, ends)


def faults_of(bad: Ints, ids: Strings, explain: Callable[[int], FormatError]) -> dict[int, FormatError]:
    """Return an error for each bad record. If all are bad, or too many to list, raise the first."""
    hopeless = len(bad) == len(ids) or len(bad) > MOST_FAULTS
    faults = {}
    for record in bad.tolist():
        faults[record] = error = explain(record)
        error.key = ids[record]
        if hopeless:
            error.add_note(f"{len(bad):,} of the {len(ids):,} records cannot be read.")
            raise error
    return faults
