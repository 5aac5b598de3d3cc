"""Train a small TDNN with the chain objective, and write its output for Kaldi's decoders.

    python train_chain.py exp/chain/egs exp/chain/den.fst --decode scp:data/test/feats.scp ark:loglikes.ark
    latgen-faster-mapped --acoustic-scale=1 exp/chain/0.trans_mdl graph/HCLG.fst ark:loglikes.ark ark:lattices

The features to decode must be normalized as those in the egs were: see `cmvn_opts` there.
"""

import argparse

import torch
from torch import nn

import stoker as st

SUBSAMPLING = 3
CONTEXT = 11  # Input frames on either side: one for each of the first two layers, and three for the others.


class Tdnn(nn.Module):
    def __init__(self, features, pdfs, width):
        super().__init__()
        layers = [nn.BatchNorm1d(features)]
        for inputs, stride in [(features, 1), (width, SUBSAMPLING), (width, 1), (width, 1), (width, 1)]:
            layers += [nn.Conv1d(inputs, width, 3, stride), nn.ReLU(), nn.BatchNorm1d(width)]
        self.layers = nn.Sequential(*layers)
        self.chain, self.xent = nn.Linear(width, pdfs), nn.Linear(width, pdfs)

    def forward(self, frames):
        hidden = self.layers(frames.mT).mT
        return self.chain(hidden), self.xent(hidden)


def inputs_of(batch):
    """Return the rows of the egs that the network needs, since they may have more context."""
    egs = batch["output"].data
    first, frames = int(egs.left_contexts[0]) - CONTEXT, int(egs.frames[0])
    return batch["input"].data[:, first : first + (frames - 1) * SUBSAMPLING + 1 + 2 * CONTEXT]


@torch.no_grad()
def evaluate(model, reader, denominator):
    """Return the objective for each frame, as nnet3-chain-compute-prob prints it."""
    total = frames = 0
    for batch in reader:
        egs = batch["output"].data
        total += st.chain.objective(model(inputs_of(batch))[0], egs, denominator).sum()
        frames += (egs.weights * egs.frames).sum()
    return float(total / frames)


@torch.no_grad()
def decode(model, features, wspecifier, device):
    source = st.read_kaldi(features)
    with st.write_kaldi(wspecifier) as writer:
        for batch in st.Reader(source, st.Sequences(16), shuffle=False, to="torch", device=device):
            data, lengths = batch["data"]
            # As in Kaldi, an utterance's first and last frames stand in for the context that it lacks.
            rows = torch.arange(-CONTEXT, data.shape[1] + CONTEXT, device=device)
            rows = rows.minimum(lengths.to(device)[:, None] - 1).clamp(min=0)
            outputs, _ = model(data.float().take_along_dim(rows[:, :, None], 1))
            writer.write(batch.ids, outputs, (lengths + SUBSAMPLING - 1) // SUBSAMPLING)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("egs", help="a directory of chain egs")
    parser.add_argument("denominator", help="the den.fst that goes with them")
    parser.add_argument("--decode", nargs=2, metavar=("FEATURES", "OUTPUT"), help="two Kaldi tables")
    parser.add_argument("--epochs", type=int, default=9)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(arguments)

    packer, hand_over = st.Sequences(args.batch_size), {"to": "torch", "device": args.device}
    egs = st.read_egs(args.egs, frame_shifts=range(SUBSAMPLING))
    train = st.Reader(egs, packer, **hand_over)
    valid = st.Reader(st.read_egs(args.egs, subset="valid_diagnostic"), packer, shuffle=False, **hand_over)
    denominator = st.chain.Denominator(args.denominator)

    first = egs[0]["output"].unpack()
    left, frames = first.left_contexts[0], (first.frames[0] - 1) * SUBSAMPLING + 1
    if first.subsampling[0] != SUBSAMPLING or min(left, len(egs[0]["input"]) - left - frames) < CONTEXT:
        parser.error(f"this network needs a subsampling factor of 3, and {CONTEXT + 1} frames of context")
    torch.manual_seed(0)
    model = Tdnn(*egs.streams["input"].shape, int(first.label_dims[0]), args.width).to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    for epoch in range(args.epochs):
        model.train()
        for batch in train:
            outputs, xent = model(inputs_of(batch))
            loss = st.chain.loss(
                outputs,
                batch["output"].data,
                denominator,
                xent_outputs=xent,
                l2_regularize=5e-5,
                leaky_hmm=0.1,
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        model.eval()
        print(f"epoch {epoch}: validation objective {evaluate(model, valid, denominator):.3f}")
    if args.decode:
        decode(model.eval(), *args.decode, args.device)


if __name__ == "__main__":
    main()
