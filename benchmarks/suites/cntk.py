"""One shuffled sweep of HTK features with MLF labels, and of data from Python, beside CNTK 2.7."""

import struct
from functools import partial

import numpy as np

from benchmarks.harness import CNTK_PYTHON, Call, Job, once
from benchmarks.loops.cntk_io import STATES

PER_ARCHIVE = 1000


def make_speech(utterances, folder):
    """Write archives of utterances of about 300 x 40, and labels that change every 4 frames."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(100, 501, utterances).tolist()
    (folder / "states").write_text("".join(f"state[{n}]\n" for n in range(STATES)))
    with open(folder / "feats.scp", "w") as scp, open(folder / "labels.mlf", "w") as mlf:
        mlf.write("#!MLF!#\n")
        for first in range(0, utterances, PER_ARCHIVE):
            own, path, at = lengths[first : first + PER_ARCHIVE], folder / f"{first}.chunk", 0
            frames = rng.standard_normal((sum(own), 40), np.float32).astype(">f4")
            path.write_bytes(struct.pack(">iiHH", len(frames), 100_000, 160, 7) + frames.tobytes())
            for number, length in enumerate(own, first):
                scp.write(f"utterance{number}.fb={path}[{at},{at + length - 1}]\n")
                starts = zip(range(0, length, 4), rng.integers(STATES, size=length).tolist(), strict=False)
                lines = (f"{t * 100_000} {min(t + 4, length) * 100_000} state[{s}]\n" for t, s in starts)
                mlf.write(f'"utterance{number}.lab"\n{"".join(lines)}.\n')
                at += length


def jobs(work):
    def call(function, full, small, python=Call.python, **options):
        return Call("cntk_io.py", function, {**full, **options}, {**small, **options}, python)

    def speech(name, title, utterances, sizes, packer=None, target=None, **options):
        folders = [{"folder": work / str(count)} for count in (utterances, 10)]

        def prepare():
            for count in (utterances, 10):
                once(work / str(count), partial(make_speech, count))

        front = partial(call, "speech", *folders, sizes=sizes, **options)
        peers = {
            f"CNTK, {'threads' if threads else 'one thread'}": front(
                CNTK_PYTHON, module="cntk.io", threads=threads
            )
            for threads in (False, True)
        }
        shared = peers, target, prepare, [work / str(utterances)]
        yield Job(f"{name}-front", f"{title}, stoker.cntk", front(module="stoker.cntk"), *shared)
        if packer:
            reader = call("native", *folders, packer=packer[0], arguments=packer[1])
            yield Job(f"{name}-native", f"{title}, Reader", reader, *shared)

    title = "HTK and MLF, context 5 + 5: "
    frames, sequences = ("Frames", {"size": 256}), ("Sequences", {"size": 13})
    slots = "Truncated", {"slots": 32, "length": 20}
    yield from speech("frames", title + "1 M single frames", 3334, [256], frames, 3, frame_mode=True)
    yield from speech("sequences", title + "2.4 M frames as sequences", 8000, [4096], sequences, 3)
    yield from speech(
        "truncated", title + "2.4 M frames, truncated to 20", 8000, [640], slots, 3, truncation_length=20
    )
    yield from speech("small", title + "120,000 frames, 8 at a time", 400, [8], frame_mode=True)
    yield from speech(
        "changing", title + "120,000 frames, a new size at each call", 400, [64, 128], frame_mode=True
    )

    for name, title, function, full, small, size in (
        (
            "user",
            "500,000 rows from a UserDeserializer",
            "user_deserializer",
            {"chunks": 100},
            {"chunks": 1},
            128,
        ),
        (
            "data",
            "200,000 rows from MinibatchSourceFromData",
            "from_data",
            {"count": 200_000},
            {"count": 99},
            128,
        ),
    ):
        sweep = partial(call, function, full, small, sizes=[size])
        yield Job(name, title, sweep(module="stoker.cntk"), {"CNTK": sweep(CNTK_PYTHON, module="cntk.io")})
