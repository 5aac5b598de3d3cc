"""The members of the tars behind a manifest, with the headers of their audio. This index can be saved."""

import tarfile
from typing import NamedTuple

import numpy as np

from stoker.core.arrays import Ints, first_true
from stoker.core.errors import FormatError
from stoker.core.strings import Strings
from stoker.corpora.names import stems_of
from stoker.formats.audio.headers import probe
from stoker.formats.fields import check_field
from stoker.formats.webdataset import codes as c
from stoker.formats.webdataset.scanning import resolve_links, scan
from stoker.io.files import Files
from stoker.io.index import Index, Portable, cached_index
from stoker.io.ranges import Ranges

_NOTES = [".json", ".txt", ".nodata", ".nometa"]
_ARRAYS = [".llc", ".npy"]


class TarMembers(NamedTuple):
    """The header of a member that is not sound audio is blank."""

    names: Strings
    ranges: Ranges
    headers: Ints

    def take(self, which: Ints) -> "TarMembers":
        return TarMembers(self.names.take(which), self.ranges.take(which), self.headers[which])


def members_of(tars: Files, prefix: str = "") -> TarMembers:
    """Return the members that hold data. `prefix` starts the name of their saved index."""
    portable = Portable("members", 1, _check, _extents, prefix=prefix)
    index = cached_index("members", tars, lambda: _index(tars), portable=portable)
    if not len(index.ids):
        raise FormatError("the tars hold no data.", file=tars.paths[0])
    return TarMembers(index.ids, index.ranges(), index.arrays["headers"])


def _index(tars: Files) -> Index:
    members, damage = scan(tars, last_dot=True)
    if damage:
        raise damage[0]
    resolve_links(members)
    file, offsets, sizes = (members.rows[:, column].copy() for column in (c.SHARD, c.DATA, c.SIZE))
    names = members.strings(c.NAME, c.NAME_END)
    if (i := first_true(np.equal(sizes, c.LINK))) is not None:
        problem = "this is a hard link to a member that is not in the tar. Write it again."
        raise FormatError(problem, file=tars.paths[file[i]], byte=offsets[i], key=names[i])
    kinds = Strings.of([*_NOTES, *_ARRAYS]).find(Strings(names.data, stems_of(names).ends, names.ends))
    audio, data = np.flatnonzero(kinds < 0), np.flatnonzero((kinds < 0) | (kinds >= len(_NOTES)))
    ranges = Ranges(tars, file, offsets, sizes)
    headers, _ = probe(ranges, audio, heads=members.heads())
    return Index(names.take(data).compact(), tars, ranges.take(data).arrays() | {"headers": headers[data]})


def _check(index: Index) -> None:
    file = index.require("file", np.int64, (len(index.ids),), 0, len(index.files) - 1)
    check_field(index, index.files.sizes[file], is_audio=True)


def _extents(index: Index) -> tuple[Ints, Ints]:
    return index.arrays["file"], index.arrays["offsets"] - tarfile.BLOCKSIZE
