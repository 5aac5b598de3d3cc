"""`write_kaldi`: from the batches of a loop to a Kaldi table."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from stoker.core.arrays import Array, first_true
from stoker.core.errors import StokerError
from stoker.core.stream import OBJECT
from stoker.formats.kaldi.reading import read_script
from stoker.formats.kaldi.specifiers import parse_wspecifier
from stoker.formats.kaldi.tables.writer import KaldiWriter
from stoker.jobs.destinations import Destination
from stoker.source.arrays import from_arrays
from stoker.source.base import table_of
from stoker.source.portions import Portion


@contextmanager
def write_kaldi(wspecifier: str, *, compress: bool = False) -> Iterator["BatchWriter"]:
    """Give a writer of batches for any Kaldi wspecifier. Files appear when the block ends without error.

    A command gets each batch at once, and the block waits for it to end. `compress` stores matrices as `CM`.
    """
    table = parse_wspecifier(wspecifier)
    if table.archive is None:
        yield _ListedWriter(table.script or "", table.text, table.permissive, compress)
        return
    target, streams = Destination.parse(wspecifier, None, 1, compress), {"data": OBJECT}
    target.prepare(streams, ())
    [writer] = target.writers(streams)
    assert isinstance(writer, KaldiWriter)
    with target.opened([writer]):
        yield BatchWriter(writer)


class BatchWriter:
    def __init__(self, writer: KaldiWriter) -> None:
        self._writer = writer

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
            self._send(Portion(table, np.arange(len(table))))

    def _send(self, portion: Portion) -> None:
        self._writer.write(self._writer.encode(portion))
        self._writer.out["data"].flush()


class _ListedWriter(BatchWriter):
    """For `scp:LIST`, where the list names a file for each id."""

    def __init__(self, script: str, text: bool, permissive: bool, compress: bool) -> None:
        self._places = {os.fsdecode(key): os.fsdecode(place) for _, key, place in read_script(script)}
        self._script, self._permissive, self._compress = script, permissive, compress
        self._flags = "ark,t" if text else "ark"

    def _send(self, portion: Portion) -> None:
        for record, key in enumerate(portion.ids):
            if key not in self._places:
                if self._permissive:
                    continue
                raise StokerError(f"{self._script} names no file for {key!r}")
            if self._places[key].startswith("|"):
                raise StokerError(
                    f"{self._script} names a command for {key!r}; write an archive into it instead"
                )
            target = Destination.parse(f"{self._flags}:{self._places[key]}", None, 1, self._compress)
            [writer] = target.writers(portion.table.streams)
            with target.opened([writer]):
                _, entry = writer.encode(Portion(portion.table, np.array([record])))
                writer.out["data"].write(entry.data.tobytes().partition(b" ")[2])


def _on_host(values: Any) -> Array:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.element_size() < 4 else values
    array = np.asarray(values)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
