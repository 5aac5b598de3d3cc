"""The members of tars, for the layouts that do not group them into records: Lhotse's Shar and NeMo's."""

from typing import NamedTuple

import numpy as np

from stoker.core.arrays import Ints, first_true
from stoker.core.errors import FormatError
from stoker.core.strings import Strings
from stoker.formats.webdataset import codes as c
from stoker.formats.webdataset.scanning import resolve_links, scan
from stoker.io.files import Files


class MemberList(NamedTuple):
    names: Strings
    file: Ints
    offsets: Ints
    sizes: Ints
    heads: Strings | None  # The first bytes of each, if the tars are remote.


def list_members(files: Files) -> MemberList:
    """Return the regular files of plain tars, in order. A hard link stands for its target."""
    members, damage = scan(files, last_dot=True)
    if damage:
        raise damage[0]
    resolve_links(members)
    file, offsets, sizes = (members.rows[:, column].copy() for column in (c.SHARD, c.DATA, c.SIZE))
    names = members.strings(c.NAME, c.NAME_END).compact()
    if (i := first_true(np.equal(sizes, c.LINK))) is not None:
        problem = "this is a hard link to a member that is not in the tar. Write it again."
        raise FormatError(problem, file=files.paths[file[i]], byte=offsets[i], key=names[i])
    heads = members.strings(c.NAME_END, c.TEXT_END) if members.kept else None
    return MemberList(names, file, offsets, sizes, heads)
