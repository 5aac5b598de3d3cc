"""One epoch of Kaldi features and labels, as PyTorch tensors.

`step_ms` is a training step that holds the GIL. `function` adds a user's transform of the features.
"""

import runpy
import time
from pathlib import Path

import numpy as np
import torch

BUDGET = 20_000


def train(batches, step_ms):
    frames = 0
    for lengths in batches:
        frames += int(lengths.sum())
        end = time.perf_counter() + step_ms / 1000
        while time.perf_counter() < end:
            pass
    return {"work": frames}


def normalize(feats, rng=None):
    return (feats - feats.mean(axis=0)) * np.float32(0.1)


def stoker(folder, feats, labels, step_ms=0, function=False, frames=None):
    import stoker as st

    source = st.join(feats=st.read_kaldi(f"{folder}/{feats}"), labels=st.read_kaldi(f"{folder}/{labels}"))
    source = source.transform(feats=normalize) if function else source
    reader = st.Reader(source, st.Frames(frames) if frames else st.Buckets(max_frames=BUDGET), to="torch")
    return train((batch["feats"].lengths for batch in reader), step_ms)


class Utterances(torch.utils.data.Dataset):
    def __init__(self, folder, feats, labels, library, function):
        self.lengths = dict(line.split() for line in open(f"{folder}/utt2num_frames"))  # noqa: SIM115
        self.keys, self.library, self.function = list(self.lengths), library, function
        self.scps = [f"{folder}/{Path(name).stem}.scp" for name in (feats, labels)]
        self.sparse, self.readers = labels.startswith("post"), None

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, i):
        import kaldi_native_io as native
        import kaldiio

        if self.readers is None:
            labels = (
                native.RandomAccessPosteriorReader if self.sparse else native.RandomAccessInt32VectorReader
            )
            if self.library == "kaldiio":
                self.readers = kaldiio.load_scp(self.scps[0]), labels(f"scp:{self.scps[1]}")
            else:
                self.readers = (
                    native.RandomAccessFloatMatrixReader(f"scp:{self.scps[0]}"),
                    labels(f"scp:{self.scps[1]}"),
                )
        feats, labels = (reader[self.keys[i]] for reader in self.readers)
        feats = normalize(feats) if self.function else feats if self.library == "kaldiio" else feats.copy()
        return torch.from_numpy(feats), labels if self.sparse else torch.from_numpy(np.array(labels))


def collate(records):
    feats, labels = zip(*records, strict=True)
    if isinstance(labels[0], list):
        rows = [row for frames in labels for row in frames]
        pairs = np.array([pair for row in rows for pair in row])
        labels = torch.from_numpy(np.cumsum([0, *map(len, rows)])), torch.from_numpy(pairs)
    else:
        labels = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)
    return (
        torch.nn.utils.rnn.pad_sequence(feats, batch_first=True),
        labels,
        torch.tensor(list(map(len, feats))),
    )


def dataloader(folder, feats, labels, library, workers, step_ms=0, function=False, frames=None):
    data = Utterances(folder, feats, labels, library, function)
    if frames:  # All in memory, which is the quickest way that a DataLoader has to shuffle frames.
        x, y = (torch.cat(parts) for parts in zip(*(data[i] for i in range(len(data))), strict=True))
        batches = ((x[rows], y[rows]) for rows in torch.randperm(len(x)).split(frames))
        return train((torch.tensor(len(rows)) for rows, _ in batches), step_ms)
    make_sampler = runpy.run_path(str(Path(__file__).with_name("planning.py")))["speechbrain_sampler"]
    sampler = make_sampler(list(map(int, data.lengths.values())))
    loader = torch.utils.data.DataLoader(data, batch_sampler=sampler, collate_fn=collate, num_workers=workers)
    return train((lengths for _, _, lengths in loader), step_ms)
