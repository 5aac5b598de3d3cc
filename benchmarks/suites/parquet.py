"""Parquet with FLAC to waveforms, beside Hugging Face datasets on two workers with its Arrow copy ready."""

from functools import partial

import numpy as np

from benchmarks.harness import PEER_PYTHON, Call, Job, once
from benchmarks.suites.shards import flac


def write(count, folder):
    import datasets

    rng = np.random.default_rng(0)
    audio = [{"bytes": flac(rng), "path": None} for _ in range(count)]
    texts = [" ".join(f"w{word}" for word in rng.integers(0, 5000, 20)) for _ in range(count)]
    rows = datasets.Dataset.from_dict({"id": [f"u{i}" for i in range(count)], "audio": audio, "text": texts})
    rows = rows.cast_column("audio", datasets.Audio(16000, decode=False))
    rows.save_to_disk(folder / "arrow")
    rows.to_parquet(folder / "datasets.parquet")


def jobs(work):
    def prepare():
        once(work / "full", partial(write, 1000))
        once(work / "small", partial(write, 8))

    def call(function, name, **python):
        return Call(
            "parquet.py", function, {"path": work / "full" / name}, {"path": work / "small" / name}, **python
        )

    peers = {"datasets": call("with_datasets", "arrow", python=PEER_PYTHON)}
    ours, inputs = call("with_stoker", "datasets.parquet"), [work / "full/datasets.parquet"]
    yield Job("flac", "1,000 FLAC utterances in Parquet", ours, peers, 2, prepare, inputs)
