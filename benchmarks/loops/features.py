"""One epoch of Kaldi's features through a transform, as PyTorch tensors."""

import os
import subprocess
from pathlib import Path

import stoker as st
from stoker.transforms import Cmvn, Context

STEPS = {"context": Context(5, 5), "cmvn": Cmvn(variance=True)}


def stoker_kaldi(folder, transform):
    source = st.read_kaldi(f"{folder}/fm.scp").transform(data=STEPS[transform])
    reader = st.Reader(source, st.Buckets(max_frames=20_000), to="torch")
    return {"work": sum(int(batch["data"].lengths.sum()) for batch in reader)}


def kaldi(folder, command, tools):
    """The output goes through a pipe, as it must to reach a trainer, but is not parsed or batched."""
    halves = [f"{command.replace('FEATS', f'scp:{half}.scp')} | cat > /dev/null" for half in (0, 1)]
    options = {"cwd": folder, "env": {"PATH": f"{tools}:{os.defpath}"}, "stderr": subprocess.DEVNULL}
    processes = [subprocess.Popen(["bash", "-o", "pipefail", "-c", half], **options) for half in halves]
    if {process.wait() for process in processes} != {0}:
        raise RuntimeError(f"{command} failed")
    return {"work": sum(map(int, Path(folder, "utt2num_frames").read_text().split()[1::2]))}
