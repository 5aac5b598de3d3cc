"""`mix`: several corpora in one epoch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from stoker.core import lazy
from stoker.core.arrays import Array, Hashes, Ints, grouped, offsets_of
from stoker.core.checks import check_choice
from stoker.core.seeds import EpochSeed, hashed
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.source.base import Source, table_of
from stoker.source.compose import Composed
from stoker.source.quotas import Quotas, count_quotas
from stoker.source.table import Table, chain, check_agreement, check_class_names
from stoker.source.traits import Traits, Varies


def mix(
    sources: Mapping[str, Source],
    *,
    weights: Mapping[str, float] | None = None,
    temperature: float | None = None,
    by: str | None = None,
    epoch_records: int | None = None,
    loss_weights: Mapping[str, float] | None = None,
    batches: Literal["mixed", "separate"] = "mixed",
) -> Source:
    """Return several corpora as one source, whose batches have `.corpus` and `.weights`.

    By default an epoch has every record once. Otherwise the share of each corpus follows `weights`, or its
    size to the power `1 / temperature`. Shares and sizes count records, or the frames of stream `by`. An
    epoch is as large as all corpora together, unless `epoch_records` is given. `loss_weights` (default 1)
    only come back as `batch.weights`. With `batches="separate"`, each batch is from one corpus.

    >>> from stoker import from_arrays
    >>> large, small = from_arrays(x=np.arange(6)), from_arrays(x=np.array([70, 80]))
    >>> [int(record["x"]) for record in mix({"en": large, "cy": small}, weights={"en": 1, "cy": 1})][4:]
    [70, 80, 70, 80]
    """
    if not isinstance(sources, Mapping) or not all(isinstance(name, str) for name in sources):
        raise TypeError("name the corpora, as in mix({'en': english, 'fr': french})")
    if weights is not None and temperature is not None:
        raise ValueError("give weights or a temperature, not both")
    if temperature is not None and not temperature > 0:
        raise ValueError(f"{temperature=} must be above 0; 1 mixes by size, and higher values more evenly")
    if epoch_records is not None and epoch_records < len(sources):
        raise ValueError(f"{epoch_records=} must be at least the number of corpora")
    check_choice("batches", batches, ("mixed", "separate"))
    names = list(sources)
    shares = None if weights is None else _per_corpus("weights", weights, names)
    if shares is not None and not shares.any():
        raise ValueError("at least one of the weights must be above 0")
    losses = _per_corpus("loss_weights", {**dict.fromkeys(names, 1.0), **(loss_weights or {})}, names)
    quotas = None
    if shares is not None or temperature not in (None, 1) or epoch_records is not None:
        quotas = partial(
            count_quotas, shares=shares, temperature=temperature or 1, by=by, epoch_records=epoch_records
        )
    return _MixedCorpora(sources, quotas, losses, separate=batches == "separate")


def _per_corpus(option: str, values: Mapping[str, float], names: list[str]) -> Array:
    if not isinstance(values, Mapping):
        raise TypeError(f"{option} must be a dict with a number for each of {names}")
    if set(values) != set(names):
        raise ValueError(f"{option} names {list(values)}, but the corpora are {names}")
    for name, value in values.items():
        if not 0 <= value < math.inf:
            raise ValueError(f"{option}[{name!r}] is {value}; expected a finite number, 0 or more")
    return np.array([values[name] for name in names], np.float64)


class _MixedCorpora(Composed):
    def __init__(
        self,
        sources: Mapping[str, Source],
        quotas: Callable[[list[str], list[Table]], list[int]] | None,
        losses: Array,
        *,
        separate: bool,
    ) -> None:
        super().__init__(list(sources.values()))
        self._names, self._losses, self._separate = list(sources), losses, separate
        self._traits |= Traits(mixed=True)
        self._labels = [f"corpus {name!r}" for name in self._names]
        tables = [table_of(*each) for each in self._draws(EpochSeed())]
        labelled = dict(zip(self._labels, tables, strict=True))
        check_agreement(labelled, _sparse_dimension, "They must agree: read both with the same dimension.")
        if not separate:
            check_class_names(labelled)
        self._quotas = quotas and Quotas(self._inputs, tables, quotas(self._names, tables))
        if self._quotas:
            self._traits |= Traits(Varies.SAMPLE | Varies.RECORDS)
        table_of(self)

    def _table(self, draw: EpochSeed) -> Table:
        if self._quotas and any(self._quotas.counts) and not draw.bounding:
            return self._labelled(*self._quotas.sample(list(self._draws(draw)), self._labels))
        tables = [table_of(*each) for each in self._draws(draw)]
        for i, quota in enumerate(self._quotas.counts if self._quotas else ()):
            tables[i] = tables[i] if quota else tables[i].take(np.zeros(0, np.int64))
        table = replace(chain(tables, self._labels), own_keys=all(table.own_keys for table in tables))
        return self._labelled(table, [*map(len, tables)])

    def _labelled(self, table: Table, sizes: list[int]) -> Table:
        """Return a table of so many records of each corpus, with their names and weights."""
        numbers = lazy.repeated(np.arange(len(sizes)), offsets_of(np.array(sizes)))
        corpus = lazy.taken(Strings.of(self._names), numbers)
        weights = lazy.taken(self._losses.astype(np.float32), numbers)
        keys = np.array([EpochSeed().key("corpus", name) for name in self._names])

        def by_corpus(values: Array | None) -> Array:
            return lazy.rowwise(_hashed_by_corpus, numbers, values, keys=keys)

        return replace(
            table,
            corpus=corpus if table.corpus is None else lazy.rowwise(_nested_names, corpus, table.corpus),
            weights=weights if table.weights is None else lazy.rowwise(np.multiply, weights, table.weights),
            salts=by_corpus(table.salts),
            # Hashes stay apart from any other group, here or in a source around this one.
            groups=lazy.rowwise(_signed, by_corpus(table.groups)) if self._separate else table.groups,
        )


def _hashed_by_corpus(numbers: Ints, values: Array | None, *, keys: Hashes) -> Hashes:
    values = np.zeros_like(numbers) if values is None else values.astype(np.int64)
    hashes = np.empty(len(numbers), np.uint64)
    for rows in grouped(numbers):
        hashes[rows] = hashed(keys[numbers[rows[0]]], values[rows])
    return hashes


def _signed(hashes: Hashes) -> Ints:
    return hashes.view(np.int64)


def _nested_names(outer: Strings, inner: Strings) -> Strings:
    (names, first), (others, second) = outer.unique(), inner.unique()
    pairs, which = np.unique(first * len(others) + second, return_inverse=True)
    named = ((names[pair // len(others)], others[pair % len(others)]) for pair in pairs.tolist())
    return Strings.of(f"{name}/{other}" if other else name for name, other in named).take(which)


def _sparse_dimension(stream: Stream) -> str | None:
    """`chain` widens sparse streams, but the columns of two corpora are then unlikely to mean the same."""
    return str(stream) if stream.kind == "sparse" else None
