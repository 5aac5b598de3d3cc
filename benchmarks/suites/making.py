"""Making egs beside Kaldi, as whole processes."""

import shlex

import numpy as np

from benchmarks.chain_corpus import write_corpus
from benchmarks.harness import STOKER, Command, Job, once

PHONES = 40
CONTEXT = "--left-context=19 --right-context=14"
CHAIN = f"{CONTEXT} --frame-subsampling-factor=3 --num-frames=150,110,90"
PLAIN = f"{CONTEXT} --num-pdfs={2 * PHONES}"


def make(folder):
    lengths = np.random.default_rng(0).integers(90, 440, 250).tolist()
    sizes = {"plain": (320, ["cm", "hard"]), "chain": (560, ["cm", "supervision"])}
    sizes["hours"] = 55, ["cm", "supervision"]
    for name, (copies, tables) in sizes.items():
        (folder / name).mkdir()
        write_corpus(folder / name, lengths, phones=PHONES, dim=40, copies=copies, tables=tables)


def jobs(work):
    def job(name, title, corpus, tool, arguments, target=None):
        command, cwd = f"{tool} {arguments} ark:/dev/null", work / corpus
        ours = Command(f"{shlex.quote(STOKER)} egs {command}", cwd)
        return Job(name, title, ours, {"Kaldi": Command(command, cwd)}, target, lambda: once(work, make))

    plain, chain = "nnet3-get-egs", "nnet3-chain-get-egs"
    posteriors, supervisions = "ark:cm.ark ark,s,cs:hard.ark", "ark:cm.ark ark,s,cs:supervision.ark"
    loose = f"{CHAIN} --transition-model=final.mdl normalization.fst {supervisions}"
    yield job(
        "get-plain", "Make plain egs of 1.2 GB", "plain", plain, f"{PLAIN} --num-frames=8 {posteriors}", 4
    )
    yield job("get-chain", "Make chain egs of 2.5 GB", "chain", chain, f"{CHAIN} {supervisions}", 4)
    yield job("get-unconstrained", "Make unconstrained egs of ten hours", "hours", chain, loose, 2)
