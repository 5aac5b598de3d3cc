"""Train a small CTC model from audio in several languages, with one output layer for each.

    apt-get install asterisk-core-sounds-{en,es,fr,it,ru} asterisk-core-sounds-{en,es,fr,it,ru}-wav
    python examples/train_multilingual_ctc.py

That trains on Asterisk's telephone prompts. For your own speech, give a NeMo manifest for each language:

    python examples/train_multilingual_ctc.py en=english.jsonl cy=welsh.jsonl
"""

import argparse
import gzip
import json
import re
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch import nn

import stoker as st
from stoker.transforms import Cmvn, Fbank, Resample, SpecAugment, SpeedPerturb

RATE, BINS, STRIDE = 8000, 40, 3


def asterisk_manifests(folder):
    """Write a manifest for each language of the prompts that is installed."""
    manifests = {}
    for transcripts in sorted(Path("/usr/share/doc").glob("asterisk-core-sounds-??/core-sounds-*.txt.gz")):
        language, lines = transcripts.parent.name[-2:], []
        with gzip.open(transcripts, "rt", encoding="utf-8-sig") as file:
            for name, text in re.findall(r"^([\w/-]+): *(.+)$", file.read(), re.MULTILINE):
                audio = Path("/usr/share/asterisk/sounds", language, f"{name}.wav")
                if audio.exists() and not re.search(r"[\d\[(<]", text):  # Not tones, remarks or numerals.
                    lines.append(json.dumps({"audio_filepath": str(audio), "text": text}) + "\n")
        if lines:
            manifests[language] = Path(folder, f"{language}.jsonl")
            manifests[language].write_text("".join(lines))
    return manifests


def spelling(text):
    return " ".join(re.findall(r"[\w']+", text.lower()))


def read_language(manifest):
    """Return the corpus with its text as class numbers, and the number of classes. Class 0 is CTC's blank."""
    lines = Path(manifest).read_text(encoding="utf-8-sig").split("\n")
    letters = {letter for line in lines if line.strip() for letter in spelling(json.loads(line)["text"])}
    classes = {letter: number for number, letter in enumerate(sorted(letters), 1)}

    def tokens(text, rng):
        return np.array([classes[letter] for letter in spelling(text)], np.int64)

    return st.read_audio(manifest, fields=["text"], channel="mean").transform(text=tokens), len(classes) + 1


class Model(nn.Module):
    def __init__(self, classes, width=128):
        super().__init__()
        self.front = nn.Conv1d(BINS, width, 5, STRIDE, padding=2)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(width, width, 5, padding="same", dilation=step), nn.BatchNorm1d(width), nn.ReLU()
            )
            for step in (1, 2, 3)
        )
        self.norm = nn.LayerNorm(width)
        self.languages = list(classes)
        self.outputs = nn.ModuleList(nn.Linear(width, count) for count in classes.values())

    def forward(self, feats, language):
        hidden = self.front(feats.transpose(1, 2))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        output = self.outputs[self.languages.index(language)]
        return output(self.norm(hidden.permute(2, 0, 1))).log_softmax(-1)


def train(manifests, epochs):
    """Return the mean loss for each letter, by language, for each epoch."""
    corpora, classes = {}, {}
    for language, manifest in manifests.items():
        corpora[language], classes[language] = read_language(manifest)
    steps = [
        Resample(RATE),
        SpeedPerturb(),
        Fbank(BINS),
        Cmvn(variance=True),
        SpecAugment(max_bins=5, max_frames=10),
    ]
    corpus = st.mix(corpora, temperature=2, batches="separate").transform(audio=steps)
    corpus = corpus.filter(min_frames=10, max_frames=1500)
    reader = st.Reader(corpus, st.Buckets(max_seconds=30), to="torch")

    torch.manual_seed(0)
    model = Model(classes)
    optimizer, history = torch.optim.AdamW(model.parameters(), 2e-3), []
    for epoch in range(epochs):
        losses = defaultdict(list)
        for batch in reader:
            (feats, frames), (tokens, letters), language = batch["audio"], batch["text"], batch.corpus[0]
            scores, outputs = model(feats, language), (frames + STRIDE - 1) // STRIDE
            each = nn.functional.ctc_loss(
                scores, tokens, outputs, letters, reduction="none", zero_infinity=True
            )
            loss = (each * batch.weights).sum() / letters.sum().clamp(min=1)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 5)
            optimizer.step()
            losses[language].append(loss.item())
        history.append({language: float(np.mean(losses[language])) for language in sorted(losses)})
        print(f"epoch {epoch}:", *(f"{language} {loss:.3f} " for language, loss in history[-1].items()))
    return history


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpora", nargs="*", metavar="LANGUAGE=MANIFEST")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    if not all("=" in corpus for corpus in args.corpora):
        parser.error("name each manifest's language, as in en=english.jsonl")
    with tempfile.TemporaryDirectory() as folder:
        manifests = dict(corpus.split("=", 1) for corpus in args.corpora) or asterisk_manifests(folder)
        if not manifests:
            parser.error("give manifests, or install Asterisk's prompts as --help shows")
        train(manifests, args.epochs)


if __name__ == "__main__":
    main()
