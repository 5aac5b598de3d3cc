"""Seeded runs of dynamic batching. As a script, it pickles what the real SpeechBrain gives for them."""

import pickle
import random
import sys

import numpy as np

BATCHING_CASES, PADDING_CASES = 600, 200


def batching(module, seed):
    """Return the batches, and how many samples had been read when each came."""
    rng = random.Random(seed)
    draw = rng.choice(
        [
            lambda: rng.randint(1, 12),
            lambda: rng.randint(1, 100),
            lambda: rng.uniform(0.5, 100),
            lambda: rng.randint(1, 12) / 10,  # Ties and limits that only rounding decides.
            lambda: rng.choice([1, 2, 0.1, 0.7, 1.1]),
            lambda: np.float32(rng.randint(1, 12) / 10),
            lambda: np.int64(rng.randint(1, 30)),
        ]
    )
    lengths = [draw() for _ in range(rng.choice([1, 7, 60, 300]))]
    top, read = float(max(lengths)), []
    options = {
        "target_batch_numel": top * rng.choice([0.5, 2, 5, 40]),
        "max_batch_size": rng.choice([None, None, 1, 3, 16]),
        "max_batch_numel": rng.choice([None, top * 1.01, top * 4]),
        "max_padding_ratio": rng.choice([None, 0.0, 0.05, 0.1, 0.2, 0.25, 0.3, 0.5]),
        "randint_generator": random.Random(seed).randint,
    }
    sampler = {"sampler_kwargs": options}
    if seed % 10 == 0:
        sampler = {"sampler_fn": lambda buffer: rng.sample(range(len(buffer)), min(len(buffer), 3))}
    batches = module.dynamic_bucketed_batch(
        (read.append(i) or {"id": i, "n": length} for i, length in enumerate(lengths)),
        len_key="n",
        len_fn=None,
        min_sample_len=rng.choice([None, None, rng.choice(lengths)]),
        max_sample_len=rng.choice([None, None, rng.choice(lengths)]),
        buffersize=rng.choice([1, 4, 32, 128, 1024, 0, None]),
        collate_fn=lambda samples: [sample["id"] for sample in samples],
        drop_end=rng.random() < 0.2,
        **sampler,
    )
    return [(batch, len(read)) for batch in batches]


def padding(module, seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    examples = [
        {
            "id": f"u{i}",
            "audio.npy": numbers.random((rng.randint(1, 9), 3)).astype(rng.choice(["f4", "f4", "f8"])),
            "tokens": numbers.integers(0, 99, rng.randint(1, 3)),
            "same": numbers.random(2),
            "count": i,
            "score": rng.random(),
            "flag": rng.random() < 0.5,
            "pair": (numbers.random(2), "x"),
            "nested": {"a": numbers.random(1)},
            "raw": b"bytes",
        }
        for i in range(rng.randint(1, 5))
    ]
    convert = rng.random() < 0.8
    batch = module.PaddedBatch(
        examples,
        padded_keys=rng.choice([None, ["audio.npy"], []]) if convert else None,
        padding_kwargs=rng.choice([None, {"value": 7}]),
        per_key_padding_kwargs=rng.choice([None, {"tokens": {"value": -1}}, {"audio.npy": {}}]),
        apply_default_convert=convert,
        nonpadded_stack=rng.random() < 0.8,
    )
    return len(batch), plain(list(batch))


def plain(value):
    if hasattr(value, "dtype"):
        return str(value.dtype), tuple(value.shape), value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return (
        (type(value).__name__, [plain(item) for item in value]) if isinstance(value, list | tuple) else value
    )


if __name__ == "__main__":
    from speechbrain.dataio import iterators

    results = (
        [batching(iterators, seed) for seed in range(BATCHING_CASES)],
        [padding(iterators, seed) for seed in range(PADDING_CASES)],
    )
    with open(sys.argv[1], "wb") as file:
        pickle.dump(results, file)
