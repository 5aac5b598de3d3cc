"""Composing large sources costs a rank only its share, and gives the batches that it would for small ones."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some

import stoker as st
from stoker.core import lazy, memory
from stoker.io import derived
from stoker.source import turns
from stoker.source.runs import Runs
from stoker.transforms import Apply, Context, SpeedPerturb

SIZES = {"a": 300, "b": 40, "c": 90}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("huge"), np.random.default_rng(0)
    for name, count in SIZES.items():
        ids = [f"{name}{i}" for i in range(count)]
        rows = [rng.standard_normal((n, 1), np.float32) for n in rng.integers(10, 60, count)]
        for k, which in enumerate(np.array_split(np.arange(count), 3)):
            with st.write_kaldi(f"ark:{folder}/{name}{k}.ark") as writer:
                writer.write([ids[i] for i in which], [rows[i] for i in which])
        (folder / f"{name}.spk").write_text("".join(f"{key} s{i % 7}\n" for i, key in enumerate(ids[:2:-1])))
    return folder


def speeds(source):
    return source.transform(x=SpeedPerturb())


def weighted(a, b, **options):
    return st.mix({"a": a, "b": b}, weights={"a": 1, "b": 1}, **options)


PIPELINES = {
    "mix": lambda a, b, c: st.mix({"a": a, "b": b}, loss_weights={"b": 0.5}, batches="separate"),
    "quotas": lambda a, b, c: weighted(a, b),
    "nested": lambda a, b, c: st.mix({"ab": weighted(a, b), "c": c}, temperature=3, epoch_records=250),
    "speeds first": lambda a, b, c: weighted(speeds(a), speeds(b)),
    "speeds last": lambda a, b, c: speeds(weighted(a, b)).filter(max_frames=50),
    "chunks": lambda a, b, c: weighted(a, b).chunks([12, 8], left=2, weights="w", jitter=True),
    "split": lambda a, b, c: st.concat(a, c).filter(min_frames=12).split(0.2, by="who")[0].to_classes("who"),
    "listed": lambda a, b, c: a.filter(ids=[f"a{i}" for i in range(3, 300, 2)]).split(0.1)[0],
    "where": lambda a, b, c: st.concat(a, b, b).filter(where=lambda r: r["who"] != "s1").random_crop(9),
    "lengths": lambda a, b, c: weighted(a, c).transform(
        x=[Context(1, 1), Apply(lambda x, rng: x[::2], length=lambda n: (n + 1) // 2)]
    ),
}


def source_of(folder, pipeline):
    def corpus(name):
        who = st.read_kaldi(f"ark:{folder}/{name}.spk", kind="text")
        return st.join(x=st.read_kaldi(f"ark:{folder}/{name}?.ark"), who=who)

    return PIPELINES[pipeline](*map(corpus, SIZES))


def rows_of(source, packer, ranks, **options):
    """Return every row of three epochs, for each rank and step."""
    readers = [
        st.Reader(source, packer, rank=r, world_size=ranks, threads=0, **options) for r in range(ranks)
    ]
    found = []
    for _ in range(3):
        epoch = [list(reader) for reader in readers]
        assert len(set(map(len, epoch))) == 1
        for batch in (batch for batches in epoch for batch in batches):
            labels = None if batch.corpus is None else (list(batch.corpus), batch.weights.tolist())
            found.append((list(batch.ids), labels, list(batch["who"].data), batch["x"].data.tobytes()))
    return found


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize(
    ("packer", "options"),
    [
        (st.Buckets(max_frames=400), {"order": "blocks"}),
        (st.Sequences(5), {"order": "blocks", "shuffle": False, "remainder": "drop"}),
        (st.Packed(max_frames=300), {"order": "records"}),
    ],
)
def test_recipes_give_the_batches_that_arrays_do(folder, pipeline, packer, options, request, monkeypatch):
    expected = rows_of(source_of(folder, pipeline), packer, 3, **options)
    request.getfixturevalue("huge")
    monkeypatch.setattr(derived, "PORTION", 50)
    assert rows_of(source_of(folder, pipeline), packer, 3, **options) == expected


@pytest.mark.parametrize("pipeline", sorted(PIPELINES.keys() - {"where"}))
def test_a_second_rank_passes_over_no_table(folder, pipeline, huge, monkeypatch):
    monkeypatch.setattr(turns, "MOST_SHUFFLED", 0)
    monkeypatch.setattr(turns, "_MOST_RUNS", 50)
    monkeypatch.setattr(turns, "_RUNS_TO_MIX_WELL", 1)

    def second_epoch(rank):
        source, packer = source_of(folder, pipeline), st.Buckets(max_frames=400)
        reader = st.Reader(source, packer, rank=rank, world_size=8, order="blocks", threads=0)
        reader.set_epoch(1)
        return len(list(reader))

    steps = second_epoch(0)
    whole = lazy.Recipe._all.func
    only_few = property(
        lambda recipe: whole(recipe) if len(recipe) < 20 else pytest.fail("a table was passed")
    )
    monkeypatch.setattr(lazy.Recipe, "_all", only_few)
    for name in ("_write", "in_portions"):
        monkeypatch.setattr(derived, name, lambda *_: pytest.fail("a pass was made again"))
    assert second_epoch(5) == steps > 0


@pytest.mark.parametrize("nested", [False, True])
def test_runs_take_fair_turns_in_a_huge_mix(folder, nested, huge, monkeypatch):
    monkeypatch.setattr(turns, "MOST_SHUFFLED", 0)
    monkeypatch.setattr(turns, "_MOST_RUNS", 50)
    monkeypatch.setattr(turns, "_RUNS_TO_MIX_WELL", 4)
    reader, seen = st.Reader(source_of(folder, "nested" if nested else "quotas"), st.Sequences(50)), Counter()
    for _ in range(12):
        epoch = Counter(key for batch in reader for key in batch.ids)
        assert epoch.total() == (250 if nested else 334)
        seen += epoch
        for name in "abc" if nested else "ab":
            counts = [seen[f"{name}{i}"] for i in range(3, SIZES[name])]
            assert max(counts) - min(counts) <= 1


def test_a_small_quota_of_a_huge_corpus_comes_from_all_over_it(monkeypatch):
    monkeypatch.setattr(turns, "MOST_SHUFFLED", 0)
    monkeypatch.setattr(turns, "_MOST_RUNS", 50)
    source = st.mix({"a": st.from_arrays(x=np.arange(1000))}, epoch_records=40)
    reader = st.Reader(source, st.Sequences(40))
    epochs = [batch["x"].data for batch in reader.steps(25)]
    assert sorted(np.concatenate(epochs)) == list(range(1000))
    assert all(len(set(epoch // 100)) == 10 for epoch in epochs)


def test_concatenating_in_a_loop_does_not_nest(folder, huge):
    source = small = st.read_kaldi(f"ark:{folder}/b0.ark")
    for _ in range(150):
        source = st.concat(source, small)
    batches = st.Reader(source, st.Sequences(500), order="blocks")
    assert Counter(key for batch in batches for key in batch.ids) == dict.fromkeys(small.ids, 151)


@given(some.lists(some.integers(1, 4), max_size=8), some.randoms(), some.slices(32))
def test_runs_do_what_lists_of_numbers_do(counts, random, span):
    every = Runs.between(np.cumsum([0, *counts]))
    runs, others = (
        every.take(np.array(random.sample(range(len(counts)), len(counts) // 2), int)) for _ in "ab"
    )
    others, span = others.cut(slice(1, -1)), slice(span.start, span.stop)
    listed = runs.numbers().tolist()
    assert runs.cut(span).numbers().tolist() == listed[span]
    assert runs.sorted().others(40).numbers().tolist() == sorted(set(range(40)) - set(listed))
    pieces, old, inside = runs.among(others)
    assert pieces.numbers().tolist() == listed
    assert old.repeat(pieces.counts).tolist() == np.arange(len(runs.counts)).repeat(runs.counts).tolist()
    assert inside.repeat(pieces.counts).tolist() == [number in others.numbers() for number in listed]


def test_a_map_that_shrinks_records_holds_few_of_its_inputs():
    long = st.from_arrays(x=[np.ones(4, np.float32)] * 200).random_crop(250_000)  # 1 MB each.
    source = long.map(lambda record: {"n": np.count_nonzero(record["x"])})
    source.column("n")  # Loads the kernels.
    memory.release()
    tracemalloc.start()
    try:
        assert source.column("n").tolist() == [4] * 200
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()
