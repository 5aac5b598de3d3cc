"""Epochs of batches of 16 waveforms. A step sleeps for 30 ms, as a loop does while its GPU works.

`seconds` is all the time outside the steps, from asking for the first batch. Peers keep two workers alive.
"""

import io
import time
from pathlib import Path

import soundfile
import torch

SIZE, STEP_SECONDS = 16, 0.03
FORMS = {
    "files": ("read_audio", "flac"),
    "shards": ("read_webdataset", "tar"),
    "Parquet": ("read_parquet", "parquet"),
}
WORKERS = {"num_workers": 2, "persistent_workers": True}


def train(lengths_of_batches):
    began, stepping, samples = time.perf_counter(), 0.0, 0
    for lengths in lengths_of_batches:
        start = time.perf_counter()
        samples += int(lengths.sum())
        time.sleep(STEP_SECONDS)
        stepping += time.perf_counter() - start
    total = time.perf_counter() - began
    return {"work": samples, "seconds": total - stepping, "percent_waiting": 100 * (1 - stepping / total)}


def with_stoker(folder, epochs, form):
    import stoker as st

    function, ending = FORMS[form]
    source = getattr(st, function)(f"{folder}/*.{ending}")
    reader, name = st.Reader(source, st.Sequences(SIZE), to="torch"), next(iter(source.streams))
    return train(batch[name].lengths for batch in reader.steps(epochs * len(reader)))


def padded(files):
    waves = [torch.from_numpy(soundfile.read(io.BytesIO(data), dtype="float32")[0]) for data in files]
    return torch.nn.utils.rnn.pad_sequence(waves, batch_first=True), torch.tensor(list(map(len, waves)))


def with_webdataset(folder, epochs):
    import webdataset

    shards = sorted(map(str, Path(folder).glob("*.tar")))
    data = (
        webdataset.WebDataset(shards, shardshuffle=len(shards))
        .shuffle(100)
        .map(lambda record: record["flac"])
    )
    loader = torch.utils.data.DataLoader(data, SIZE, collate_fn=padded, **WORKERS)
    return train(lengths for _ in range(epochs) for _, lengths in loader)


def with_datasets(folder, epochs):
    import datasets

    data = datasets.Dataset.from_parquet(f"{folder}/*.parquet", cache_dir=f"{folder}/arrow")

    def collate(rows):
        return padded(row["audio"]["bytes"] for row in rows)

    loader = torch.utils.data.DataLoader(data, SIZE, shuffle=True, collate_fn=collate, **WORKERS)
    return train(lengths for _ in range(epochs) for _, lengths in loader)


def with_lhotse(folder, epochs):
    import lhotse
    from lhotse.dataset import SimpleCutSampler, UnsupervisedWaveformDataset

    cuts = lhotse.CutSet.from_manifests(lhotse.RecordingSet.from_dir(folder, "*.flac"))
    sampler = SimpleCutSampler(cuts, max_cuts=SIZE, shuffle=True)
    loader = torch.utils.data.DataLoader(
        UnsupervisedWaveformDataset(), batch_size=None, sampler=sampler, **WORKERS
    )

    def batches():
        for epoch in range(epochs):
            sampler.set_epoch(epoch)
            yield from (batch["audio_lens"] for batch in loader)

    return train(batches())
