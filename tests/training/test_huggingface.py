"""Hugging Face's `Trainer` over readers."""

import json
import os

import numpy as np
import pytest
import torch

import stoker as st
from tests.reader.corpora import corpus, stream
from tests.training.launching import ranks

LENGTHS = [3, 9, 4, 7, 1, 8, 2, 6, 5, 10, 3, 4, 6, 2, 9, 1, 7, 5, 8, 3, 10, 2, 4]
EPOCHS, ACCUMULATED = 3, 2
pytestmark = pytest.mark.processes  # Accelerate keeps its settings for the life of a process.


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.dropout, self.trained = torch.nn.Linear(2, 1), torch.nn.Dropout(0.2), []

    def forward(self, x, labels):
        if self.training:
            self.trained.append(labels.tolist())
        loss = self.layer(self.dropout(x)).square().mean() if self.training else labels.float().mean()
        return {"loss": loss, "logits": x[:, :, 0]}


def collate(batch):
    return {"x": batch["x"].data, "labels": batch["y"].data[:, 0] // 1000}


def varying(make=corpus, **options):
    return st.Reader(make(LENGTHS), st.Sequences(max_frames=20), seed=4, **options)


def trainer(folder, reader, *, kill_at=None, evaluated=None, metrics=None, kind=None, **options):
    import transformers

    class Kill(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == kill_at:
                if args.world_size > 1:
                    torch.distributed.barrier()
                os._exit(9)

    options = {"num_train_epochs": EPOCHS, "save_steps": 1, "learning_rate": 0.1, **options}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
    args = transformers.TrainingArguments(folder, gradient_accumulation_steps=ACCUMULATED, **quiet, **options)
    return (kind or st.huggingface.Trainer)(
        Model(), args, collate, reader, evaluated, compute_metrics=metrics, callbacks=[Kill()]
    )


def updates(reader):
    """The records of each batch of each update of each epoch."""
    epochs = [[[int(key[1:]) for key in batch.ids] for batch in reader] for _ in range(EPOCHS)]
    return [[epoch[i : i + ACCUMULATED] for i in range(0, len(epoch), ACCUMULATED)] for epoch in epochs]


def flat(lists):
    return [item for each in lists for item in each]


def killed(folder):
    trainer(folder / "run", varying(), kill_at=sum(map(len, updates(varying())[:2])) + 1).train()


def resumed(folder):
    epochs = updates(varying())
    assert len({sum(map(len, epoch)) for epoch in epochs}) > 1
    due = [update for epoch in epochs for update in epoch]
    (whole := trainer(folder / "whole", varying(), save_strategy="no")).train()
    assert whole.model.trained == flat(due) and whole.state.max_steps == whole.state.global_step == len(due)
    for done in (1, len(epochs[0]), len(epochs[0]) + 1, len(epochs[0]) + len(epochs[1]) + 1):
        again = trainer(folder / "again", varying(), save_strategy="no")
        again.train(str(folder / f"run/checkpoint-{done}"))
        assert again.model.trained == flat(due[done:]) and again.state.epoch == EPOCHS
        assert torch.equal(again.model.layer.weight, whole.model.layer.weight)


def test_two_ranks_that_are_killed_resume_inside_an_epoch_and_at_its_end(tmp_path):
    assert ranks(2, killed, tmp_path) == [9, 9]
    assert ranks(2, resumed, tmp_path) == [0, 0]


def evaluated(folder):
    import transformers

    records, seen = list(range(len(LENGTHS))), []

    def metrics(prediction):
        seen.append(prediction.label_ids.tolist())
        return {}

    for reader in (
        varying(),
        varying(remainder="uneven").dataloader(0),
        varying(world_size=1),
        st.Reader(corpus(LENGTHS), st.Sequences(23), remainder="uneven"),
        st.Reader(corpus(LENGTHS), st.Buckets(max_frames=40, pad_rows=True)),
    ):
        ours = trainer(folder, None, evaluated={"dev": reader}, metrics=metrics)
        loss, output = ours.evaluate()["eval_dev_loss"], ours.predict(reader)
        assert seen[-2:] == [records, records] and output.predictions[:, 0].tolist() == records
        assert ours.prediction_ids == list(corpus(LENGTHS).ids)
        assert "pad_rows" in repr(reader) or loss == pytest.approx(np.mean(records))
    assert sorted(ours.predict(varying(stream)).label_ids) == records

    with pytest.raises(TypeError, match=r"stoker\.huggingface\.Trainer"):
        trainer(folder, varying(), kind=transformers.Trainer).train()
    with pytest.raises(ValueError, match="has world_size=1"):
        trainer(folder, varying(world_size=1)).train()
    with pytest.raises(ValueError, match="unequal steps"):
        trainer(folder, st.Reader(corpus(LENGTHS), st.Sequences(8), remainder="uneven")).train()


def test_two_ranks_evaluate_each_record_once_in_the_order_of_the_source(tmp_path):
    assert ranks(2, evaluated, tmp_path) == [0, 0]


def by_steps(folder):
    for make in corpus, stream:
        due = [update for epoch in updates(varying(make)) for update in epoch][:-1]
        options = {"max_steps": len(due), "eval_strategy": "epoch", "evaluated": varying()}
        (whole := trainer(folder, varying(make), **options)).train()
        assert whole.model.trained == flat(due)
        for done in range(2, len(due), 3):
            (again := trainer(folder, varying(make).dataloader(0), **options)).train(
                f"{folder}/checkpoint-{done}"
            )
            assert again.model.trained == flat(due[done:]) and again.state.epoch == whole.state.epoch
    state = json.loads((path := folder / "checkpoint-1/trainer_state.json").read_text())
    path.write_text(json.dumps({**state, "stateful_callbacks": {}}))
    with pytest.raises(st.StokerError, match="holds no reader's position"):
        trainer(folder, varying()).train(str(path.parent))


def test_a_number_of_steps_runs_through_epochs_and_resumes(tmp_path):
    assert ranks(1, by_steps, tmp_path) == [0]


def finished(folder):
    first_epoch = len(updates(varying())[0])
    limits = {"max_steps": 2}, {"max_steps": first_epoch}, {"num_train_epochs": 1.5}, {"num_train_epochs": 1}
    for make, limit in [(stream, limits[0]), *((corpus, limit) for limit in limits)]:
        (whole := trainer(folder, varying(make), **limit)).train()
        last = f"{folder}/checkpoint-{whole.state.global_step}"
        (again := trainer(folder, varying(make), **limit)).train(last)
        assert again.model.trained == [] and again.state.global_step == whole.state.global_step
        assert torch.equal(again.model.layer.weight, whole.model.layer.weight)
        (longer := trainer(folder, varying(make), max_steps=whole.state.global_step + 1)).train(last)
        assert longer.model.trained == flat(updates(varying(make)))[whole.state.global_step]
    (whole := trainer(folder, varying(), num_train_epochs=1.5)).train()
    for done in (2, whole.state.global_step):
        again = trainer(folder / "again", varying(), num_train_epochs=1.5, ignore_data_skip=True)
        again.train(f"{folder}/checkpoint-{done}")
        assert again.state.global_step == whole.state.global_step


def test_a_finished_run_takes_no_more_steps_unless_its_limit_is_raised(tmp_path):
    assert ranks(1, finished, tmp_path) == [0]
