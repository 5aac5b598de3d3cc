"""Kaldi features and labels into PyTorch batches, and planning alone."""

import struct
import subprocess
import sys
from functools import partial

import numpy as np

from benchmarks.harness import KALDI, PEER_PYTHON, Call, Job, once
from benchmarks.loops.planning import read_speech

COMPRESS = "copy-feats --compress ark:fm.ark ark,scp:$PWD/cm.ark,cm.scp"


def make_corpus(lengths, dim, folder):
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((max(lengths) + 10_000, dim), np.float32)
    with open(folder / "fm.ark", "wb") as feats, open(folder / "ali.txt", "w") as ali:
        lines = []
        for number, length in enumerate(lengths):
            key, start = f"speaker{number // 50:04}-utterance{number:07}", rng.integers(10_000)
            feats.write(f"{key} ".encode())
            lines.append((key, f"{feats.name}:{feats.tell()}", length))
            feats.write(
                b"\0BFM " + struct.pack("<BiBi", 4, length, 4, dim) + noise[start : start + length].tobytes()
            )
            print(key, *np.repeat(rng.integers(4000, size=length // 4 + 1), 4)[:length].tolist(), file=ali)
    (folder / "fm.scp").write_text("".join(f"{key} {place}\n" for key, place, _ in lines))
    (folder / "utt2num_frames").write_text("".join(f"{key} {length}\n" for key, _, length in lines))
    script = [
        f"PATH={KALDI}:$PATH",
        "copy-int-vector ark:ali.txt ark,scp:$PWD/ali.ark,ali.scp",
        COMPRESS,
    ]
    subprocess.run("\n".join(script), shell=True, cwd=folder, check=True, capture_output=True)


def jobs(work):
    rng = np.random.default_rng(0)
    corpora = {
        "tiny": (rng.integers(100, 500, 50), 80),
        "read": (read_speech(rng, 6000), 80),
    }

    def prepare(corpus):
        for name in ("tiny", corpus):
            once(work / name, partial(make_corpus, *corpora[name]))

    def job(name, title, corpus, feats, library, workers, target):
        def call(function, python=sys.executable, **options):
            calls = ({"folder": work / each, "feats": feats, **options} for each in (corpus, "tiny"))
            return Call("kaldi.py", function, *calls, python)

        peer = call("dataloader", PEER_PYTHON, library=library, workers=workers)
        peers = {f"DataLoader, {library}, {workers} workers": peer}  # The fastest of the settings tried.
        inputs = [work / corpus / f"{table}.ark" for table in (feats, "ali")]
        return Job(name, title, call("stoker"), peers, target, partial(prepare, corpus), inputs)

    yield job("float", "20 hours of float features with alignments", "read", "fm", "kaldiio", 0, 5)
    yield job("compressed", "20 hours of compressed features", "read", "cm", "kaldi_native_io", 2, 10)

    arguments = {"kind": "read", "count": 100_000}, {"kind": "read", "count": 1000}
    peers = {"SpeechBrain's sampler": Call("planning.py", "speechbrain", *arguments, PEER_PYTHON)}
    yield Job(
        "plan-read", "plan buckets of 100,000 lengths", Call("planning.py", "stoker", *arguments), peers, 2
    )
