"""`read_parquet` and `from_dataset`: corpora as Hugging Face datasets keeps them."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from stoker.core.arrays import Ints, offsets_of, spread
from stoker.core.checks import check_choice
from stoker.core.errors import FormatError
from stoker.core.extras import needs_extra
from stoker.core.pixels import ColorMode
from stoker.core.urls import is_url, public_name
from stoker.corpora.fields import names_in
from stoker.formats.audio.column import Channel, pick_of
from stoker.io.files import Files, PathLike, expand, is_folder, list_folder, open_lists
from stoker.io.index import Index
from stoker.source.base import Indexed, Source

if TYPE_CHECKING:
    from stoker.formats.parquet.groups import Groups

_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|dev|eval)(?![a-z])")


def read_parquet(
    paths: PathLike | Iterable[PathLike],
    columns: Iterable[str] | None = None,
    *,
    channel: Channel = None,
    color: ColorMode = "rgb",
) -> Source:
    """Return the rows of Parquet or Arrow files, with a stream for each column, or for each of `columns`.

    `paths` are files, globs, folders and URLs such as `hf://datasets/NAME/data/train-*`, or a folder of
    `save_to_disk`. Ids are the `id` column, or else the file's name and the row's number. Audio comes at the
    rate that its column states. `channel` and `color` are as in `read_audio` and `read_images`.
    """
    names = _checked(columns, channel, color)
    with needs_extra("parquet"):
        from stoker.formats.parquet.groups import FileGroups
        from stoker.formats.parquet.saving import index_of_files

    found = [file for path in expand(paths) for file in _files(path)]
    if not found:
        raise ValueError("expected at least one Parquet or Arrow file")
    index = index_of_files(open_lists(found), names)
    return _source(index, FileGroups(index.files), names, channel, color)


def from_dataset(dataset: Any, *, channel: Channel = None, color: ColorMode = "rgb") -> Source:
    """Return the rows of a `datasets.Dataset`, in its order, as `read_parquet` would. Its data is not copied."""
    _checked(None, channel, color)
    if isinstance(dataset, dict):
        raise TypeError(f"choose one of the splits {list(dataset)}, as in from_dataset(splits['train'])")
    if not hasattr(dataset, "cache_files"):
        raise TypeError(
            f"expected a datasets.Dataset, but got {type(dataset).__name__}. For one that streams, give its "
            "files to read_parquet, or itself to from_iterable."
        )
    if dataset.format["type"] == "custom":
        raise ValueError("the dataset's transform would not run. Pass dataset.with_format(None); use map.")
    from stoker.formats.parquet.groups import TableGroups
    from stoker.formats.parquet.indexing import build_index

    # `select`, `filter` and `shuffle` only note their rows, and no public call tells these without a copy.
    chosen = dataset._indices
    rows = np.arange(len(dataset)) if chosen is None else chosen.column(0).to_numpy().astype(np.int64)
    sizes = np.array([batch.num_rows for batch in dataset.data.table.to_batches()], np.int64)
    firsts = offsets_of(sizes)
    batch = np.searchsorted(firsts, rows, "right") - 1
    used, which = np.unique(batch, return_inverse=True)
    groups = TableGroups(dataset.data, dataset.features.to_dict(), used.tolist())
    files = Files.open(entry["filename"] for entry in dataset.cache_files)
    shown = dataset.format["columns"]
    names = None if set(shown) == set(dataset.column_names) or dataset.format["output_all_columns"] else shown
    index = build_index(groups, files, names, spread(firsts[used], sizes[used]))
    records = None if chosen is None else offsets_of(sizes[used])[which] + rows - firsts[batch]
    return _source(index, groups, names, channel, color, records)


def _checked(columns: Iterable[str] | None, channel: Channel, color: ColorMode) -> list[str] | None:
    check_choice("color", color, get_args(ColorMode))
    pick_of(channel)
    names = names_in(columns)
    if names == []:
        raise ValueError("columns must name at least one column")
    return names


def _source(
    index: Index,
    groups: "Groups",
    names: Sequence[str] | None,
    channel: Channel,
    color: ColorMode,
    records: Ints | None = None,
) -> Source:
    from stoker.formats.parquet.columns import TableMaker

    maker = TableMaker(index, groups, channel, color)
    table = maker.table(index.facts["streams"] if names is None else names)
    source: Source = Indexed(table if records is None else table.take(records), reads=maker.reads)
    for name, stream in table.streams.items():
        facts = index.facts["columns"][name]
        rate = facts["feature"].get("sampling_rate") if facts["kind"] == "audio" else None
        if isinstance(rate, int) and rate > 0 and rate != stream.rate and len(table):
            from stoker.transforms import Resample

            source = source.transform({name: Resample(rate)})
    return source


def _files(path: str) -> list[str]:
    is_file = is_url(path) and public_name(path).endswith((".parquet", ".arrow"))  # Spares a request.
    return [path] if is_file or not is_folder(path) else _in_folder(path)


def _in_folder(folder: str) -> list[str]:
    """Return the files of a folder, if they are of one split."""
    start = len(folder.rstrip("/")) + 1
    found = {path[start:]: path for path in list_folder(folder)}
    found = {name: path for name, path in found.items() if not re.search(r"(^|/)[._]", name)}
    if "state.json" in found:  # Of `save_to_disk`, beside which `map` leaves its caches.
        try:
            state = json.loads(open_lists([found["state.json"]]).read_range(0).tobytes())
            return [found[entry["filename"]] for entry in state["_data_files"]]
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            problem = f"expected a list of the Arrow files beside it ({error!r:.100}). Save it again."
            raise FormatError(problem, file=found["state.json"]) from None
    names = [name for name in found if name.lower().endswith(".parquet")]
    saved = [os.path.dirname(name) for name in found if os.path.basename(name) == "state.json"]
    names = names or [name for name in found if name.lower().endswith(".arrow")]
    splits = saved or sorted({match[0] for name in names if (match := _SPLIT.search(name.lower()))})
    if saved or len(splits) > 1:
        example = f"{folder.rstrip('/')}/" + (splits[0] if saved else "**/*train*.parquet")
        raise FormatError(f"this folder has the splits {splits}. Name one, as in {example!r}.", file=folder)
    if not names:
        raise FormatError("this folder has no .parquet or .arrow file. Check the path.", file=folder)
    return [found[name] for name in names]
