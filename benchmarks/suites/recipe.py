"""Speech recipes from audio to features, on 1,000 utterances of about 12 s. Each contender has both cores."""

import json
from functools import partial

import numpy as np

from benchmarks.harness import PEER_PYTHON, Call, Job, once
from benchmarks.suites.audio import RATE, speech

UTTERANCES, NOISES, ROOMS = 1000, 20, 40


def write_recordings(folder, name, coding, signals):
    """Write the signals with a manifest of Lhotse's cuts, and return their paths."""
    import soundfile

    (folder / name).mkdir()
    paths, lines = [], []
    for i, signal in enumerate(signals):
        paths.append(path := folder / name / f"{name}{i:04}.{coding}")
        soundfile.write(path, signal, RATE)
        both = {"id": path.stem, "duration": len(signal) / RATE}
        sources = [{"type": "file", "channels": [0], "source": str(path)}]
        recording = {**both, "sources": sources, "sampling_rate": RATE, "num_samples": len(signal)}
        cut = {
            **both,
            "start": 0,
            "channel": 0,
            "supervisions": [],
            "recording": recording,
            "type": "MonoCut",
        }
        lines.append(json.dumps(cut) + "\n")
    (folder / f"{name}.jsonl").write_text("".join(lines))
    return paths


def room(rng):
    """Return an impulse response of 0.5 to 1 s."""
    size = rng.integers(RATE // 2, RATE)
    return np.r_[np.zeros(60), 0.9, rng.normal(0, 0.1, size) * np.exp(-7 * np.arange(size) / size)]


def write_corpus(count, folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(5)
    talk = speech(rng, 600 * RATE)
    signals = [talk[rng.integers(580 * RATE) :][: rng.integers(8 * RATE, 16 * RATE)] for _ in range(count)]
    paths = write_recordings(folder, "speech", "flac", signals)
    write_recordings(folder, "wav", "wav", signals)
    write_recordings(folder, "noises", "wav", (speech(rng, 30 * RATE) for _ in range(min(count, NOISES))))
    write_recordings(folder, "rooms", "wav", (room(rng) for _ in range(min(count, ROOMS))))
    table = pa.table({"audio": [{"bytes": path.read_bytes(), "path": path.name} for path in paths]})
    features = json.dumps({"info": {"features": {"audio": {"_type": "Audio"}}}})
    table = table.replace_schema_metadata({"huggingface": features})
    pq.write_table(table, folder / "speech.parquet", row_group_size=100)


def jobs(work):
    folders = {work / "full": UTTERANCES, work / "tiny": 8}

    def prepare():
        for folder, count in folders.items():
            once(folder, partial(write_corpus, count))

    def job(name, title, peer, target):
        arguments = [{"folder": folder} for folder in folders]
        theirs = Call("recipe_peers.py", name, *arguments, python=PEER_PYTHON)
        return Job(name, title, Call("recipe.py", name, *arguments), {peer: theirs}, target, prepare)

    yield job(
        "augment", "FLAC through speed, reverberation, noise, filter banks and SpecAugment", "Lhotse", 6
    )
    yield job("whisper", "Parquet with FLAC to Whisper's features", "datasets, WhisperFeatureExtractor", 6)
    yield job("mfcc", "WAV to 13 MFCCs", "compute-mfcc-feats, 2 processes", 3)
