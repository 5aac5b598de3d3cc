"""Compiled models need few batch shapes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some

import stoker as st
from tests.reader.corpora import Counting, corpus, everything, seen, stream

PACKERS = {
    "size": lambda **options: st.Sequences(4, **options),
    "frames": lambda **options: st.Sequences(max_frames=50, **options),
    "buckets": lambda **options: st.Buckets(max_frames=70, max_records=9, **options),
    "quadratic": lambda **options: st.Buckets(max_frames=90, quadratic_frames=10, **options),
}


@pytest.mark.parametrize("make", [corpus, stream])
@pytest.mark.parametrize("kind", PACKERS)
@given(
    lengths=some.lists(some.integers(0, 16), min_size=12, max_size=50),
    window=some.sampled_from([None, 60]),
    world_size=some.integers(1, 3),
)
def test_padded_rows_leave_one_shape_for_each_length(make, kind, lengths, window, world_size):
    def batches(packer):
        options = {"world_size": world_size, "window_frames": window, "remainder": "uneven", "threads": 0}
        return [b for rank in range(world_size) for b in st.Reader(source, packer, rank=rank, **options)]

    source, packer = make(lengths), PACKERS[kind](pad_to_multiple=4, pad_rows=True)
    padded, plain = batches(packer), batches(PACKERS[kind](pad_to_multiple=4))
    shapes = {batch["x"].data.shape[:2] for batch in padded}
    assert len(shapes) == len(dict(map(reversed, shapes))) and {width for _, width in shapes} <= {
        4,
        8,
        12,
        16,
    }
    assert all(rows * width <= (packer.max_frames or 64) for rows, width in shapes)
    assert [[key for key in batch.ids if key] for batch in padded] == [batch.ids for batch in plain]
    assert seen(padded) == everything(lengths)


def test_a_batch_keeps_its_shape_when_it_is_split_or_loses_all_its_records():
    packer = st.Sequences(3, pad_to_multiple=8, pad_rows=True)
    options = {"shuffle": False, "on_error": "skip", "world_size": 2}
    readers = [st.Reader(Counting([5] * 8, bad=[0, 1, 2]), packer, rank=rank, **options) for rank in range(2)]
    batches = [batch for reader in readers for batch in reader]
    assert [batch["x"].data.shape for batch in batches] == [(3, 8, 2)] * 4
    assert batches[0].ids == ["", "", ""] and {record for record, _ in seen(batches)} == {3, 4, 5, 6, 7}


def test_an_empty_row_has_no_weight_no_text_and_no_class():
    source = st.from_arrays(x=np.ones((2, 3), np.float32), y=np.array([4, 5]), text=["a", "b"])
    [batch] = st.Reader(st.mix({"m": source}), st.Sequences(3, pad_rows=True))
    assert batch.weights.tolist() == [1, 1, 0] and batch["x"].data.sum(axis=1).tolist() == [3, 3, 0]
    assert (batch["y"].data[2], batch["text"].data[2], batch.corpus[2]) == (-100, "", "")


def test_the_jax_example_learns_and_compiles_once_for_each_length():
    from examples.train_jax import LONGEST, MULTIPLE, train

    losses, compiled = train(epochs=3)
    assert len(compiled) <= -(-LONGEST // MULTIPLE) and losses[-1] < 0.7 * losses[0]
