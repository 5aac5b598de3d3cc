"""The members of the tars behind a manifest, with the headers of their audio. This index can be saved."""

import tarfile
from typing import NamedTuple

import numpy as np

from stoker.core.arrays import Ints
from stoker.core.errors import FormatError
from stoker.core.strings import Strings
from stoker.corpora.names import stems_of
from stoker.formats.audio.headers import blank_headers, probe
from stoker.formats.fields import check_audio_headers
from stoker.formats.webdataset.members import list_members
from stoker.io.files import Files
from stoker.io.index import Index, Portable, cached_index

_NOTES = [".json", ".txt", ".nodata", ".nometa"]
_ARRAYS = [".llc", ".npy"]


class Members(NamedTuple):
    """The header of a member that is not sound audio is blank."""

    files: Files
    names: Strings
    file: Ints
    offsets: Ints
    sizes: Ints
    headers: Ints

    def take(self, which: Ints) -> "Members":
        arrays = self.file[which], self.offsets[which], self.sizes[which], self.headers[which]
        return Members(self.files, self.names.take(which), *arrays)


def members_of(tars: Files, prefix: str = "") -> Members:
    """Return the members that hold data. `prefix` starts the name of their saved index."""
    portable = Portable("members", 1, _check, _extents, prefix=prefix)
    index = cached_index("members", tars, lambda: _index(tars), portable=portable)
    if not len(index.ids):
        raise FormatError("the tars hold no data.", file=tars.paths[0])
    return Members(index.files, index.ids, *(index.arrays[name] for name in Members._fields[2:]))


def _index(tars: Files) -> Index:
    names, file, offsets, sizes, heads = list_members(tars)
    kinds = Strings.of([*_NOTES, *_ARRAYS]).find(Strings(names.data, stems_of(names).ends, names.ends))
    audio, data = np.flatnonzero(kinds < 0), np.flatnonzero((kinds < 0) | (kinds >= len(_NOTES)))
    headers = blank_headers(len(file))
    given = heads and (heads.data, heads.starts[audio], (heads.ends - heads.starts)[audio])
    headers[audio], _ = probe(tars, file[audio], offsets[audio], sizes[audio], heads=given or None)
    arrays = {"file": file, "offsets": offsets, "sizes": sizes, "headers": headers}
    return Index(names.take(data), tars, {name: array[data] for name, array in arrays.items()})


def _check(index: Index) -> None:
    file = index.require("file", np.int64, (len(index.ids),), 0, len(index.files) - 1)
    offsets = index.require("offsets", np.int64, file.shape, tarfile.BLOCKSIZE, index.files.sizes[file])
    sizes = index.require("sizes", np.int64, file.shape, 0, index.files.sizes[file] - offsets)
    check_audio_headers(index, "headers", sizes)


def _extents(index: Index) -> tuple[Ints, Ints]:
    return index.arrays["file"], index.arrays["offsets"] - tarfile.BLOCKSIZE
