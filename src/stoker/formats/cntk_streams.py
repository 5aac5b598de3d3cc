"""What the readers of CNTK's text and binary formats share: their options, and the streams that they give."""

import difflib
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from stoker.core.errors import FormatError
from stoker.core.sparse import SparseRows
from stoker.core.stream import Stream

MOST_DIM = 2**31 - 1


def chosen_fields(streams: Iterable[str] | Mapping[str, str] | None) -> dict[str, str] | None:
    """Return the field of each stream that was asked for, or `None` for all."""
    if streams is None:
        return None
    names = [streams] if isinstance(streams, str) else list(streams)
    fields = dict(streams) if isinstance(streams, Mapping) else {name: name for name in names}
    if not all(isinstance(name, str) for name in (*fields, *fields.values())):
        raise TypeError(f"streams must list field names, or map stream names to them; got {streams!r:.80}")
    if len(set(fields.values())) < len(names):
        raise ValueError(f"two streams cannot share a field, as they do in {streams!r}")
    return fields


def checked_dims(dims: Mapping[str, int | tuple[int, ...]] | None) -> dict[str, int]:
    """Return each dimension as a number. A shape stands for the product of its sizes."""
    checked = {}
    for name, dim in (dims or {}).items():
        sizes = [operator.index(size) for size in (dim if isinstance(dim, tuple) else [dim])]
        checked[name] = int(np.prod(sizes, dtype=object))
        if min(sizes, default=0) < 1 or checked[name] >= MOST_DIM:
            raise ValueError(f"the dimension of {name!r} is {dim}; expected 1 to {MOST_DIM - 1:,}")
    return checked


def checked_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"{dtype=} must be float32 or float64")
    return np.dtype(dtype)


def csr_names(csr: bool | Iterable[str]) -> list[str]:
    return [] if isinstance(csr, bool) else [csr] if isinstance(csr, str) else list(csr)


def check_names(streams: Collection[str], **options: Iterable[str]) -> None:
    """Raise if an option names something that is not a stream."""
    for option, names in options.items():
        for name in names:
            if name not in streams:
                raise ValueError(f"{option} names {name!r}, but the streams are {list(streams)}")


def unknown_field(name: str, present: list[str], file: str) -> FormatError:
    close = difflib.get_close_matches(name, present, 1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return FormatError(f"there is no field {name!r}; the file has {present}.{hint}", file=file)


def stream_type(dim: int, *, sparse: bool, classes: bool, timed: bool, dtype: np.dtype[Any]) -> Stream:
    if sparse and classes:
        return Stream("integer", (), np.dtype(np.int64), timed, classes=dim)
    return Stream("sparse", (dim,), timed=timed) if sparse else Stream("dense", (dim,), dtype, timed)


def canonical(rows: SparseRows, dim: int) -> SparseRows:
    """Return rows whose indices rise, as PyTorch requires. The values of a repeated index add up."""
    rising = np.ones(len(rows.indices) + 1, bool)
    np.greater(rows.indices[1:], rows.indices[:-1], out=rising[1:-1])
    rising[rows.indptr] = True
    if rising.all():
        return rows
    matrix = rows.matrix(dim)
    matrix.sum_duplicates()
    return SparseRows.of(matrix)
