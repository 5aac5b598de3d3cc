"""One rank of the distributed example, which notes its batches and may be killed: FOLDER PACKER KILL_AT."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import torch.distributed as dist

import stoker as st
from examples.train_distributed import BINS, train

PACKERS = {"Buckets": st.Buckets(max_frames=60), "Frames": st.Frames(50), "Truncated": st.Truncated(4, 8)}
LENGTHS = np.random.default_rng(0).integers(3, 30, 170).tolist()
HELD_OUT = range(150, 170)
SAVE_EVERY = 4


def corpus(records):
    """The first two features of a frame are the number of its record and its own."""
    feats = [np.zeros((LENGTHS[record], BINS), np.float32) for record in records]
    for record, frames in zip(records, feats, strict=True):
        frames[:, 0], frames[:, 1] = record, np.arange(len(frames))
    return st.from_arrays(feats=feats, labels=[np.arange(len(frames)) % 10 for frames in feats])


def frames_in(batch):
    feats, lengths = batch["feats"]
    rows = zip(feats if feats.ndim == 3 else feats[:, None], lengths, strict=True)
    return [[int(frame[0]), int(frame[1])] for row, length in rows for frame in row[:length]]


class Noted(st.Reader):
    def __init__(self, path, source, packer, kill_at=0, **options):
        super().__init__(source, packer, to="torch", **options)
        self.path, self.kill_at = path, kill_at

    def __iter__(self):
        with open(f"{self.path}.{self.rank}", "a", buffering=1) as notes:
            for step, batch in enumerate(super().__iter__(), 1):
                if step == self.kill_at and self.rank == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                print(json.dumps(frames_in(batch)), file=notes)
                yield batch


def training_set():
    return st.mix({"a": corpus(range(100)), "b": corpus(range(100, 150))})


def main(folder, packer, kill_at):
    folder, kill_at = Path(folder), int(kill_at)
    reader = Noted(folder / ("killed" if kill_at else "resumed"), training_set(), PACKERS[packer], kill_at)
    held_out = Noted(folder / "held-out", corpus(HELD_OUT), st.Sequences(3), remainder="uneven")
    dist.init_process_group("gloo")
    train(reader, held_out, folder / "checkpoint.pt", epochs=1, save_every=SAVE_EVERY, device="cpu")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
