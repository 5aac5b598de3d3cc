"""`reader.dataloader()`, and PyTorch's own DataLoader used from habit."""

import itertools
import multiprocessing
import os
import random

import numpy as np
import pytest

import stoker as st
from tests.reader.corpora import Counting, bits, corpus, stream

LENGTHS = [3, 9, 4, 7, 1, 8, 2, 6, 5, 10, 3, 4] * 3
pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")


@pytest.fixture
def others():
    """The child processes that were there before the test."""
    return set(multiprocessing.active_children())


def noise(x, rng):
    return x + rng.random(x.shape, np.float32)


@pytest.mark.parametrize(
    ("make", "packer", "context"),
    [
        (corpus, st.Buckets(max_frames=30), "fork"),
        (corpus, st.Frames(16), "fork"),
        (corpus, st.Truncated(2, 4), "fork"),
        (stream, st.Sequences(4), "fork"),
        (Counting, st.Sequences(4), "spawn"),
    ],
)
def test_workers_give_the_same_batches_and_the_parent_keeps_the_position(make, packer, context, others):
    options = {"rank": 1, "world_size": 2, "window_frames": 80}
    plain, reader = (st.Reader(make(LENGTHS).transform(x=noise), packer, **options) for _ in range(2))
    loader, first = reader.dataloader(2, multiprocessing_context=context), bits(plain)
    assert bits(itertools.islice(loader if context == "fork" else reader, 2)) == first[:2]
    assert reader.state_dict()["steps"] == [[2, 2]]
    loader.load_state_dict(loader.state_dict())
    assert bits(loader) == first[2:] and reader.epoch == 1
    assert (
        bits(loader if context == "fork" else reader) == bits(plain)
        and reader.stats.frames == plain.stats.frames
    )
    assert set(multiprocessing.active_children()) <= others


def test_large_batches_arrive_whole_and_the_users_random_numbers_are_left_alone():
    import torch

    source, state = (
        st.from_arrays(x=[np.full((900, 80), i, np.float32) for i in range(12)]),
        torch.get_rng_state(),
    )
    batches = list(st.Reader(source, st.Sequences(2), to="torch").dataloader(2))
    assert all((row == int(key)).all() for b in batches for key, row in zip(b.ids, b["x"].data, strict=True))
    assert (
        len(batches) == 6
        and torch.is_tensor(batches[0]["x"].data)
        and torch.equal(state, torch.get_rng_state())
    )


def test_errors_cross_over_from_workers(others):
    import distributed  # noqa: F401  It makes tracebacks pickle.

    with pytest.raises(st.FormatError) as caught:
        list(st.Reader(Counting(LENGTHS, bad=[7]), st.Sequences(4)).dataloader(2))
    assert (caught.value.file, caught.value.key) == ("corpus.bin", "u7")
    reader = st.Reader(Counting(LENGTHS, bad=[7]), st.Sequences(4), on_error="skip")
    assert sum(len(batch.ids) for batch in reader.dataloader(2)) == 35 and reader.stats.left_out == {"bad": 1}
    failing = corpus(LENGTHS).transform(x=lambda x, rng: x if len(x) != 7 else 1 / 0)
    with pytest.raises(ZeroDivisionError, match="record 'u"):
        list(st.Reader(failing, st.Sequences(4)).dataloader(2))
    assert set(multiprocessing.active_children()) <= others


def test_workers_that_are_not_forked_take_lambdas():
    step = 3
    reader = st.Reader(corpus(LENGTHS).transform(x=lambda x, rng: x + step), st.Sequences(4))
    from_workers = bits(reader.dataloader(1, multiprocessing_context="spawn"))
    reader.set_epoch(0)
    assert from_workers == bits(reader)


def test_streams_that_workers_cannot_share_are_refused():
    with pytest.raises(ValueError, match="only once"):
        st.Reader(st.from_iterable(iter([{"x": 1}])).filter(min_frames=1), st.Sequences(2)).dataloader(2)
    unrepeatable = st.from_iterable(lambda: [{"id": f"{os.getpid()}-{i}", "x": i} for i in range(9)])
    with pytest.raises(st.StokerError, match="different records"):
        list(st.Reader(unrepeatable, st.Sequences(2)).dataloader(2))


@pytest.mark.parametrize("options", [{}, {"batch_size": None}, {"batch_size": None, "num_workers": 1}])
def test_a_plain_data_loader_is_refused(options):
    from torch.utils.data import DataLoader

    with pytest.raises(TypeError, match=r"reader.dataloader\(workers=N\)"):
        next(iter(DataLoader(st.Reader(corpus(LENGTHS), st.Sequences(4)), **options)))


def test_a_reader_copied_into_workers_is_refused():
    from torch.utils.data import DataLoader, IterableDataset

    class Wrapped(IterableDataset):
        reader = st.Reader(corpus(LENGTHS), st.Sequences(4))

        def __iter__(self):
            return iter(self.reader)

    with pytest.raises(TypeError, match="repeat records"):
        next(iter(DataLoader(Wrapped(), batch_size=None, num_workers=1, multiprocessing_context="fork")))


def from_global_generators(x, rng):
    import torch

    return x * 0 + np.float32(torch.rand(1).item() + np.random.rand() + random.random())


@pytest.mark.parametrize("packer", [st.Sequences(4), st.Truncated(3, 4)])
def test_global_generators_follow_the_seed_the_epoch_and_the_step(packer):
    def new(seed=0, rank=0):
        source = corpus(LENGTHS[:12]).transform(x=from_global_generators)
        return st.Reader(source, packer, seed=seed, rank=rank, world_size=2, shuffle=False)

    def numbers(loader):
        return [float(batch["x"].data[0, 0, 0]) for batch in loader]

    first, second = (numbers(loader) for loader in [new().dataloader(1)] * 2)
    assert numbers(new().dataloader(3)) == first
    others = [*second, *numbers(new(seed=1).dataloader(1)), *numbers(new(rank=1).dataloader(1))]
    assert not (set(first) - {0}) & set(others)
