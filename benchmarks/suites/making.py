"""Making egs beside Kaldi, as whole processes, and chunks beside the pipe that they replace."""

import shlex
import subprocess
import sys

import numpy as np

from benchmarks.chain_corpus import write_corpus
from benchmarks.harness import HERE, KALDI, STOKER, Command, Job, once

PHONES = 40
CONTEXT = "--left-context=19 --right-context=14"
CHAIN = f"{CONTEXT} --frame-subsampling-factor=3 --num-frames=150,110,90"
PLAIN = f"{CONTEXT} --num-pdfs={2 * PHONES}"


def make(folder):
    lengths = np.random.default_rng(0).integers(90, 440, 250).tolist()
    sizes = {"plain": (320, ["cm", "hard"]), "chain": (560, ["cm", "supervision"])}
    sizes |= {"hours": (55, ["cm", "hard", "supervision"]), "some": (12, ["fm", "ivectors", "hard"])}
    for name, (copies, tables) in sizes.items():
        (folder / name).mkdir()
        write_corpus(folder / name, lengths, phones=PHONES, dim=40, copies=copies, tables=tables)
    command = (
        f"PATH={shlex.quote(str(KALDI))}; nnet3-chain-get-egs {CHAIN} ark:cm.ark ark,s,cs:supervision.ark ark:- | "
        "nnet3-chain-subset-egs --n=6000 ark:- ark:unnormalized.ark"
    )
    subprocess.run(command, shell=True, cwd=folder / "hours", check=True, capture_output=True)


def jobs(work):
    folder = work

    def job(name, title, corpus, tool, arguments, target=None):
        command, cwd = f"{tool} {arguments} ark:/dev/null", folder / corpus
        ours = Command(f"{shlex.quote(STOKER)} egs {command}", cwd)
        return Job(name, title, ours, {"Kaldi": Command(command, cwd)}, target, lambda: once(folder, make))

    plain, chain, normalize = "nnet3-get-egs", "nnet3-chain-get-egs", "nnet3-chain-normalize-egs"
    posteriors, supervisions = "ark:cm.ark ark,s,cs:hard.ark", "ark:cm.ark ark,s,cs:supervision.ark"
    ivectors = "--ivectors=scp:ivectors.scp --online-ivector-period=10"
    yield job("get-plain", "Plain egs, 1.2 GB in", "plain", plain, f"{PLAIN} --num-frames=8 {posteriors}", 4)
    yield job("get-chain", "Chain egs, 2.5 GB in", "chain", chain, f"{CHAIN} {supervisions}", 4)
    yield job(
        "normalize", "Normalize 6,000 egs", "hours", normalize, "normalization.fst ark:unnormalized.ark", 2
    )
    floats = f"{PLAIN} --num-frames=8 {ivectors} ark:fm.ark ark,s,cs:hard.ark"
    yield job("get-compress", "Plain egs from 126 MB of floats, with ivectors", "some", plain, floats, 2)
    loose = f"{CHAIN} --transition-model=final.mdl normalization.fst {supervisions}"
    yield job("get-unconstrained", "Unconstrained, normalized egs of ten hours", "hours", chain, loose, 2)
    pipe = (
        f"{plain} {PLAIN} --num-frames=150,110,90 {posteriors} ark:- | "
        "nnet3-shuffle-egs --buffer-size=5000 ark:- ark:- | "
        "nnet3-merge-egs --minibatch-size=1:64 ark:- ark:/dev/null"
    )
    yield Job(
        "chunks",
        "An epoch of batches of chunks from ten hours, with start-up and indexing",
        Command(
            f"{shlex.quote(sys.executable)} {shlex.quote(str(HERE / 'loops/making.py'))}", folder / "hours"
        ),
        {"Kaldi": Command(pipe, folder / "hours")},
        prepare=lambda: once(folder, make),
    )
