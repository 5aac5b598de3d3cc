"""Feature transforms, and HTK features with MLF labels, into PyTorch batches."""

import struct
from functools import partial

import numpy as np

from benchmarks.harness import KALDI, Call, Job, once
from benchmarks.loops.planning import read_speech
from benchmarks.suites.kaldi import make_corpus

STATES = 4000
PIPES = {
    "context": "splice-feats --left-context=5 --right-context=5 FEATS ark:-",
    "cmvn": "compute-cmvn-stats FEATS ark:- | apply-cmvn --norm-vars ark,s,cs:- FEATS ark:-",
    "deltas": "add-deltas FEATS ark:-",
}


def make_kaldi(lengths, folder):
    make_corpus(lengths, 40, folder)
    lines = (folder / "fm.scp").read_text().splitlines(keepends=True)
    for half in (0, 1):
        (folder / f"{half}.scp").write_text("".join(lines[half::2]))


def make_htk(lengths, dim, folder):
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((max(lengths) + 10_000, dim)).astype(">f4")
    (folder / "files").mkdir()
    (folder / "states").write_text("".join(f"state[{n}]\n" for n in range(STATES)))
    with open(folder / "feats.scp", "w") as scp, open(folder / "labels.mlf", "w") as mlf:
        mlf.write("#!MLF!#\n")
        for number, length in enumerate(map(int, lengths)):
            path, start = folder / f"files/{number}.fb", rng.integers(10_000)
            header = struct.pack(">iiHH", length, 100_000, 4 * dim, 7)
            path.write_bytes(header + noise[start : start + length].tobytes())
            scp.write(f"utterance{number}.fb={path}[0,{length - 1}]\n")
            mlf.write(f'"*/utterance{number}.lab"\n')
            for at, state in zip(range(0, length, 4), rng.integers(STATES, size=length), strict=False):
                mlf.write(f"{at * 100_000} {min(at + 4, length) * 100_000} state[{state}]\n")
            mlf.write(".\n")


def jobs(work):
    rng = np.random.default_rng(0)
    corpora = {
        "kaldi-tiny": partial(make_kaldi, rng.integers(100, 500, 50)),
        "kaldi": partial(make_kaldi, read_speech(rng, 1500)),
        "htk-tiny": partial(make_htk, rng.integers(100, 500, 50), 40),
        "htk-short": partial(make_htk, rng.integers(5, 40, 30_000), 13),
        "htk-long": partial(make_htk, read_speech(rng, 2000), 40),
    }

    def call(function, corpus, **options):
        tiny = corpus.partition("-")[0] + "-tiny"
        return Call("features.py", function, *({**options, "folder": work / each} for each in (corpus, tiny)))

    def job(name, title, corpus, ours, peers):
        def prepare():
            for each in (corpus.partition("-")[0] + "-tiny", corpus):
                once(work / each, corpora[each])

        inputs = [work / corpus / name for name in ("fm.ark", "files", "labels.mlf")]
        return Job(name, title, ours, peers, 2, prepare, inputs)

    peers = {
        name: {"Kaldi, 2 pipes, no batches": call("kaldi", "kaldi", command=pipe, tools=KALDI)}
        for name, pipe in PIPES.items()
    }
    peers["spec-augment"] = {"DataLoader, NumPy, 0 workers": call("dataloader_masks", "kaldi", workers=0)}
    for name, theirs in peers.items():
        title = f"1,500 utterances of 1,230 x 40 through {name}"
        yield job(name, title, "kaldi", call("stoker_kaldi", "kaldi", transform=name), theirs)

    for name, title, corpus, frames, workers in [
        ("htk-short", "30,000 HTK files of 22 x 13, and their labels", "htk-short", None, 2),
        ("htk-long", "2,000 HTK files of 1,230 x 40, and their labels", "htk-long", None, 0),
        ("htk-frames", "the same as 2.5 M single frames, with context 5 + 5", "htk-long", 256, 0),
    ]:
        theirs = {
            f"DataLoader, NumPy, {workers} workers": call(
                "dataloader_htk", corpus, frames=frames, workers=workers
            )
        }
        yield job(name, title, corpus, call("stoker_htk", corpus, frames=frames), theirs)
