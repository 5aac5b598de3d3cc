"""`mix`: several corpora in one epoch.

Each corpus has a fixed quota of records for an epoch: some whole copies of the corpus, and a remainder for
which its records take turns.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from stoker.core.arrays import Array, Ints, first_true
from stoker.core.checks import check_choice
from stoker.core.errors import StokerError
from stoker.core.seeds import EpochSeed, hashed
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.source.base import Source, table_of, traits_of
from stoker.source.compose import Composed
from stoker.source.lengths import keeps_lengths, with_checked_lengths
from stoker.source.table import Table, chain, check_agreement, check_class_names
from stoker.source.traits import Traits, Varies
from stoker.source.turns import Turns, round_of, spans

_MOST_DRAWS = 100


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
            _quotas, shares=shares, temperature=temperature or 1, by=by, epoch_records=epoch_records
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
        self._quotas = quotas and quotas(self._names, tables)
        self._sizes = [len(table) - len(table.faults) for table in tables]
        self._turns: list[Turns | None] = [None] * len(tables)
        if self._quotas is not None:
            self._traits |= Traits(Varies.SAMPLE | Varies.RECORDS)
            for i, (each, table) in enumerate(zip(self._inputs, tables, strict=True)):
                if self._quotas[i] and not traits_of(each).varies & (Varies.RECORDS | Varies.IDS):
                    self._turns[i] = Turns(table, self._quotas[i] % self._sizes[i])
        table_of(self)

    def _table(self, draw: EpochSeed) -> Table:
        tables = [self._labelled(self._share(i, own), i) for i, (_, own) in enumerate(self._draws(draw))]
        return chain(tables, self._labels)

    def _share(self, i: int, draw: EpochSeed) -> Table:
        """Return what corpus `i` gives to an epoch."""
        if self._quotas is None or (draw.bounding and self._quotas[i]):
            return table_of(self._inputs[i], draw)
        if not (quota := self._quotas[i]):
            return table_of(self._inputs[i], draw).take(np.zeros(0, np.int64))
        turns = self._turns[i]
        takes: list[tuple[Table, list[Ints]]] = []
        for table, records in self._copies(i, quota, turns, draw) if turns else self._rounds(i, quota, draw):
            if not takes:  # Bad records take no turns: each is there once, to be reported before training.
                records = np.append(records, np.array(list(table.faults), np.int64))
            if not takes or takes[-1][0] is not table:
                takes.append((table, []))
            takes[-1][1].append(np.sort(records))
        sample = chain([table.take(np.concatenate(picks)) for table, picks in takes])
        counts = [len(records) for _, picks in takes for records in picks]
        sample = replace(sample, left_out=takes[0][0].left_out)
        copies = np.repeat(np.arange(len(counts)), counts)
        if turns:
            before = turns.before(draw) + draw.epoch * (quota // self._sizes[i])
            records = np.concatenate([records for _, picks in takes for records in picks])
            sample = replace(sample, turns=before[records] + copies)
        if len(counts) == 1:
            return sample
        sample = _salted(sample, EpochSeed().key("copy"), copies)
        inner = sample.copies
        return replace(sample, copies=copies if inner is None else copies * (inner.max() + 1) + inner)

    def _copies(self, i: int, quota: int, turns: Turns, draw: EpochSeed) -> Iterator[tuple[Table, Ints]]:
        """Yield whole copies of a corpus, and then the records whose turn it is. Each is augmented anew."""
        whole, copies = quota // self._sizes[i], -(-quota // self._sizes[i])
        for copy in range(copies):
            table = table_of(self._inputs[i], draw._replace(epoch=draw.epoch * copies + copy))
            yield table, table.readable() if copy < whole else turns.records(draw)

    def _rounds(self, i: int, quota: int, draw: EpochSeed) -> Iterator[tuple[Table, Ints]]:
        """Yield the next records of a corpus that changes, such as a mix. Each of its epochs is one round."""
        for number, span in spans(self._sizes[i], quota, draw.epoch):
            own, start, lacking = draw._replace(epoch=number), span.start, span.stop - span.start
            # After a filter its size may vary. Then its last records miss a turn, or another draw fills the gap.
            for _ in range(_MOST_DRAWS):
                table = table_of(self._inputs[i], own)
                records = round_of(table, quota, own)[start : start + lacking]
                yield table, records
                if not (lacking := lacking - len(records)):
                    break
                own, start = own.branch("gap", draw.epoch), 0

    def _labelled(self, table: Table, i: int) -> Table:
        name, zeros = self._names[i], np.zeros(len(table), np.int64)
        corpus = Strings.of([name]).take(zeros)
        if table.corpus is not None:
            inner, which = table.corpus.unique()
            corpus = Strings.of(f"{name}/{other}" if other else name for other in inner).take(which)
        weights = np.full(len(table), self._losses[i], np.float32)
        key, groups = EpochSeed().key("corpus", name), table.groups
        if self._separate:  # Hashes stay apart from any other group, here or in a source around this one.
            groups = hashed(key, zeros if groups is None else groups.astype(np.int64)).view(np.int64)
        return replace(
            _salted(table, key, zeros),
            corpus=corpus,
            weights=weights if table.weights is None else weights * table.weights,
            groups=groups,
        )


def _salted(table: Table, key: np.uint64, numbers: Ints) -> Table:
    """Return the table with records of one id but different `numbers` kept apart for later transforms."""
    return replace(
        table, salts=hashed(key, numbers if table.salts is None else numbers ^ table.salts.view(np.int64))
    )


def _quotas(
    names: list[str],
    tables: list[Table],
    *,
    shares: Array | None,
    temperature: float,
    by: str | None,
    epoch_records: int | None,
) -> list[int]:
    """Return how many records each corpus gives to an epoch."""
    counts = np.array([len(table) - len(table.faults) for table in tables])
    sizes = counts if by is None else np.array([_total_frames(table, by) for table in tables])
    if shares is None:
        shares = (sizes / max(sizes.max(), 1)) ** (1 / temperature) * (sizes > 0)
    if (i := first_true((shares > 0) & (sizes == 0))) is not None:
        raise StokerError(f"corpus {names[i]!r} is empty, so it cannot fill its share. Give it the weight 0.")
    if not shares.any():
        return [0] * len(names)
    ideal = shares / shares.sum() * sizes[shares > 0].sum() * counts / np.maximum(sizes, 1)
    total = round(ideal.sum()) if epoch_records is None else int(epoch_records)
    ideal *= total / ideal.sum()
    quotas = np.maximum(np.floor(ideal), shares > 0).astype(np.int64)
    while excess := int(quotas.sum()) - total:
        if excess < 0:
            quotas[np.argmax(ideal - quotas)] += 1
        else:
            quotas[np.argmax(np.where(quotas > 1, quotas - ideal, -np.inf))] -= 1
    return list(quotas.tolist())


def _total_frames(table: Table, by: str) -> int:
    return int((with_checked_lengths(table, by) if keeps_lengths(table, by) else table).frames(by)[1].sum())


def _sparse_dimension(stream: Stream) -> str | None:
    """`chain` widens sparse streams, but the columns of two corpora are then unlikely to mean the same."""
    return str(stream) if stream.kind == "sparse" else None
