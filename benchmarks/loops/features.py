"""One epoch of features as PyTorch tensors: Kaldi's through a transform, or HTK's with labels.

The DataLoader's side is plain NumPy that trusts its files. It is given its lengths, and sorts by them.
"""

import os
import subprocess
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.nn.utils.rnn import pad_sequence

import stoker as st
from stoker.transforms import Cmvn, Context, Deltas, SpecAugment

BUDGET = 20_000  # Frames of a batch.


def counted(batches):
    return {"work": sum(int(lengths.sum()) for lengths in batches)}


def columns(path):
    return [line.split() for line in Path(path).read_text().splitlines()]


def stoker_kaldi(folder, transform):
    steps = {
        "context": lambda: Context(5, 5),
        "cmvn": lambda: Cmvn(variance=True),
        "deltas": Deltas,
        "spec-augment": SpecAugment,
    }
    source = st.read_kaldi(f"{folder}/fm.scp").transform(data=steps[transform]())
    reader = st.Reader(source, st.Buckets(max_frames=BUDGET), to="torch")
    return counted(batch["data"].lengths for batch in reader)


def stoker_htk(folder, frames=None):
    source = st.join(
        x=st.read_htk(f"{folder}/feats.scp"), y=st.read_mlf(f"{folder}/labels.mlf", f"{folder}/states")
    )
    source = source.transform(x=Context(5, 5)) if frames else source
    reader = st.Reader(source, st.Frames(frames) if frames else st.Buckets(max_frames=BUDGET), to="torch")
    return counted(batch["x"].lengths for batch in reader)


def kaldi(folder, command, tools):
    """The output goes through a pipe, as it must to reach a trainer, but is not parsed or batched."""
    halves = [f"{command.replace('FEATS', f'scp:{half}.scp')} | cat > /dev/null" for half in (0, 1)]
    options = {"cwd": folder, "env": {"PATH": f"{tools}:{os.defpath}"}, "stderr": subprocess.DEVNULL}
    processes = [subprocess.Popen(["bash", "-o", "pipefail", "-c", half], **options) for half in halves]
    if {process.wait() for process in processes} != {0}:
        raise RuntimeError(f"{command} failed")
    lengths = np.array([int(length) for _, length in columns(f"{folder}/utt2num_frames")])
    return counted([lengths])


def extended(x, margin):
    return np.concatenate([x[[0] * margin], x, x[[-1] * margin]])


def context(x, margin):
    """Return a view: the copy happens once, into the batch."""
    return sliding_window_view(extended(x, margin).ravel(), (2 * margin + 1) * x.shape[1], writeable=True)[
        :: x.shape[1]
    ]


def spec_augment(x, rng):
    for view, longest in 2 * [(x.T, 13), (x, min(100, len(x) // 10))]:
        width = rng.integers(longest + 1)
        view[rng.integers(len(view) - width + 1) :][:width] = 0
    return x


class MaskedFeatures:
    def __init__(self, folder):
        self.places = [place.rsplit(":", 1) for _, place in columns(f"{folder}/fm.scp")]
        self.lengths = [int(length) for _, length in columns(f"{folder}/utt2num_frames")]
        self.rng = np.random.default_rng(0)

    def __getitem__(self, i):
        path, offset = self.places[i]
        x = np.fromfile(path, "f4", self.lengths[i] * 40, offset=int(offset) + 15).reshape(-1, 40)
        return (torch.from_numpy(spec_augment(x, self.rng)),)


class HtkFeatures:
    def __init__(self, folder):
        lines = [
            line.replace("=", " ").replace("[0,", " ")[:-1].split()
            for [line] in columns(f"{folder}/feats.scp")
        ]
        self.records = [(key.rpartition(".")[0], path) for key, path, _ in lines]
        self.lengths = [int(last) + 1 for *_, last in lines]
        self.states = {name: n for n, [name] in enumerate(columns(f"{folder}/states"))}
        texts = Path(f"{folder}/labels.mlf").read_text().split('"')
        self.labels = {name[2:-4]: text for name, text in zip(texts[1::2], texts[2::2], strict=True)}

    def __getitem__(self, i):
        key, path = self.records[i]
        with open(path, "rb", buffering=0) as file:
            x = np.frombuffer(file.read(), ">f4", offset=12).astype("f4").reshape(self.lengths[i], -1)
        words = self.labels[key].split()
        ends = np.array([0, *map(int, words[1::3])]) // 100_000
        y = np.array([self.states[name] for name in words[2::3]]).repeat(ends[1:] - ends[:-1])
        return torch.from_numpy(x), torch.from_numpy(y)


def collate(records):
    streams = [pad_sequence(stream, batch_first=True) for stream in zip(*records, strict=True)]
    return *streams, torch.tensor([len(record[0]) for record in records])


def epoch(data, workers):
    batches = [[]]
    for i in np.argsort(data.lengths).tolist():
        if data.lengths[i] * (len(batches[-1]) + 1) > BUDGET:
            batches.append([])
        batches[-1].append(i)
    np.random.default_rng(0).shuffle(batches)
    loader = torch.utils.data.DataLoader(data, batch_sampler=batches, collate_fn=collate, num_workers=workers)
    return counted(batch[-1] for batch in loader)


def dataloader_masks(folder, workers):
    return epoch(MaskedFeatures(folder), workers)


def dataloader_htk(folder, workers, frames=None):
    data = HtkFeatures(folder)
    if not frames:
        return epoch(data, workers)
    # All in memory, which is the quickest way to shuffle frames without stoker.
    xs, ys = zip(*(data[i] for i in range(len(data.lengths))), strict=True)
    x, y = torch.from_numpy(np.concatenate([extended(x.numpy(), 5) for x in xs])), torch.cat(ys)
    windows = x.view(-1).unfold(0, 11 * x.shape[1], x.shape[1])
    firsts = torch.arange(len(y)) + 10 * torch.repeat_interleave(torch.tensor(data.lengths))
    batches = (
        (windows.index_select(0, firsts[rows]), y[rows]) for rows in torch.randperm(len(y)).split(frames)
    )
    return counted(np.int64(len(labels)) for _, labels in batches)
