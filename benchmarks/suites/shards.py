"""Tar shards and dynamic batching, beside WebDataset with SpeechBrain's batching on two workers."""

import io
import itertools
import subprocess
from functools import partial

import numpy as np

from benchmarks.harness import HERE, PEER_PYTHON, PEERS, STOKER, Call, Job, once
from tests.shards.tars import npy, tar

PEER = "WebDataset + SpeechBrain"
# Optional: a script that starts the Python of an environment with mosaicml-streaming and soundfile.
MOSAIC_PYTHON = PEERS / "bin/mosaic-python"


def features(rng):
    return npy(rng.standard_normal((rng.integers(99, 2360), 80), np.float32))


def flac(rng):
    """Noise that swells and fades like syllables. It compresses to about two thirds."""
    import soundfile

    size = rng.integers(2 * 16000, 22 * 16000)
    noise = np.convolve(rng.standard_normal(size, np.float32), np.hanning(8), "same")
    sound = 0.03 * noise * (1.1 + np.sin(np.arange(size) / 700))
    soundfile.write(stream := io.BytesIO(), sound, 16000, format="flac")
    return stream.getvalue()


def write(shards, records, field, make, folder):
    rng = np.random.default_rng(0)
    for shard in range(shards):
        members = []
        for i in range(records // shards):
            words = " ".join(f"w{word}" for word in rng.integers(0, 5000, 20))
            members += [(f"s{shard}-u{i}.{field}", make(rng)), (f"s{shard}-u{i}.txt", words.encode())]
        (folder / f"{shard:05d}.tar").write_bytes(tar(members))


def write_published(shards, copies, folder):
    """Link the shards, so many times, into a folder that also has their saved index."""
    for path, copy in itertools.product(shards.glob("*.tar"), range(copies)):
        (folder / f"{copy}-{path.name}").hardlink_to(path)
    subprocess.run([STOKER, "index", "--save", folder / "*.tar"], check=True)


def write_mosaic(shards, folder):
    subprocess.run([MOSAIC_PYTHON, HERE / "loops/shards.py", shards, folder], check=True)


def epoch(work, name, title, shards, records, make, *, target=None, ranks=None, copies=1):
    """With `ranks`, the shards are remote with a saved index, and one of so many ranks is timed."""
    field, frames = ("flac", 3_200_000) if make is flac else ("npy", 20_000)
    data = f"{field}-{shards}-{records}"
    folders = [work / data, work / f"{data}-small"]
    published = f".saved-{copies}" if ranks else ""
    has_mosaic = ranks == 1 and MOSAIC_PYTHON.exists()

    def prepare():
        for folder, sizes in zip(folders, [(shards, records), (2, 8)], strict=True):
            once(folder, partial(write, *sizes, field, make))
            if ranks:
                once(folder.with_suffix(published), partial(write_published, folder, copies))
            if has_mosaic:
                once(folder.with_suffix(".mds"), partial(write_mosaic, folder))

    def call(function, copy=published, **python):
        options = {"field": field, "frames": frames, "delay": ranks and 0.02}
        full, small = ({"folder": folder.with_suffix(copy), **options} for folder in folders)
        full |= {"ranks": ranks or 1, "records": records * copies}
        return Call("shards.py", function, full, small, **python)

    peers = {PEER: call("with_speechbrain", python=PEER_PYTHON)}
    if has_mosaic:
        peers["Mosaic Streaming"] = call("with_mosaic", ".mds", python=str(MOSAIC_PYTHON))
    return Job(name, title, call("with_stoker"), peers, target, prepare, folders[:1])


def bucket(module, **python):
    options = {"module": module, "target": 20_000}
    return Call("shards.py", "bucket", {"items": 100_000, **options}, {"items": 10, **options}, **python)


def jobs(work):
    corpora = {
        "npy": ("3,072 .npy utterances", 3072, features, 5),
        "flac": ("1,536 FLAC utterances", 1536, flac, 3),
    }
    for name, (title, records, make, target) in corpora.items():
        yield epoch(work, name, f"{title} in 32 shards", 32, records, make, target=target)
        remote = partial(epoch, work, shards=32, records=records, make=make, target=2)
        yield remote(f"http-{name}", "The same over HTTP with 20 ms", ranks=1)
        yield remote(f"http-{name}-8", "That, as one of 8 ranks", ranks=8)
        yield remote(f"http-{name}-8-large", "That, on 8 times the corpus", ranks=8, copies=8)
    peers = {"SpeechBrain": bucket("speechbrain.dataio.iterators", python=PEER_PYTHON)}
    yield Job("bucket", "dynamic_bucketed_batch of 100,000 items", bucket("stoker.speechbrain"), peers, 2)
