"""Random pipelines against a plain reference: lists of records, and loops over them.

Where a step is random, the reference says what may come and how often. Every frame tells where it is from.
"""

import itertools
import math
import os
import random
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytest

import stoker as st
from stoker.core.seeds import EpochSeed
from stoker.source.base import bounding_table, plan_varies, table_of
from stoker.source.functions import Apply

EPOCHS = 3


@dataclass(frozen=True)
class Record:
    id: str
    x: tuple  # One number for each frame. No other record or frame has it.
    y: tuple
    corpus: str = ""
    weight: float = 1
    noisy: bool = False
    least: float = 1  # How often it comes in an epoch.
    most: float = 1


class Plain(st.Source):
    def __init__(self, ids, streams):
        self.names, self.values = ids, streams

    def index(self):
        return self.names, {name: [*map(len, rows)] for name, rows in self.values.items() if name != "noise"}

    def read(self, record):
        return {name: values[record] for name, values in self.values.items()}


class Builder:
    """Each method returns a source and its reference."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), itertools.count(1)

    def stored(self, records, *names):
        streams = {
            "x": [np.array(record.x, np.float64) for record in records],
            "y": [np.array(record.y) for record in records],
            "noise": [0.0] * len(records),
        }
        streams, ids = {name: streams[name] for name in names}, [record.id for record in records]
        return Plain(ids, streams) if self.random.random() < 0.5 else st.from_arrays(streams, ids=ids)

    def leaf(self):
        records = []
        for i in range(self.random.randint(9, 20)):  # Every leaf has the same ids.
            frames = np.arange(self.random.randint(1, 12) if i > 6 else 8) + 100 * next(self.numbers)
            records.append(Record(f"u{i}", tuple(frames.tolist()), tuple((-frames).tolist())))
        if self.random.random() < 0.5:
            return self.stored(records, "x", "y", "noise"), records
        labelled = [record for record in records if record.id != "u8"]
        labels = self.stored(self.random.sample(labelled, len(labelled)), "y")
        return st.join(self.stored(records, "x", "noise"), labels, missing="drop"), labelled

    def pipeline(self, depth):
        combine = self.random.choice([self.concat, self.mix, self.mix]) if depth else None
        source, records = combine(depth - 1) if combine else self.leaf()
        for _ in range(self.random.randint(0, 3)):
            steps = [self.filter, self.map, self.transform, self.augment, self.cache]
            source, records = self.random.choice(steps)(source, records)
        return source, records

    def concat(self, depth):
        (a, first), (b, second) = self.pipeline(depth), self.pipeline(depth)
        return st.concat(a, b), first + second

    def mix(self, depth):
        parts, losses = {name: self.pipeline(depth) for name in "ab"}, {"a": 1, "b": 0.5}
        quota = self.random.choice([None, 5, 14, 40])
        options = {"weights": {"a": 1, "b": 1}, "epoch_records": 2 * quota} if quota else {}
        sources, mixed = {name: source for name, (source, _) in parts.items()}, []
        for name, (_, records) in parts.items():
            share, once = (quota or 0) / len(records), all(r.least == r.most == 1 for r in records)
            least, most = (math.floor(share), math.ceil(share)) if once else (0, math.inf)
            for record in [replace(r, least=least, most=most) for r in records] if quota else records:
                corpus = f"{name}/{record.corpus}" if record.corpus else name
                mixed.append(replace(record, corpus=corpus, weight=record.weight * losses[name]))
        return st.mix(sources, loss_weights=losses, **options), mixed

    def filter(self, source, records):
        if self.random.random() < 0.5:
            return source.filter(where=lambda r: r["id"] != "u7"), [r for r in records if r.id != "u7"]
        return source.filter(min_frames=3, by="y"), [r for r in records if len(r.y) >= 3]

    def map(self, source, records):
        def function(record, id):
            return {**record, "y": record["y"] - len(id)}

        mapped = [replace(r, y=tuple(y - len(r.id) for y in r.y)) for r in records]
        return source.map(function, lengths={"x": "x", "y": "y"}), mapped

    def transform(self, source, records):
        longer = Apply(lambda value, rng: np.concatenate([value, value[-1:]]), length=lambda n: n + 1)
        return source.transform(x=longer, y=longer), [
            replace(r, x=r.x + r.x[-1:], y=r.y + r.y[-1:]) for r in records
        ]

    def augment(self, source, records):
        return source.transform(noise=lambda _, rng: rng.random()), [replace(r, noisy=True) for r in records]

    def cache(self, source, records):
        return source.cache(max_bytes=self.random.choice([None, 0, 900])), records

    def whole(self):
        """Return also how records are cut at the end, and whether every piece has noise of its own."""
        source, records = self.pipeline(self.random.randint(0, 2))
        cut = self.random.choice([None, None, "chunks", "crop"])
        if cut == "chunks":
            source = source.chunks(4, jitter=self.random.random() < 0.5)
            records = [replace(r, most=r.most * len(r.x)) for r in records if len(r.x) >= 4]
        elif cut:
            source = source.random_crop(4, short="keep")
        if cut and self.random.random() < 0.7:
            source, records = self.cache(*self.augment(source, records))
            return source, records, cut, True
        return source, records, cut, cut != "chunks"


def check_epoch(table, records, cut):
    """Compare an epoch with the reference. Return its frames, and its random numbers."""
    by_origin, counts = {int(record.x[0]) // 100: record for record in records}, Counter()
    frames, draws = Counter(), []
    for i, key in enumerate(table.ids):
        values = table.record(i)
        x, y, noise = (values[name].tolist() for name in ("x", "y", "noise"))
        record = by_origin[int(x[0]) // 100]
        name, _, start = key.partition("-")
        start = int(start) if start else record.x.index(x[0]) if cut else 0
        span = slice(start, start + 4 if cut else None)
        assert (name, tuple(x), tuple(y)) == (record.id, record.x[span], record.y[span])
        assert (table.corpus[i] if table.corpus else "") == record.corpus
        assert (1 if table.weights is None else table.weights[i]) == record.weight
        assert bool(noise) == record.noisy
        counts[record] += 1
        draws += [noise] * record.noisy
        frames.update((key, record.corpus, noise, *frame) for frame in zip(x, y, strict=True))
    assert all(record.least <= counts[record] <= record.most for record in records)
    return frames, draws


def rows_of(stream, packer):
    if isinstance(packer, st.Packed):
        return [row.tolist() for row in np.split(stream.data, stream.offsets[1:-1])]
    return stream.data.reshape(len(stream.lengths), -1).tolist()


def frames_in(batches, packer):
    frames = Counter()
    for batch in filter(lambda batch: batch.ids, batches):  # A rank may have too few left at the end.
        x, y = (rows_of(batch[name], packer) for name in "xy")
        for i, (key, length) in enumerate(zip(batch.ids, batch["x"].lengths, strict=True)):
            facts = key, batch.corpus[i] if batch.corpus else "", batch["noise"].data[i]
            frames.update((*facts, *frame) for frame in zip(x[i][:length], y[i][:length], strict=True))
    return frames


PACKERS = [
    st.Sequences(3),
    st.Sequences(max_frames=50),
    st.Buckets(max_frames=50),
    st.Packed(max_frames=50),
    st.Frames(16),
    st.Truncated(2, 5),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("STOKER_TEST_PIPELINES", 48))))
def test_a_random_pipeline_agrees_with_the_reference(seed):
    builder = Builder(seed)
    source, records, cut, own_noise = builder.whole()
    packer, (before, after) = PACKERS[seed % len(PACKERS)], builder.random.choices([1, 2, 3], k=2)
    after = before if isinstance(packer, st.Truncated) else after

    order = builder.random.choice([{}, {}, {"order": "blocks"}, {"window_frames": 60}])

    def readers(size):
        options = {"seed": seed, "threads": builder.random.choice([0, 2]), "remainder": remainder, **order}
        return [st.Reader(source, packer, rank=rank, world_size=size, **options) for rank in range(size)]

    remainder = "uneven" if isinstance(packer, st.Truncated) else "split"
    ranks, draws, layouts = readers(before), [], set()
    for epoch in range(EPOCHS):
        table = table_of(
            source, EpochSeed(seed, epoch, in_runs=ranks[0].state_dict()["order"][0] == "blocks")
        )
        expected, noise = check_epoch(table, records, cut)
        draws += noise if own_noise else set(noise)
        layouts.add((tuple(table.ids), table.counted()[1].tobytes()))
        assert table.counted()[1].max() <= bounding_table(source).counted()[1].max()

        steps = [len(reader) for reader in ranks]
        assert remainder == "uneven" or len(set(steps)) == 1
        taken = builder.random.randint(1, max(min(steps) - 1, 1))
        passes = [iter(reader) for reader in ranks]
        head = [batch for batches in passes for batch in itertools.islice(batches, taken)]
        state = builder.random.choice(ranks).state_dict()
        tail = [batch for batches in passes for batch in batches]
        assert len(head + tail) == sum(steps) and frames_in(head + tail, packer) == expected

        if taken < min(steps):
            resumed = readers(after)
            for reader in resumed:
                reader.load_state_dict(state)
            assert frames_in(itertools.chain(*resumed), packer) == frames_in(tail, packer)
    assert len(set(draws)) == len(draws)
    assert plan_varies(source) or len(layouts) == 1
