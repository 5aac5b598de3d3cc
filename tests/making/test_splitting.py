import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.plan.splitting import Splitter
from tests.making import reference


@given(
    st.lists(st.integers(3, 40), min_size=1, max_size=4),
    st.floats(0, 0.8),
    st.integers(1, 4),
    st.lists(st.integers(0, 400), max_size=8),
    st.integers(0, 99),
)
def test_cuts_follow_the_rules(widths, share, factor, lengths, seed):
    overlap, rng = int(share * widths[0]), np.random.default_rng(seed)
    splitter = Splitter(widths, overlap=overlap, subsampling=factor)
    choices = splitter.choices(np.array(lengths, np.int64))
    picks = rng.integers(np.maximum(choices.counts, 1))
    falling, keys = rng.random(len(lengths)) < 0.5, rng.integers(2**63, size=len(lengths), dtype=np.uint64)
    cuts = splitter.cut(choices, picks, falling, keys)
    for i, length in enumerate(lengths):
        splits = reference.best_splits(length, [-(-width // factor) * factor for width in widths], overlap)
        mine = np.flatnonzero(cuts.utterances == i)
        assert choices.counts[i] == len(splits)
        assert cuts.widths[mine].tolist() == (splits[picks[i]][:: -1 if falling[i] else 1] if splits else [])
        if not splits:
            continue
        starts, sizes, frames = cuts.starts[mine] // factor, cuts.widths[mine] // factor, -(-length // factor)
        gaps = np.append(starts, frames) - np.append(0, starts + sizes)
        if (spare := frames - sizes.sum()) < 0:
            assert (-gaps).tolist() == [0, *reference.overlaps(-spare, sizes.tolist()), 0]
        else:
            assert gaps.min() >= 0 and gaps.max() - gaps.min() <= 1
        covered = np.concatenate(
            [np.arange(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        )
        np.testing.assert_array_equal(
            cuts.weights(mine), (1 / np.bincount(covered)[covered]).astype(np.float32)
        )


def test_spare_frames_go_to_every_place_alike():
    splitter, count = Splitter([10]), 6000
    choices, keys = splitter.choices(np.full(count, 21)), np.arange(count, dtype=np.uint64)
    starts = splitter.cut(choices, np.zeros(count, np.int64), np.zeros(count, bool), keys).starts.reshape(
        -1, 2
    )
    layouts, counts = np.unique(starts, axis=0, return_counts=True)
    assert layouts.tolist() == [[0, 10], [0, 11], [1, 11]]
    assert abs(counts - count / 3).max() < 150


@pytest.mark.parametrize(
    ("widths", "options", "message"),
    [
        ([], {}, "widths"),
        ([8, 0], {}, "widths"),
        ([2**40], {}, "widths"),
        ([8], {"overlap": 8}, "overlap"),
        ([8], {"subsampling": 0}, "subsampling"),
        ([1, 10**6], {}, "too many splits"),
    ],
)
def test_bad_options_are_refused(widths, options, message):
    with pytest.raises(ValueError, match=message):
        Splitter(widths, **options)
