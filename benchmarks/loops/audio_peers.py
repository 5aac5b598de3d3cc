"""The peers' side of the audio suite. Each makes batches of about 200 s, in PyTorch workers."""

import json
import subprocess
from pathlib import Path

import lhotse
import soundfile
import torch
from lhotse.dataset import (
    AudioSamples,
    DynamicBucketingSampler,
    IterableDatasetWrapper,
    PrecomputedFeatures,
)

torch.set_num_threads(1)


class Inputs(torch.utils.data.Dataset):
    def __init__(self, strategy):
        self.strategy = strategy

    def __getitem__(self, cuts):
        return self.strategy(cuts)


def write(form, source, folder):
    cuts = lhotse.load_manifest(f"{source}/cuts.jsonl")
    if form == "shar":
        Path(folder, "shar").mkdir()  # Lhotse would take the harness's marker for a field.
        cuts.to_shar(f"{folder}/shar", {"recording": "flac"}, shard_size=100)
    else:
        options = {"storage_type": lhotse.LilcomChunkyWriter, "progress_bar": False}
        cuts.compute_and_store_features(lhotse.Fbank(), f"{folder}/feats", **options).to_file(
            f"{folder}/cuts.jsonl"
        )


def workers_for(folder):
    return 0 if "-8x" in folder else 2  # The warm-up needs none.


def lhotse_batches(folder):
    if Path(folder, "cuts.jsonl").exists():
        cuts = lhotse.load_manifest(f"{folder}/cuts.jsonl")
        strategy = PrecomputedFeatures() if cuts[0].has_features else AudioSamples()
        sampler = DynamicBucketingSampler(
            cuts, max_duration=200, num_buckets=min(10, len(cuts) // 4), shuffle=True
        )
        dataset, options = Inputs(strategy), {"sampler": sampler}
    else:  # Shar is read inside the workers, each of which takes some shards.
        cuts = lhotse.CutSet.from_shar(
            in_dir=f"{folder}/shar", shuffle_shards=True, split_for_dataloading=True
        )
        sampler = DynamicBucketingSampler(
            cuts,
            max_duration=200,
            duration_bins=[9.6, 11.2, 12.8, 14.4],
            buffer_size=200,
            rank=0,
            world_size=1,
        )
        dataset, options = IterableDatasetWrapper(Inputs(AudioSamples()), sampler), {}
    loader = torch.utils.data.DataLoader(dataset, None, num_workers=workers_for(folder), **options)
    return {"work": sum(len(lengths) for _, lengths in loader)}


class Utterances(torch.utils.data.Dataset):
    def __init__(self, cuts):
        self.cuts = cuts

    def __getitem__(self, i):
        cut = self.cuts[i]
        path, rate = cut["recording"]["sources"][0]["source"], cut["recording"]["sampling_rate"]
        samples, _ = soundfile.read(
            path, round(cut["duration"] * rate), round(cut["start"] * rate), dtype="float32"
        )
        return torch.from_numpy(samples)


def padded(signals):
    return torch.nn.utils.rnn.pad_sequence(signals, batch_first=True)


def soundfile_batches(folder):
    """The least that a hand-written loader does: the manifest sorted by length and cut into batches of 16."""
    cuts = [json.loads(line) for line in Path(folder, "cuts.jsonl").read_text().splitlines()]
    cuts.sort(key=lambda cut: cut["duration"])
    loader = torch.utils.data.DataLoader(
        Utterances(cuts), 16, sampler=range(len(cuts)), collate_fn=padded, num_workers=workers_for(folder)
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
