"""Trains a real SpeechBrain `Brain`, is interrupted at every step, and resumes. The argument is a folder."""

import sys
from contextlib import suppress

import speechbrain as sb
import torch

import stoker as st
from tests.reader.corpora import corpus

LENGTHS = [3, 9, 4, 7, 1, 8, 2, 6, 5, 10, 3, 4]


class Brain(sb.Brain):
    def compute_forward(self, batch, stage):
        if stage == sb.Stage.TRAIN:
            if len(self.trained) == self.stop_at:
                raise KeyboardInterrupt
            self.trained.append([self.counter.current, batch.ids])
        else:
            self.validated += batch.ids
        return self.modules.layer(batch.to(self.device)["x"].data)

    def compute_objectives(self, predictions, batch, stage):
        return predictions.square().mean()

    def on_stage_end(self, stage, stage_loss, epoch):
        if stage == sb.Stage.VALID and self.saves_epochs:
            self.checkpointer.save_and_keep_only()


def reader():
    return st.Reader(corpus(LENGTHS), st.Sequences(max_frames=20), seed=3, to="torch")


def fit(folder, stop_at=None, workers=0, saves_epochs=False):
    layer, counter = torch.nn.Linear(2, 1), sb.utils.epoch_loop.EpochCounter(2)
    checkpointer = sb.utils.checkpoints.Checkpointer(folder, {"layer": layer, "counter": counter})
    options = {"device": "cpu", "ckpt_interval_steps": 1, "ckpt_interval_minutes": 0, "noprogressbar": True}
    brain = Brain({"layer": layer}, lambda p: torch.optim.SGD(p, 1e-4), {}, options, checkpointer)
    vars(brain).update(trained=[], validated=[], stop_at=stop_at, counter=counter, saves_epochs=saves_epochs)
    with suppress(KeyboardInterrupt):
        brain.fit(counter, reader().dataloader(workers=workers), reader())
    return brain


plain = reader()
due = [[epoch, batch.ids] for epoch in (1, 2) for batch in plain]
whole = fit(f"{sys.argv[1]}/whole", workers=2)
assert whole.trained == due and sorted(whole.validated) == sorted(2 * list(plain.source.ids))
for saves_epochs in False, True:
    for step in range(1, len(due)):
        folder = f"{sys.argv[1]}/{step}{saves_epochs}"
        assert fit(folder, step, saves_epochs=saves_epochs).trained + fit(folder).trained == due, step
