"""The egs commands and `read_egs`, beside Kaldi's programs, on 150-frame 40-dimensional chain egs."""

import subprocess
from functools import partial

import numpy as np

from benchmarks.harness import KALDI, STOKER, Call, Command, Job, once

DISTINCT, PDFS = 500, 3000
SIZES_MB = {"14": 14, "115": 115, "140": 140, "312": 312}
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

    def kaldi(*arguments):
        subprocess.run(
            [KALDI / "nnet3-chain-copy-egs", *arguments], cwd=folder, check=True, capture_output=True
        )

    stoker.egs.write(f"ark:{folder}/seed.ark", seeded_egs())
    kaldi("ark:seed.ark", "ark,scp:distinct.ark,distinct.scp")
    places = [line.split()[1] for line in (folder / "distinct.scp").read_text().splitlines()]
    eg_bytes = (folder / "distinct.ark").stat().st_size / DISTINCT
    for name, count in {
        "10-egs": 10,
        **{name: int(mb * 1e6 / eg_bytes) for name, mb in SIZES_MB.items()},
    }.items():
        keys = [f"speaker{i % 997:03}-utterance{i:06}-150" for i in range(count)]
        (folder / "list").write_text("".join(f"{key} {places[i % DISTINCT]}\n" for i, key in enumerate(keys)))
        kaldi("scp:list", f"ark,scp:{name}.ark,{name}.scp")
        (folder / f"{name}.weights").write_text(
            "".join(f"{key} 0.{3 + i % 2}\n" for i, key in enumerate(keys))
        )
        (folder / f"{name}.outputs").write_text(
            "".join(f"{key} output-{i % 2}\n" for i, key in enumerate(keys))
        )
    kaldi("ark:14.ark", "ark,t:14.txt")
    subprocess.run(f"cat {' '.join(['14.txt'] * 10)} > 140.txt", shell=True, cwd=folder, check=True)
    subprocess.run([STOKER, "egs", "link", folder / "bin"], check=True, capture_output=True)


def jobs(work):
    prepare = partial(once, work, make)

    def job(name, title, command, target):
        ours = Command(f"PATH=$PWD/bin:$PATH; {command}", work)
        return Job(name, title, ours, {"Kaldi": Command(command, work)}, target, prepare)

    copy, shuffle, merge = (f"nnet3-chain-{name}-egs" for name in ("copy", "shuffle", "merge"))
    three = " ".join(f"ark:{OUT}/{i}.ark" for i in (1, 2, 3))
    one, text = f"ark:{OUT}/out.ark", f"ark,t:{OUT}/out.txt"
    pipe = (
        f"{copy} --frame-shift=1 ark:115.ark ark:- | {shuffle} --buffer-size=5000 ark:- ark:- | "
        f"{merge} --minibatch-size=64 ark:-"
    )
    tables = "--weights=ark:312.weights --outputs=ark:312.outputs"
    yield job("split", "Split 312 MB three ways", f"{copy} ark:312.ark {three}", 4)
    yield job("shuffle", "Shuffle 312 MB", f"{shuffle} ark:312.ark {one}", 4)
    yield job("shift", "Split 312 MB with --frame-shift", f"{copy} --frame-shift=1 ark:312.ark {three}", 3)
    yield job(
        "weights", "312 MB from an scp with --weights, --outputs", f"{copy} {tables} scp:312.scp {three}", 3
    )
    yield job("to-text", "14 MB to text", f"{copy} ark:14.ark {text}", 2)
    yield job("from-text", "The same from text", f"{copy} ark:14.txt {one}", 2)
    yield job("large-to-text", "140 MB to text", f"{copy} ark:140.ark {text}", 4)
    yield job("large-from-text", "The same from text", f"{copy} ark:140.txt {one}", 4)
    yield job("merge", "Merge 115 MB", f"{merge} --minibatch-size=64 ark:115.ark {one}", 2)
    yield job("pipe", "copy | shuffle | merge on 115 MB", f"{pipe} {one}", 2)
    yield job("subset", "A subset of 312 MB", f"nnet3-chain-subset-egs ark:312.ark {one}", 2)
    yield job("context", "Trim the context of 115 MB", f"{copy} --left-context=10 ark:115.ark {one}", 2)
    yield job("ten", "Copy 10 egs", f"{copy} ark:10-egs.ark {one}", 0.25)
    yield Job(
        "batches",
        "115 MB through read_egs into batches of 64",
        Call("egs.py", "batches", {"path": work / "115.ark"}, {"path": work / "10-egs.ark"}),
        {"Kaldi's copy | shuffle | merge": Command(f"{pipe} ark:/dev/null", work)},
        10,
        prepare,
        [work / "115.ark"],
    )
