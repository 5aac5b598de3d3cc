"""CNTK's text and binary formats, through `stoker.cntk`, beside CNTK."""

from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.harness import CNTK_PYTHON, Call, Job, once
from stoker.formats.cbf import layout

DISTINCT = 4000  # Sequences are drawn from this many, since spelling numbers takes Python long.


def dense(name, values, style="%d"):
    return f"|{name} " + " ".join([style % value for value in values.tolist()])


def digit(rng):
    """A fifth of the pixels are inked, in strokes."""
    inked = np.repeat(rng.random(196) < 0.19, 4)
    label = np.arange(10) == rng.integers(10)
    return [f"{dense('labels', label)} {dense('pixels', inked * rng.integers(1, 256, 784))}"]


def floats(rng, dim=300, style="%.6f"):
    return [f"{dense('x', rng.standard_normal(dim), style)} |y {rng.integers(1000)}:1"]


def sentence(rng):
    words = np.minimum(rng.zipf(1.2, rng.integers(4, 31)), 50_000) - 1
    return [f"|word {word}:1 |tag {rng.integers(130)}:1" for word in words.tolist()]


def write_text(make, path, count, distinct=DISTINCT):
    rng = np.random.default_rng(0)
    pool = [make(rng) for _ in range(min(count, distinct))]
    with_ids = max(map(len, pool)) > 1
    with open(path, "w") as file:
        for key, choice in enumerate(rng.integers(len(pool), size=count).tolist()):
            start = f"{key} " if with_ids else ""
            file.write(start + ("\n" + start).join(pool[choice]) + "\n")


def write_binary(path, count, frames=1):
    """Write sequences of 40 dense values and one of 1000 classes a frame, in chunks of 32 MiB."""
    rng = np.random.default_rng(0)
    x = np.dtype([("samples", "<u4"), ("values", "<f4", 40 * frames)])
    y = np.dtype([("counts", "<u4", 2), ("values", "<f4", frames), ("entries", "<i4", (2, frames))])
    per_chunk, chunks = (32 << 20) // (4 + x.itemsize + y.itemsize), []
    with open(path, "wb") as file:
        file.write(layout.START.pack(layout.MAGIC, layout.VERSION))
        for first in range(0, count, per_chunk):
            size = min(per_chunk, count - first)
            chunks.append((file.tell(), size, size * frames))
            xs, ys = np.ones(size, x), np.ones(size, y)
            xs["samples"] = ys["counts"] = frames
            xs["values"] = rng.random((size, 40 * frames), np.float32)
            ys["entries"][:, 0] = rng.integers(1000, size=(size, frames))
            file.writelines([np.full(size, frames, "<u4"), xs, ys])
        header_at = file.tell()
        file.write(layout.HEADER.pack(layout.MAGIC, len(chunks), 2))
        for name, storage, dim in (b"x", layout.DENSE, 40), (b"y", layout.SPARSE, 1000):
            file.write(
                layout.STREAM_HEAD.pack(storage, 1) + name + layout.STREAM_TAIL.pack(layout.FLOAT32, dim)
            )
        file.write(np.array(chunks, layout.CHUNK).tobytes() + layout.END.pack(header_at))


class Workload(NamedTuple):
    file: str
    title: str
    write: object
    count: int
    streams: dict
    size: int = 256  # Samples in a minibatch.
    target: float = 4


def x_and_class(dim):
    return {"x": (dim, False), "y": (1000, True)}


DIGITS = {"pixels": (784, False), "labels": (10, False)}
WORDS = {"word": (50_000, True), "tag": (130, True)}
DIGIT, FLOATS, SENTENCE = (partial(write_text, make) for make in (digit, floats, sentence))
WORKLOADS = [
    Workload("mnist.ctf", "CTF: 100,000 MNIST-like rows", DIGIT, 100_000, DIGITS),
    Workload("floats.ctf", "CTF: 110,000 rows of 300 floats", FLOATS, 110_000, x_and_class(300), target=5),
    Workload(
        "words.ctf", "CTF: 3.4 M sparse words in sentences", SENTENCE, 200_000, WORDS, size=2048, target=5
    ),
    Workload("binary.cbf", "CBF: 1.2 M rows of 40 floats", write_binary, 1_200_000, x_and_class(40)),
]


def jobs(work):
    for load in WORKLOADS:
        yield job(load, work / load.file.partition(".")[0])


def job(load, folder):
    paths = folder / load.file, folder / f"small-{load.file}"

    def make(folder):
        for path, count in zip(paths, (load.count, 40), strict=True):
            load.write(path, count)

    def call(python, **options):
        arguments = ({"path": path, "streams": load.streams, "size": load.size, **options} for path in paths)
        return Call("ctf.py", "minibatches", *arguments, python)

    peers = {"CNTK, one thread": call(CNTK_PYTHON, module="cntk.io", threads=False)}
    if load.file.endswith(".ctf"):  # With threads, CNTK dies on CBF.
        peers["CNTK, threads"] = call(CNTK_PYTHON, module="cntk.io", threads=True)
    ours = call(Call.python, module="stoker.cntk")
    return Job(folder.name, load.title, ours, peers, load.target, partial(once, folder, make), [paths[0]])
