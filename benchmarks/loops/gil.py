"""The share of the time for which a reader with one decoding thread holds the GIL. Its inverse bounds the threads.

A second thread, which runs without the GIL, keeps looking at who has it. Only Python 3.11 shows that.
The loop's own thread counts too.
"""

import ctypes
import sys
import threading
from itertools import islice

import numba
import numpy as np

import stoker as st
from stoker.transforms import Crop, Fbank, Flip, Normalize, Scale, Transpose

holder = ctypes.CFUNCTYPE(ctypes.c_ssize_t)(("_PyThreadState_UncheckedGet", ctypes.pythonapi))
usleep = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint)(("usleep", ctypes.CDLL(None)))


@numba.njit(nogil=True)
def watch(counts):
    while not counts[2]:
        counts[int(holder() != 0)] += 1
        usleep(20)  # Spinning would slow the thread that is watched.


def reader_of(folder, kind):
    if kind == "jpeg":
        crop = Crop("random", area_ratio=(0.08, 1), aspect_ratio=(3 / 4, 4 / 3))
        steps = [crop, Scale(224, 224), Flip(), Normalize(mean=128, std=64), Transpose()]
        source, packer = st.read_images(f"{folder}/map.txt").transform(image=steps), st.Sequences(32)
    else:
        source = st.read_audio(f"{folder}/cuts.jsonl").transform(audio=[Fbank(80)] if kind == "fbank" else [])
        packer = st.Buckets(max_seconds=200)
    return st.Reader(source, packer, threads=1)


def share(folder, kind):
    """Watch both halves of an epoch. Tasks grow during the first, and stay as in the second for the rest of a run."""
    if sys.version_info >= (3, 12):
        raise RuntimeError("this benchmark needs Python 3.11")
    reader = reader_of(folder, kind)
    watch(np.ones(3, np.int64))
    batches, half = iter(reader), len(reader) // 2
    return {"gil_percent_at_first": watched(islice(batches, half)), "gil_percent": watched(batches)}


def watched(batches):
    counts = np.zeros(3, np.int64)
    watcher = threading.Thread(target=watch, args=(counts,))
    watcher.start()
    for _ in batches:
        pass
    counts[2] = 1
    watcher.join()
    return round(100 * int(counts[1]) / max(int(counts[:2].sum()), 1), 2)
