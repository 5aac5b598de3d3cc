"""What training loops and launchers do to a reader, besides iterating over it."""

import itertools
import multiprocessing
import pickle
import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

import stoker as st
from tests.reader.corpora import bits, corpus, everything, seen

LENGTHS = [3, 9, 4, 7, 1, 8, 2, 6, 5, 10, 3, 4]
pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")


def reader(**options):
    return st.Reader(corpus(LENGTHS), st.Sequences(2), **options)


@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_that_are_spawned_after_the_first_use_still_share_the_epoch(workers, monkeypatch):
    loader, batches = reader().dataloader(workers), []
    assert len(loader) == 6
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        batches += pickle.loads(pickle.dumps(loader))
    assert seen(batches) == everything(LENGTHS)


def test_a_loop_that_counts_its_steps_gets_each_epoch_and_its_length():
    counted, plain = (st.Reader(corpus(LENGTHS), st.Sequences(max_frames=20), seed=3) for _ in range(2))
    passes = []  # They stay alive, as in a trainer.
    for _ in range(3):
        passes.append(iter(counted))
        assert bits(itertools.islice(passes[-1], len(counted))) == bits(plain)
    assert [list(old) for old in passes] == [[], [], []] and counted.epoch == 3


class Indexed(Dataset):
    def __init__(self):
        self.reader = reader()

    def __len__(self):
        return len(self.reader)

    def __getitem__(self, k):
        return self.reader[k]


class MadeInWorker(IterableDataset):
    def __init__(self, *, as_rank):
        self.as_rank = as_rank

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(reader(rank=worker.id, world_size=worker.num_workers) if self.as_rank else reader())


@pytest.mark.parametrize(
    ("dataset", "workers"),
    [
        (Indexed, 0),
        (lambda: Subset(reader(), [0, 1]), 0),
        (lambda: reader().dataloader(1), 0),
        (lambda: MadeInWorker(as_rank=False), 1),
    ],
)
def test_wrappers_that_would_repeat_are_refused(dataset, workers):
    with pytest.raises(TypeError, match="makes its own batches"):
        next(iter(DataLoader(dataset(), batch_size=None, num_workers=workers)))


def unchanged(batch):
    return batch


def test_workers_that_are_given_ranks_share_the_epoch():
    loader = DataLoader(MadeInWorker(as_rank=True), batch_size=None, num_workers=2, collate_fn=unchanged)
    assert seen(loader) == everything(LENGTHS)


def test_fsdp_casts_a_batch_and_keeps_the_rest():
    from torch.distributed.utils import _cast_forward_inputs

    batch = st.Reader(corpus(LENGTHS), st.Truncated(2, 4), to="torch")[0]
    [cast], _ = _cast_forward_inputs(torch.bfloat16, batch)
    assert cast["x"].data.dtype == torch.bfloat16 and cast.ids == batch.ids and cast.resets.all()


def test_a_process_forked_during_a_compilation_can_compile():
    from numba.core.compiler_lock import global_compiler_lock

    def compile_slowly():
        with global_compiler_lock:
            begun.set()
            time.sleep(0.2)

    assert list(reader())
    begun, child = threading.Event(), multiprocessing.get_context("fork").Process(target=compile_slowly)
    threading.Thread(target=compile_slowly).start()
    begun.wait()
    begun = threading.Event()
    child.start()
    child.join(20)
    child.kill()
    assert child.exitcode == 0
