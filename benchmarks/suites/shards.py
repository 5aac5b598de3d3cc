"""Tar shards and dynamic batching, beside WebDataset with SpeechBrain's batching on two workers."""

import gzip
import io
from functools import partial

import numpy as np

from benchmarks.harness import PEER_PYTHON, Call, Job, once
from tests.shards.tars import npy, tar

PEER = "WebDataset + SpeechBrain"


def features(rng, longest=2360):
    return npy(rng.standard_normal((rng.integers(longest // 24 + 1, longest), 80), np.float32))


def flac(rng):
    """Noise that swells and fades like syllables. It compresses to about two thirds."""
    import soundfile

    size = rng.integers(2 * 16000, 22 * 16000)
    noise = np.convolve(rng.standard_normal(size, np.float32), np.hanning(8), "same")
    sound = 0.03 * noise * (1.1 + np.sin(np.arange(size) / 700))
    soundfile.write(stream := io.BytesIO(), sound, 16000, format="flac")
    return stream.getvalue()


def write(shards, records, field, make, gzipped, folder):
    rng = np.random.default_rng(0)
    for shard in range(shards):
        members = []
        for i in range(records // shards):
            words = " ".join(f"w{word}" for word in rng.integers(0, 5000, 20))
            members += [(f"s{shard}-u{i}.{field}", make(rng)), (f"s{shard}-u{i}.txt", words.encode())]
        data = gzip.compress(tar(members), 1) if gzipped else tar(members)
        (folder / f"{shard:05d}.tar{'.gz' * gzipped}").write_bytes(data)


def epoch(work, name, title, shards, records, make, *, frames=20_000, target=None, data=None, delay=None):
    field, folder = "flac" if make is flac else "npy", work / (data or name)
    small = folder.with_suffix(".small")

    def prepare():
        once(folder, partial(write, shards, records, field, make, name == "gzip"))
        once(small, partial(write, 1, 8, field, make, name == "gzip"))

    options = {"field": field, "frames": frames, "delay": delay}
    arguments = {"folder": folder, **options}, {"folder": small, **options}
    peers = {PEER: Call("shards.py", "with_speechbrain", *arguments, PEER_PYTHON)}
    return Job(name, title, Call("shards.py", "with_stoker", *arguments), peers, target, prepare, [folder])


def bucket(name, title, target, unit):
    def call(module, **python):
        options = {"module": module, "target": target, "unit": unit}
        return Call("shards.py", "bucket", {"items": 100_000, **options}, {"items": 10, **options}, **python)

    peers = {"SpeechBrain": call("speechbrain.dataio.iterators", python=PEER_PYTHON)}
    return Job(name, f"dynamic_bucketed_batch, 100,000 items, {title}", call("stoker.speechbrain"), peers, 2)


def jobs(work):
    title, short = "3,000 .npy utterances of about 1,230 x 80 in 12 shards", partial(features, longest=8)
    yield epoch(work, "npy", title, 12, 3000, features, target=5)
    yield epoch(
        work, "http", f"{title}, over HTTP with 20 ms", 12, 3000, features, target=1, data="npy", delay=0.02
    )
    yield epoch(
        work, "flac", "1,500 FLAC utterances of about 12 s", 12, 1500, flac, frames=3_200_000, target=1.7
    )
    yield epoch(work, "tiny", "20 .npy utterances in one shard", 1, 20, features)
    yield epoch(work, "many", "3,000 shards of 4 short records", 3000, 12_000, short, frames=500)
    yield epoch(work, "short", "50,000 records of about 4 x 80 in 4 shards", 4, 50_000, short, frames=500)
    yield epoch(work, "gzip", "720 .npy utterances in 12 gzipped shards", 12, 720, features)
    yield bucket("bucket", "lengths in frames", 20_000, 1)
    yield bucket("bucket-seconds", "lengths in seconds", 20_000, 0.01)
    yield bucket("bucket-small", "batches of about 3", 3000, 1)
