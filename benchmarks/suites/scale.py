"""Large corpora: opening, seeking, requests, and training by blocks.

The hundred million records need 13 GB of disk, and run only with STOKER_BENCHMARK_HUGE=1.
"""

import os
from functools import partial

import numpy as np

from benchmarks.harness import Call, Job, once
from tests.shards.tars import npy, tar


def make_corpus(count, folder):
    """Records of 70 bytes on average: a key of 11, and 1 to 10 frames of 2 floats."""
    from stoker.core.strings import Strings
    from stoker.formats.writing import glued, raw

    rng = np.random.default_rng(0)
    with open(folder / "a.ark", "wb") as archive:
        for first in range(0, count, 1_000_000):
            lengths = rng.integers(1, 11, min(count - first, 1_000_000))
            keys, values = (
                Strings.numbers(10**9 + first + np.arange(len(lengths))),
                np.ones((lengths.sum(), 2), "<f4"),
            )
            records = glued(
                keys, b" \0BFM \4", raw(lengths.astype("<i4")), b"\4\2\0\0\0", raw(values, lengths)
            )
            archive.write(records.data)


def make_shards(shards, folder):
    """Each has 100 records of about 100 kB. Their index is saved beside them."""
    import stoker as st
    from stoker.io.index import saving_indexes

    rng = np.random.default_rng(0)
    for shard in range(shards):
        members = []
        for i, frames in enumerate(rng.integers(100, 525, 100)):
            members += [
                (f"{shard}-{i}.npy", npy(np.ones((frames, 80), "f4"))),
                (f"{shard}-{i}.txt", b"some words"),
            ]
        (folder / f"{shard:02d}.tar").write_bytes(tar(members))
    with saving_indexes():
        len(st.read_webdataset(f"{folder}/*.tar"))


def jobs(work):
    def on_archive(name, title, function, count, **options):
        sizes = count, 100_000

        def prepare():
            for size in sizes:
                once(work / str(size), partial(make_corpus, size))

        tables = ({"table": work / str(size) / "a.ark", **options} for size in sizes)
        return Job(name, title, Call("scale.py", function, *tables), prepare=prepare)

    yield on_archive("10M-first-open", "10 M records: first open", "first_open", 10**7)
    limits = {30: "1.5 s and 300 MB", 100: "3 s and 500 MB"}
    for millions in limits if os.environ.get("STOKER_BENCHMARK_HUGE") else [30]:
        title = f"{millions} M records, rank 5 of 64: reopen and seek (target: {limits[millions]})"
        yield on_archive(f"{millions}M-reopen", title, "reopen", millions * 10**6)
    steps = {
        "split": "a filter and a split",
        "mix": "a mix with quotas",
        "speeds": "SpeedPerturb",
        "chunks": "chunks",
    }
    for source, step in steps.items():
        yield on_archive(
            f"30M-{source}", f"the same for 30 M records after {step}", "reopen", 30 * 10**6, source=source
        )

    def prepare():
        for shards in 64, 2:
            once(work / f"shards-{shards}", partial(make_shards, shards))

    title = (
        "64 remote shards of 100 kB records (target: 15 records a request, 1.2 times the bytes, 1% to open)"
    )
    call = Call("scale.py", "requests", {"folder": work / "shards-64"}, {"folder": work / "shards-2"})
    yield Job("requests", title, call, prepare=prepare)
    call = Call("scale.py", "training", {"speakers": 160, "seeds": 3}, {"speakers": 4, "seeds": 1})
    yield Job(
        "training", "a corpus sorted by class and speaker: loss by blocks and with a full shuffle", call
    )
