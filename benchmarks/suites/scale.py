"""Millions of records. The hundred million need 25 GB of disk, and run only with STOKER_BENCHMARK_HUGE=1."""

import os
from functools import partial

import numpy as np

from benchmarks.harness import Call, Job, once


def make_corpus(count, folder):
    """Records of 70 bytes on average: a key of 11, and 1 to 10 frames of 2 floats."""
    from stoker.core.strings import Strings
    from stoker.formats.writing import glued, raw

    rng = np.random.default_rng(0)
    with open(folder / "a.ark", "wb") as archive, open(folder / "a.scp", "wb") as script:
        for first in range(0, count, 1_000_000):
            lengths = rng.integers(1, 11, min(count - first, 1_000_000))
            keys, values = (
                Strings.numbers(10**9 + first + np.arange(len(lengths))),
                np.ones((lengths.sum(), 2), "<f4"),
            )
            records = glued(
                keys, b" \0BFM \4", raw(lengths.astype("<i4")), b"\4\2\0\0\0", raw(values, lengths)
            )
            offsets = Strings.numbers(archive.tell() + records.starts + 11)
            script.write(glued(keys, f" {archive.name}:".encode(), offsets, b"\n").data)
            archive.write(records.data)


def jobs(work):
    def prepare(count):
        for size in (100_000, count):
            once(work / str(size), partial(make_corpus, size))

    for millions in (1, 10, 100) if os.environ.get("STOKER_BENCHMARK_HUGE") else (1, 10):
        for form in ("ark", "scp"):
            for function, what in (("first_open", "first open"), ("reopen", "reopen and seek to 90%")):
                tables = ({"table": work / str(size) / f"a.{form}"} for size in (millions * 10**6, 100_000))
                title = f"{millions} M records from an {form}: {what}"
                yield Job(
                    f"{millions}M-{form}-{function}",
                    title,
                    Call("scale.py", function, *tables),
                    prepare=partial(prepare, millions * 10**6),
                )
