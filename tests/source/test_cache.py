import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter

import numpy as np
import pytest

import stoker as st
from stoker.core.seeds import EpochSeed
from stoker.source.base import table_of
from stoker.source.caching import arenas, steady
from tests.reader.corpora import Counting, bits, corpus, stream

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares a cache between ranks")
LENGTHS = [5, 3, 8, 2, 6, 7]


@pytest.fixture(autouse=True)
def links(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: list(tmp_path.glob("stoker-caches-*/*"))


def noise(x, rng):
    return x + rng.random(x.shape, np.float32)


PIPELINES = {
    "random after": lambda source, cached: cached(source).transform(x=noise),
    "random before": lambda source, cached: cached(source.transform(x=noise)),
    "built in": lambda source, cached: cached(source.transform(x=st.transforms.SpecAugment())),
    "mix": lambda source, cached: cached(st.mix({"a": source, "b": corpus([4])}, epoch_records=15)),
    "chunks": lambda source, cached: cached(source.chunks(2, jitter=True)),
    "crop": lambda source, cached: cached(source.random_crop(3)),
    "twice": lambda source, cached: cached(st.concat(source.transform(x=noise), source.filter(min_frames=5))),
}


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("packer", [st.Sequences(3), st.Frames(7)])
@pytest.mark.parametrize("max_bytes", [None, 0, 400])
def test_a_cache_changes_nothing_but_the_reads(pipeline, packer, max_bytes):
    counted = Counting(LENGTHS)
    plain = PIPELINES[pipeline](Counting(LENGTHS), lambda source: source)
    cached = PIPELINES[pipeline](counted, lambda source: source.cache(max_bytes=max_bytes))
    a, b = (st.Reader(source, packer, threads=0) for source in (plain, cached))
    for _ in range(3):
        counted.reads.clear()
        assert bits(a) == bits(b)
    assert bool(counted.reads) == (max_bytes is not None)


def test_the_epoch_of_a_version_1_checkpoint_has_the_chunks_of_epoch_0():
    source = corpus([9] * 30).chunks([5, 3]).cache()
    assert (
        table_of(source, EpochSeed(0, 3, version_1=True)).ids
        == source.ids
        != table_of(source, EpochSeed(0, 3)).ids
    )


def test_a_sequential_source_is_refused_unless_it_can_be_spooled():
    with pytest.raises(TypeError, match="only in order"):
        stream([1]).transform(x=noise).cache()


own = np.random.default_rng(0)
DRAWS = {
    "rng": lambda rng: rng.random(),
    "spawned": lambda rng: rng.spawn(1)[0].random(),
    "numpy": lambda rng: np.random.rand(),
    "python": lambda rng: random.random(),
    "its own": lambda rng: own.random(),
    "torch": lambda rng: float(__import__("torch").rand(1)),
}


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("shortest", [0, 7])
def test_a_function_that_draws_for_any_record_is_not_frozen(draw, shortest):
    function = DRAWS[draw]
    function(own)

    def drawn(record, rng):
        value = function(rng) if len(record["x"]) >= shortest else 0.0
        return {"x": record["x"] * 0 + np.float64(value), "value": value}

    reader, values = st.Reader(corpus(LENGTHS).map(drawn).cache(), st.Sequences(2)), []
    for batch in [batch for _ in range(3) for batch in reader]:
        assert batch["x"].data[:, 0, 0].tolist() == batch["value"].data.tolist()
        values += filter(None, batch["value"].data.tolist())
    assert len(set(values)) == len(values) == 3 * sum(n >= shortest for n in LENGTHS)


def test_a_function_with_a_new_generator_for_each_call_is_not_frozen():
    source = corpus([2]).transform(x=lambda x, rng: x + np.random.default_rng().random()).cache()
    assert source[0]["x"][0, 0] != source[0]["x"][0, 0]


def test_a_steady_function_runs_once_for_each_record_whatever_draws_after_it():
    calls = Counter()

    def tokens(y, rng):
        calls[int(y[0])] += 1
        return y[::2]

    source = corpus(LENGTHS).transform(y=tokens).cache().transform(x=noise)
    calls.clear()
    reader = st.Reader(source, st.Sequences(2), threads=0)
    assert all(len(list(reader)) == 3 for _ in range(3)) and list(calls.values()) == [1] * len(LENGTHS)


def test_text_and_objects_are_cached_if_they_can_be_and_belong_to_the_caller():
    source = corpus([1, 2]).map(lambda r: {"words": ["a"] * len(r["y"]), "lock": threading.Lock()}).cache()
    for _ in range(3):
        source[1]["words"].append("b")
    assert source[1]["words"] == ["a", "a"] and not source[1]["lock"].locked()


def test_the_default_bound_follows_the_machine(monkeypatch):
    assert 0 < steady._memory_limit() <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    monkeypatch.setattr(steady, "_memory_limit", lambda: 4 * 5 * 8 * 10)
    monkeypatch.setattr(arenas, "_pool", [])
    counted = Counting([10] * 10)
    two_caches = st.concat(counted.select("y").cache(), counted.select("y").cache())
    reader = st.Reader(two_caches, st.Sequences(2), threads=0)
    list(reader)
    counted.reads.clear()
    list(reader)
    assert len(counted.reads) == 15


@on_linux
def test_a_pickled_cache_is_the_same_one(links, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)  # As in conda's Python.
    counted = Counting(LENGTHS)
    cached = counted.cache()
    first = bits(st.Reader(cached, st.Sequences(2)))
    counted.reads.clear()
    copy = pickle.loads(pickle.dumps(cached))
    assert bits(st.Reader(copy, st.Sequences(2))) == first and not copy._base.reads


def test_caches_of_one_process_stay_apart(monkeypatch):
    def scaled(y, rng):
        return y * int(os.environ["SCALE"])

    sources = []
    for scale in (1, 2):
        monkeypatch.setenv("SCALE", str(scale))
        sources.append(corpus([1, 1]).transform(y=scaled).cache())
        assert sources[-1][1]["y"].tolist() == [1000 * scale]


RANK = """
import sys
import stoker as st

calls, scale = [], int(sys.argv[2])

def scaled(x, rng):
    calls.append(1)
    return x * scale

source = st.read_kaldi(sys.argv[1]).transform(data=scaled).cache()
reader = st.Reader(source, st.Sequences(4))
calls.clear()
print(int(sum(batch["data"].data.sum() for batch in reader)), len(calls), flush=True)
sys.stdin.read()
"""


@on_linux
@pytest.mark.processes
def test_ranks_share_one_cache_that_ends_with_them(tmp_path, links):
    # The first record is the same at every scale, and only the first rank builds the index.
    st.convert(
        st.from_arrays(data=[np.full((1, 1), i, np.float32) for i in range(20)]), f"ark:{tmp_path}/a.ark"
    )
    ranks = []

    def start(scale, port=1):
        command = [sys.executable, "-c", RANK, f"ark:{tmp_path}/a.ark", str(scale)]
        env = {**os.environ, "TMPDIR": str(tmp_path), "RANK": "0", "MASTER_PORT": str(port)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        ranks.append(subprocess.Popen(command, env=env, **pipes))
        return ranks[-1].stdout.readline().split()

    try:
        assert [start(1), start(1), start(2)] == [["190", "20"], ["190", "0"], ["380", "20"]]
        assert start(1, port=2) == ["190", "20"]  # Another job.
    finally:
        for rank in ranks:
            rank.send_signal(signal.SIGKILL)
            rank.communicate()
    assert len(links()) == 4 and not any(link.exists() for link in links())
    source = Counting([1]).cache()
    assert len(links()) == 1
    del source
    assert not links()


@pytest.mark.processes
def test_what_workers_decode_outlives_them():
    counted = Counting(LENGTHS)
    reader = st.Reader(counted.cache(), st.Sequences(2))
    list(reader.dataloader(workers=2, multiprocessing_context="fork"))  # They must see this test's folder.
    counted.reads.clear()
    assert len(list(reader)) == 3 and not counted.reads
