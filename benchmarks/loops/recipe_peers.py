"""The peers' side of the recipe suite."""

import io
import subprocess
import tempfile
import time
from pathlib import Path

import soundfile
import torch

torch.set_num_threads(1)


def augment(folder):
    import lhotse
    from lhotse import dataset

    speech, rooms, noises = (
        lhotse.load_manifest(f"{folder}/{name}.jsonl") for name in ("speech", "rooms", "noises")
    )
    steps = [
        dataset.PerturbSpeed([0.9, 1.1], p=2 / 3),
        dataset.ReverbWithImpulseResponse([cut.recording for cut in rooms], p=0.5),
        dataset.CutMix(noises, snr=(10, 20), p=0.5, pad_to_longest=False, random_mix_offset=True),
    ]
    features = dataset.OnTheFlyFeatures(lhotse.Fbank(lhotse.FbankConfig(num_mel_bins=80, dither=0.0)))
    masks = dataset.SpecAugment(time_warp_factor=None, num_frame_masks=2, p=1)

    class Recipe(torch.utils.data.Dataset):
        def __getitem__(self, cuts):
            for step in steps:
                cuts = step(cuts)
            return masks(features(cuts)[0])

    buckets = 10 if len(speech) > 100 else 2
    sampler = dataset.DynamicBucketingSampler(speech, max_duration=200, num_buckets=buckets, shuffle=True)
    return {
        "work": sum(map(len, torch.utils.data.DataLoader(Recipe(), None, sampler=sampler, num_workers=2)))
    }


def whisper(folder):
    """Making the Arrow copy of the Parquet file is not counted."""
    import datasets
    from transformers import WhisperFeatureExtractor

    extractor = WhisperFeatureExtractor(80)

    def features(rows):
        signals = [soundfile.read(io.BytesIO(row["audio"]["bytes"]), dtype="float32")[0] for row in rows]
        return extractor(signals, sampling_rate=16000, return_tensors="pt").input_features

    with tempfile.TemporaryDirectory() as cache:
        rows = datasets.Dataset.from_parquet(f"{folder}/speech.parquet", cache_dir=cache)
        rows, start = rows.cast_column("audio", datasets.Audio(decode=False)), time.perf_counter()
        loader = torch.utils.data.DataLoader(rows, 16, shuffle=True, collate_fn=features, num_workers=2)
        return {"work": sum(map(len, loader)), "seconds": time.perf_counter() - start}


def mfcc(folder):
    """Two processes, with half of the list each. Their features are thrown away, not batched."""
    lines = [f"{path.stem} {path}\n" for path in sorted(Path(folder, "wav").iterdir())]
    command = ["compute-mfcc-feats", "--dither=0", "scp:-", "ark:/dev/null"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    processes = [subprocess.Popen(command, **pipes) for _ in range(2)]
    for half, process in enumerate(processes):
        with process.stdin:
            process.stdin.writelines(lines[half::2])
    if any([process.wait() for process in processes]):  # noqa: C419 - waits for both
        raise RuntimeError("compute-mfcc-feats failed")
    return {"work": len(lines)}
