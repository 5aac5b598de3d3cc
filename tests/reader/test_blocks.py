"""The order by blocks: few requests, good mixing, and all the promises."""

import itertools
import json
import threading
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some

import stoker as st
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.plan import block_plan, blocks
from stoker.plan.packers import Packer
from stoker.reader import fill, ordering
from stoker.reader.checkpoint import digest
from stoker.source.base import Indexed
from stoker.source.column import DenseColumn
from stoker.source.places import Need, Places
from stoker.source.table import Table
from tests.reader.corpora import corpus, everything, seen
from tests.reader.test_promises import PACKERS, readers

FRAME_BYTES = 2000  # A record has 100 kB on average.


class Bucket(DenseColumn):
    """Shards far away. It counts a request for each run of records that is kept, or read without being kept."""

    stream, sliceable, read_whole = Stream.of_arrays((2,), np.dtype("f4"), timed=True), True, False

    def __init__(self, shards=64, records=100, *, slow=True, prefix="u"):
        self.lengths = np.random.default_rng(records).integers(10, 91, shards * records)
        self.file, self.sizes = np.arange(shards).repeat(records), self.lengths * FRAME_BYTES
        self.offsets = (self.sizes.reshape(shards, -1).cumsum(axis=1)).ravel() - self.sizes
        self.slow, self.lock, self.kept = slow, threading.Lock(), np.zeros(len(self.file), int)
        self.requests = self.bytes = self.most_kept = 0
        self.ids = [f"{prefix}{i}" for i in range(len(self.file))]
        self.source = Indexed(Table(Strings.of(self.ids), {"x": self}))

    def places(self):
        return Places(self.file, self.offsets, self.sizes, slow=self.slow)

    def needs(self, records):
        return [Need(self, records, self.offsets[records], self.sizes[records])]

    def count(self, records):
        self.requests += np.count_nonzero((np.diff(records, prepend=-2) != 1) | (self.offsets[records] == 0))
        self.bytes += self.sizes[records].sum()

    @contextmanager
    def keep(self, records, offsets, sizes, shared):
        with self.lock:
            self.count(records := np.unique(records))
            self.kept[records] += 1
            self.most_kept = max(self.most_kept, self.sizes[self.kept > 0].sum())
        yield
        with self.lock:
            self.kept[records] -= 1

    def fill(self, pieces, out, at):
        with self.lock:
            self.count(np.unique(pieces.records[self.kept[pieces.records] == 0]))
        out[at] = np.stack([pieces.records, pieces.starts], axis=1)


EVERY_PACKER = [
    st.Sequences(16),
    st.Sequences(max_frames=1500),
    st.Buckets(max_frames=800),
    st.Packed(max_frames=800),
    st.Frames(2000),
    st.Truncated(16, 40),
]


def epoch_of(source, packer, world_size, **options):
    """Return the ids of each batch of each rank."""
    group = [
        st.Reader(source, packer, rank=r, world_size=world_size, threads=0, **options)
        for r in range(world_size)
    ]
    promised = {len(reader) for reader in group}
    ranks = [[batch.ids for batch in reader] for reader in group]
    assert promised == set(map(len, ranks)) and len(promised) == 1
    return ranks


@pytest.mark.parametrize("world_size", [1, 8, 32])
@pytest.mark.parametrize("packer", EVERY_PACKER, ids=repr)
def test_a_request_brings_many_records_and_a_batch_draws_on_many_shards(packer, world_size):
    bucket = Bucket()
    batches = [*itertools.chain(*epoch_of(bucket.source, packer, world_size))]
    assert set(itertools.chain(*batches)) - {""} == set(bucket.ids)
    assert len(bucket.ids) / bucket.requests >= 15 and bucket.bytes <= 1.02 * bucket.sizes.sum()
    shards = [len({int(key[1:]) // 100 for key in ids if key}) for ids in batches if len(set(ids)) > 11]
    assert min(shards) >= 4


def with_labels(bucket):
    return st.join(y=st.from_arrays(y=np.arange(len(bucket.ids)), ids=bucket.ids[::-1]), x=bucket.source)


DERIVED = {
    "join": with_labels,
    "filter": lambda bucket: bucket.source.filter(
        ids=[key for key in bucket.ids if int(key[1:]) % 200 < 130]
    ),
    "map": lambda bucket: bucket.source.map(lambda record: {"other": record["x"]}),
    "mix": lambda bucket: st.mix({"far": bucket.source, "near": Bucket(8, slow=False, prefix="v").source}),
    "quotas": lambda bucket: st.mix(
        {"far": bucket.source, "small": Bucket(8, prefix="v").source}, temperature=3
    ),
}


@pytest.mark.parametrize("window", [None, 20_000])
@pytest.mark.parametrize("kind", DERIVED)
def test_blocks_serve_sources_made_from_the_remote_one(kind, window):
    bucket = Bucket()
    source = DERIVED[kind](bucket)
    bucket.requests = 0
    ranks = epoch_of(source, st.Buckets(max_frames=800), 8, window_frames=window)
    far = [key for batches in ranks for ids in batches for key in ids if key[0] == "u"]
    assert len(far) == len(set(far)) and len(far) / bucket.requests >= 15


def test_blocks_of_chunks_are_as_large_as_those_of_their_records():
    bucket = Bucket()
    reader = st.Reader(bucket.source.chunks(10), st.Sequences(256), rank=1, world_size=8, threads=0)
    records = {key.partition("-")[0] for batch in reader for key in batch.ids}
    assert len(records) / bucket.requests >= 15


def test_other_blocks_meet_in_each_epoch_and_the_length_stays():
    reader = st.Reader(Bucket().source, st.Buckets(max_frames=800), rank=3, world_size=4, threads=0)
    lengths, mates = [], []
    for _ in range(6):
        lengths.append(len(reader))
        mates.append({pair for batch in reader for pair in itertools.combinations(sorted(batch.ids), 2)})
    assert len(set(lengths)) == 1 and len(mates[0] & mates[1]) < 0.1 * len(mates[0])
    full = st.Reader(Bucket().source, st.Buckets(max_frames=800), rank=3, world_size=4, order="records")
    assert lengths[0] <= 1.04 * len(full)


def test_the_next_window_is_fetched_ahead_and_the_last_let_go(monkeypatch):
    monkeypatch.setattr(fill, "_TASK_BATCHES", 4)  # As with records that are really so large.
    bucket = Bucket(64, 400)
    reader = st.Reader(bucket.source, st.Sequences(16), threads=2)
    batches = reader.steps(len(reader) + 1)

    def soon(condition):
        return any(condition() or threading.Event().wait(0.01) for _ in range(1000))

    next(batches)
    assert soon(lambda: bucket.bytes > 1.8 * ordering.WINDOW_BYTES)
    assert sum(1 for _ in itertools.islice(batches, len(reader) - 50))
    assert soon(lambda: bucket.bytes > bucket.sizes.sum() + 0.8 * ordering.WINDOW_BYTES)  # Of the next epoch.
    batches.close()
    assert soon(lambda: not bucket.kept.any()) and bucket.most_kept < 4 * ordering.WINDOW_BYTES


def test_one_option_overrides_the_choice():
    far, near = Bucket(), Bucket(slow=False)
    by_records, by_blocks = (epoch_of(bucket.source, st.Sequences(64), 2) for bucket in (near, far))
    assert by_records != by_blocks
    assert epoch_of(far.source, st.Sequences(64), 2, order="records") == by_records
    assert epoch_of(near.source, st.Sequences(64), 2, order="blocks") == by_blocks


@pytest.mark.parametrize("slow", [False, True])
@pytest.mark.parametrize("packer", [st.Buckets(max_frames=3000), st.Truncated(64, 50)], ids=repr)
def test_a_corpus_that_has_moved_ends_its_epoch_in_the_old_order(packer, slow):
    def reader(slow):
        return st.Reader(Bucket(slow=slow).source, packer, rank=1, world_size=4, threads=0)

    before, moved, unbroken = reader(slow), reader(not slow), reader(not slow)
    batches, states = zip(*((batch.ids, before.state_dict()) for batch in before), strict=True)
    moved.load_state_dict(json.loads(json.dumps(states[5])))
    assert moved.state_dict() == states[5] and [batch.ids for batch in moved] == list(batches[6:])
    unbroken.set_epoch(1)
    assert [batch.ids for batch in moved] == [batch.ids for batch in unbroken]


def test_other_shards_are_refused_within_an_epoch():
    bucket, other = Bucket(), Bucket()
    other.file = other.file // 2
    reader = st.Reader(bucket.source, st.Sequences(64))
    states = [reader.state_dict() for _ in reader]
    st.Reader(other.source, st.Sequences(64)).load_state_dict(states[-1])
    with pytest.raises(st.StokerError, match="order on disk"):
        st.Reader(other.source, st.Sequences(64)).load_state_dict(states[3])


def test_without_shuffling_the_ranks_take_one_part_after_another():
    bucket = Bucket()
    ranks = epoch_of(bucket.source, st.Sequences(64), 3, shuffle=False)
    assert [key for batches in ranks for ids in batches for key in ids] == bucket.ids


@pytest.mark.parametrize("remainder", ["split", "drop"])
@pytest.mark.parametrize("packer", EVERY_PACKER, ids=repr)
def test_corpora_that_may_not_share_a_batch_go_by_blocks_too(packer, remainder):
    a, b = Bucket(16), Bucket(8, prefix="v")
    ranks = epoch_of(
        st.mix({"a": a.source, "b": b.source}, batches="separate"), packer, 3, remainder=remainder
    )
    batches = [set(ids) - {""} for ids in itertools.chain(*ranks)]
    assert all(len({key[0] for key in ids}) == 1 for ids in batches)
    assert len(set().union(*batches)) >= 2400 - 100 * (remainder == "drop")
    assert 2400 / (a.requests + b.requests) >= 15


def rest_after_a_change_of_world_size(packer):
    source = Bucket(32, 200).source
    saver = st.Reader(source, packer, rank=0, world_size=2, threads=0)
    state = [saver.state_dict() for _ in itertools.islice(saver, 70)][-1]
    reader = st.Reader(source, packer, rank=1, world_size=2 if packer.cuts_records and not packer.full else 3)
    reader.load_state_dict(state)
    return state["plan"]["layout"], digest(*(" ".join(batch.ids) + "\n" for batch in reader))


def test_the_order_is_the_one_that_stored_checkpoints_expect():
    """If this fails, the order has changed, and needs a new checkpoint version."""
    assert (
        digest(*itertools.chain(*map(rest_after_a_change_of_world_size, EVERY_PACKER))) == "e19e048d12fe90c3"
    )


@pytest.fixture(scope="class")
def as_if_huge():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ordering, "MOST_SHUFFLED", 10)
        patch.setattr(ordering, "_RUN_RECORDS", 3)
        patch.setattr(ordering, "_WINDOW_OF_RUNS", 20)
        patch.setattr(ordering, "_WINDOW_BATCHES", 2)
        patch.setattr(block_plan, "_MOST_COUNTED", 10)
        patch.setattr(blocks, "_PORTION", 16)
        yield patch


class TestHugeCorpora:
    @pytest.mark.parametrize("kind", PACKERS)
    @given(some.data(), some.lists(some.integers(1, 12), min_size=60, max_size=150), some.integers(1, 3))
    def test_estimated_steps_are_equal_and_enough(self, as_if_huge, kind, data, lengths, world_size):
        spare = data.draw(some.sampled_from([-9, 0.25]))  # With too few, a share must be planned tightly.
        as_if_huge.setattr(block_plan, "_SPARE_STEPS", spare)
        as_if_huge.setattr(block_plan, "_MOST_GROWTH", 4 if spare > 0 else 1000)
        group = readers(corpus(lengths), data.draw(PACKERS[kind]), world_size)
        for _ in range(2 * bool(group)):
            promised = {len(reader) for reader in group}
            epochs = [list(reader) for reader in group]
            assert promised == set(map(len, epochs)) and len(promised) == 1
            assert seen(itertools.chain(*epochs)) == everything(lengths)
            assert all(batch["x"].lengths.any() for batch in itertools.chain(*epochs))

    @pytest.mark.parametrize("packer", [st.Sequences(max_frames=60), st.Packed(max_frames=60)], ids=repr)
    def test_without_shuffling_the_order_stays_whatever_the_lengths(self, as_if_huge, packer):
        source = corpus([10] * 400 + [1, 25, 2, 31] * 50)
        ranks = epoch_of(source, packer, 2, shuffle=False)
        assert [key for batches in ranks for ids in batches for key in ids] == list(source.ids)

    @pytest.mark.parametrize("packer", EVERY_PACKER, ids=repr)
    def test_seeking_plans_little_more_than_the_share(self, as_if_huge, packer: Packer, monkeypatch):
        as_if_huge.setattr(block_plan, "_SPARE_STEPS", 0.25)
        source = Bucket(64, 2000, slow=False).source
        reader = st.Reader(source, packer, rank=5, world_size=64, threads=0)
        planned, plan = [], type(packer).plan
        monkeypatch.setattr(type(packer), "plan", lambda *a: planned.append(len(a[1])) or plan(*a))
        reader.load_state_dict({**reader.state_dict(), "epoch": 3, "steps": [[64, len(reader) * 9 // 10]]})
        assert next(iter(reader)).ids and 0 < sum(planned) < len(source) / 8


@given(some.lists(some.tuples(some.integers(0, 3), some.integers(0, 9), some.integers(0, 9)), min_size=1))
def test_blocks_stay_within_shards_and_never_part_what_is_read_together(records):
    shards, offsets, weights = np.array(sorted(records)).T
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "_PORTION", 7)
        [count] = blocks.count_shards(shards, offsets, None)
        assert count == len(set(shards))
        firsts, shard, weight = blocks.cut_blocks(shards, offsets, weights, 12, count)
    block_of = np.searchsorted(firsts, np.arange(len(shards)), "right") - 1
    assert (shard[block_of] == shards).all()
    assert np.array_equal(weight, np.bincount(block_of, np.maximum(weights, 1)))
    assert max(Counter(place[:2] for place in set(zip(shards, offsets, block_of, strict=True))).values()) == 1
