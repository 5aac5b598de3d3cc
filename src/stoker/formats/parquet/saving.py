"""The index of Parquet files: saved beside them, cached, or new."""

from collections.abc import Sequence

from stoker.formats.parquet.groups import FileGroups
from stoker.formats.parquet.indexing import build_index
from stoker.io.files import Files
from stoker.io.index import Index, cached_index


def index_of_files(files: Files, columns: Sequence[str] | None) -> Index:
    key = "parquet", None if columns is None else tuple(columns)
    return cached_index(key, files, lambda: build_index(FileGroups(files), files, columns))
