"""Train a frame classifier on several processes, and go on from the last checkpoint after any interruption.

    torchrun --nproc-per-node 3 examples/train_distributed.py run/checkpoint.pt

Kill it, and start it again with the same or another number of processes. The model has then still been trained
on each record once in each epoch. It uses a GPU for each process if there are any.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

# An optimizer would import this later. It would then keep the process group's threads, which can abort the exit.
import torch.distributed.nn
from torch import nn

import stoker as st

BINS, CLASSES = 20, 10


def made_up_corpus(records, seed):
    """Stands in for `st.join(feats=st.read_kaldi(...), labels=st.read_kaldi(...))`."""
    rng = np.random.default_rng(seed)
    labels = [rng.integers(CLASSES, size=length) for length in rng.integers(20, 200, records)]
    feats = [np.float32(3 * np.eye(BINS)[each] + rng.normal(size=(len(each), BINS))) for each in labels]
    return st.from_arrays(feats=feats, labels=labels)


def save(path, parts):
    """Replace the checkpoint in one step, so that a kill leaves either the old one or the new."""
    if dist.get_rank() == 0:  # One rank's position holds for all.
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({name: part.state_dict() for name, part in parts.items()}, f"{path}.part")
        os.replace(f"{path}.part", path)


def summed_loss(model, batch):
    """Return the loss summed over the real frames, and their number. Both are 0 for an empty batch."""
    (feats, lengths), labels = batch["feats"], batch["labels"].data
    loss = nn.functional.cross_entropy(model(feats).flatten(0, -2), labels.flatten(), reduction="sum")
    return loss, lengths.sum()


@torch.no_grad()
def evaluate(model, reader, device):
    """Return the mean loss. Ranks may take unequal steps, so they talk only at the end."""
    totals = torch.zeros(2, dtype=torch.float64, device=device)
    for batch in reader:
        totals += torch.stack(summed_loss(model, batch))
    dist.all_reduce(totals)
    return float(totals[0] / totals[1])


def train(reader, held_out, checkpoint, *, epochs, save_every, device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(BINS, 64), nn.ReLU(), nn.Linear(64, CLASSES)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    parts = {"model": model, "optimizer": optimizer, "reader": reader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location="cpu").items():
            parts[name].load_state_dict(state)
    parallel = nn.parallel.DistributedDataParallel(model)

    for epoch in range(reader.epoch, epochs):
        for step, batch in enumerate(reader, 1):
            loss, frames = summed_loss(parallel, batch)
            dist.all_reduce(frames)  # Every frame weighs the same, however many its rank has.
            optimizer.zero_grad()
            (loss * dist.get_world_size() / frames.clamp(min=1)).backward()
            optimizer.step()
            if step % save_every == 0:
                save(checkpoint, parts)
        save(checkpoint, parts)
        loss = evaluate(model, held_out, device)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: held-out loss {loss:.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun, as --help shows")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")

    corpus = st.mix({"read": made_up_corpus(900, 0), "spoken": made_up_corpus(300, 1)}, temperature=2)
    packer, options = st.Buckets(max_frames=1000), {"to": "torch", "device": device}
    reader = st.Reader(corpus, packer, **options)
    held_out = st.Reader(made_up_corpus(50, 2), packer, shuffle=False, remainder="uneven", **options)
    train(reader, held_out, args.checkpoint, epochs=args.epochs, save_every=args.save_every, device=device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
