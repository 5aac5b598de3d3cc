"""What a rank pays for its share of a large corpus, and whether the order by blocks trains as well."""

import json
import os
import runpy
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import stoker as st


def mixed(table):
    small = st.read_kaldi(Path(table).parent.with_name("100000") / "a.ark")
    return st.mix({"large": st.read_kaldi(table), "small": small}, temperature=2)


SOURCES = {
    "plain": st.read_kaldi,
    "split": lambda table: st.read_kaldi(table).filter(min_frames=2).split(0.05)[0],
    "mix": mixed,
    "speeds": lambda table: st.read_kaldi(table).transform(data=st.transforms.SpeedPerturb()),
    "chunks": lambda table: st.read_kaldi(table).chunks(4, left=1, right=1),
}


def reader_of(table, source="plain"):
    return st.Reader(SOURCES[source](table), st.Buckets(max_frames=2000), rank=5, world_size=64)


def first_open(table):
    next(iter(reader_of(table)))


def private_mb():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("RssAnon")) / 1024


def reopen(table, source="plain"):
    """The index and the checkpoint come from an earlier process, as they would after a restart.

    No process has seen the epoch before, so this one does all that a machine does once for each.
    """
    os.environ["STOKER_CACHE"] = str(Path(table).with_name("cache"))
    program = (
        "import json, runpy, sys; r = runpy.run_path(sys.argv[1])['reader_of'](*sys.argv[2:]); "
        "print(json.dumps({**r.state_dict(), 'steps': [[64, max(len(r) * 9 // 10, 1)]]}))"
    )
    state = json.loads(subprocess.check_output([sys.executable, "-c", program, __file__, table, source]))
    state["epoch"] = time.time_ns() // 10**8 % 10**6
    done, samples = threading.Event(), []

    def watch():
        while not done.wait(0.003):
            samples.append(private_mb())

    threading.Thread(target=watch).start()
    start = time.perf_counter()
    try:
        reader = reader_of(table, source)
        reader.load_state_dict(state)
        next(iter(reader))
    finally:
        done.set()
    return {
        "seconds": time.perf_counter() - start,
        "private_mb": round(max([private_mb(), *samples])),
        "own_memory": True,
    }


def requests(folder):
    """Read one epoch of all ranks over HTTP, on a machine that has only the saved index."""
    serving = runpy.run_path(str(Path(__file__).parents[2] / "tests/shards/servers.py"))["serving"]

    def cost(server):
        """Return the requests since the last call, and the bytes that they asked for."""
        ranges = [headers.get("Range", "bytes=1-0")[6:].split("-") for _, headers in server.requests]
        server.requests.clear()
        return len(ranges), sum(int(last) + 1 - int(first) for first, last in ranges)

    shards, figures = sorted(Path(folder).glob("*.tar")), {}
    size = sum(shard.stat().st_size for shard in shards)
    with serving(folder) as server:
        source = st.read_webdataset([f"{server.url}/{shard.name}" for shard in shards])
        count = len(source)
        figures["first_open_percent_of_bytes"] = round(100 * cost(server)[1] / size, 2)
        for ranks in (1, 8, 32) if count > 1000 else (1,):
            readers = (
                st.Reader(source, st.Buckets(max_frames=5000), rank=r, world_size=ranks) for r in range(ranks)
            )
            assert sum(len(batch.ids) for reader in readers for batch in reader) == count
            asked, fetched = cost(server)
            figures[f"records_a_request_on_{ranks}"] = round(count / asked, 1)
            figures[f"times_the_bytes_on_{ranks}"] = round(fetched / size, 2)
    return figures


def training(speakers, seeds):
    """Train a small classifier for two epochs on a corpus that is sorted by class, and within that by speaker.

    Its records are tiny, so `window_frames` stands in for bytes: blocks have 20 records and windows 2,560, as they
    do with records of 100 kB. The loss is that on other speakers.
    """
    import torch

    torch.set_num_threads(1)
    rng, classes, takes, dim = np.random.default_rng(0), 16, 20, 24
    sounds = rng.standard_normal((classes, 3, dim))

    def corpus(speakers):
        label, speaker, _ = np.indices((classes, speakers, takes)).reshape(3, -1)
        voices, variant = rng.standard_normal((speakers, dim)), rng.integers(0, 3, len(label))
        x = sounds[label, variant] + voices[speaker] + rng.standard_normal((len(label), dim))
        return x.astype(np.float32), label

    (x, y), held_out = corpus(speakers), [torch.from_numpy(array) for array in corpus(40)]

    def loss(source, seed, ranks=1, **options):
        torch.manual_seed(seed)
        layers = (
            torch.nn.Linear(dim, 128),
            torch.nn.BatchNorm1d(128),
            torch.nn.ReLU(),
            torch.nn.Linear(128, classes),
        )
        model = torch.nn.Sequential(*layers)
        options.update(seed=seed, to="torch", threads=0, world_size=ranks)
        readers = [
            st.Reader(source, st.Sequences(64 // ranks), rank=rank, **options) for rank in range(ranks)
        ]
        optimizer, steps = torch.optim.Adam(model.parameters()), 2 * len(readers[0])
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
        for batches in zip(*(reader.steps(steps) for reader in readers), strict=True):
            inputs, labels = (torch.cat([batch[name].data[:, 0] for batch in batches]) for name in "xy")
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels.long()).backward()
            optimizer.step()
            schedule.step()
        return torch.nn.functional.cross_entropy(model.eval()(held_out[0]), held_out[1]).item()

    figures = {}
    orders = {
        "full_shuffle": {},
        "blocks": {"window_frames": 2560},
        "blocks_on_8_ranks": {"window_frames": 2560, "ranks": 8},
        "unshuffled": {"shuffle": False},
    }
    with tempfile.TemporaryDirectory() as folder:
        for number, part in enumerate(np.array_split(np.arange(len(y)), 64)):
            with st.write_kaldi(f"ark:{folder}/{number}.ark") as writer:
                writer.write([str(i) for i in part], x[part, None])
        source = st.join(x=st.read_kaldi(f"ark:{folder}/*.ark"), y=st.from_arrays(y=list(y[:, None])))
        for name, options in orders.items():
            losses = [
                loss(source, seed, **options) for seed in range(seeds if "shuffle" not in options else 1)
            ]
            figures[f"loss_{name}"] = round(float(np.mean(losses)), 3)
            figures[f"loss_{name}_range"] = f"{min(losses):.3f} to {max(losses):.3f}"
    return figures
