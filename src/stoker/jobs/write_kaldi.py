"""`write_kaldi`: from the batches of a loop to a Kaldi table."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from stoker.core.arrays import Array, first_true
from stoker.core.stream import OBJECT
from stoker.formats.kaldi.specifiers import encode_name, parse_wspecifier
from stoker.formats.kaldi.tables.writer import KaldiWriter
from stoker.formats.kaldi.writing import TableOutputs, TableWriter
from stoker.source.arrays import from_arrays
from stoker.source.base import table_of
from stoker.source.portions import Portion


@contextmanager
def write_kaldi(wspecifier: str, *, compress: bool = False) -> Iterator["BatchWriter"]:
    """Give a writer of batches for any Kaldi wspecifier. Files appear when the block ends without error.

    A command gets each batch at once, and the block waits for it to end. `compress` stores matrices as `CM`.
    """
    table = parse_wspecifier(wspecifier)
    if compress and table.text:
        raise ValueError("a text archive cannot be compressed")
    for folder in {os.path.dirname(place.target) for place in table.places if place.kind == "file"} - {""}:
        os.makedirs(folder, exist_ok=True)
    with TableOutputs() as outputs:
        encoder = KaldiWriter({"data": OBJECT}, {}, "", text=table.text, compress=compress)
        yield BatchWriter(TableWriter(wspecifier, outputs), encoder)


class BatchWriter:
    def __init__(self, table: TableWriter, encoder: KaldiWriter) -> None:
        self._table, self._encoder = table, encoder

    def write(self, ids: Iterable[str], data: Any, lengths: Any = None) -> None:
        """Write `data[i][: lengths[i]]` under `ids[i]`: a matrix, vector or number, of floats or integers.

        `data` is a NumPy or JAX array, a tensor on any device, or a list of them. Without `lengths`, nothing
        is cut off.
        """
        if isinstance(ids, str):
            raise TypeError("ids must be a list, with one id for each record of the batch")
        records = list(map(_on_host, data) if isinstance(data, list | tuple) else _on_host(data))
        if lengths is not None:
            counts, room = _on_host(lengths), np.array([len(np.atleast_1d(record)) for record in records])
            if counts.shape != room.shape or (len(counts) and counts.dtype.kind not in "iu"):
                raise ValueError(
                    f"lengths must be {len(room)} whole numbers, not {counts.dtype} {counts.shape}"
                )
            if (i := first_true((counts < 0) | (counts > room))) is not None:
                raise ValueError(
                    f"lengths[{i}] is {counts[i]}, but the data has {room[i]} frames. If the model subsamples, "
                    "give the lengths of its output."
                )
            records = [record[:count] for record, count in zip(records, counts.tolist(), strict=True)]
        table = table_of(from_arrays(data=records, ids=ids))
        if len(table):
            KaldiWriter.check(table)
            keys, encoded = self._encoder.encode(Portion(table, np.arange(len(table))))
            for key, start, end in zip(map(encode_name, keys), encoded.starts, encoded.ends, strict=True):
                self._table.write_object(key, [encoded.data.data[start + len(key) + 1 : end]])
            self._table.flush()


def _on_host(values: Any) -> Array:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.element_size() < 4 else values
    array = np.asarray(values)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
