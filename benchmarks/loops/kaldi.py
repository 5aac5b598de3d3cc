"""One epoch of Kaldi features and alignments, as PyTorch tensors."""

import runpy
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

BUDGET = 20_000


def stoker(folder, feats):
    import stoker as st

    source = st.join(feats=st.read_kaldi(f"{folder}/{feats}.scp"), labels=st.read_kaldi(f"{folder}/ali.scp"))
    reader = st.Reader(source, st.Buckets(max_frames=BUDGET), to="torch")
    return {"work": sum(int(batch["feats"].lengths.sum()) for batch in reader)}


class Utterances(torch.utils.data.Dataset):
    def __init__(self, folder, feats, library):
        self.lengths = dict(line.split() for line in open(f"{folder}/utt2num_frames"))  # noqa: SIM115
        self.keys, self.library, self.readers = list(self.lengths), library, None
        self.feats, self.labels = f"{folder}/{feats}.scp", f"{folder}/ali.scp"

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, i):
        import kaldi_native_io as native
        import kaldiio

        if self.readers is None:
            if self.library == "kaldiio":
                feats = kaldiio.load_scp(self.feats)
            else:
                feats = native.RandomAccessFloatMatrixReader(f"scp:{self.feats}")
            self.readers = feats, native.RandomAccessInt32VectorReader(f"scp:{self.labels}")
        feats, labels = (reader[self.keys[i]] for reader in self.readers)
        feats = feats if self.library == "kaldiio" else feats.copy()
        return torch.from_numpy(feats), torch.from_numpy(np.array(labels))


def collate(records):
    feats, labels = zip(*records, strict=True)
    lengths = torch.tensor(list(map(len, feats)))
    return pad_sequence(feats, batch_first=True), pad_sequence(labels, True, -100), lengths


def dataloader(folder, feats, library, workers):
    data = Utterances(folder, feats, library)
    make_sampler = runpy.run_path(str(Path(__file__).with_name("planning.py")))["speechbrain_sampler"]
    sampler = make_sampler(list(map(int, data.lengths.values())))
    loader = torch.utils.data.DataLoader(data, batch_sampler=sampler, collate_fn=collate, num_workers=workers)
    return {"work": sum(int(lengths.sum()) for _, _, lengths in loader)}
