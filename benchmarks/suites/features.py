"""Kaldi's features through transforms into PyTorch batches, beside the same programs of Kaldi's in a pipe."""

from functools import partial

import numpy as np

from benchmarks.harness import KALDI, Call, Job, once
from benchmarks.loops.planning import read_speech
from benchmarks.suites.kaldi import make_corpus

PIPES = {
    "context": "splice-feats --left-context=5 --right-context=5 FEATS ark:-",
    "cmvn": "compute-cmvn-stats FEATS ark:- | apply-cmvn --norm-vars ark,s,cs:- FEATS ark:-",
}


def make_kaldi(lengths, folder):
    make_corpus(lengths, 40, folder)
    lines = (folder / "fm.scp").read_text().splitlines(keepends=True)
    for half in (0, 1):
        (folder / f"{half}.scp").write_text("".join(lines[half::2]))


def jobs(work):
    rng = np.random.default_rng(0)
    tiny = rng.integers(100, 500, 50)
    corpora = {work / "kaldi": read_speech(rng, 1500), work / "kaldi-tiny": tiny}

    def prepare():
        for folder, lengths in corpora.items():
            once(folder, partial(make_kaldi, lengths))

    def call(function, **options):
        return Call("features.py", function, *({**options, "folder": folder} for folder in corpora))

    for name, pipe in PIPES.items():
        peers = {"Kaldi, 2 pipes, no batches": call("kaldi", command=pipe, tools=KALDI)}
        title, ours = f"1,500 utterances of 1,230 x 40 through {name}", call("stoker_kaldi", transform=name)
        yield Job(name, title, ours, peers, 2, prepare, [work / "kaldi/fm.ark"])
