"""NeMo's tarred sets: a manifest that names members of tars."""

import os
import re
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from stoker.core.arrays import Ints
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.strings import Strings
from stoker.core.urls import public_name
from stoker.corpora.members import TarMembers, members_of
from stoker.corpora.names import stems_of
from stoker.corpora.recordings import Listing
from stoker.formats.webdataset.names import expand_braces
from stoker.io.files import Files, PathLike, expand, open_lists

_RANGE = re.compile(r"(?:_OP_|[{(\[<])(\d+\.\.\d+)(?:_CL_|[})\]>])")
_SUB = re.compile(r"-sub\d+(?=\.\w+$|$)")


def expand_ranges(patterns: PathLike | Iterable[PathLike]) -> list[str]:
    """Return what `expand` does, after filling in NeMo's ranges.

    >>> expand_ranges("audio__OP_0..1_CL_.tar")
    ['audio_0.tar', 'audio_1.tar']
    """
    names = []
    for pattern in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
        given = os.fspath(pattern)
        ranged = _RANGE.search(given) and not os.path.lexists(given)
        names += expand_braces(_RANGE.sub(r"{\1}", given)) if ranged else [given]
    return expand(names)


class Tars:
    """Tars whose members are listed once, for all manifests that name them."""

    def __init__(self, patterns: PathLike | Iterable[PathLike]) -> None:
        self.files: Files = open_lists(expand_ranges(patterns))

    @cached_property
    def _members(self) -> TarMembers:
        return members_of(self.files)

    @cached_property
    def _keys(self) -> tuple[Strings, Strings]:
        """Return the name of each member without its folder, and that with the number in its tar's name."""
        names, file = self._members.names, self._members.ranges.file
        numbers = [int(re.findall(r"\d{1,9}", f"0 {public_name(path)}")[-1]) for path in self.files.paths]
        plain = Strings(names.data, stems_of(names).starts, names.ends)
        return plain, plain.numbered("/", np.array(numbers)[file])

    def _find(self, names: Strings, shards: Strings) -> Ints:
        plain, sharded = self._keys
        found = _only(plain, names)
        lost = np.flatnonzero(found < 0)
        found[lost] = _only(sharded, Strings.of(map("{}/{}".format, names.take(lost), shards.take(lost))))
        return found

    def place(self, listing: Listing, names: Strings, shards: Strings) -> None:
        """Point each record of a listing at the member with its name. `shards` are the lines' `shard_id`."""
        found = self._find(Strings(names.data, stems_of(names).starts, names.ends), shards)
        # Later lines about one member end in -sub1, -sub2..., and older sets name the file before it was packed.
        for folder, instead in [(".*/", ""), ("/", "_")]:
            lost = np.flatnonzero(found < 0)
            tried = Strings.of(re.sub(folder, instead, _SUB.sub("", name)) for name in names.take(lost))
            found[lost] = self._find(tried, shards.take(lost))

        def absent(record: int) -> FormatError:
            problem = (
                f"the tars have no member {names[record]!r}, or several and no shard_id to tell them apart."
            )
            return FormatError(f"{problem} Check that tars= names all of them.", file=self.files.paths[0])

        listing.faults = Faults(listing.ids).add(np.flatnonzero(found < 0), absent)
        listing.members = self._members.take(np.maximum(found, 0))
        listing.paths, listing.file = self.files.paths, listing.members.ranges.file


def _only(keys: Strings, wanted: Strings) -> Ints:
    """Return the position of each wanted key, or -1 unless there is just one."""
    found = keys.find(wanted)
    return np.where(np.isin(found, keys.find(keys.take(keys.repeats()))), -1, found)
