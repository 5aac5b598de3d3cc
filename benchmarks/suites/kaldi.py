"""Kaldi features and labels into PyTorch batches, and planning alone."""

import struct
import subprocess
from functools import partial

import numpy as np

from benchmarks.harness import KALDI, PEER_PYTHON, STOKER, Call, Command, Job, once
from benchmarks.loops.planning import read_speech

COPIES = {
    "cm": "copy-feats --compress ark:fm.ark ark,scp:$PWD/cm.ark,cm.scp",
    "text": "copy-feats ark:fm.ark ark,scp,t:$PWD/text.ark,text.scp",
    "post": "ali-to-post ark:ali.ark ark,scp:$PWD/post.ark,post.scp",
    "gz": "gzip -1 < ali.ark > ali.gz",
    "files": """mkdir files; awk -v to=$PWD/files '{print $1, to "/" $1}' fm.scp > files.scp
        copy-feats ark:fm.ark scp:files.scp""",
}


def make_corpus(lengths, dim, copies, folder):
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
        *map(COPIES.get, copies),
    ]
    subprocess.run("\n".join(script), shell=True, cwd=folder, check=True, capture_output=True)


def jobs(work):
    rng = np.random.default_rng(0)
    corpora = {
        "tiny": (rng.integers(100, 500, 50), 80, list(COPIES)),
        "read": (read_speech(rng, 6000), 80, ["cm", "gz"]),
        "some": (read_speech(rng, 1000), 40, ["post", "cm"]),
        "few": (read_speech(rng, 200), 40, ["text"]),
        "short": (rng.integers(5, 40, 100_000), 13, []),
        "spread": (rng.integers(100, 500, 20_000), 40, ["files"]),
    }

    def prepare(corpus):
        for name in ("tiny", corpus):
            once(work / name, partial(make_corpus, *corpora[name]))

    def job(name, title, corpus, feats, labels, peers, target=2, **options):
        def call(function, python=None, **own):
            arguments = {"feats": feats, "labels": labels, **options, **own}
            calls = ({**arguments, "folder": work / each} for each in (corpus, "tiny"))
            return Call("kaldi.py", function, *calls, **({"python": python} if python else {}))

        theirs = {
            f"DataLoader, {library}, {workers} workers": call(
                "dataloader", PEER_PYTHON, library=library, workers=workers
            )
            for library, workers in peers
        }
        inputs = [
            work / corpus / name.replace("files.scp", "files").replace(".scp", ".ark")
            for name in (feats, labels)
        ]
        return Job(name, title, call("stoker"), theirs, target, partial(prepare, corpus), inputs)

    plain, native = [("kaldiio", 0)], [("kaldi_native_io", 0), ("kaldi_native_io", 2)]
    title = "6,000 utterances of 1,230 x 80 floats, alignments"
    yield job("float", title, "read", "fm.scp", "ali.scp", plain, 5)
    yield job("compressed", "the same, compressed", "read", "cm.scp", "ali.scp", native[1:], 10)
    yield job("gzip", "the same floats from an ark, gzipped alignments", "read", "fm.ark", "ali.gz", plain)
    title = "the same floats through a NumPy function"
    yield job("function", title, "read", "fm.scp", "ali.scp", plain, function=True)
    yield job(
        "posteriors", "1,000 utterances with posteriors", "some", "fm.scp", "post.scp", [("kaldiio", 2)]
    )
    yield job(
        "frames", "1.2 M single frames, compressed", "some", "cm.scp", "ali.scp", native[:1], frames=256
    )
    yield job("text", "200 utterances in a text archive", "few", "text.scp", "ali.scp", native[1:])
    yield job("short", "100,000 records of 22 x 13", "short", "fm.scp", "ali.scp", native[:1])
    yield job("files", "20,000 records, a file each", "spread", "files.scp", "ali.scp", native[:1])

    arguments = {"kind": "read", "count": 100_000}, {"kind": "read", "count": 1000}
    peers = {"SpeechBrain's sampler": Call("planning.py", "speechbrain", *arguments, PEER_PYTHON)}
    yield Job(
        "plan-read", "plan buckets of 100,000 lengths", Call("planning.py", "stoker", *arguments), peers, 2
    )

    yield Job(
        "first-demo", "`stoker demo`, compiling", Command(f"NUMBA_CACHE_DIR=$STOKER_CACHE {STOKER} demo")
    )
    ours = Command(f"{STOKER} bench cm.scp", work / "read")
    peers = {"copy-feats": Command("copy-feats scp:cm.scp ark:/dev/null", work / "read")}
    yield Job(
        "bench", "`stoker bench`, 6,000 compressed utterances", ours, peers, 2, partial(prepare, "read")
    )
