"""One epoch over tar shards, in batches of about `frames` padded frames."""

import contextlib
import io
import random
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

SERVER = Path(__file__).parents[2] / "tests/shards/servers.py"


@contextlib.contextmanager
def located(folder, delay):
    """Give the shards' paths or, with a delay, their URLs on a server that adds it to each request."""
    names = sorted(path.name for path in Path(folder).glob("*.tar*"))
    if delay is None:
        yield [f"{folder}/{name}" for name in names]
        return
    command = [sys.executable, SERVER, folder, str(delay)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        url = server.stdout.readline().strip()
        yield [f"{url}/{name}" for name in names]


def timed(batches, start):
    first, records = None, 0
    for texts in batches:
        first = first or time.perf_counter() - start
        records += len(texts)
    return {"seconds": time.perf_counter() - start, "first_batch": round(first, 3), "work": records}


def with_stoker(folder, field, frames, delay=None):
    import stoker as st

    with located(folder, delay) as shards:
        start = time.perf_counter()
        reader = st.Reader(st.read_webdataset(shards), st.Buckets(max_frames=frames, by=field), to="torch")
        return timed((batch["txt"].data for batch in reader), start)


def _flac(key, data):
    import soundfile

    return soundfile.read(io.BytesIO(data), dtype="float32")[0] if key.endswith(".flac") else None


def with_speechbrain(folder, field, frames, delay=None):
    import torch
    import webdataset
    from speechbrain.dataio.iterators import dynamic_bucketed_batch

    batching = partial(dynamic_bucketed_batch, len_key=field, sampler_kwargs={"target_batch_numel": frames})
    with located(folder, delay) as shards:
        start = time.perf_counter()
        dataset = webdataset.WebDataset(shards, shardshuffle=False).decode(_flac).compose(batching)
        loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2 * (len(shards) > 1))
        return timed((batch["txt"] for batch in loader), start)


def bucket(module, items, target, unit):
    batching = __import__(module, fromlist=["_"]).dynamic_bucketed_batch
    rng = random.Random(0)
    samples = [{"n": rng.randint(100, 2400) * unit} for _ in range(items)]
    options = {"target_batch_numel": target * unit, "randint_generator": rng.randint}
    start = time.perf_counter()
    count = sum(1 for _ in batching(samples, "n", None, collate_fn=list, sampler_kwargs=options))
    return {"seconds": time.perf_counter() - start, "work": count}
