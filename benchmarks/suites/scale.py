"""Millions of records. The hundred million need 10 GB of disk, and run only with STOKER_BENCHMARK_HUGE=1."""

import os
from functools import partial

import numpy as np

from benchmarks.harness import Call, Job, once


def make_corpus(count, folder):
    """Records of 70 bytes on average: a key of 11, and 1 to 10 frames of 2 floats."""
    import stoker as st

    rng = np.random.default_rng(0)
    for part, first in enumerate(range(0, count, 1_000_000)):
        lengths = rng.integers(1, 11, min(count - first, 1_000_000))
        values = np.split(np.ones((lengths.sum(), 2), np.float32), np.cumsum(lengths)[:-1])
        source = st.from_arrays(data=values, ids=(f"u{i:09}" for i in range(first, first + len(lengths))))
        st.convert(source, f"ark:{folder}/{part}.part")
        with open(folder / "a.ark", "ab") as archive, open(folder / "a.scp", "a") as script:
            offsets = archive.tell() + np.cumsum(26 + 8 * lengths) - (15 + 8 * lengths)
            script.writelines(
                f"{key} {archive.name}:{at}\n" for key, at in zip(source.ids, offsets.tolist(), strict=True)
            )
            archive.write((folder / f"{part}.part").read_bytes())
        (folder / f"{part}.part").unlink()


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
