"""Planning and filling minibatches ahead of the calls that ask for them."""

from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stoker.cntk.minibatch import Form, Minibatch, MinibatchData
from stoker.cntk.sweeps import Shelf
from stoker.cntk.timeline import Cut, Limit, Pieces, Place, Worker, cut_sequences
from stoker.cntk.timeline_slots import cut_slots
from stoker.core.arrays import Ints
from stoker.core.batch import Batch
from stoker.core.errors import FormatError
from stoker.plan.layout import Layout
from stoker.reader.fill import Filler
from stoker.reader.prefetch import prefetch
from stoker.reader.windows import Window
from stoker.source.table import Table, chain

_TASKS_PER_CUT = 16  # Planning slots has a cost for each call, so several tasks share it.


class Request(NamedTuple):
    """What one call asks for."""

    worker: Worker
    share: int  # The samples for this worker or, with `length`, its slots.
    length: int = 0  # The truncation length.


class Done(NamedTuple):
    """The minibatches of a cut up to the first that failed, each with the sequences skipped in it."""

    cut: Cut
    minibatches: list[tuple[Minibatch | None, Mapping[int, FormatError]]]  # `None` if no sequence is left.
    error: Exception | None


Ready = tuple[Cut, int, Minibatch | None, Mapping[int, FormatError]]
_Reads = list[tuple[Shelf, Window | None, Ints | slice]]  # Where each group of rows is read from.


class Feed:
    """Makes the tasks that fill minibatches. It knows no source, so its threads keep none alive."""

    def __init__(self, forms: Mapping[str, Form], limit: Limit, *, skip: bool, holds: bool) -> None:
        self._forms, self._limit = forms, limit
        self._split = 3 if holds else 1  # Where a whole window is in memory, smaller tasks add less to it.
        self._filler = Filler({name: 0 for name, form in forms.items() if not form.one_hot}, skip)

    def minibatches(self, place: Place, request: Request, threads: int) -> Generator[Ready, None, None]:
        """Yield each minibatch with its cut, its number there, and the sequences skipped in it."""
        with closing(prefetch(self._tasks(place, request), threads)) as results:
            del place  # It would keep every later leg alive.
            for cut, minibatches, error in results:
                minibatches.reverse()
                for k in range(len(minibatches)):
                    yield cut, k, *minibatches.pop()
                if error:
                    raise error

    def _tasks(self, place: Place, request: Request) -> Generator[Callable[[], Done], None, None]:
        """Yield the tasks for this request, repeated until the limit. The first fills one minibatch."""
        filler, (worker, share, length) = replace(self._filler), request
        tasks = 1
        while True:
            if length:
                cut = cut_slots(place, self._limit, worker, share, length, filler.span * tasks)
            else:
                cut = cut_sequences(place, self._limit, worker, share, -(-filler.span // self._split))
            if cut is None:
                return
            start = 0
            while start < len(cut):
                part = cut.part(start, start + filler.span)
                yield partial(self._fill, part, _reads(part, request), filler)
                start += len(part)
            place, tasks = cut.after(len(cut) - 1), min(2 * tasks, _TASKS_PER_CUT)

    def _fill(self, cut: Cut, reads: _Reads, filler: Filler) -> Done:
        if not len(cut.rows):
            return Done(cut, [(None, {})] * len(cut), None)
        table, layout = _one_table(cut.layout(), reads)
        steps = filler.fill(table, layout, None)
        done = Done(cut, [], steps[-1].error)
        unsized = [name for name, column in table.columns.items() if column.stream.shape is None]
        spans = pairwise(cut.bounds.tolist())
        for filled, ends_sweep, (start, stop) in zip(steps, cut.ends_sweep, spans, strict=False):
            batch, pieces = filled.batch, None
            if batch is None:
                break
            for name in unsized if filled.rows else ():
                if (shape := batch[name].data.shape[1:]) != (first := self._forms[name].info.sample_shape):
                    problem = f"{name!r} has the shape {shape} here, but {first} at first. Add a scale."
                    return done._replace(error=FormatError(problem, key=batch.ids[0]))
            if filled.rows and cut.pieces:
                pieces = cut.pieces.take(slice(start, stop))
                if filled.rows < stop - start:
                    batch, pieces = _without_empty_rows(batch, pieces)
            done.minibatches.append(
                (
                    self._minibatch(batch, ends_sweep, pieces) if filled.rows else None,
                    dict(enumerate(filled.skipped)),
                )
            )
        return done

    def _minibatch(self, batch: Batch, ends_sweep: bool, pieces: Pieces | None) -> Minibatch:
        minibatch = Minibatch()
        minibatch._native = batch
        for name, form in self._forms.items():
            boundaries = batch[form.boundaries].data if form.boundaries else None
            values, lengths = batch[name]
            minibatch[form.info] = MinibatchData(form, values, lengths, ends_sweep, pieces, boundaries)
        return minibatch


def _reads(cut: Cut, request: Request) -> _Reads:
    reads: _Reads = []
    samples = len(cut) * request.share * request.length
    for leg, rows in cut.rows.by_leg():
        shelf: Shelf = leg.content
        reads.append(
            (shelf, shelf.window_for_pieces(samples, request.share) if samples else shelf.window, rows)
        )
    return reads


def _one_table(layout: Layout, reads: _Reads) -> tuple[Table, Layout]:
    """Return a table that has all rows of the layout, and the layout in its numbers."""
    tables = []
    for shelf, window, rows in reads:
        if window:
            window.prepare(layout.records[rows])
        tables.append(window.table if window else shelf.table)
    if all(table is tables[0] for table in tables):
        return tables[0], layout
    records, count = np.empty_like(layout.records), 0
    for i, (_, _, rows) in enumerate(reads):
        own, numbers = np.unique(layout.records[rows], return_inverse=True)
        tables[i], records[rows], count = tables[i].take(own), numbers + count, count + len(own)
    return chain(tables), replace(layout, records=records)


def _without_empty_rows(batch: Batch, pieces: Pieces) -> tuple[Batch, Pieces]:
    """Return a truncated batch without the rows of sequences that could not be read."""
    rows = np.flatnonzero(next(iter(batch.values())).lengths)
    kept = batch.map_arrays(lambda values: values[rows] if isinstance(values, np.ndarray) else values)
    ids = [batch.ids[row] for row in rows]
    return Batch(dict(kept), ids), pieces.take(rows)
