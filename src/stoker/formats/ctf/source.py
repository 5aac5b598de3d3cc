"""`read_ctf`: options in, source out."""

import logging
from collections.abc import Iterable, Mapping

from numpy.typing import DTypeLike

from stoker.core.checks import check_count
from stoker.core.errors import FormatError
from stoker.formats import cntk_streams
from stoker.formats.ctf.columns import ArrayField, SparseField
from stoker.formats.ctf.grammar import DENSE, MOST_DIM, SPARSE, UNKNOWN, KnownField
from stoker.formats.ctf.indexing import CtfOptions, open_index, text_of
from stoker.io.files import PathLike, expand, open_lists
from stoker.source.base import Indexed, Source
from stoker.source.column import Column
from stoker.source.table import Table

log = logging.getLogger("stoker")


def read_ctf(
    paths: PathLike | Iterable[PathLike],
    streams: Iterable[str] | Mapping[str, str] | None = None,
    *,
    dims: Mapping[str, int | tuple[int, ...]] | None = None,
    sparse: Mapping[str, bool] | None = None,
    csr: bool | Iterable[str] = False,
    time_axis: bool = False,
    dtype: DTypeLike = "float32",
    skip_ids: bool = False,
    max_errors: int = 0,
    defines_size: str | None = None,
) -> Source:
    r"""Return the sequences of files in CNTK's text format: a path, a glob or a list of them.

    `streams` lists the fields to read, or maps new names to them; by default all are read. Dimensions and
    kinds are worked out from the files, unless `dims` and `sparse` state them.

    Dense streams have `dtype`. A sparse stream with a single 1 in every sample comes as int64 class numbers,
    unless `csr` is true or names it. A stream with one sample in every record has no time axis, unless
    `time_axis` is true.

    `skip_ids` makes each line a record. Up to `max_errors` faulty samples are left out of their records.
    Sequences without the stream `defines_size` are left out.

    >>> path = getfixture("tmp_path") / "train.ctf"
    >>> _ = path.write_text("7 |word 4:1 |mood 0.5 1\n7 |word 2:1\n8 |word 0:1 |mood 2 0\n")
    >>> read_ctf(path)["7"]
    {'word': array([4, 2]), 'mood': array([0.5, 1. ], dtype=float32)}
    """
    chosen, sizes = cntk_streams.chosen_fields(streams), cntk_streams.checked_dims(dims)
    kinds = {name: SPARSE if is_sparse else DENSE for name, is_sparse in (sparse or {}).items()}
    as_csr, sizing = cntk_streams.csr_names(csr), [] if defines_size is None else [defines_size]
    dtype = cntk_streams.checked_dtype(dtype)
    check_count("max_errors", max_errors)
    if chosen is not None:
        _check_fields(chosen)
        cntk_streams.check_names(chosen, dims=sizes, sparse=kinds, csr=as_csr, defines_size=sizing)
    field_of = chosen or {name: name for name in (*sizes, *kinds, *sizing)}
    fields = {
        field: KnownField(kinds.get(name, UNKNOWN), sizes.get(name, MOST_DIM))
        for name, field in field_of.items()
    }
    sized_by = None if defines_size is None else field_of[defines_size]
    options = CtfOptions(
        fields,
        discover=chosen is None,
        one_hot=csr is not True,
        skip_ids=bool(skip_ids),
        max_errors=int(max_errors),
        defines_size=sized_by,
    )
    files = open_lists(expand(paths))
    index = open_index(files, options)

    text, facts = text_of(index), index.facts["fields"]
    names = list(chosen or (fact["name"] for fact in facts))
    cntk_streams.check_names(names, dims=sizes, sparse=kinds, csr=as_csr, defines_size=sizing)
    varying = [f"lengths {number}" in index.arrays for number in range(len(names))]
    columns: dict[str, Column] = {}
    for number, (name, fact) in enumerate(zip(names, facts, strict=True)):
        if fact["dim"] == MOST_DIM:
            problem = f"field {fact['name']!r} has no values to tell its dimension. State it with dims=."
            raise FormatError(problem, file=files.paths[0])
        if fact["kind"] == DENSE and name not in sizes and fact["narrowest"] < fact["dim"]:
            message = "%s: samples of %r have %d to %d values; the short ones are filled with zeros"
            log.warning(message, files.paths[0], fact["name"], fact["narrowest"], fact["dim"])
        stream = cntk_streams.stream_type(
            fact["dim"],
            sparse=fact["kind"] == SPARSE,
            classes=fact["one_hot"] and name not in as_csr,
            timed=time_axis or varying[number],
            dtype=dtype,
        )
        column = SparseField if stream.kind == "sparse" else ArrayField
        columns[name] = column(text, number, stream, sliceable=not any(varying))
    if tolerated := index.facts["tolerated"]:
        message = "%s: passed over %d errors, as max_errors=%d allows"
        log.warning(message, files.paths[0], tolerated, max_errors)
    table = Table(index.ids, columns, faults=index.faults, left_out=index.facts["left_out"])
    return Indexed(table, reads=files)


def is_field_name(text: str) -> bool:
    return bool(text) and not text.startswith("#") and not set(text) & set(" \t\r\n|")


def _check_fields(chosen: Mapping[str, str]) -> None:
    if not chosen:
        raise ValueError("streams is empty; leave it out to read every field")
    for field in chosen.values():
        if not is_field_name(field):
            raise ValueError(f"{field!r} cannot be the name of a field. Give it without the bar.")
