import itertools
import pickle
from collections import Counter

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from hypothesis import given
from hypothesis import strategies as some

import stoker as st
from stoker.core.seeds import EpochSeed
from stoker.source.base import bounding_table, table_of
from tests.audio.making import write


def corpus(size, value=0, dim=2, longest=40):
    lengths = np.random.default_rng(size).integers(1, longest + 1, size)
    return st.from_arrays(x=[np.full((n, dim), value, np.float32) for n in lengths])


def epoch(reader):
    return Counter(pair for batch in reader for pair in zip(batch.corpus, batch.ids, strict=True))


def shares(reader):
    return Counter(name for name, _ in epoch(reader).elements())


def noise(x, rng):
    return x + np.float32(rng.random())


def test_by_size_is_every_record_once_with_its_corpus_and_weight():
    source = st.mix({"en": corpus(30, 1), "fr": corpus(9, 2)}, loss_weights={"fr": 0.5})
    reader = st.Reader(pickle.loads(pickle.dumps(source)), st.Sequences(8))
    assert epoch(reader) == Counter((name, str(i)) for name, n in [("en", 30), ("fr", 9)] for i in range(n))
    facts = {row for b in reader for row in zip(b.corpus, b.weights, b["x"].data[:, 0, 0], strict=True)}
    assert facts == {("en", 1, 1), ("fr", 0.5, 2)}
    assert any(len(set(batch.corpus)) == 2 for batch in reader)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"weights": {"b": 3, "a": 1}}, {"a": 25, "b": 75}),
        ({"weights": {"a": 0, "b": 1}}, {"b": 10}),
        ({"weights": {"a": 1, "b": 1e-9}}, {"a": 99, "b": 1}),
        ({"temperature": 1}, {"a": 90, "b": 10}),
        ({"temperature": 2}, {"a": 75, "b": 25}),
        ({"temperature": float("inf"), "epoch_records": 30}, {"a": 15, "b": 15}),
        ({"epoch_records": 20}, {"a": 18, "b": 2}),
        ({"weights": {"a": 1, "b": 1}, "by": "x"}, {"a": 60, "b": 20}),
    ],
)
def test_shares(options, expected):
    parts = {"a": st.from_arrays(x=[np.zeros(2)] * 90), "b": st.from_arrays(x=[np.zeros(6)] * 10)}
    assert shares(st.Reader(st.mix(parts, **options), st.Sequences(16))) == expected


@given(some.integers(1, 30), some.integers(1, 70), some.integers(0, 3), some.booleans())
def test_records_take_turns_evenly(size, quota, seed, varying):
    part = st.from_arrays(x=[np.zeros(10 + i % 3, np.float32) for i in range(size)])
    part = part.transform(x=st.transforms.SpeedPerturb()) if varying else part
    reader, seen = (
        st.Reader(st.mix({"a": part}, epoch_records=quota), st.Sequences(64), seed=seed, threads=0),
        Counter(),
    )
    for epochs in range(1, -(-size // quota) + 3):
        seen += epoch(reader)
        counts = [seen["a", str(i)] for i in range(size)]
        assert sum(counts) == epochs * quota and max(counts) - min(counts) <= 1


def epochs_of(source, count, **options):
    tables = [table_of(source, EpochSeed(1, number, **options)) for number in range(count)]
    return [list(zip(table.corpus, map(int, table.ids), strict=True)) for table in tables]


def flat(size):
    return st.from_arrays(x=np.zeros((size, 2), np.float32))


@given(some.integers(1, 40), some.integers(1, 90), some.booleans())
def test_an_epoch_has_each_record_about_equally_often(size, quota, in_runs):
    seen = Counter()
    for records in epochs_of(st.mix({"a": corpus(size)}, epoch_records=quota), 12, in_runs=in_runs):
        seen.update(records)
        for counts in (Counter(records), seen):
            assert np.ptp([counts["a", i] for i in range(size)]) <= 1


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("quota", [200, 700, 1600])
def test_a_sample_looks_like_a_random_one(nested, quota):
    part = st.mix({"b": flat(2000)}, epoch_records=1000) if nested else flat(2000)
    samples = [[i for _, i in records] for records in epochs_of(st.mix({"a": part}, epoch_records=quota), 30)]
    for classes in (np.arange(2000) % 10, np.arange(2000) % 4, np.arange(2000) // 200):
        tests = [scipy.stats.chisquare(np.bincount(classes[s], minlength=classes.max() + 1)) for s in samples]
        assert min(test.pvalue for test in tests) > 1e-4
    overlaps = [len(set(a) & set(b)) / quota for a, b in itertools.combinations(samples, 2)]
    assert max(overlaps) < quota / 2000 + 0.15 + 0.1 * nested  # No epoch comes back.


def test_records_take_turns_at_any_nesting():
    inner = st.mix({"a": corpus(90), "b": corpus(30)}, weights={"a": 1, "b": 1}, epoch_records=40)
    middle = st.mix(
        {"inner": inner.transform(x=noise), "c": corpus(50)}, weights={"inner": 3, "c": 1}, epoch_records=32
    )
    samples = epochs_of(st.mix({"middle": middle}, epoch_records=12), 200)
    seen = Counter(record for records in samples for record in records)
    for name, size, total in [
        ("middle/inner/a", 90, 900),
        ("middle/inner/b", 30, 900),
        ("middle/c", 50, 600),
    ]:
        assert {seen[name, i] for i in range(size)} == {total // size}
    assert all(2 <= Counter(name for name, _ in records)["middle/c"] <= 4 for records in samples)


def test_a_corpus_whose_size_varies_still_fills_its_quota_and_reaches_every_record():
    inner = st.mix({"a": corpus(60)}, epoch_records=10).filter(where=lambda record: int(record["id"]) % 2)
    samples = epochs_of(st.mix({"inner": inner}, epoch_records=7), 80)
    assert {len(records) for records in samples} == {7}
    assert {i for records in samples for _, i in records} == set(range(1, 60, 2))


def test_by_blocks_runs_of_neighbours_take_turns():
    for records in epochs_of(st.mix({"a": corpus(5000)}, epoch_records=1000), 7, in_runs=True):
        numbers = np.array([i for _, i in records])
        assert np.count_nonzero(np.diff(numbers) > 1) <= 20 and len(set(numbers // 1000)) == 5


def test_the_bounding_table_has_every_record_at_its_longest():
    part = st.from_arrays(x=[np.zeros(n, np.float32) for n in range(90, 190)])
    source = st.mix({"a": part.transform(x=st.transforms.SpeedPerturb())}, epoch_records=3)
    assert bounding_table(source).counted()[1].tolist() == [int(n / 0.9 + 0.5) for n in range(90, 190)]
    shorter = bounding_table(source.filter(max_frames=185))
    assert (len(shorter), shorter.counted()[1].max()) == (100, 185)


def test_steps_stay_the_same_or_nearly():
    parts = {"a": corpus(1500, longest=300), "b": corpus(230, longest=80)}

    def steps(**options):
        reader, counts = st.Reader(st.mix(parts, **options), st.Buckets(max_frames=2000)), set()
        for number in range(12):
            reader.set_epoch(number)
            counts.add(len(reader))
        return counts

    assert len(steps()) == 1
    assert np.ptp(list(steps(temperature=3))) <= 2  # Of about 100.


@pytest.mark.parametrize("where", ["before", "after", "after a cache"])
def test_repeats_and_equal_ids_get_their_own_augmentation(where):
    calls = []

    def counted(x, rng):
        calls.append(1)
        return x

    def part():
        base = corpus(4).transform(x=counted).cache() if where == "after a cache" else corpus(4)
        return base if where == "after" else base.transform(x=noise)

    source = st.mix({"a": part(), "b": part()}, epoch_records=28)
    reader = st.Reader(source.transform(x=noise) if where == "after" else source, st.Sequences(5), threads=0)
    values = [value for _ in range(2) for batch in reader for value in batch["x"].data[:, 0, 0]]
    assert len(set(values)) == len(values) == 56
    assert len(calls) < 20


@pytest.mark.parametrize("packer", [st.Sequences(4), st.Buckets(max_frames=120), st.Frames(50)])
def test_separate_batches(packer):
    source = st.mix({"a": corpus(40), "b": corpus(11), "c": corpus(7)}, temperature=2, batches="separate")
    names = [set(batch.corpus) for batch in st.Reader(source, packer)]
    assert all(len(one) == 1 for one in names)
    assert sum(a != b for a, b in itertools.pairwise(names)) > 3


def test_a_mix_inside_a_mix_keeps_its_names_weights_and_separation():
    inner = st.mix({"x": corpus(9), "y": corpus(8)}, loss_weights={"y": 3}, batches="separate")
    for batches in ("mixed", "separate"):
        reader = st.Reader(
            st.mix({"a": inner, "b": corpus(7)}, loss_weights={"a": 2}, batches=batches), st.Sequences(4)
        )
        kinds = {frozenset(zip(batch.corpus, batch.weights.tolist(), strict=True)) for batch in reader}
        assert kinds == {frozenset([pair]) for pair in [("a/x", 2), ("a/y", 6), ("b", 1)]}


@pytest.mark.parametrize("batches", ["mixed", "separate"])
def test_ranks_take_equal_steps_and_resume_on_another_world_size(batches):
    def readers(world_size):
        source = st.mix({"a": corpus(120), "b": corpus(13)}, weights={"a": 2, "b": 1}, batches=batches)
        made = [
            st.Reader(source, st.Buckets(max_frames=150), rank=r, world_size=world_size)
            for r in range(world_size)
        ]
        for reader in made:
            reader.set_epoch(3)
        return made

    before, after, seen = readers(3), readers(2), Counter()
    assert len({len(reader) for reader in before}) == 1
    for reader in before:
        seen += epoch(batch for _, batch in zip(range(2), reader, strict=False))
    for reader in after:
        reader.load_state_dict(before[0].state_dict())
        seen += epoch(reader)
    assert seen == epoch(readers(1)[0])


def test_a_bad_record_is_reported_at_once_even_if_seldom_sampled(tmp_path):
    for i in range(9):
        write(tmp_path / f"{i}.wav", 10)
    source = st.mix({"a": st.read_audio([tmp_path, tmp_path / "absent.wav"])}, epoch_records=1)
    with pytest.raises(st.FormatError, match="absent"):
        st.Reader(source, st.Sequences(1))
    reader = st.Reader(source, st.Sequences(1), on_error="skip")
    assert sorted(key for _ in range(9) for _, key in epoch(reader)) == list("012345678")


def test_streams_must_agree():
    with pytest.raises(st.StokerError, match=r"2\) in corpus 'a'.*3\) in corpus 'b'"):
        st.mix({"a": corpus(3), "b": corpus(3, dim=3)})
    with pytest.raises(st.StokerError, match=r"5\) in corpus 'a'.*7\) in corpus 'b'"):
        st.mix(
            {name: st.from_arrays(x=scipy.sparse.eye(n, format="csr")) for name, n in [("a", 5), ("b", 7)]}
        )
    with pytest.raises(st.StokerError, match="'b' is empty"):
        st.mix({"a": corpus(3), "b": corpus(3).filter(ids=[])}, weights={"a": 1, "b": 1})


@pytest.mark.parametrize(
    "options",
    [
        {"weights": {"a": 1}},
        {"weights": {"a": 1, "b": -1}},
        {"weights": {"a": 0, "b": 0}},
        {"weights": {"a": 1, "b": 1}, "temperature": 2},
        {"temperature": 0},
        {"loss_weights": {"c": 1}},
        {"loss_weights": {"a": float("nan")}},
        {"epoch_records": 1},
        {"batches": "pure"},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        st.mix({"a": corpus(3), "b": corpus(3)}, **options)


@pytest.mark.parametrize("quotas", [(100, 130, 120), (300, 41, 77), (900, 500, 37), (23, 61, 333)])
@pytest.mark.parametrize("window", [None, 900])
def test_no_record_is_two_turns_ahead_at_any_nesting(quotas, window):
    sizes = {"a": 150, "b": 70, "c": 90, "d": 11}
    a, b, c, d = (
        st.from_arrays(x=np.arange(n), ids=[f"{name}{i}" for i in range(n)]) for name, n in sizes.items()
    )
    source = a
    for other, quota in zip((b, c, d), quotas, strict=True):
        source = st.mix(
            {"inner": source, "other": other}, weights={"inner": 3, "other": 1}, epoch_records=quota
        )
    reader, counts = st.Reader(source, st.Sequences(50), window_frames=window, threads=0), Counter()
    for _ in range(25):
        counts.update(key for batch in reader for key in batch.ids)
        assert all(np.ptp([counts[f"{name}{i}"] for i in range(n)]) <= 1 for name, n in sizes.items())


def test_buckets_keep_apart_the_repeats_of_a_source_that_is_concatenated_with_itself():
    source = st.from_arrays(x=[np.zeros(n) for n in range(20, 200)])
    reader = st.Reader(st.concat([source] * 10), st.Buckets(max_frames=1000))
    assert all(len(set(batch.ids)) == len(batch.ids) for batch in reader)
