"""Row groups: of Parquet files, of Arrow files, and of a table in memory."""

import functools
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stoker.core import memory
from stoker.core.arrays import Bytes
from stoker.core.errors import FormatError, StokerError
from stoker.io.files import Files
from stoker.io.seekable import SeekableFile

_BATCH_BYTES = 1 << 21
_MOST_READ_BYTES = 1 << 25  # A larger row group is decoded while it is read, so much at a time:
_BUFFER_BYTES, _REMOTE_BUFFER_BYTES = 1 << 20, 1 << 23


class RecentReads(NamedTuple):
    """The last reads from a file. The values just decoded may lie among them as they are."""

    by_offset: dict[int, Bytes]

    def get(self, offset: int, size: int) -> Bytes:
        """Return as much of a range as is here."""
        found = [np.zeros(0, np.uint8)]
        for start, data in sorted(self.by_offset.items()):
            if size and start <= offset < start + len(data):
                found.append(data[offset - start :][:size])
                offset, size = offset + len(found[-1]), size - len(found[-1])
        return found[-1] if len(found) <= 2 else np.concatenate(found)


Batches = Iterator[tuple[Any, RecentReads | None]]  # Consecutive Arrow arrays.


class RowGroup(NamedTuple):
    file: int
    number: int  # Within its file.
    rows: int
    read: Callable[[str], Batches]  # A column.
    repeatable: bool = True  # Whether the group can be found again by its file and number.


def features_of(schema: Any) -> dict[str, Any]:
    """Return what Hugging Face datasets has noted about each column."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        return {}


@contextmanager
def naming(file: str) -> Iterator[None]:
    """Turn what pyarrow finds wrong into an error about this file."""
    try:
        yield
    except StokerError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        problem = f"this is damaged, or is no Parquet or Arrow file ({error!s:.200}). Copy or write it again."
        raise FormatError(problem, file=file) from None


class _Input(SeekableFile):
    """Gives pyarrow its bytes without a copy, in a way that lets us see where its values lie."""

    def __init__(self, files: Files, file: int) -> None:
        super().__init__(files, file)
        self.reads: dict[int, Bytes] = {}

    def read(self, size: int | None = -1, /) -> Any:
        left = max(self._size - self.tell(), 0)
        size = left if size is None or size < 0 else min(size, left)
        data = self.reads[self.tell()] = memory.empty((size,))
        self.readinto(data)
        return data.data

    def forget(self, kept_bytes: int) -> None:
        """Drop all but the last reads that make up so many bytes."""
        for offset in reversed([*self.reads]):
            kept_bytes -= len(self.reads[offset] if kept_bytes > 0 else self.reads.pop(offset))


@dataclass(frozen=True, eq=False)
class FileGroups:
    """Parquet and Arrow files, told by their content."""

    files: Files

    def __len__(self) -> int:
        return len(self.files)

    def name(self, file: int) -> str:
        return self.files.paths[file]

    def open(self, file: int) -> tuple[Any, Iterator[RowGroup]]:
        """Return a file's schema and groups."""
        is_parquet = self.name(file).endswith(".parquet")  # Spares a request.
        start = b"" if is_parquet else SeekableFile(self.files, file).read(8)
        if start.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
            source = _Input(self.files, file)
            source.seek(8 * start.startswith(b"ARROW1"))  # After that, such a file is a stream too.
            with naming(self.name(file)):
                reader = pa.ipc.open_stream(source)
            return reader.schema, self._arrow_groups(file, source, reader)
        footer, schema = _footer(self, file)
        return schema, (self.group(file, number) for number in range(footer.num_row_groups))

    def group(self, file: int, number: int) -> RowGroup:
        footer, _ = _footer(self, file)
        read = functools.partial(self._parquet_column, file, number)
        return RowGroup(file, number, footer.row_group(number).num_rows, read)

    def _parquet_column(self, file: int, number: int, name: str) -> Batches:
        footer, schema = _footer(self, file)
        # The sizes of single columns are not asked for: pyarrow aborts the process if their entry is damaged.
        group, source, given = footer.row_group(number), _Input(self.files, file), schema.field(name).type
        buffer_bytes = _REMOTE_BUFFER_BYTES if self.files.is_remote else _BUFFER_BYTES
        whole = group.total_byte_size <= _MOST_READ_BYTES
        is_light = pa.types.is_primitive(given) or given in (pa.string(), pa.large_string())
        rows = group.num_rows * _BATCH_BYTES * (32 if is_light else 1) // max(group.total_byte_size, 1)
        reader = pq.ParquetReader(pa.system_memory_pool())  # Arrow's own pool keeps 100 MB or more.
        reader.open(source, metadata=footer, buffer_size=0 if whole else buffer_bytes, pre_buffer=False)
        leaves = [i for i, path in enumerate(reader.column_paths) if path[0] == name]
        for batch in reader.iter_batches(min(max(rows, 1), 1 << 16), [number], leaves, use_threads=False):
            yield batch.column(name), RecentReads(source.reads)
            source.forget(_MOST_READ_BYTES if whole else _BATCH_BYTES + 2 * buffer_bytes)

    def _arrow_groups(self, file: int, source: _Input, reader: Any) -> Iterator[RowGroup]:
        with naming(self.name(file)):
            for number, batch in enumerate(reader):
                batch.validate(full=True)  # Or pyarrow trusts its offsets.
                read = functools.partial(_one_batch, batch, RecentReads({**source.reads}))
                source.forget(0)
                yield RowGroup(file, number, batch.num_rows, read, repeatable=False)
            if SeekableFile(self.files, file, source.tell() - 4).read(4) != bytes(4) or not source.reads:
                raise ValueError("it lacks its end marker")


@functools.lru_cache(maxsize=64)
def _footer(groups: FileGroups, file: int) -> tuple[Any, Any]:
    with naming(groups.name(file)):
        reader = pq.ParquetFile(SeekableFile(groups.files, file))
        return reader.metadata, reader.schema_arrow


def _one_batch(batch: Any, reads: RecentReads | None, name: str) -> Batches:
    yield batch.column(name), reads


class TableGroups:
    """Some record batches of the table of a `datasets.Dataset`, which pickles as the names of its files."""

    def __init__(self, data: Any, features: dict[str, Any], numbers: list[int]) -> None:
        self.data, self.features, self.numbers = data, features, numbers

    def __reduce__(self) -> tuple[Any, ...]:
        return TableGroups, (self.data, self.features, self.numbers)

    def __len__(self) -> int:
        return 1

    def name(self, file: int) -> str:
        return "the dataset"

    def open(self, file: int) -> tuple[Any, Iterator[RowGroup]]:
        return self._schema, (self.group(file, number) for number in self.numbers)

    def group(self, file: int, number: int) -> RowGroup:
        batch = self._batches[number]
        read = functools.partial(_one_batch, batch, None)
        return RowGroup(file, number, batch.num_rows, read)

    @functools.cached_property
    def _batches(self) -> list[Any]:
        return list(self.data.table.to_batches())

    @functools.cached_property
    def _schema(self) -> Any:
        notes = json.dumps({"info": {"features": self.features}})
        return self.data.schema.with_metadata({"huggingface": notes})


Groups = FileGroups | TableGroups
