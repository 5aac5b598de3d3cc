"""CNTK's text and binary formats, through `stoker.cntk` and through the native reader, beside CNTK."""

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


def bag(rng):
    indices = np.unique(rng.integers(1_000_000, size=80)).tolist()
    return ["|x " + " ".join(f"{index}:{rng.random():.4f}" for index in indices) + f" |y {rng.integers(2)}"]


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
    size: int = 256  # Samples in a minibatch,
    records: int = 256  # and the sequences that this comes to.
    target: float = 2


def text(make, **options):
    return partial(write_text, make, **options)


def x_and_class(dim):
    return {"x": (dim, False), "y": (1000, True)}


DIGITS = {"pixels": (784, False), "labels": (10, False)}
WORDS = {"word": (50_000, True), "tag": (130, True)}
BAGS = {"x": (1_000_000, True), "y": (1, False)}
WORKLOADS = [
    Workload("mnist.ctf", "100,000 MNIST-like rows", text(digit), 100_000, DIGITS, target=4),
    Workload("floats.ctf", "110,000 rows of 300 floats", text(floats), 110_000, x_and_class(300), target=5),
    Workload("words.ctf", "3.4 M sparse words in sentences", text(sentence), 200_000, WORDS, 2048, 120, 5),
    Workload(
        "binary.cbf",
        "1.2 M records of 40 values and a label",
        write_binary,
        1_200_000,
        x_and_class(40),
        target=4,
    ),
    Workload("bags.ctf", "60,000 bags of 80 weighted words", text(bag), 60_000, BAGS),
]


def jobs(work):
    for load in WORKLOADS:
        name = load.file.partition(".")[0]
        path, small = work / name / load.file, work / name / f"small-{load.file}"

        def make(folder, load=load, path=path, small=small):
            load.write(path, load.count)
            load.write(small, 40)

        def call(function, load=load, path=path, small=small, python=Call.python, **options):
            options["streams"] = load.streams
            return Call("ctf.py", function, {"path": path, **options}, {"path": small, **options}, python)

        settings = [False] if load.file.endswith(".cbf") else [False, True]  # With threads, CNTK dies on CBF.
        peers = {
            f"CNTK, {'threads' if threads else 'one thread'}": call(
                "minibatches", python=CNTK_PYTHON, module="cntk.io", size=load.size, threads=threads
            )
            for threads in settings
        }
        shared = peers, load.target, partial(once, path.parent, make), [path]
        front = call("minibatches", module="stoker.cntk", size=load.size)
        yield Job(f"{name}-front", f"{load.title}, stoker.cntk", front, *shared)
        if name == "words":
            yield Job(
                f"{name}-native", f"{load.title}, Reader", call("native", records=load.records), *shared
            )
