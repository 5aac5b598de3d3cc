"""The chain objective and its gradient, beside Kaldi's code for the CPU. Each contender has both cores."""

import subprocess

import numpy as np

from benchmarks.chain_corpus import lattice, matrix, supervision, vector_graph
from benchmarks.harness import KALDI, Call, Job, once

EGS, FRAMES, PHONES, STATES, FOLLOWERS = 64, 50, 1500, 10_000, 11
PREPARE = f"""
nnet3-init config model.raw
nnet3-chain-get-egs --num-frames={3 * FRAMES} --frame-subsampling-factor=3 ark:feats ark:supervision ark:egs
nnet3-chain-copy-egs ark:egs ark:0.egs ark:1.egs
for half in 0 1; do nnet3-chain-merge-egs --minibatch-size={EGS // 2} ark:$half.egs ark:$half.merged; done
"""


def denominator_arcs(rng):
    """Return each state's arcs (label, cost, target): a loop, and ways into a state by one of three pdfs."""
    entries, states = 2 * rng.randint(PHONES, size=(STATES, 3)) + 1, []
    for state in range(STATES):
        targets = rng.randint(STATES, size=FOLLOWERS).tolist()
        arcs = [(int(entries[target, state % 3]), rng.uniform(2, 4), target) for target in targets]
        states.append(sorted([*arcs, (2 * (state % PHONES) + 2, 0.7, state)]))
    return states


def write_data(folder):
    rng, pdfs = np.random.RandomState(0), 2 * PHONES
    (folder / "den.fst").write_bytes(vector_graph(denominator_arcs(rng)))
    tables = {
        "feats": [matrix(rng.normal(size=(3 * FRAMES, 4))) for _ in range(EGS)],
        "supervision": [supervision(lattice(rng, FRAMES, PHONES), FRAMES, pdfs) for _ in range(EGS)],
    }
    for name, records in tables.items():
        (folder / name).write_bytes(b"".join(b"u%02d \0B%s" % item for item in enumerate(records)))
    (folder / "config").write_text(
        "input-node name=input dim=4\n"
        f"component name=a type=AffineComponent input-dim=4 output-dim={pdfs}\n"
        "component-node name=a component=a input=input\n"
        "output-node name=output input=a\n"
    )
    subprocess.run(
        ["/bin/sh", "-ec", PREPARE], cwd=folder, env={"PATH": KALDI}, check=True, capture_output=True
    )


def jobs(work):
    def call(function):
        return Call("chain.py", function, {"folder": work, "steps": 2}, {"folder": work, "steps": 0})

    title = f"2 chain steps on {EGS} x {FRAMES} frames, with {STATES * (FOLLOWERS + 1):,} denominator arcs"
    peers = {"nnet3-chain-train, 2 processes": call("kaldi")}
    yield Job("objective", title, call("stoker"), peers, 2, lambda: once(work, write_data))
