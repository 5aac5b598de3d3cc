"""`read_htk`: feature files, on their own or through SCP lists."""

import os
import re
import sys
from collections.abc import Iterable
from functools import partial
from typing import get_args

import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Array, Bytes, Ints
from stoker.core.checks import check_choice
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.stream import Stream
from stoker.formats.htk.headers import HEADER, TICKS, VECTOR_FRAMES, HtkHeaders, read_headers
from stoker.formats.htk.script import WHOLE, Keys, ScpLines, keys_of, read_scp
from stoker.io.files import Files, PathLike, expand, open_lists
from stoker.io.index import Index, Portable, cached_index
from stoker.io.lines import split_lines
from stoker.source.base import Indexed, Source
from stoker.source.column import DenseColumn, Pieces
from stoker.source.file_columns import InFiles
from stoker.source.table import Table

_SCRIPT_LINE = re.compile(r"[^\s|]+|[^|]+\[\s*\d+\s*,\s*\d+\s*\]")


def read_htk(
    paths: PathLike | Iterable[PathLike], *, prefix: PathLike | None = None, keys: Keys = "path"
) -> Source:
    """Return HTK features as the float32 stream `data`, of shape (frames, dim).

    `paths` is a path, a glob or a list, of SCP files or else of feature files. `prefix` is a folder that goes
    before each path in an SCP. A record's id is its logical name without the extension, and with
    `keys="name"` also without folders.
    """
    check_choice("keys", keys, get_args(Keys))
    folder = None if prefix is None else os.path.expanduser(prefix)
    inputs = open_lists(expand(paths))
    listed = None if _are_features(inputs) else lambda: _listed(inputs, folder)[1]
    portable, build = Portable("htk", 1, _check, _extents, listed), partial(_build, inputs, folder, keys)
    index = cached_index(("htk", folder, keys), inputs, build, portable=portable)
    table = Table(index.ids, {"data": HtkColumn(index)}, faults=index.faults)
    return Indexed(table, reads=[inputs, index.files])


def is_htk(path: str) -> bool:
    """Tell whether a file starts as an HTK feature file does, or as HTK's kind of SCP."""
    files = Files.open([path])
    if files.sizes[0] <= 0:
        return False
    head = files.read_range(0, 0, 1 << 13)
    if _is_binary(head):
        headers, _ = read_headers(files)
        return bool(headers.readable[0] and headers.spare_bytes()[0] == 0)
    try:
        lines = split_lines(head, path)
    except FormatError:
        return False
    if not lines or lines[0].startswith("#"):
        return False
    return bool(_SCRIPT_LINE.fullmatch(lines[0])) or os.path.isfile(lines[0].rpartition("=")[2])


def _is_binary(head: Bytes) -> bool:
    """Tell a header from text. Its frame count or its period has a zero byte, but so has UTF-16."""
    start = head[: HEADER.itemsize].tobytes()
    is_wide = start[:2] in (b"\xff\xfe", b"\xfe\xff") and start[2:4] != b"\0\0"
    return 0 in start and not is_wide


def _are_features(inputs: Files) -> bool:
    return _is_binary(inputs.read_range(int(np.argmax(inputs.sizes >= HEADER.itemsize)), 0, HEADER.itemsize))


def _listed(inputs: Files, prefix: str | None) -> tuple[ScpLines, Files, Ints]:
    """Return the records, the feature files, and the number of each record's file."""
    if _are_features(inputs):
        if prefix:
            raise ValueError(f"prefix is for the paths in an SCP, but {inputs.paths[0]} is a feature file")
        return ScpLines.of_files(list(inputs.paths)), inputs, np.arange(len(inputs))
    script = ScpLines.concat([read_scp(inputs, file, prefix) for file in range(len(inputs))])
    if not len(script.names):
        raise FormatError("the list is empty. Check the step that wrote it.", file=inputs.paths[0])
    paths, file = script.paths.unique()
    return script, Files.open(paths), file


def _check(index: Index) -> None:
    dim, period, files = index.facts["dim"], index.facts["period"], (len(index.files),)
    if type(dim) is not int or type(period) is not int or not 0 < dim < 1 << 15:
        raise ValueError("its dimension or period is damaged")
    index.require("swapped", np.bool_, files)
    index.require("compressed", np.bool_, files)
    index.require("lengths", np.int64, (len(index.ids),), 0, index.require_places() // (2 * dim))


def _extents(index: Index) -> tuple[Array, Array]:
    offsets = index.arrays["offsets"]
    return index.arrays["file"], offsets * (offsets > HEADER.itemsize)  # The first frames go with the header.


def _build(inputs: Files, prefix: str | None, keys: Keys) -> Index:
    script, files, file = _listed(inputs, prefix)
    ids = keys_of(script.names, keys).compact()
    headers, unopened = read_headers(files)
    usual = _most_usual(headers, file)
    whole = script.firsts == WHOLE
    firsts = np.where(whole, 0, script.firsts)
    stops = np.where(whole, headers.frames[file], script.lasts + 1)
    present = (files.sizes - headers.first_bytes) // np.maximum(headers.frame_bytes, 1)
    fitting = headers.readable & (headers.contents == headers.contents[usual])
    good = fitting[file] & (stops <= np.minimum(headers.frames, present)[file]) & (whole | (firsts < stops))

    def explain(record: int) -> FormatError:
        i = int(file[record])
        if i in unopened:
            return unopened[i]
        if files.sizes[i] < 0:
            return files.fault(i, 0, 0)
        if not headers.readable[i]:
            problem = headers.problem(i)
        elif not fitting[i]:
            problem = (
                f"this file has {headers.describe(i)}, but others, such as {files.paths[usual]}, have "
                f"{headers.describe(usual)}. All files of a stream must agree."
            )
        elif not (whole[record] or firsts[record] < stops[record] <= headers.frames[i]):
            problem = (
                f"the range [{firsts[record]},{stops[record] - 1}] is not within the file's "
                f"{headers.frames[i]} frames. Ranges count from 0 and include both ends; check the SCP."
            )
        else:
            problem = (
                f"the header counts {headers.frames[i]} frames of {headers.frame_bytes[i]} bytes, but "
                f"there are only {max(present[i], 0)}. The file looks cut short; copy or write it again."
            )
        return FormatError(problem, file=files.paths[i])

    faults = Faults(ids).add(np.flatnonzero(~good), explain).checked()
    arrays = {
        "file": file.astype(np.int32),
        "offsets": (headers.first_bytes[file] + firsts * good * headers.frame_bytes[file]) * good,
        "lengths": (stops - firsts) * good,
        "swapped": headers.big_endian != (sys.byteorder == "big"),
        "compressed": headers.compressed,
    }
    facts = {"dim": int(headers.dims[usual]), "period": int(headers.fields["period"][usual])}
    return Index(ids, files, arrays, facts, faults)


def _most_usual(headers: HtkHeaders, file: Ints) -> int:
    """Return a file with the dimension, period and kind of most records, so that odd ones get the blame."""
    used = file[headers.readable[file]]
    if not len(used):
        return 0
    _, firsts, counts = np.unique(headers.contents[used], return_index=True, return_counts=True)
    return int(used[firsts[counts == counts.max()].min()])


class HtkColumn(InFiles, DenseColumn):
    """Frames of feature files. Float frames are read straight to their place, and turned round there."""

    sliceable = True

    def __init__(self, index: Index) -> None:
        arrays, period, self.dim = index.arrays, index.facts["period"], index.facts["dim"]
        self.stream = Stream("dense", (self.dim,), rate=TICKS / period if period else None)
        self.files, self.file, self.offsets = index.files, arrays["file"], arrays["offsets"]
        self.swapped, self.compressed = arrays["swapped"], arrays["compressed"]  # For each file.
        self.lengths, self.plain = arrays["lengths"], not (self.compressed.any() or index.faults)
        frame_bytes = lazy.taken(np.where(self.compressed, 2 * self.dim, 4 * self.dim), self.file)
        self.sizes = lazy.rowwise(np.multiply, self.lengths, frame_bytes)

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        file = self.file[pieces.records].astype(np.int64)
        if self.plain:  # Otherwise each piece goes its own way, and empty ones touch no file.
            self._fill_floats(pieces, file, out, at)
            return
        compressed, some = self.compressed[file], pieces.counts > 0
        for fill, which in ((self._fill_floats, ~compressed), (self._fill_compressed, compressed)):
            if (which := which & some).any():
                fill(pieces.take(which), file[which], out, at[which])

    def _fill_floats(self, pieces: Pieces, file: Ints, out: Array, at: Ints) -> None:
        from stoker.formats.htk._kernels import swap_words

        size = 4 * self.dim
        offsets = self.offsets[pieces.records] + pieces.starts * size
        sizes, places = pieces.counts * size, at * size
        self.files.read_into(file, offsets, sizes, out, places)
        swap_words(out.reshape(-1).view(np.uint32), places, sizes, self.swapped[file])

    def _fill_compressed(self, pieces: Pieces, file: Ints, out: Array, at: Ints) -> None:
        from stoker.formats.htk._kernels import expand_frames, swap_words

        size, (distinct, vectors) = 2 * self.dim, np.unique(file, return_inverse=True)
        n = len(distinct)  # The first ranges hold A and B of each file, and the others the pieces.
        offsets = self.offsets[pieces.records] + pieces.starts * size
        data, places = self.files.read(
            np.concatenate([distinct, file]),
            np.concatenate([np.full(n, HEADER.itemsize), offsets]),
            np.concatenate([np.full(n, VECTOR_FRAMES), pieces.counts]) * size,
        )
        words = data[: places[n]].view(np.uint32)
        swap_words(words, places[:n], np.diff(places[: n + 1]), self.swapped[distinct])
        frames = data.view(np.uint16), places[n:] // 2, pieces.counts, self.swapped[file]
        expand_frames(*frames, words.view(np.float32), vectors, self.dim, out.reshape(-1), at)
