"""Seeded audio and the lists that name it."""

import json

import numpy as np
import soundfile


def signal(samples, seed=0, channels=1):
    """Return 16-bit noise with a falling spectrum and an offset. `RandomState` never changes its numbers."""
    noise = np.random.RandomState(seed).randint(-2000, 2001, (samples + 3, channels))
    values = (noise[3:] + 2 * noise[2:-1] + 2 * noise[1:-2] + noise[:-3] + 150).astype(np.int16)
    return values[:, 0] if channels == 1 else values


def write(path, samples, rate=8000, *, seed=0, channels=1, **options):
    """Write a recording, and return it as libsndfile reads it back."""
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, signal(samples, seed, channels) / 32768, rate, **options)
    return soundfile.read(path, dtype="float32")[0]


def jsonl(path, items):
    path.write_text("".join(json.dumps(item, default=str) + "\n" for item in items))
    return path


def lhotse_recording(path, samples, rate=8000, channels=(0,)):
    source = {"type": "file", "channels": list(channels), "source": str(path)}
    sizes = {"sampling_rate": rate, "num_samples": samples, "duration": samples / rate}
    return {"id": path.stem, "sources": [source], **sizes}


def lhotse_cut(name, recording, start=0, duration=None, channel=0, supervisions=()):
    times = {"start": start, "duration": duration or recording["duration"]}
    rest = {"channel": channel, "supervisions": list(supervisions), "recording": recording}
    return {"id": name, **times, **rest, "type": "MonoCut"}


def rows(reader, stream="audio"):
    """Return one epoch's records by id, without their padding."""
    return {
        key: row[:length]
        for batch in reader
        for key, row, length in zip(batch.ids, *batch[stream], strict=True)
    }
