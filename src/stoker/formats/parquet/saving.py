"""The index of Parquet files: saved beside them, cached, or new."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from stoker.core.arrays import Array, offsets_of
from stoker.formats.fields import check_field
from stoker.formats.parquet.columns import stream_of
from stoker.formats.parquet.groups import FileGroups
from stoker.formats.parquet.indexing import build_index
from stoker.formats.parquet.values import Kind
from stoker.io.files import Files
from stoker.io.index import Index, Portable, cached_index, saved_index

_SCHEMA_BYTES = 1 << 14  # With the class names: at the end of a Parquet file, at the start of an Arrow file.
_MOST_GROUP_BYTES = 1 << 42


def index_of_files(files: Files, columns: Sequence[str] | None) -> Index:
    """Return an index that has these columns. A saved one of all columns serves for any of them."""
    key = "parquet", None if columns is None else tuple(columns)
    everything = columns and saved_index(("parquet", None), files, _PORTABLE)
    return everything or cached_index(
        key, files, lambda: build_index(FileGroups(files), files, columns), portable=_PORTABLE
    )


def _check(index: Index) -> None:
    count, files = len(index.ids), index.files
    owners = index.require("group_file", np.int64, (None,), 0, len(files) - 1)
    index.require("group_number", np.int64, owners.shape, 0, 2**31 - 1)
    group = index.require("group", np.int64, (count,), 0, len(owners) - 1)
    index.require("file", np.int64, (count,), owners[group], owners[group])
    spans = index.require("spans", np.int64, (None, 3), 0)
    if (spans[:, 0] >= len(owners)).any() or not files.holds(owners[spans[:, 0]], *spans.T[1:]).all():
        raise ValueError("its row groups lie outside their files")
    columns = index.facts["columns"]
    if not (isinstance(columns, dict) and {*index.facts["streams"]} <= {*columns}):
        raise ValueError("its columns are damaged")
    for name, facts in columns.items():
        _check_column(index, name, facts)
    files.confirm(np.zeros(2, np.int64), np.array([0, files.sizes[0] - 1]))


def _check_column(index: Index, name: str, facts: dict[str, Any]) -> None:
    count, kind, place, own = len(index.ids), facts["kind"], facts["place"], index.section(f"{name}/")
    is_known = kind in get_args(Kind) and isinstance(facts["feature"], dict)
    if not is_known or (kind == "number" and place != "index"):
        raise ValueError(f"its column {name!r} is damaged")
    if place == "index":
        room: Any = len(own.require("data", np.uint8, (None,)))
    else:
        shape = index.arrays["group_file"].shape
        group_sizes = own.require("group_sizes", np.int64, shape, 0, _MOST_GROUP_BYTES)
        room = group_sizes[index.arrays["group"]]
        if place == "file":
            _check_runs(own, name, int(group_sizes.sum()))
    check_field(own, room, is_audio=kind == "audio")
    if "missing" in own.arrays:
        missing = own.require("missing", bool, (count,))
        if "paths" in own.arrays:
            own.require_strings("paths", "path_bounds", int(missing.sum()))
    if not all(type(record) is int and 0 <= record < count for record, _ in facts["problems"]):
        raise ValueError("it lists an error of a record that it does not have")
    if kind in ("number", "array"):
        stream = stream_of(facts)
        sound = all(type(size) is int and size > 0 for size in stream.frame_shape)
        sound = sound and stream.dtype.kind in "biuf" and stream.frame_bytes < _MOST_GROUP_BYTES
        sound = sound and isinstance(stream.rate, int | float | None)
        if not sound or (kind == "number" and (stream.shape or room != count * stream.frame_bytes)):
            raise ValueError(f"the type of its column {name!r} is damaged")


def _check_runs(index: Index, name: str, total: int) -> None:
    starts = index.require("starts", np.int64, (None,))
    patches = index.require("patches", np.uint8, (None,))
    sizes = np.diff(starts)
    sources = index.require("sources", np.int64, sizes.shape, ~len(patches), _MOST_GROUP_BYTES << 10)
    patched = (~sources + sizes)[sources < 0].max(initial=0)
    if (starts[0], starts[-1]) != (0, total) or (sizes <= 0).any() or patched > len(patches):
        raise ValueError(f"the runs of its column {name!r} are damaged")


def _extents(index: Index) -> tuple[Array, Array]:
    """Part the values that lie in the files, and what the index has taken from them."""
    group, offsets, sizes = index.arrays["spans"].T
    file = index.arrays["group_file"][group]
    places = [
        (file, offsets),
        (file, offsets + sizes),
        ([0, 0], [_SCHEMA_BYTES, index.files.sizes[0] - _SCHEMA_BYTES]),
    ]
    for name, facts in index.facts["columns"].items():
        if facts["place"] == "file":  # About where each record starts.
            own = index.section(f"{name}/").arrays
            starts, sources = own["starts"], own["sources"]
            on_line = offsets_of(own["group_sizes"])[index.arrays["group"]] + own["offsets"]
            run = np.searchsorted(starts, on_line, "right") - 1
            places.append((index.arrays["file"], np.append(sources, 0)[run] + on_line - starts[run]))
    files, starts = map(np.concatenate, zip(*places, strict=True))
    return files, starts


_PORTABLE = Portable("parquet", 1, _check, _extents)
