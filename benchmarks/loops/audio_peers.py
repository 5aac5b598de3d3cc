"""The peers' side of the audio suite. Each makes batches of about 200 s, in PyTorch workers."""

import json
import subprocess
from pathlib import Path

import lhotse
import soundfile
import torch
from lhotse.dataset import AudioSamples, DynamicBucketingSampler, OnTheFlyFeatures, SimpleCutSampler

torch.set_num_threads(1)


class Inputs(torch.utils.data.Dataset):
    def __init__(self, strategy):
        self.strategy = strategy

    def __getitem__(self, cuts):
        return self.strategy(cuts)


def lhotse_batches(folder, step, workers):
    cuts = lhotse.load_manifest(f"{folder}/cuts.jsonl")
    cuts = cuts.resample(8000).to_eager() if step == "resample" else cuts
    strategy = AudioSamples()
    if step == "fbank":
        strategy = OnTheFlyFeatures(lhotse.Fbank(lhotse.FbankConfig(num_mel_bins=80, dither=0.0)))
    if len(cuts) > 100:
        sampler = DynamicBucketingSampler(cuts, max_duration=200, num_buckets=10, shuffle=True)
    else:
        sampler = SimpleCutSampler(cuts, max_duration=200, shuffle=True)
    loader = torch.utils.data.DataLoader(Inputs(strategy), None, sampler=sampler, num_workers=workers)
    return {"work": sum(len(lengths) for _, lengths in loader)}


class Utterances(torch.utils.data.Dataset):
    def __init__(self, cuts, step):
        self.cuts, self.step = cuts, step

    def __getitem__(self, i):
        cut = self.cuts[i]
        path, rate = cut["recording"]["sources"][0]["source"], cut["recording"]["sampling_rate"]
        samples, _ = soundfile.read(
            path, round(cut["duration"] * rate), round(cut["start"] * rate), dtype="float32"
        )
        if self.step == "resample":
            import torchaudio

            return torchaudio.functional.resample(torch.from_numpy(samples), rate, 8000)
        return torch.from_numpy(samples)


def padded(signals):
    return torch.nn.utils.rnn.pad_sequence(signals, batch_first=True)


def soundfile_batches(folder, step, workers):
    """The least that a hand-written loader does: the manifest sorted by length and cut into batches of 16."""
    cuts = [json.loads(line) for line in Path(folder, "cuts.jsonl").read_text().splitlines()]
    cuts.sort(key=lambda cut: cut["duration"])
    loader = torch.utils.data.DataLoader(
        Utterances(cuts, step), 16, sampler=range(len(cuts)), collate_fn=padded, num_workers=workers
    )
    return {"work": sum(len(batch) for batch in loader)}


def kaldi_features(folder, step, kaldi):
    """Two processes, with half of the list each. Their features are thrown away, not batched."""
    lines = Path(folder, "wav.scp").read_text().splitlines(keepends=True)
    options = ["--dither=0", "--num-mel-bins=80", "--snip-edges=false", "scp:-", "ark:/dev/null"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    processes = [subprocess.Popen([f"{kaldi}/compute-fbank-feats", *options], **pipes) for _ in range(2)]
    for half, process in enumerate(processes):
        with process.stdin:
            process.stdin.writelines(lines[half::2])
    if any([process.wait() for process in processes]):  # noqa: C419 - waits for both
        raise RuntimeError("compute-fbank-feats failed")
    return {"work": len(lines)}
