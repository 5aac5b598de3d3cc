"""Audio to batches: decoding, segments, resampling and filter banks. Every contender has both cores."""

import json
from functools import partial

import numpy as np

from benchmarks.harness import KALDI, PEER_PYTHON, Call, Job, once

RATE = 16000
UTTERANCES = 600
RECORDINGS, SEGMENTS = 6, 100


def speech(rng, samples):
    """Return noise that is as hard to compress as read speech: a low-pass spectrum, in bursts."""
    noise = np.convolve(rng.standard_normal(samples), np.hanning(12), "same")
    loudness = np.repeat(rng.uniform(0.02, 1, samples // 2000 + 1) ** 2, 2000)[:samples]
    return (noise * loudness * 1200 + rng.standard_normal(samples) * 8).astype(np.int16)


def write_corpus(folder, coding, count, segments):
    """Write recordings of `segments` utterances of about 12 s, with a Lhotse manifest and a wav.scp."""
    import soundfile

    rng, cuts, scp = np.random.default_rng(5), [], []
    for i in range(count):
        lengths = rng.integers(8 * RATE, 16 * RATE, segments)
        path, total = folder / f"{i:04}.{coding}", int(lengths.sum())
        soundfile.write(path, speech(rng, total), RATE)
        scp.append(f"{i:04} {path}\n")
        recording = {
            "id": path.stem,
            "sources": [{"type": "file", "channels": [0], "source": str(path)}],
            "sampling_rate": RATE,
            "num_samples": total,
            "duration": total / RATE,
            "channel_ids": [0],
        }
        for start, length in zip((np.cumsum(lengths) - lengths).tolist(), lengths.tolist(), strict=True):
            times = {"start": start / RATE, "duration": length / RATE}
            cut = {"id": f"{i}-{start}", **times, "channel": 0, "supervisions": [], "recording": recording}
            cuts.append(json.dumps({**cut, "type": "MonoCut"}) + "\n")
    (folder / "cuts.jsonl").write_text("".join(cuts))
    (folder / "wav.scp").write_text("".join(scp))


def jobs(work):
    def job(name, title, corpus, step=None, target=2.0):
        folder, tiny = work / "-".join(map(str, corpus)), work / f"{corpus[0]}-8-1"

        def prepare():
            once(folder, partial(write_corpus, coding=corpus[0], count=corpus[1], segments=corpus[2]))
            once(tiny, partial(write_corpus, coding=corpus[0], count=8, segments=1))

        def call(function, **options):
            file, python = (
                ("audio.py", {}) if function == "batches" else ("audio_peers.py", {"python": PEER_PYTHON})
            )
            arguments = ({"folder": path, "step": step, **options} for path in (folder, tiny))
            return Call(file, function, *arguments, **python)

        workers = 0 if folder == tiny else 2  # Starting workers would be most of a tiny job.
        peers = {"Lhotse": call("lhotse_batches", workers=workers)}
        if step == "fbank":
            peers["compute-fbank-feats"] = call("kaldi_features", kaldi=KALDI)
        else:
            peers["soundfile in a DataLoader"] = call("soundfile_batches", workers=workers)
        return Job(name, title, call("batches"), peers, target, prepare, [folder])

    wav, flac = ("wav", UTTERANCES, 1), ("flac", UTTERANCES, 1)
    yield job("fbank", "2 hours of WAV to 80 filter banks", wav, "fbank")
    yield job("wav", "2 hours of WAV, a file for each utterance", wav)
    yield job("flac", "2 hours of FLAC, a file for each utterance", flac, target=None)
    yield job("segments-wav", "600 segments of 20-minute WAV recordings", ("wav", RECORDINGS, SEGMENTS))
    yield job(
        "segments-flac",
        "600 segments of 20-minute FLAC recordings",
        ("flac", RECORDINGS, SEGMENTS),
        target=None,
    )
    yield job("resample", "2 hours of WAV from 16 to 8 kHz", wav, "resample", target=None)
    yield job("tiny-wav", "8 WAV files", ("wav", 8, 1), target=None)
    yield job("tiny-fbank", "8 WAV files to 80 filter banks", ("wav", 8, 1), "fbank", target=None)
