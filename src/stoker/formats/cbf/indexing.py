"""The index of CBF files: where each stream of each sequence lies."""

import itertools

import numpy as np

from stoker.core.arrays import Array, offsets_of, runs
from stoker.core.errors import FormatError
from stoker.core.progress import progress
from stoker.core.strings import Strings
from stoker.core.threads import map_threads
from stoker.formats.cbf.header import CbfHeader, CbfStream, read_header
from stoker.formats.cntk_streams import MOST_DIM
from stoker.io.files import Files
from stoker.io.index import Index, Portable

TASK_BYTES = 1 << 24
WINDOW_BYTES = 1 << 20

_LONG_SEQUENCE_BYTES = 1 << 18  # Where sequences are this long, reading little but their heads is quicker.
_HEAD_BYTES = 1 << 12


def build_index(files: Files) -> Index:
    """Return the index of all streams. The arrays of stream `s` have names that end in its number."""
    from stoker.formats.cbf._kernels import DAMAGED, walk

    headers = _headers(files)
    streams = headers[0].streams
    table = np.array([stream[1:] for stream in streams], np.int64)
    firsts = offsets_of(np.concatenate([header.sequences for header in headers]))
    first_chunks = offsets_of(np.array([len(header.sequences) for header in headers]))
    ids = Strings.numbers(np.arange(firsts[-1]))
    sizes, offsets = np.empty(len(ids), np.int64), np.empty((len(streams), len(ids)), np.int64)
    lengths, entries, classes = np.zeros((3, *offsets.shape), np.uint32)

    def walk_chunks(task: tuple[int, int, int]) -> Array:
        file, start, stop = task
        bounds = headers[file].bounds[start : stop + 1]
        records = firsts[first_chunks[file] + start :][: len(bounds)]
        place, one_hot = np.array([0, -1, records[0], bounds[0]]), np.ones(len(streams), np.uint8)
        long = bounds[-1] - bounds[0] > _LONG_SEQUENCE_BYTES * (records[-1] - records[0])
        needed = 1
        while needed > 0:
            size = min(max(needed, _HEAD_BYTES if long else WINDOW_BYTES), bounds[-1] - place[3])
            window = files.read_range(file, int(place[3]), int(size))
            needed = walk(
                window, place, bounds, records, table, one_hot, sizes, offsets, lengths, entries, classes
            )
        if needed == DAMAGED:
            chunk, stream, record, byte = place.tolist()
            raise FormatError(
                f"the sequences of stream {streams[stream]} do not fit chunk {start + chunk}, which ends "
                f"at byte {bounds[chunk + 1]}. The file looks damaged; copy or write it again.",
                file=files.paths[file],
                byte=byte,
                key=str(record),
            )
        advance(int(bounds[-1] - bounds[0]))
        return one_hot

    tasks = [
        (file, start, stop)
        for file, header in enumerate(headers)
        for start, stop in itertools.pairwise(runs(header.bounds[:-1] // TASK_BYTES).tolist())
    ]
    with progress("Indexing", int(files.sizes.sum())) as advance:
        one_hot = np.all([table[:, 0], *map_threads(walk_chunks, tasks)], axis=0)

    numbers = np.arange(len(files), dtype=np.min_scalar_type(len(files)))
    arrays = {"file": np.repeat(numbers, np.diff(firsts[first_chunks]))}
    if (sizes != 1).any():
        arrays["sizes"] = sizes
    for number, stream in enumerate(streams):
        arrays[f"offsets {number}"] = offsets[number]
        if (lengths[number] != 1).any():
            arrays[f"lengths {number}"] = lengths[number].astype(np.int64)
        elif one_hot[number]:
            arrays[f"classes {number}"] = classes[number]
        if stream.sparse and not one_hot[number]:
            arrays[f"entries {number}"] = entries[number]
    return Index(ids, files, arrays, {"streams": streams, "chunks": len(np.unique(firsts)) - 1})


def _check(index: Index) -> None:
    shape, streams = (len(index.ids),), [CbfStream(*stream) for stream in index.facts["streams"]]
    for number, (_, sparse, value_bytes, dim) in enumerate(streams):
        typed = list(map(type, streams[number])) == [str, bool, int, int]
        single = f"classes {number}" not in index.arrays or f"lengths {number}" not in index.arrays
        if not (typed and single and value_bytes in (4, 8) and 0 < dim < MOST_DIM):
            raise ValueError("its streams are damaged")
        room = index.require_places(f"offsets {number}") // (4 if sparse else dim * value_bytes)
        kinds = {"lengths": (np.int64, room), "entries": (np.uint32, room), "classes": (np.uint32, None)}
        for name, (dtype, most) in kinds.items():
            if f"{name} {number}" in index.arrays:
                index.require(f"{name} {number}", dtype, shape, 0, most)
    if "sizes" in index.arrays:
        index.require("sizes", np.int64, shape, 0, 2**32 - 1)
    if not streams or not 0 < index.facts["chunks"] <= len(index.ids):
        raise ValueError("its streams or chunks are damaged")


def _extents(index: Index) -> tuple[Array, Array]:
    sparse = [stream[1] for stream in index.facts["streams"]]
    heads = [index.arrays[f"offsets {i}"] - (8 if sparse[i] else 4) for i in range(len(sparse))]
    return np.tile(index.arrays["file"], len(heads)), np.concatenate(heads)


PORTABLE = Portable("cbf", 1, _check, _extents)


def _headers(files: Files) -> list[CbfHeader]:
    headers = [read_header(files, file) for file in range(len(files))]
    for file, header in enumerate(headers):
        if header.streams != headers[0].streams:
            here, there = (", ".join(map(str, each.streams)) for each in (header, headers[0]))
            raise FormatError(
                f"the streams are {here}, but those of {files.paths[0]} are {there}. Read the files apart, "
                "and put them together with concat().",
                file=files.paths[file],
            )
    return headers
