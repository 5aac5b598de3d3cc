"""Stoker's side of the sources suite."""

import multiprocessing
import os
import time
from contextlib import suppress

import stoker as st


def crops(folder, crops):
    recordings = st.read_audio(f"{folder}/wav.scp")
    source = st.mix({"all": recordings}, epoch_records=crops).random_crop(seconds=3)
    return {"work": sum(int(batch["audio"].lengths.sum()) for batch in st.Reader(source, st.Sequences(64)))}


def cache_files():
    """Return the bytes in use of each cache that this process has open, by its inode."""
    sizes = {}
    for entry in os.scandir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            if os.readlink(entry).startswith("/memfd:stoker-"):
                sizes[os.stat(entry).st_ino] = os.stat(entry).st_blocks * 512
    return sizes


def cached(folder, ranks):
    """`copies` is the memory of all caches of all ranks, over the size of the decoded corpus."""
    context = multiprocessing.get_context("fork")
    step, results = context.Barrier(ranks), context.SimpleQueue()

    def train(rank):
        source = st.read_audio(f"{folder}/wav.scp").cache()  # Each rank makes its own, as under torchrun.
        reader = st.Reader(source, st.Buckets(max_seconds=50), rank=rank, world_size=ranks, threads=1)
        samples, seconds = 0, []
        for _ in range(5):
            began = time.perf_counter()
            samples += sum(int(batch["audio"].lengths.sum()) for batch in reader)
            step.wait(60)
            seconds.append(time.perf_counter() - began)
        results.put((samples, seconds, cache_files()))

    processes = [context.Process(target=train, args=(rank,)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise RuntimeError("a rank has failed")
    samples, seconds, files = zip(*(results.get() for _ in processes), strict=True)
    kept = sum({inode: size for sizes in files for inode, size in sizes.items()}.values())
    return {
        "work": sum(samples),
        "copies": round(kept / (4 * sum(samples) / 5), 2),
        "first epoch": round(seconds[0][0], 3),
        "last epoch": round(seconds[0][-1], 3),
    }
