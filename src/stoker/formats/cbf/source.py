"""`read_cbf`: options in, source out."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from numpy.typing import DTypeLike

from stoker.core.errors import FormatError
from stoker.formats import cntk_streams
from stoker.formats.cbf.columns import CbfClassColumn, CbfDenseColumn, CbfSparseColumn
from stoker.formats.cbf.header import CbfStream
from stoker.formats.cbf.indexing import PORTABLE, build_index
from stoker.io.files import PathLike, expand, open_lists
from stoker.io.index import cached_index
from stoker.io.mapped import MappedFiles
from stoker.source.base import Indexed, Source
from stoker.source.column import Column
from stoker.source.table import Table

_COLUMNS: dict[str, Any] = {"dense": CbfDenseColumn, "integer": CbfClassColumn, "sparse": CbfSparseColumn}


def read_cbf(
    paths: PathLike | Iterable[PathLike],
    streams: Iterable[str] | Mapping[str, str] | None = None,
    *,
    dims: Mapping[str, int | tuple[int, ...]] | None = None,
    csr: bool | Iterable[str] = False,
    time_axis: bool = False,
    dtype: DTypeLike = "float32",
    keep_others: bool = False,
) -> Source:
    """Return the sequences of files in CNTK's binary format: a path, a glob or a list of them.

    `streams` lists the streams to read, or maps new names to them; with `keep_others`, the rest come too.
    `dims` are checked against the files. A record's id is its position, from 0.

    Dense streams have `dtype`. A sparse stream with a single 1 in every sample comes as int64 class numbers,
    unless `csr` is true or names it. A stream with one sample in every record has no time axis, unless
    `time_axis` is true.
    """
    chosen, sizes = cntk_streams.chosen_fields(streams), cntk_streams.checked_dims(dims)
    as_csr, dtype = cntk_streams.csr_names(csr), cntk_streams.checked_dtype(dtype)
    files = open_lists(expand(paths))
    index = cached_index("cbf", files, lambda: build_index(files), portable=PORTABLE)
    index = replace(index, files=MappedFiles.of(index.files))
    declared = [CbfStream(*stream) for stream in index.facts["streams"]]
    numbers = _numbers(
        chosen or {}, [stream.name for stream in declared], files.paths[0], keep_others=keep_others
    )
    cntk_streams.check_names(numbers, dims=sizes, csr=as_csr)
    columns: dict[str, Column] = {}
    for name, number in numbers.items():
        if sizes.get(name, dim := declared[number].dim) != dim:
            problem = f"stream {declared[number].name!r} has the dimension {dim}, not {sizes[name]}."
            raise FormatError(problem, file=files.paths[0])
        stream = cntk_streams.stream_type(
            dim,
            sparse=declared[number].sparse,
            classes=f"entries {number}" not in index.arrays and csr is not True and name not in as_csr,
            timed=time_axis or f"lengths {number}" in index.arrays,
            dtype=dtype,
        )
        columns[name] = _COLUMNS[stream.kind](index, number, stream)
    return Indexed(Table(index.ids, columns), reads=files)


def _numbers(
    chosen: Mapping[str, str], present: list[str], file: str, *, keep_others: bool
) -> dict[str, int]:
    """Return the number in the file of each stream to deliver."""
    for field in chosen.values():
        if field not in present:
            raise cntk_streams.unknown_field(field, present, file)
    if chosen and not keep_others:
        return {name: present.index(field) for name, field in chosen.items()}
    renamed = {field: name for name, field in chosen.items()}
    names = [renamed.get(field, field) for field in present]
    if len(set(names)) < len(names):
        raise ValueError(f"after renaming, two streams have one name: {names}")
    return {name: number for number, name in enumerate(names)}
