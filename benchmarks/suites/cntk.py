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

    def speech(name, title, utterances, size, target=None, threads=True, packer=None, **options):
        folders = [{"folder": work / str(count)} for count in (utterances, 10)]

        def prepare():
            for count in (utterances, 10):
                once(work / str(count), partial(make_speech, count))

        front = partial(call, "speech", *folders, size=size, **options)
        ours = call("native", *folders, packer=packer, size=size) if packer else front(module="stoker.cntk")
        peers = {"CNTK": front(CNTK_PYTHON, module="cntk.io", threads=threads)}  # With its faster setting.
        title = f"HTK and MLF, context 5 + 5: {title}, {'Reader' if packer else 'stoker.cntk'}"
        return Job(name, title, ours, peers, target, prepare, [work / str(utterances)])

    yield speech("frames-front", "1 M single frames", 3334, 256, 5, frame_mode=True)
    yield speech("frames-native", "1 M single frames", 3334, 256, 5, packer="Frames", frame_mode=True)
    yield speech("sequences-front", "2.4 M frames as sequences", 8000, 4096, 5)
    yield speech(
        "truncated-front", "2.4 M frames, truncated to 20", 8000, 640, 3, False, truncation_length=20
    )
    sweep = partial(call, "user_deserializer", {"chunks": 100}, {"chunks": 1}, size=128)
    peers = {"CNTK": sweep(CNTK_PYTHON, module="cntk.io")}
    yield Job("user", "500,000 rows from a UserDeserializer", sweep(module="stoker.cntk"), peers)
