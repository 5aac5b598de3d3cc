"""One epoch over tar shards, in batches of about `frames` padded frames."""

import contextlib
import io
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

SERVER = Path(__file__).parents[2] / "tests/shards/servers.py"


@contextlib.contextmanager
def located(folder, delay, names=None):
    """Give the shards' paths or, with a delay, their URLs on a server that adds it to each request."""
    names = names or sorted(path.name for path in Path(folder).glob("*.tar"))
    if delay is None:
        yield [f"{folder}/{name}" for name in names]
        return
    command = [sys.executable, SERVER, folder, str(delay)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        url = server.stdout.readline().strip()
        try:
            yield [f"{url}/{name}" for name in names]
        finally:
            server.terminate()  # Forked workers may still have its input open.


def timed(batches, start, ranks, records):
    """Shares differ a little in size, so one rank's time is scaled to an even share of the records."""
    first, count = None, 0
    for texts in batches:
        first = first or time.perf_counter() - start
        count += len(texts)
    result = {"seconds": time.perf_counter() - start, "first_batch": round(first, 3)}
    if ranks == 1:
        return {**result, "work": count}
    return {**result, "seconds": result["seconds"] * records / ranks / count}


def with_stoker(folder, field, frames, delay=None, ranks=1, records=None):
    import stoker as st

    with located(folder, delay) as shards:
        start = time.perf_counter()
        packer = st.Buckets(max_frames=frames, by=field)
        reader = st.Reader(st.read_webdataset(shards), packer, to="torch", rank=0, world_size=ranks)
        return timed((batch["txt"].data for batch in reader), start, ranks, records)


def _flac(key, data):
    import soundfile

    return soundfile.read(io.BytesIO(data), dtype="float32")[0] if key.endswith(".flac") else None


def with_speechbrain(folder, field, frames, delay=None, ranks=1, records=None):
    import torch
    import webdataset
    from speechbrain.dataio.iterators import dynamic_bucketed_batch

    batching = partial(dynamic_bucketed_batch, len_key=field, sampler_kwargs={"target_batch_numel": frames})
    with located(folder, delay) as shards:
        start = time.perf_counter()
        dataset = webdataset.WebDataset(shards[::ranks], shardshuffle=False).decode(_flac).compose(batching)
        loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2 * (len(shards) > 1))
        return timed((batch["txt"] for batch in loader), start, ranks, records)


def _collate(field, rows):
    import numpy as np
    import torch

    decode = partial(_flac, ".flac") if field == "flac" else lambda data: np.load(io.BytesIO(data))
    arrays = [torch.from_numpy(decode(row[field])) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(arrays, batch_first=True), [row["txt"] for row in rows]


def with_mosaic(folder, field, frames, delay, ranks=1, records=None):
    """It has no client for plain HTTP, so the server stands for S3. Its batches have a fixed size."""
    import streaming
    import torch

    folder = Path(folder)
    with located(folder.parent, delay, [folder.name]) as [url], tempfile.TemporaryDirectory() as local:
        os.environ.update(S3_ENDPOINT_URL=url.rpartition("/")[0], AWS_EC2_METADATA_DISABLED="true")
        os.environ.update(AWS_ACCESS_KEY_ID="none", AWS_SECRET_ACCESS_KEY="none")
        shutil.copy(folder / "index.json", local)  # Or the workers inherit the connection that fetched it.
        start = time.perf_counter()
        dataset = streaming.StreamingDataset(
            remote=f"s3://{folder.name}", local=local, shuffle=True, batch_size=16
        )
        loader = torch.utils.data.DataLoader(dataset, 16, num_workers=2, collate_fn=partial(_collate, field))
        return timed((texts for _, texts in loader), start, ranks, records)


def write_mosaic(shards, folder):
    import tarfile

    import streaming

    def rows():
        for path in sorted(Path(shards).glob("*.tar")):
            with tarfile.open(path) as tar:
                members = [(member.name.split(".")[1], tar.extractfile(member).read()) for member in tar]
            yield from map(dict, zip(members[::2], members[1::2], strict=True))

    with streaming.MDSWriter(
        out=folder, columns=dict.fromkeys(next(rows()), "bytes"), size_limit="32mb"
    ) as writer:
        for row in rows():
            writer.write(row)


def bucket(module, items, target):
    batching = __import__(module, fromlist=["_"]).dynamic_bucketed_batch
    rng = random.Random(0)
    samples = [{"n": rng.randint(100, 2400)} for _ in range(items)]
    options = {"target_batch_numel": target, "randint_generator": rng.randint}
    start = time.perf_counter()
    count = sum(1 for _ in batching(samples, "n", None, collate_fn=list, sampler_kwargs=options))
    return {"seconds": time.perf_counter() - start, "work": count}


if __name__ == "__main__":
    write_mosaic(*sys.argv[1:])
