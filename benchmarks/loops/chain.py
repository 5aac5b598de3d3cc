"""Both sides of the chain suite. Neither counts its start, or a first step. The network is one small layer."""

import subprocess
import time

import torch

import stoker as st


def stoker(folder, steps):
    denominator = st.chain.Denominator(f"{folder}/den.fst")
    [batch] = st.Reader(st.read_egs(f"{folder}/egs"), st.Sequences(64), to="torch")
    egs, model, ends = batch["output"].data, torch.nn.Linear(4, denominator.pdfs), []
    for _ in range(1 + steps):
        st.chain.loss(model(batch["input"].data[:, ::3]), egs, denominator).backward()
        ends.append(time.perf_counter())
    return {"seconds": ends[-1] - ends[0], "work": steps}


def kaldi(folder, steps):
    """Each process takes half of every minibatch."""

    def train(count):
        start, processes = time.perf_counter(), []
        for half in (0, 1):
            egs = "ark:cat " + f"{half}.merged " * count + "|"
            command = ["nnet3-chain-train", "--use-gpu=no", "model.raw", "den.fst", egs, "/dev/null"]
            processes.append(subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL))
        if any([process.wait() for process in processes]):  # noqa: C419 - waits for both
            raise RuntimeError("nnet3-chain-train failed")
        return time.perf_counter() - start

    return {"seconds": train(1 + steps) - train(1), "work": steps} if steps else {}
