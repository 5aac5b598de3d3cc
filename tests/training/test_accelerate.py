"""Hugging Face Accelerate over a reader."""

import json

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import stoker as st
from tests.reader.corpora import corpus
from tests.training.launching import ranks

LENGTHS = [3, 9, 4, 7, 1, 8, 2, 6, 5, 10, 3, 4, 6]
pytestmark = pytest.mark.processes  # Accelerate keeps its settings for the life of a process.


class Wrapped(IterableDataset):
    def __init__(self, reader):
        self.reader = reader

    def __iter__(self):
        return iter(self.reader)


def new_reader(**options):
    return st.Reader(st.mix({"a": corpus(LENGTHS)}), st.Sequences(2), to="torch", **options)


def train(accelerator, folder, workers, resume=None):
    """Return the batches' ids and the final weights, having saved a state at each step and after each epoch."""
    from accelerate.utils import send_to_device

    torch.manual_seed(0)
    reader, model, trained = new_reader(device=accelerator.device), torch.nn.Linear(2, 1), []
    loader = reader.dataloader(workers, multiprocessing_context="fork") if workers else reader
    model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(folder / resume)
    for epoch in range(reader.epoch, 2):
        for batch in loader:
            batch = send_to_device(batch, accelerator.device)
            optimizer.zero_grad()
            accelerator.backward((model(batch["x"].data).square().mean((1, 2)) * batch.weights).mean())
            optimizer.step()
            trained.append(batch.ids)
            if not resume:
                accelerator.save_state(folder / f"step{len(trained)}")
        if not resume:
            accelerator.save_state(folder / f"epoch{epoch}")
    accelerator.wait_for_everyone()
    return trained, [parameter.tolist() for parameter in model.parameters()]


def as_rank(folder):
    from accelerate import Accelerator

    def accelerator():
        return Accelerator(cpu=True, mixed_precision="bf16")

    whole, weights = train(first := accelerator(), folder, workers=0)
    steps = len(whole) // 2
    for resume, done, workers in (("step1", 1, 2), (f"step{steps}", steps, 0), ("epoch0", steps, 0)):
        assert train(accelerator(), folder, workers, resume) == (whole[done:], weights)

    evaluated = first.gather_for_metrics([key for b in new_reader(remainder="uneven") for key in b.ids])
    assert sorted(evaluated) == sorted(corpus(LENGTHS).ids)

    with pytest.raises(TypeError, match="makes its own batches"):
        list(first.prepare(DataLoader(new_reader())))
    if first.num_processes > 1 and first.is_main_process:  # It would deal out this rank's share alone.
        with pytest.raises(TypeError, match="makes its own batches"):
            list(first.prepare(DataLoader(Wrapped(new_reader()))))
    (folder / f"rank{first.process_index}").write_text(json.dumps(whole))


@pytest.mark.parametrize("world_size", [1, 2])
def test_it_trains_resumes_and_evaluates_without_sharding_again(world_size, tmp_path):
    assert ranks(world_size, as_rank, tmp_path) == [0] * world_size
    for rank in range(world_size):
        reader = new_reader(rank=rank, world_size=world_size)
        assert json.loads((tmp_path / f"rank{rank}").read_text()) == [b.ids for b in [*reader, *reader]]
