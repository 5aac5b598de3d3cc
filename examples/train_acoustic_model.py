"""Train a small frame classifier on Kaldi features and alignments.

    python train_acoustic_model.py scp:data/train/feats.scp 'ark:exp/tri/ali.*.gz' --model exp/tri/final.mdl

Stop it at any time and run it again: it goes on from its checkpoint, and ends with the same weights.
"""

import argparse
from pathlib import Path

import torch

import stoker as st


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("features", help="a Kaldi table of matrices")
    parser.add_argument("alignments", help="a Kaldi table of pdfs, or of transition ids with --model")
    parser.add_argument("--model", help="the transition model that made the alignments")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--checkpoint", type=Path, default=Path("acoustic_model.pt"))
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--stop-after", type=int, metavar="STEPS", help="stop early, as a killed job would")
    return parser.parse_args()


def main():
    args = parse_arguments()
    labels = st.read_kaldi(args.alignments, pdfs_from=args.model)
    corpus = st.join(feats=st.read_kaldi(args.features), labels=labels)
    corpus = corpus.transform(feats=[st.transforms.Cmvn(variance=True), st.transforms.Context(5, 5)])
    reader = st.Reader(corpus, st.Frames(256), seed=0, to="torch")

    [inputs] = corpus.streams["feats"].shape
    classes = corpus.streams["labels"].classes or 1 + max(record["data"].max(initial=0) for record in labels)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(inputs, 256), torch.nn.ReLU(), torch.nn.Linear(256, classes))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    parts = {"model": model, "optimizer": optimizer, "reader": reader}
    if args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint).items():
            parts[name].load_state_dict(state)

    def save():
        partial = args.checkpoint.with_suffix(".partial")
        torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
        partial.replace(args.checkpoint)

    steps = 0
    for epoch in range(reader.epoch, args.epochs):
        total = 0.0
        for batch in reader:
            loss = torch.nn.functional.cross_entropy(model(batch["feats"].data.float()), batch["labels"].data)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            steps, total = steps + 1, total + loss.item()
            if steps % args.save_every == 0:
                save()
            if steps == args.stop_after:
                return
        print(f"epoch {epoch}: loss {total / reader.stats.batches:.3f}")
    save()


if __name__ == "__main__":
    main()
