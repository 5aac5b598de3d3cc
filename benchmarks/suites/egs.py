"""The egs commands and `read_egs` beside Kaldi's programs, as whole processes.

Chain egs have 150 frames of 40 dimensions. Plain ones have 8 frames, and are cut from ten hours of features.
"""

import subprocess
from functools import partial

import numpy as np

from benchmarks.chain_corpus import write_corpus
from benchmarks.harness import KALDI, STOKER, Call, Command, Job, once

DISTINCT, PDFS = 500, 3000
SIZES_MB = {"140": 140, "250": 250, "1150": 1150}
OUT = "$STOKER_CACHE"  # The harness gives each run this empty folder, and deletes it off the clock.


def seeded_graph(rng, frames):
    """A graph as a lattice gives it: two or three states a frame, each with one or two ways on."""
    from stoker.egs import Graph

    widths = [1, *rng.integers(2, 4, frames - 1), 1]
    firsts, arcs = np.cumsum([0, *widths]), []
    for t in range(frames):
        ways = {(i % widths[t], i % widths[t + 1]) for i in range(3)}
        ways |= {(i, int(rng.integers(widths[t + 1]))) for i in range(widths[t])}
        arcs += [(firsts[t] + a, firsts[t + 1] + b) for a, b in sorted(ways)]
    sources, targets = np.array(arcs).T
    costs = rng.exponential(size=len(arcs)) * (rng.random(len(arcs)) < 0.3)
    finals = np.append(np.full(firsts[-1] - 1, np.inf), 0)
    return Graph(0, sources, targets, rng.permutation(PDFS)[: len(arcs)] + 1, costs, finals)


def seeded_egs():
    from stoker.egs import ChainOutput, Compressed, Example, Io

    rng = np.random.default_rng(0)
    rows, frames = ([(0, t, 0) for t in times] for times in (range(-19, 164), range(0, 150, 3)))
    for i in range(DISTINCT):
        features = Compressed.of(rng.normal(size=(len(rows), 40)) * np.linspace(30, 2, 40))
        output = ChainOutput("output", frames, [seeded_graph(rng, 50)], PDFS, deriv_weights=np.ones(50))
        yield Example(f"eg{i}", [Io("input", rows, features)], [output])


def make(folder):
    """Write seeded egs, and let Kaldi repeat them under new keys into archives of each size."""
    import stoker.egs

    def kaldi(command):
        shell = f"PATH={KALDI}:$PATH; {command}"
        subprocess.run(shell, shell=True, cwd=folder, check=True, capture_output=True)

    stoker.egs.write(f"ark:{folder}/seed.ark", seeded_egs())
    kaldi("nnet3-chain-copy-egs ark:seed.ark ark,scp:distinct.ark,distinct.scp")
    places = [line.split()[1] for line in (folder / "distinct.scp").read_text().splitlines()]
    eg_bytes = (folder / "distinct.ark").stat().st_size / DISTINCT
    for name, count in {
        "ten": 10,
        **{name: int(mb * 1e6 / eg_bytes) for name, mb in SIZES_MB.items()},
    }.items():
        lines = (f"speaker{i % 997:03}-utterance{i:06}-150 {places[i % DISTINCT]}\n" for i in range(count))
        (folder / "list").write_text("".join(lines))
        kaldi(f"nnet3-chain-copy-egs scp:list ark:{name}.ark")
    kaldi("nnet3-chain-copy-egs ark:140.ark ark,t:140.txt; rm 140.ark")
    lengths = np.random.default_rng(0).integers(90, 440, 250).tolist()
    write_corpus(folder, lengths, phones=40, dim=40, copies=55, tables=["cm", "hard"])
    options = "--left-context=19 --right-context=14 --num-pdfs=80 --num-frames=8"
    kaldi(f"nnet3-get-egs {options} ark:cm.ark ark,s,cs:hard.ark ark:plain.ark")
    subprocess.run([STOKER, "egs", "link", folder / "bin"], check=True, capture_output=True)


def jobs(work):
    prepare = partial(once, work, make)

    def job(name, title, command, target=None):
        ours = Command(f"PATH=$PWD/bin:$PATH; {command}", work)
        return Job(name, title, ours, {"Kaldi": Command(command, work)}, target, prepare)

    copy, shuffle, merge = (f"nnet3-chain-{name}-egs" for name in ("copy", "shuffle", "merge"))
    one, none = f"ark:{OUT}/out.ark", "ark:/dev/null"  # Decoded egs are too large to keep; recipes pipe them.
    pipe = (
        f"{copy} --frame-shift=1 ark:250.ark ark:- | {shuffle} --buffer-size=5000 ark:- ark:- | "
        f"{merge} --minibatch-size=64 ark:- {none}"
    )
    trim = "--left-context=10 --right-context=10"
    frame = "--frame=random --left-context=19 --right-context=14"
    yield job("from-text", "Copy 140 MB of egs from text", f"{copy} ark:140.txt {none}", 4)
    yield job("merge", "Merge 1.15 GB of chain egs", f"{merge} --minibatch-size=64 ark:1150.ark {none}", 4)
    yield job("pipe", "Copy, shuffle and merge 250 MB of egs", pipe, 2)
    yield job("plain-merge", "Merge ten hours of plain egs", f"nnet3-merge-egs ark:plain.ark {none}", 2)
    yield job(
        "plain-context", "Trim ten hours of plain egs", f"nnet3-copy-egs {trim} ark:plain.ark {none}", 2
    )
    yield job(
        "plain-frame", "Keep a random frame of plain egs", f"nnet3-copy-egs {frame} ark:plain.ark {none}", 2
    )
    yield job("start-up", "Start-up: copy 10 egs", f"{copy} ark:ten.ark {one}")
    yield Job(
        "batches",
        "250 MB through read_egs into batches of 64",
        Call("egs.py", "batches", {"path": work / "250.ark"}, {"path": work / "ten.ark"}),
        {"Kaldi's copy | shuffle | merge": Command(pipe, work)},
        10,
        prepare,
        [work / "250.ark"],
    )
