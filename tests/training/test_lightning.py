"""A Lightning `Trainer` over a reader."""

import json
import os
import pickle

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import stoker as st
from tests.reader.corpora import corpus, stream
from tests.training.launching import ranks

LENGTHS = [3, 9, 4, 7, 1, 8, 2, 6, 5, 10, 3, 4]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore:.*fork")


class Model(lightning.LightningModule):
    """Its checkpoints hold the ids of all batches that it was trained on."""

    def __init__(self):
        super().__init__()
        self.layer, self.trained, self.validated, self.batches = torch.nn.Linear(2, 1), [], [], []

    def training_step(self, batch):
        self.trained.append([self.current_epoch, batch.ids])
        self.batches.append(batch)
        loss = self.layer(batch["x"].data).square().mean()
        self.log("loss", loss, on_epoch=True)
        self.log("rows", float(len(batch.ids)), on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.validated += batch.ids

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["trained"] = self.trained

    def on_load_checkpoint(self, checkpoint):
        self.trained = checkpoint["trained"]


class Scheduled(Model):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches > 0  # Opens the loader before its state is loaded.
        return super().configure_optimizers()


class Data(lightning.LightningDataModule):
    """It saves the state a second time, as some programs do."""

    def __init__(self, reader, sized=True):
        super().__init__()
        self.reader, self.sized = reader, sized

    def train_dataloader(self):
        return self.reader.dataloader(workers=0, sized=self.sized)

    def val_dataloader(self):
        return reader()

    def state_dict(self):
        return self.reader.state_dict()

    def load_state_dict(self, state):
        self.reader.load_state_dict(state)


def fit(*loaders, model=Model, resume=None, save_in=None, max_epochs=2, **options):
    """Train, saving after every step and every epoch if there is a folder for that."""
    callbacks = [
        ModelCheckpoint(save_in, name, save_top_k=-1, auto_insert_metric_name=False, **when)
        for name, when in (("step{step}", {"every_n_train_steps": 1}), ("epoch{epoch}", {}))
        if save_in
    ]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=max_epochs,
        callbacks=callbacks,
        enable_checkpointing=bool(save_in),
        **quiet,
        **options,
    )
    trainer.fit(model := model(), *loaders, ckpt_path=resume)
    return model


def reader(packer=None, make=corpus, **options):
    return st.Reader(make(LENGTHS), packer or st.Sequences(4), to="torch", **options)


def expected(source, epochs=2, limit=None):
    return [[epoch, ids] for epoch in range(epochs) for ids in [batch.ids for batch in source][:limit]]


def varying():
    return reader(st.Sequences(max_frames=20), seed=3)


CASES = {
    "plain": (reader, lambda r: [r], {}),
    "validated": (varying, lambda r: [r, reader()], {}),
    "validated mid-epoch": (varying, lambda r: [r, reader()], {"val_check_interval": 2}),
    "limited": (reader, lambda r: [r], {"limit_train_batches": 2}),
    "workers": (varying, lambda r: [r.dataloader(workers=2)], {}),
    "sequential": (lambda: reader(make=stream), lambda r: [r], {"model": Scheduled, "max_steps": 99}),
    "sequential, limited": (lambda: reader(make=stream), lambda r: [r, reader()], {"limit_train_batches": 2}),
    "scheduled": (varying, lambda r: [r], {"model": Scheduled}),
    "by steps": (varying, lambda r: [r], {"max_steps": 99}),
    "by steps, validated": (varying, lambda r: [r, reader()], {"max_steps": 99}),
    "accumulated": (varying, lambda r: [r], {"accumulate_grad_batches": 2}),
    "reloaded": (varying, lambda r: [Data(r)], {"reload_dataloaders_every_n_epochs": 1}),
    "unsized": (varying, lambda r: [Data(r, sized=False)], {}),
}


@pytest.mark.parametrize("case", CASES)
def test_every_checkpoint_resumes_with_the_batches_that_were_due(case, tmp_path):
    make, loaders, options = CASES[case]
    due = expected(make(), 3, options.get("limit_train_batches"))
    assert fit(*loaders(make()), save_in=tmp_path, max_epochs=3, **options).trained == due
    checkpoints = [path for path in sorted(tmp_path.iterdir()) if torch.load(path)["epoch"] < 2]
    assert len(checkpoints) >= 6
    for path in checkpoints[:: 3 if case == "workers" else 1]:
        resumed = fit(*loaders(make()), resume=path, max_epochs=3, **options).trained
        assert resumed == due, path.name


@pytest.mark.parametrize("case", ["validated", "by steps", "sequential", "limited"])
@pytest.mark.parametrize("stop", [1, 3, 4, 5])
def test_an_epoch_that_max_steps_has_stopped_is_finished(case, stop, tmp_path):
    make, loaders, options = CASES[case]
    due = expected(make(), 3, options.get("limit_train_batches"))
    stopped = fit(*loaders(make()), save_in=tmp_path, max_epochs=3, **{**options, "max_steps": stop})
    stopped.trainer.save_checkpoint(tmp_path / "after.ckpt")
    for path in tmp_path / "after.ckpt", *sorted(tmp_path.glob("epoch*"))[-1:]:
        assert fit(*loaders(make()), resume=path, max_epochs=3, **options).trained == due, path.name


@pytest.mark.parametrize("case", ["validated", "sequential"])
@pytest.mark.parametrize("limit", [{"max_steps": 3}, {"max_steps": 5}, {"max_epochs": 1}])
def test_a_finished_run_takes_no_more_steps(case, limit, tmp_path):
    make, loaders, options = CASES[case]
    whole = fit(*loaders(make()), save_in=tmp_path, **options | limit)
    whole.trainer.save_checkpoint(tmp_path / "after.ckpt")
    for name in "after.ckpt", f"step{whole.trainer.global_step}.ckpt":
        assert fit(*loaders(make()), resume=tmp_path / name, **options | limit).trained == whole.trained


@pytest.mark.parametrize("make", [corpus, stream])
@pytest.mark.parametrize("failing", [1, 2, 3, 4])
def test_a_step_that_failed_is_taken_again(make, failing, tmp_path):
    class Failing(Model):
        def training_step(self, batch):
            if len(self.trained) == failing:
                self.trainer.save_checkpoint(tmp_path / "failed.ckpt")  # As `save_on_exception` would.
                raise MemoryError
            return super().training_step(batch)

    with pytest.raises(MemoryError):
        fit(reader(make=make), model=Failing)
    assert fit(reader(make=make), resume=tmp_path / "failed.ckpt").trained == expected(reader(make=make))


@pytest.mark.parametrize("seed", range(4))
def test_epochs_of_unequal_length_are_whole_and_validated_once_each(seed):
    def make(seed):
        return reader(st.Sequences(max_frames=20), seed=seed)

    model, due = (
        fit(make(seed), make(seed + 1), max_epochs=5, num_sanity_val_steps=1),
        expected(make(seed), 5),
    )
    assert len({sum(epoch == e for e, _ in due) for epoch in range(5)}) > 1 and model.trained == due
    assert sorted(model.validated[-5 * len(LENGTHS) :]) == sorted(5 * list(corpus(LENGTHS).ids))


@pytest.mark.parametrize("sized", [False, True])
def test_more_ranks_can_take_over_in_the_middle_of_an_epoch(sized, tmp_path):
    def data(**share):
        return Data(reader(st.Sequences(1), **share), sized)

    before = fit(data(), save_in=tmp_path, max_epochs=1).trained[:3]
    models = [
        fit(data(rank=rank, world_size=3), resume=tmp_path / "step3.ckpt", max_epochs=1) for rank in range(3)
    ]
    after = [step for model in models for step in model.trained[3:]]
    assert sorted(key for _, [key] in before + after) == sorted(corpus(LENGTHS).ids)
    assert all(len(model.validated) == len(LENGTHS) for model in models)


def test_a_look_before_fit_costs_no_epoch():
    next(iter(ours := varying()))
    assert fit(ours).trained == expected(varying())


def test_other_loaders_are_left_alone_and_the_callback_pickles():
    batches = torch.utils.data.DataLoader(list(reader()), batch_size=None, collate_fn=lambda batch: batch)
    trainer = fit(batches).trainer
    assert trainer.train_dataloader is batches
    [callback] = [callback for callback in trainer.callbacks if "Stoker" in callback.state_key]
    assert type(pickle.loads(pickle.dumps(callback))) is type(callback)


def test_the_processes_that_lightning_starts_get_the_length_that_the_first_got(monkeypatch):
    alone = len(reader(st.Sequences(2)))
    for name, value in {"WORLD_SIZE": "2", "LOCAL_RANK": "1", "NODE_RANK": "0", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    assert len(reader(st.Sequences(2))) == alone == 6
    monkeypatch.delenv("NODE_RANK")
    assert len(reader(st.Sequences(2))) == 3


def test_a_new_trainer_goes_on_from_the_readers_own_epoch():
    ours, plain = reader(), reader()
    ours.set_epoch(5), plain.set_epoch(5)
    assert fit(ours).trained == expected(plain)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("32-true", torch.float32), ("64-true", torch.float64), ("bf16-true", torch.bfloat16)],
)
def test_a_batch_stays_whole_when_it_is_cast_and_moved(precision, dtype):
    source = st.mix({"a": corpus(LENGTHS), "b": corpus(LENGTHS[:4])}, loss_weights={"b": 0.5})
    plain, tensors = (st.Reader(source, st.Truncated(3, 4), to=to) for to in ("numpy", "torch"))
    for want, got in zip(plain, fit(tensors, precision=precision, max_epochs=1).batches, strict=True):
        assert isinstance(got, st.Batch) and (got.ids, got.corpus) == (want.ids, want.corpus)
        assert got["x"].data.dtype == got["s"].data.dtype == dtype and got["y"].data.dtype == torch.int64
        assert got.weights.tolist() == want.weights.tolist() and got.resets.tolist() == want.resets.tolist()
        assert np.array_equal(got["x"].data.float(), want["x"].data)


def test_logging_weighs_batches_by_their_rows():
    model = fit(reader(st.Sequences(5)), max_epochs=1)
    assert model.trainer.callback_metrics["rows"] == pytest.approx((5 * 5 + 5 * 5 + 2 * 2) / 12)


def fit_as_rank(folder, name, resume):
    loaders = reader(st.Sequences(2)).dataloader(1, multiprocessing_context="fork"), reader(st.Sequences(5))
    options = {"devices": int(os.environ["WORLD_SIZE"]), "strategy": "ddp", "num_sanity_val_steps": 0}
    model = fit(*loaders, resume=resume, save_in=None if resume else folder, **options)
    (folder / f"{name}{model.global_rank}").write_text(json.dumps([model.trained, model.validated]))


@pytest.mark.processes
def test_ranks_share_an_epoch_once_and_resume_from_the_checkpoint_of_rank_0(tmp_path):
    assert ranks(2, fit_as_rank, tmp_path, "whole", None) == [0, 0]
    assert ranks(2, fit_as_rank, tmp_path, "resumed", tmp_path / "step2.ckpt") == [0, 0]
    validated = []
    for rank in range(2):
        whole, resumed = (json.loads((tmp_path / f"{run}{rank}").read_text()) for run in ("whole", "resumed"))
        assert whole[0] == expected(reader(st.Sequences(2), rank=rank, world_size=2))
        assert resumed[0][2:] == whole[0][2:]
        validated += whole[1]
    assert sorted(validated) == sorted(2 * list(corpus(LENGTHS).ids))
