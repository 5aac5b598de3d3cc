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
    sizes = {"plain": (32, ["cm", "hard"]), "chain": (56, ["cm", "supervision"]), "some": (4, None)}
    for name, (copies, tables) in sizes.items():
        (folder / name).mkdir()
        tables = tables or ["fm", "cm", "ivectors", "hard", "supervision"]
        write_corpus(folder / name, lengths, phones=PHONES, dim=40, copies=copies, tables=tables)
    (folder / "tiny").mkdir()
    write_corpus(folder / "tiny", lengths[:5], phones=PHONES, dim=40)
    for name, count in {"some": 2000, "tiny": 10}.items():
        command = (
            f"./nnet3-chain-get-egs {CHAIN} ark:cm.ark ark,s,cs:supervision.ark ark:- | "
            f"./nnet3-chain-subset-egs --n={count} ark:- ark:unnormalized.ark"
        ).replace("./", f"{shlex.quote(str(KALDI))}/")
        subprocess.run(command, shell=True, cwd=folder / name, check=True, capture_output=True)


def jobs(work):
    folder = work / "making"

    def job(name, title, corpus, tool, arguments, target=None):
        command, cwd = f"{tool} {arguments} ark:out.ark; rm out.ark", folder / corpus
        ours = Command(f"{shlex.quote(STOKER)} egs {command}", cwd)
        return Job(name, title, ours, {"Kaldi": Command(command, cwd)}, target, lambda: once(folder, make))

    plain, chain, normalize = "nnet3-get-egs", "nnet3-chain-get-egs", "nnet3-chain-normalize-egs"
    posteriors, supervisions = "ark:cm.ark ark,s,cs:hard.ark", "ark:cm.ark ark,s,cs:supervision.ark"
    egs, ivectors = (
        "normalization.fst ark:unnormalized.ark",
        "--ivectors=scp:ivectors.scp --online-ivector-period=10",
    )
    yield job("get-plain", "Plain egs, 118 MB in", "plain", plain, f"{PLAIN} --num-frames=8 {posteriors}", 2)
    yield job("get-chain", "Chain egs, 250 MB in", "chain", chain, f"{CHAIN} {supervisions}", 2)
    yield job("normalize", "Normalize 2,000 egs", "some", normalize, egs, 1.5)
    floats = f"{PLAIN} --num-frames=8 {ivectors} ark:fm.ark ark,s,cs:hard.ark"
    yield job("get-compress", "Plain egs from 42 MB of floats, with ivectors", "some", plain, floats)
    loose = f"{CHAIN} --transition-model=final.mdl normalization.fst {supervisions}"
    yield job("get-unconstrained", "2,300 unconstrained, normalized egs", "some", chain, loose)
    yield job("get-tiny", "Chain egs of 5 utterances", "tiny", chain, f"{CHAIN} {supervisions}")
    yield job("normalize-tiny", "Normalize 10 egs", "tiny", normalize, egs)
    pipe = (
        f"{plain} {PLAIN} --num-frames=150,110,90 {posteriors} ark:- | "
        "nnet3-shuffle-egs --buffer-size=5000 ark:- ark:- | "
        "nnet3-merge-egs --minibatch-size=1:64 ark:- ark:/dev/null"
    )
    yield Job(
        "chunks",
        "An epoch of batches of chunks from 118 MB, with start-up and indexing",
        Command(
            f"{shlex.quote(sys.executable)} {shlex.quote(str(HERE / 'loops/making.py'))}", folder / "plain"
        ),
        {"Kaldi": Command(pipe, folder / "plain")},
        prepare=lambda: once(folder, make),
    )
