"""How well plans pack and shuffle."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import stoker as st
from benchmarks.loops.planning import LENGTHS, quality
from stoker.core.seeds import EpochSeed
from stoker.plan.order import Records, permutation


def batches(packer, records, rank=0, world_size=1):
    schedule = packer.plan(records).schedule(rank, world_size, "split")
    layout = schedule.layout(0, schedule.steps)
    return np.split(layout.records, layout.bounds[1:-1])


@pytest.mark.parametrize(("name", "padding", "filled"), [("read", 0.006, 0.95), ("log-normal", 0.02, 0.94)])
def test_buckets_pad_little_and_mix_well(name, padding, filled):
    lengths = LENGTHS[name](np.random.default_rng(1), 100_000)
    epochs = [
        batches(st.Buckets(max_frames=20_000), Records(lengths, EpochSeed(0, epoch))) for epoch in range(2)
    ]
    found = quality(lengths, *epochs)
    assert found["padding"] <= padding and found["filled"] >= filled and found["recurring"] <= 0.1


def test_ranks_of_a_step_get_batches_of_like_cost():
    lengths = np.random.default_rng(0).integers(50, 2000, 30_000)
    packer, records = st.Buckets(max_frames=20_000, max_records=20), Records(lengths, EpochSeed())
    costs = np.array(
        [[len(b) * lengths[b].max() for b in batches(packer, records, rank, 4)] for rank in range(4)]
    )
    assert costs.max(axis=0).sum() < 1.02 * costs.mean(axis=0).sum()
    assert abs(np.corrcoef(costs[0, 1:], costs[0, :-1])[0, 1]) < 0.15


def test_quadratic_cost_shrinks_batches_of_long_records():
    found = batches(
        st.Buckets(max_frames=6000, quadratic_frames=1000), Records(np.repeat([100, 2000], 540), EpochSeed())
    )
    assert Counter(map(len, found)) == {54: 10, 1: 540}


@pytest.mark.parametrize(
    "packer", [st.Sequences(3), st.Buckets(max_frames=30), st.Frames(7), st.Truncated(2, 4)]
)
@pytest.mark.parametrize("window", [None, 100])
def test_no_batch_mixes_groups(packer, window):
    rng = np.random.default_rng(0)
    records = Records(
        rng.integers(1, 10, 200), EpochSeed(), groups=rng.choice([-5, 7, 2**50], 200), window_frames=window
    )
    found = [batch[batch >= 0] for rank in range(3) for batch in batches(packer, records, rank, 3)]
    assert all(len(set(records.groups[batch])) == 1 for batch in found)
    assert set(np.concatenate(found)) == set(range(200))


@pytest.mark.parametrize("packer", [st.Sequences(10), st.Buckets(max_frames=1000), st.Frames(1000)])
def test_a_window_is_a_few_runs_on_disk(packer):
    on_disk = np.random.default_rng(0).permutation(16_000)
    records = Records(np.full(16_000, 100), EpochSeed(), window_frames=160_000, on_disk=on_disk)

    def runs_read(records):
        places = np.unique(np.argsort(on_disk)[np.concatenate(batches(packer, records)[:160])])
        return np.count_nonzero(np.diff(places) > 1) + 1

    assert 8 <= runs_read(records) <= 18
    assert runs_read(replace(records, window_frames=None)) > 100 or isinstance(packer, st.Frames)


def test_every_order_of_records_is_as_likely():
    counts = Counter(tuple(permutation(4, EpochSeed(seed).key())) for seed in range(4800))
    assert len(counts) == 24 and sum((count - 200) ** 2 / 200 for count in counts.values()) < 50


@pytest.mark.parametrize("size", [5, 300])
def test_every_frame_is_as_likely_to_come_first(size):
    plans = (st.Frames(1).plan(Records(np.array([size]), EpochSeed(seed))) for seed in range(10 * size + 500))
    counts = np.bincount(
        [plan.schedule(0, 1, "split").layout(0, 1).starts[0] for plan in plans], minlength=size
    )
    assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < size + 5 * (2 * size) ** 0.5


def test_billions_of_frames_need_no_permutation():
    schedule = st.Frames(100_000).plan(Records(np.full(5000, 1_000_000), EpochSeed())).schedule(3, 8, "split")
    layout = schedule.layout(77, 78)
    assert len(np.unique(layout.records * 10**6 + layout.starts)) == 100_000
    assert len(np.unique(layout.records)) == 5000 and layout.starts.mean() == pytest.approx(500_000, rel=0.01)


@pytest.mark.parametrize(
    "make",
    [st.Sequences, st.Buckets, lambda: st.Frames(0), lambda: st.Truncated(2, 1.5), lambda: st.Sequences("8")],
)
def test_wrong_options_are_refused(make):
    with pytest.raises((ValueError, TypeError), match=r"needs|must"):
        make()
